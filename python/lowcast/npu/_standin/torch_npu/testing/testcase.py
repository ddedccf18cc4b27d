"""A ``unittest.TestCase`` that compares tensors, with the tolerances of Ascend's tests."""

import os
import random
import unittest
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Number
from typing import Any

import numpy as np
import torch

from ._comparison import Tally, dtype_of, errors, on_cpu, pieces, values_of, wide
from .common_utils import set_npu_device

_NUMERIC = (torch.Tensor, np.ndarray, np.number, np.bool_, Number)


def run_tests() -> None:
    """Runs the tests of the main module, and exits."""
    unittest.main()


class TestCase(unittest.TestCase):
    precision = 1e-5
    exact_dtype = False
    npu_device: str

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", "666"))
        torch.manual_seed(seed)
        random.seed(seed)

    def assertRtolEqual(  # noqa: N802
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Compares tensors, arrays, numbers or sequences of them, of equal shapes and dtypes.

        The tolerance is ``prec16`` for 16-bit floats and ``prec`` otherwise. It is also the share
        of the elements that may miss it, by the relative or by the absolute error, whichever
        fewer miss. For bfloat16 and bool, none may.
        """
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            for a, b in self._pairs(x, y, message):
                self.assertRtolEqual(a, b, prec, prec16, auto_trans_dtype, message)
            return
        x, y = values_of(x, y), values_of(y, x)
        dtype = dtype_of(y)
        self._same("shapes", list(x.shape), list(y.shape), message)
        if not auto_trans_dtype:
            self._same("dtypes", dtype_of(x), dtype, message)

        tally = Tally(prec16 if dtype in (torch.float16, torch.bfloat16) else prec)
        for piece in pieces(x.shape):
            tally.add(on_cpu(x[piece]).to(dtype), on_cpu(y[piece]))
        if tally.fails:
            self._fail_at(tally.largest_error, tally.position, x.shape, tally.tolerance, message)

    def assertEqual(  # noqa: N802
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Compares anything. Numbers, also in tensors and containers, may differ by ``prec``.

        NaN equals NaN. An infinity fails unless ``allow_inf`` is set.
        """
        if isinstance(prec, str):  # unittest has the message in this place.
            message, prec = prec, self.precision
        prec = self.precision if prec is None else prec
        exact_dtype = self.exact_dtype if exact_dtype is None else exact_dtype

        if isinstance(x, _NUMERIC) and isinstance(y, _NUMERIC):
            self._assert_close(x, y, prec, message, allow_inf, exact_dtype)
        elif isinstance(x, Mapping) and isinstance(y, Mapping):
            self._same("keys", set(x), set(y), message)
            for key in x:
                self.assertEqual(x[key], y[key], prec, message, allow_inf, exact_dtype)
        elif _is_ordered(x) and _is_ordered(y):
            for a, b in self._pairs(x, y, message):
                self.assertEqual(a, b, prec, message, allow_inf, exact_dtype)
        else:
            super().assertEqual(x, y, message or None)

    def assertNotEqual(  # noqa: N802
        self, x: Any, y: Any, prec: float | str | None = None, message: str = ""
    ) -> None:
        """Passes where ``assertEqual`` finds a difference."""
        if isinstance(prec, str):
            message, prec = prec, self.precision
        try:
            self.assertEqual(x, y, prec, allow_inf=True)
        except self.failureException:
            return
        self._fail(f"{x!r} equals {y!r}", message)

    def _assert_close(
        self, x: Any, y: Any, prec: float, message: str, allow_inf: bool, exact_dtype: bool
    ) -> None:
        if isinstance(x, int) and isinstance(y, int):  # They may not fit a tensor.
            if abs(x - y) > prec:
                self._same("values", x, y, message)
            return
        plain_number = isinstance(x, Number) or isinstance(y, Number)
        x, y = on_cpu(values_of(x, y)), on_cpu(values_of(y, x))
        if plain_number:  # It equals a tensor of any shape with one element.
            x, y = x.flatten(), y.flatten()
        elif exact_dtype:
            self._same("dtypes", x.dtype, y.dtype, message)
        self._same("shapes", list(x.shape), list(y.shape), message)
        if x.is_quantized or y.is_quantized:
            self._same("dtypes", x.dtype, y.dtype, message)
            self.assertEqual(_quantized_parts(x), _quantized_parts(y), prec, message)
            return
        if not plain_number and x.is_floating_point() and y.is_floating_point():
            y = y.to(x.dtype)  # Tests pass a wider reference second, and expect it to be rounded.
        if not allow_inf and (wide(x).isinf().any() or wide(y).isinf().any()):
            self._fail("there is an infinity, and allow_inf is not set", message)
        error = errors(x, y)
        if (error > prec).any():
            self._fail_at(float(error.max()), int(error.argmax()), error.shape, prec, message)

    def _pairs(self, x: Any, y: Any, message: str | None) -> Iterable[tuple[Any, Any]]:
        x, y = list(x), list(y)
        self._same("lengths", len(x), len(y), message)
        return zip(x, y, strict=True)

    def _same(self, what: str, x: object, y: object, message: str | None) -> None:
        if x != y:
            self._fail(f"the {what} differ: {x} and {y}", message)

    def _fail_at(
        self, error: float, position: int, shape: Sequence[int], prec: float, message: str | None
    ) -> None:
        worst = [int(index) for index in np.unravel_index(position, tuple(shape))]
        self._fail(
            f"the values differ by up to {error:g}, at {worst}; the tolerance is {prec:g}", message
        )

    def _fail(self, finding: str, message: str | None) -> None:
        self.fail(f"{finding}: {message}" if message else finding)


def _is_ordered(value: object) -> bool:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return bool(value.ndim)
    return isinstance(value, Iterable) and not isinstance(value, (str, bytes, Set, Mapping))


def _quantized_parts(x: torch.Tensor) -> list[Any]:
    if x.qscheme() == torch.per_tensor_affine:
        return [x.int_repr(), x.q_scale(), x.q_zero_point()]
    scales, zero_points = x.q_per_channel_scales(), x.q_per_channel_zero_points()
    return [x.int_repr(), scales, zero_points, x.q_per_channel_axis()]
