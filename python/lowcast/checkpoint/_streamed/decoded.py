"""What all quantized tensors of a source share, however their parts lie in the files."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import lowcast
from lowcast._files.safetensors import DTYPES, Tensor
from lowcast.checkpoint._streamed import bits
from lowcast.checkpoint._streamed.tensors import (
    FLOAT32,
    FLOAT_DTYPES,
    MAX_COLUMNS,
    Array,
    Coding,
    DType,
    StreamedTensor,
)

_SCALES_AT_ONCE = 1 << 20


class Factor(NamedTuple):
    """A tensor that multiplies, or whose inverse does."""

    tensor: Tensor
    divides: bool = False

    def read(self) -> Array:
        with np.errstate(all="ignore"):
            values = self.tensor.read().astype(FLOAT32).ravel()
            values = 1 / values if self.divides else values
        if not (values.min() > 0 and values.max() < np.inf):
            raise fault_in(self.tensor, "must be positive and finite")
        return values


def factor(tensor: Tensor | None, *, divides: bool = False) -> Factor | None:
    return None if tensor is None else Factor(tensor, divides)


class Extras(NamedTuple):
    """What some layouts have beside codes, scales and zero points."""

    # One value, or one for each matrix of a stack.
    global_scale: Factor | None = None
    # A value for each column of the input.
    smoothing: Factor | None = None
    # The number of each column's group, for integer codes.
    groups: Tensor | None = None
    # The scales of integer codes may be negative, as AutoRound makes them.
    signed_scales: bool = False


NO_EXTRAS = Extras()


class DecodedTensor(StreamedTensor):
    """A quantized matrix, or a stack of them. A layout says how to read its codes and scales.

    Args:
        shape: That of the values.
        parts: All that it takes from the files: the codes, the scales, and then any others.
    """

    __slots__ = ("_coding", "_extras", "_has_negative_scales", "_is_reordered", "_scale")

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        parts: Sequence[Tensor],
        coding: Coding,
        extras: Extras = NO_EXTRAS,
    ) -> None:
        super().__init__(name, shape, FLOAT32, parts[0], sum(part.nbytes for part in parts))
        if self.columns > MAX_COLUMNS:
            raise self.refusal(f"has over {MAX_COLUMNS:,} columns")
        self._scale = parts[1]
        self._extras = extras
        self._has_negative_scales = None if extras.signed_scales else False
        self._is_reordered: bool | None = None
        self._coding = self._with_extras(coding)

    def _with_extras(self, coding: Coding) -> Coding:
        overall, smoothing, groups, _ = self._extras
        if groups and (groups.shape != (self.columns,) or groups.dtype.kind not in "iu"):
            raise fault_in(groups, f"must hold the groups of {self.columns} columns")
        if smoothing:
            _check_factors(smoothing.tensor, self.columns)
            coding = coding._replace(is_smoothed=True)
        if overall is None:
            return coding
        if math.prod(overall.tensor.shape) <= 1:
            _check_factors(overall.tensor, 1)
            return coding._replace(has_global_scale=True)
        _check_factors(overall.tensor, math.prod(self.shape[:-2]))
        return coding._replace(scale_dtype=FLOAT32)  # Each matrix's is folded into its scales.

    @property
    def coding(self) -> Coding:
        return self._coding

    @abstractmethod
    def _codes(self, start: int, stop: int) -> Array:
        """Of those rows, as a `QuantizedTensor` takes them."""

    @abstractmethod
    def _scales(self, start: int, stop: int) -> Array:
        """A row of them for each of those rows, in any float type."""

    def _zero_points(self, start: int, stop: int) -> Array | None:
        """Integers, in the shape of the scales."""
        return None

    def all_scales(self) -> Iterator[Array]:
        """As they are stored, some rows at a time."""
        step = max(_SCALES_AT_ONCE // -(-self.columns // self._coding.block[1]), 1)
        for start in range(0, self.rows, step):
            yield self._scales(start, min(start + step, self.rows))

    def global_scale(self) -> float | None:
        overall = self._extras.global_scale
        return float(overall.read()[0]) if overall and self._coding.has_global_scale else None

    def smooth_scales(self) -> Array | None:
        return self._extras.smoothing.read() if self._extras.smoothing else None

    def needs_zero_points(self) -> bool:
        return self._coding.has_zero_points or self._is_signed()

    def is_reordered(self) -> bool:
        if self._is_reordered is None:
            self._is_reordered = super().is_reordered()
        return self._is_reordered

    def column_order(self) -> Array | None:
        if (stored := self._extras.groups) is None or self._is_reordered is False:
            return None
        groups, usual = stored.read(), np.arange(self.columns) // self._coding.block[1]
        if (groups == usual).all() or (groups == -1).all():  # It is -1 until it is first set.
            return None
        order = np.argsort(groups, kind="stable")
        if (groups[order] != usual).any():
            raise fault_in(stored, f"does not put {self._coding.block[1]} columns in each group")
        return order

    def read_codes(self, start: int, stop: int) -> lowcast.QuantizedTensor:
        return self._quantized(start, stop, self.column_order())

    def read(self, start: int, stop: int, dtype: DType) -> Array:
        order, factors = self.column_order(), self.smooth_scales()
        quantized = self._quantized(start, stop, order)
        values: Array = quantized.dequantize(dtype if factors is None else FLOAT32)
        if order is not None:  # NumPy moves its own types faster than bfloat16.
            values = (
                values.view(f"u{values.itemsize}").take(np.argsort(order), 1).view(values.dtype)
            )
        with np.errstate(over="ignore"):  # Infinities are found and reported later.
            return values if factors is None else (values * factors).astype(dtype, copy=False)

    def _is_signed(self) -> bool:
        if self._has_negative_scales is None:
            # By the sign bits, as NumPy is slow to compare 16-bit floats.
            signs = (scales.view(f"i{scales.itemsize}").min() for scales in self.all_scales())
            self._has_negative_scales = any(sign < 0 for sign in signs)
        return self._has_negative_scales

    def _quantized(self, start: int, stop: int, order: Array | None) -> lowcast.QuantizedTensor:
        format, width = self._coding.format, self._coding.block[1]
        codes, scale = self._codes(start, stop), self._scales(start, stop)
        zero_point = self._zero_points(start, stop)
        if order is not None:
            codes = bits.as_codes(bits.from_codes(codes, format).take(order, 1), format)
        if self._is_signed():
            # Inverting the bits of a code and of its zero point negates their difference.
            flips = -np.signbit(scale).astype(np.int8)
            of_columns = flips.repeat(width, 1)[:, : self.columns]
            codes = codes ^ bits.as_codes(of_columns, format)
            scale, zero_point = np.abs(scale), flips if zero_point is None else zero_point ^ flips
        return lowcast.QuantizedTensor(
            codes,
            format,
            self._checked_scales(scale, start, stop),
            zero_point,
            block=(1, width),
            global_scale=self.global_scale(),
        )

    def _checked_scales(self, scale: Array, start: int, stop: int) -> Array:
        """In a type that a `QuantizedTensor` holds."""
        with np.errstate(over="ignore"):
            wide = scale.astype(FLOAT32, copy=False)
            if (overall := self._extras.global_scale) and not self._coding.has_global_scale:
                scale = wide = wide * overall.read()[np.arange(start, stop) // self.shape[-2], None]
        if not (wide.min() >= 0 and wide.max() < np.inf):
            raise fault_in(self._scale, "is negative, NaN or Inf")
        is_small = scale.dtype == DTYPES["F8_E4M3" if overall else "F8_E8M0"]
        return scale if is_small else wide


def fault_in(part: Tensor, fault: str) -> ValueError:
    return ValueError(f"{part.path}: tensor {part.name!r} {fault}")


def check_matrix(codes: Tensor) -> None:
    if len(codes.shape) < 2 or 0 in codes.shape:
        raise fault_in(codes, "is quantized but not a matrix")


def _check_factors(tensor: Tensor, count: int) -> None:
    if math.prod(tensor.shape) != count or tensor.dtype not in FLOAT_DTYPES:
        found = f"{tensor.dtype.name} {list(tensor.shape)}"
        raise fault_in(tensor, f"must hold {count} float{'s' * (count > 1)}, but is {found}")
