"""Changes of type and shape, on the device where an array is."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import cuda
from .aliases import Array, CpuOrGpuArray
from .cuda import Call, DeviceArray

_FLOAT32_LEAST_NORMAL = 2.0**-126
_FLOAT32_LEAST_SUBNORMAL = 2.0**-149


def result_dtype(
    op: str, dtype: DTypeLike, name: str = "dtype", choices: str = "float32, float16 or bfloat16"
) -> np.dtype[Any]:
    """From a name, or a type of NumPy or torch. The core checks that it is among ``choices``."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:
        return np.dtype(dtype)
    except (SyntaxError, TypeError, ValueError):
        raise TypeError(f"{op}: {name} must be {choices}, not {dtype!r}") from None


def as_float32(name: str, array: CpuOrGpuArray, gpu: Call | None) -> CpuOrGpuArray:
    """Converts an array where it is."""
    if gpu is None or not isinstance(array, DeviceArray):
        return to_float32(array)
    return array if array.dtype == np.float32 else gpu.duplicate(name, array, np.float32)


def as_int32(op: str, name: str, array: CpuOrGpuArray, gpu: Call | None) -> CpuOrGpuArray:
    """On a GPU the values are not checked, since to look at them would be to wait for it."""
    if array.dtype == np.int32:
        return array
    if gpu is None or not isinstance(array, DeviceArray):
        return to_integers(op, name, array, np.int32)
    return gpu.duplicate(name, array, np.int32)


def reshaped(array: CpuOrGpuArray, shape: tuple[int, ...]) -> CpuOrGpuArray:
    """With axes of extent 1 added or dropped."""
    return cuda.reshaped(array, shape) if isinstance(array, DeviceArray) else array.reshape(shape)


def filled(
    name: str, shape: tuple[int, ...], value: CpuOrGpuArray, gpu: Call | None
) -> CpuOrGpuArray:
    """A new array, beside the one value that it repeats."""
    if gpu is None or not isinstance(value, DeviceArray):
        return np.full(shape, value)
    return gpu.duplicate(name, cuda.reshaped(value, shape))


def to_float32(array: Array) -> Array:
    """Rounds to nearest, whatever the caller's flush-to-zero setting."""
    if array.dtype == np.float32:
        return array
    with np.errstate(all="ignore"):
        rounded = array.astype(np.float32)
    if array.dtype.kind == "f" and array.itemsize > 4 and np.count_nonzero(rounded) < array.size:
        # A subnormal's bits count multiples of the least one, and integers are never flushed.
        tiny = np.abs(array) < _FLOAT32_LEAST_NORMAL
        steps = np.rint(np.abs(array[tiny]) / _FLOAT32_LEAST_SUBNORMAL)
        rounded.view(np.uint32)[tiny] |= steps.astype(np.uint32)
    return rounded


def to_integers(op: str, name: str, array: Array, dtype: DTypeLike) -> Array:
    """Converts exactly, or not at all."""
    if array.dtype.kind not in "iu":
        array = array.astype(np.float64)
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    changed = converted != array
    if changed.any():
        raise ValueError(
            f"{op}: {name} must hold whole numbers that fit {converted.dtype}, "
            f"not {array[changed].flat[0]}"
        )
    return converted
