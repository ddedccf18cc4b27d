"""What the codes of a quantized tensor stand for, in the form that the core takes."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from lowcast import _arrays
from lowcast._arrays import CpuOrGpuArray
from lowcast._arrays.cuda import Call

BlockLike: TypeAlias = int | Sequence[int]

PER_BLOCK = ("scale", "zero_point")
ARRAYS = (*PER_BLOCK, "global_scale")


class Quantization(NamedTuple):
    """With neither an axis nor a block, there is one scale."""

    format: str
    scale: CpuOrGpuArray
    zero_point: CpuOrGpuArray | None
    axis: int | None
    block: tuple[int, ...] | None
    global_scale: CpuOrGpuArray | None = None

    def map(
        self,
        change: Callable[[str, CpuOrGpuArray], CpuOrGpuArray],
        names: tuple[str, ...] = ARRAYS,
    ) -> "Quantization":
        """``change`` gets the name and the value of each of those arrays that there is."""
        arrays = {name: getattr(self, name) for name in names}
        changed: dict[str, Any] = {
            name: change(name, array) for name, array in arrays.items() if array is not None
        }
        return self._replace(**changed)


def unscaled(format: str) -> Quantization:
    """One that fits any shape, for asking the core about a shape or a format alone."""
    return Quantization(format, np.ones(1, np.float32), None, None, None)


def read_quantization(
    op: str,
    shape: tuple[int, ...],
    format: str,
    scale: object,
    zero_point: object,
    axis: int | None,
    block: BlockLike | None,
    gpu: Call | None = None,
    *,
    global_scale: object = None,
    float_offsets: bool = False,
) -> Quantization:
    """Converts types and spreads single numbers. The core checks the result.

    With ``float_offsets``, a zero point given as floats stays float32. Otherwise it becomes int32.
    """
    if axis is not None:
        axis = _integer(op, "axis", axis)
        if -len(shape) <= axis < 0:
            axis += len(shape)
    extents = None if block is None else as_shape(op, "block", block)

    scales = _arrays.numbers(op, "scale", scale, gpu)
    overall = None if global_scale is None else _one_value(op, "global_scale", global_scale, gpu)
    is_nvfp4_pair = scales.dtype == ml_dtypes.float8_e4m3fn and overall is not None
    if scales.dtype != ml_dtypes.float8_e8m0fnu and not is_nvfp4_pair:
        scales = _arrays.as_float32("scale", scales, gpu)
    per_tensor = axis is None and block is None
    if per_tensor and scales.size == 1:
        scales = _arrays.reshaped(scales, (1,))
    elif axis is not None and 0 <= axis < len(shape):
        scales = _per_channel("scale", scales, shape, axis, gpu)
    if zero_point is None:
        return Quantization(format, scales, None, axis, extents, overall)

    zero_points = _arrays.numbers(op, "zero_point", zero_point, gpu)
    if float_offsets and zero_points.dtype.kind not in "iu":
        zero_points = _arrays.as_float32("zero_point", zero_points, gpu)
    else:
        zero_points = _arrays.as_int32(op, "zero_point", zero_points, gpu)
    if zero_points.size == 1 == scales.size:
        zero_points = _arrays.reshaped(zero_points, scales.shape)
    elif zero_points.ndim == 0:
        zero_points = _arrays.filled("zero_point", scales.shape, zero_points, gpu)
    elif axis is not None and 0 <= axis < len(shape):
        zero_points = _per_channel("zero_point", zero_points, shape, axis, gpu)
    return Quantization(format, scales, zero_points, axis, extents, overall)


def as_shape(op: str, name: str, extents: Any) -> tuple[int, ...]:
    if not isinstance(extents, Sequence) and np.ndim(extents) == 0:
        return (_integer(op, name, extents),)
    return tuple(_integer(op, f"each extent of {name}", extent) for extent in extents)


def _one_value(op: str, name: str, value: object, gpu: Call | None) -> CpuOrGpuArray:
    """As float32 with no axes. The core refuses any other size."""
    array = _arrays.as_float32(name, _arrays.numbers(op, name, value, gpu), gpu)
    return _arrays.reshaped(array, ()) if array.size == 1 else array


def _integer(op: str, name: str, value: Any) -> int:
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{op}: {name} must be an integer, not {value!r}")


def _per_channel(
    name: str, array: CpuOrGpuArray, shape: tuple[int, ...], axis: int, gpu: Call | None
) -> CpuOrGpuArray:
    """Makes a vector of one number, or of what a reduction with ``keepdims`` returns."""
    if array.ndim == 0:
        return _arrays.filled(name, (shape[axis],), array, gpu)
    kept = tuple(shape[axis] if other == axis else 1 for other in range(len(shape)))
    return _arrays.reshaped(array, (shape[axis],)) if array.shape == kept else array
