"""Turns what users pass into NumPy arrays or DeviceArrays, without copying their data.

A tensor on a GPU is taken only where ``gpu`` is given.
"""

from typing import Any

import ml_dtypes
import numpy as np

from lowcast import _core

from . import cuda, dlpack
from .aliases import Array, CpuOrGpuArray
from .conversions import as_float32, as_int32, to_float32, to_integers
from .cuda import Call, DeviceArray

_MAX_ELEMENTS = 2**48  # The core's limit.


def values(op: str, name: str, x: object, gpu: Call | None = None) -> CpuOrGpuArray:
    """Data to quantize. Python numbers become float64, so that ``cast`` rounds them only once."""
    if type(x) is np.ndarray:
        return _reachable(op, name, x)
    if is_array(x):
        return existing(op, name, x, gpu)
    array = _from_python(op, name, x)
    if array.dtype.kind in "iu" or array.itemsize > 4:
        return array.astype(np.float64, copy=False)
    return to_float32(array)  # Widening a subnormal float32 would heed flush-to-zero.


def numbers(op: str, name: str, x: object, gpu: Call | None = None) -> CpuOrGpuArray:
    """A scale, a zero point or a list of counts, of any real type."""
    array = existing(op, name, x, gpu) if is_array(x) else _from_python(op, name, x)
    if not _is_real(array.dtype):
        raise TypeError(f"{op}: {name} must hold real numbers, not {array.dtype.name}")
    return array


def floats(op: str, name: str, x: object, gpu: Call | None = None) -> CpuOrGpuArray:
    """Factors, in one of the float types that the core reads."""
    array = numbers(op, name, x, gpu)
    is_read = array.dtype.type in (np.float32, np.float16, ml_dtypes.bfloat16, np.float64)
    return array if is_read else as_float32(name, array, gpu)


def optional_floats(op: str, name: str, x: object, gpu: Call | None) -> CpuOrGpuArray | None:
    return None if x is None else floats(op, name, x, gpu)


def counts(op: str, name: str, x: object, gpu: Call | None = None) -> CpuOrGpuArray:
    """Running totals. Floats are taken if they are whole, as ``torch.histc`` gives them."""
    array = numbers(op, name, x, gpu)
    if array.dtype in (np.int32, np.int64):
        return array
    if gpu is not None and isinstance(array, DeviceArray):
        return as_int32(op, name, array, gpu)
    return to_integers(op, name, array, np.int64)


def codes(op: str, x: object, format: str, gpu: Call | None = None) -> CpuOrGpuArray:
    """Codes of a format. Python integers are taken as what is stored, so 0x7E is FP8's 448."""
    if is_array(x):
        return existing(op, "codes", x, gpu)
    try:
        dtype = _core.format_info(format)[-1]
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("format_info", op, 1)) from None
    array = _from_python(op, "codes", x)
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{op}: codes must be integers, not {array.dtype.name}")
    return to_integers(op, "codes", array, dtype if dtype.kind == "i" else np.uint8)


def is_array(x: object) -> bool:
    return isinstance(x, np.ndarray | np.generic) or hasattr(x, "__dlpack__")


def existing(op: str, name: str, x: Any, gpu: Call | None) -> CpuOrGpuArray:
    if isinstance(x, np.ndarray | np.generic):
        if hasattr(x, "mask") and np.ma.is_masked(x):
            raise ValueError(f"{op}: {name} has masked elements; fill them or leave them out first")
        return _reachable(op, name, np.asarray(x))
    device = cuda.device_of(x)
    if device is not None:
        cuda.check_device(op, name, x, gpu)
    if isinstance(x, DeviceArray):
        return x
    try:
        array = _from_dlpack(x) if gpu is None or device is None else gpu.borrow(x)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{op}: cannot read {name}, a {type(x).__name__}: {error}") from None
    return _reachable(op, name, array)


def _is_real(dtype: np.dtype[Any]) -> bool:
    """NumPy files most of ml_dtypes' floats and integers under the kind of raw bytes."""
    return dtype.kind in "fiu" or (dtype.kind == "V" and np.can_cast(dtype, np.float64))


def _reachable(op: str, name: str, array: CpuOrGpuArray) -> CpuOrGpuArray:
    """The core refuses such strides, but NumPy may read the array first, to convert it."""
    if (isinstance(array, np.ndarray) and array.flags.forc) or 0 in array.shape:
        return array
    for extent, stride in zip(array.shape, array.strides, strict=True):
        if (extent - 1) * abs(stride) > _MAX_ELEMENTS * array.itemsize:
            raise ValueError(
                f"{op}: {name} has strides of {list(array.strides)} bytes, "
                "which reach over 2^48 elements"
            )
    return array


def _from_dlpack(tensor: Any) -> Array:
    tensor = dlpack.exportable(tensor)
    if tensor.__dlpack_device__()[0] not in dlpack.HOST_DEVICES:
        device = getattr(tensor, "device", tensor.__dlpack_device__())
        raise ValueError(f"it is on the device {device}, not the CPU or an NVIDIA GPU")
    try:
        bits, code = _core.from_dlpack(tensor)
    except RuntimeError:
        tensor.__dlpack__()  # Raises the exporter's reason, such as a sparse layout.
        raise ValueError("what it exports through DLPack is not supported") from None
    return bits.view(dlpack.dtype_of(tensor, code, 8 * bits.itemsize))


def _from_python(op: str, name: str, x: Any) -> Array:
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{op}: {name} is not a rectangular array: {error}") from None
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"{op}: cannot read {name}, a {type(x).__name__}: {error}") from None
    array = _reachable(op, name, array)
    if array.dtype == object and array.size and all(isinstance(v, int | float) for v in array.flat):
        try:
            return array.astype(np.float64)  # Integers of more than 64 bits.
        except OverflowError:
            raise ValueError(f"{op}: {name} holds an integer too large for float64") from None
    if not _is_real(array.dtype):
        held = f" of {array.dtype.name}" if array.ndim else ""
        raise TypeError(f"{op}: {name} must be an array or numbers, not {type(x).__name__}{held}")
    return array
