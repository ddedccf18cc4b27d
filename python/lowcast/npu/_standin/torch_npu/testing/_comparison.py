"""Compares tensors and arrays of any size and strides, a piece at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Values: TypeAlias = "Tensor | np.ndarray[Any, Any]"

PIECE_SIZE = 1 << 17


def values_of(value: Any, other: Any) -> Values:
    """Copies no tensor or array. A list takes the dtype of the tensor that it is compared with."""
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, Sequence) and isinstance(other, Tensor):
        return torch.tensor(value, dtype=other.dtype, device="cpu")
    return np.asarray(value)


def on_cpu(values: Values) -> Tensor:
    return values.cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def dtype_of(values: Values) -> torch.dtype:
    return values.dtype if isinstance(values, Tensor) else on_cpu(np.empty(0, values.dtype)).dtype


def pieces(shape: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """Indices of pieces that cover a shape in row-major order."""
    if math.prod(shape) == 0:
        return
    if math.prod(shape) <= PIECE_SIZE:
        yield (...,)
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= PIECE_SIZE)
    step = PIECE_SIZE // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


@dataclass
class Tally:
    """What ``assertRtolEqual`` needs to know of the pieces that it has seen."""

    tolerance: float
    seen: int = 0
    absolute_misses: int = 0
    relative_misses: int = 0
    is_beyond_excuse: bool = False
    largest_error: float = 0.0
    position: int = 0
    """Of the first element with the largest error, in row-major order."""

    def add(self, x: Tensor, y: Tensor) -> None:
        error = errors(x, y)
        if (largest := float(error.max())) > self.largest_error:
            self.largest_error, self.position = largest, self.seen + int(error.argmax())
        self.seen += x.numel()
        if largest > 0:
            self._count_misses(x, y, error)

    def _count_misses(self, x: Tensor, y: Tensor, error: Tensor) -> None:
        never_allowed = wide(x).isnan() != wide(y).isnan()
        if x.dtype == torch.bool:
            never_allowed |= error != 0
        elif x.dtype == torch.bfloat16:
            never_allowed |= error > self.tolerance * (1 + _finite_magnitudes(y))
        else:
            magnitude = torch.maximum(_finite_magnitudes(x), _finite_magnitudes(y))
            floor = 6e-8 if x.dtype == torch.float16 else 1e-9
            self.absolute_misses += int((error > self.tolerance).sum())
            self.relative_misses += int((error > self.tolerance * (magnitude + floor)).sum())
        self.is_beyond_excuse |= bool(never_allowed.any())

    @property
    def fails(self) -> bool:
        misses = min(self.absolute_misses, self.relative_misses)
        return self.is_beyond_excuse or misses > self.tolerance * self.seen


def wide(x: Tensor) -> Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def _finite_magnitudes(x: Tensor) -> Tensor:
    return wide(x).abs().nan_to_num(nan=0, posinf=0)


def errors(x: Tensor, y: Tensor) -> Tensor:
    """|x - y|, which is 0 between equal infinities or two NaNs, and Inf for a single NaN."""
    a, b = wide(x), wide(y)
    error = (a - b).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    error = error.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
    if x.dtype == y.dtype == torch.int64:  # float64 drops their low bits.
        error = torch.maximum(error, (x - y).abs().double())
    return error
