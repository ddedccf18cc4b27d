"""Turns what users pass into NumPy arrays or DeviceArrays, without copying their data.

A tensor on a GPU is taken only where ``gpu`` is given.
"""

from typing import Any, Protocol, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _core, _cuda, _dlpack
from ._cuda import Call, DeviceArray


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...


Array: TypeAlias = NDArray[Any]
# A NumPy array, or a DeviceArray if the input was on a GPU. Callers know which, so they are not
# made to tell the two apart.
Placed: TypeAlias = Array | Any
TensorLike: TypeAlias = ArrayLike | SupportsDLPack

_FLOAT32_LEAST_NORMAL = 2.0**-126
_FLOAT32_LEAST_SUBNORMAL = 2.0**-149
_MAX_ELEMENTS = 2**48  # The core's limit.


def values(op: str, name: str, x: object, gpu: Call | None = None) -> Placed:
    """Data to quantize. Python numbers become float64, so that ``cast`` rounds them only once."""
    if type(x) is np.ndarray:
        return _reachable(op, name, x)
    if _is_array(x):
        return _existing(op, name, x, gpu)
    array = _from_python(op, name, x)
    if array.dtype.kind in "iu" or array.itemsize > 4:
        return array.astype(np.float64, copy=False)
    return to_float32(array)  # Widening a subnormal float32 would heed flush-to-zero.


def numbers(op: str, name: str, x: object, gpu: Call | None = None) -> Placed:
    """A scale, a zero point or a list of counts, of any real type."""
    array = _existing(op, name, x, gpu) if _is_array(x) else _from_python(op, name, x)
    if not _is_real(array.dtype):
        raise TypeError(f"{op}: {name} must hold real numbers, not {array.dtype.name}")
    return array


def floats(op: str, name: str, x: object, gpu: Call | None = None) -> Placed:
    """Factors, in one of the float types that the core reads."""
    array = numbers(op, name, x, gpu)
    is_read = array.dtype.type in (np.float32, np.float16, ml_dtypes.bfloat16, np.float64)
    return array if is_read else as_float32(name, array, gpu)


def counts(op: str, name: str, x: object, gpu: Call | None = None) -> Placed:
    """Running totals. Floats are taken if they are whole, as ``torch.histc`` gives them."""
    array = numbers(op, name, x, gpu)
    if array.dtype in (np.int32, np.int64):
        return array
    if gpu is not None and isinstance(array, DeviceArray):
        return as_int32(op, name, array, gpu)
    return to_integers(op, name, array, np.int64)


def codes(op: str, x: object, format: str, gpu: Call | None = None) -> Placed:
    """Codes of a format. Python integers are taken as what is stored, so 0x7E is FP8's 448."""
    if _is_array(x):
        return _existing(op, "codes", x, gpu)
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


def output(op: str, name: str, out: object, gpu: Call | None = None) -> Placed | None:
    """The memory behind an ``out`` argument."""
    if out is None or (type(out) is np.ndarray and gpu is None):
        return out
    if not _is_array(out) or isinstance(out, np.generic):
        raise TypeError(f"{op}: {name} must be an array, not {type(out).__name__}")
    if getattr(out, "requires_grad", False):
        raise ValueError(f"{op}: {name} requires a gradient, which writing to it would falsify")
    if form := _dlpack.lazy_form(out):
        raise ValueError(f"{op}: {name} is {form}, whose memory does not hold its values")
    _cuda.check_device(op, name, out, gpu)
    return _existing(op, name, out, gpu)


def output_pair(
    op: str, names: tuple[str, str], out: object, gpu: Call | None = None
) -> tuple[Placed | None, Placed | None]:
    if out is None:
        return None, None
    if not isinstance(out, tuple | list) or len(out) != 2 or out[0] is None or out[1] is None:
        raise TypeError(f"{op}: out must be a pair of arrays, ({names[0]}, {names[1]})")
    return output(op, f"out {names[0]}", out[0], gpu), output(op, f"out {names[1]}", out[1], gpu)


def float_dtype(op: str, dtype: DTypeLike, name: str = "dtype") -> np.dtype[Any]:
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:
        return np.dtype(dtype)
    except (SyntaxError, TypeError, ValueError):
        raise TypeError(
            f"{op}: {name} must be float32, float16 or bfloat16, not {dtype!r}"
        ) from None


def as_float32(name: str, array: Placed, gpu: Call | None) -> Placed:
    """Converts an array where it is."""
    if gpu is None or not isinstance(array, DeviceArray):
        return to_float32(array)
    return array if array.dtype == np.float32 else gpu.duplicate(name, array, np.float32)


def as_int32(op: str, name: str, array: Placed, gpu: Call | None) -> Placed:
    """On a GPU the values are not checked, since to look at them would be to wait for it."""
    if array.dtype == np.int32:
        return array
    if gpu is None or not isinstance(array, DeviceArray):
        return to_integers(op, name, array, np.int32)
    return gpu.duplicate(name, array, np.int32)


def reshaped(array: Placed, shape: tuple[int, ...]) -> Placed:
    """With axes of extent 1 added or dropped."""
    return _cuda.reshaped(array, shape) if isinstance(array, DeviceArray) else array.reshape(shape)


def filled(name: str, shape: tuple[int, ...], value: Placed, gpu: Call | None) -> Placed:
    """A new array, beside the one value that it repeats."""
    if gpu is None or not isinstance(value, DeviceArray):
        return np.full(shape, value)
    return gpu.duplicate(name, _cuda.reshaped(value, shape))


def is_writable(array: Placed) -> bool:
    return array._writable if isinstance(array, DeviceArray) else array.flags.writeable


def overlap(first: Placed, second: Placed) -> bool:
    if isinstance(first, DeviceArray):
        return isinstance(second, DeviceArray) and _cuda.overlap(first, second)
    return not isinstance(second, DeviceArray) and np.may_share_memory(first, second)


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


def _is_array(x: object) -> bool:
    return isinstance(x, np.ndarray | np.generic) or hasattr(x, "__dlpack__")


def _is_real(dtype: np.dtype[Any]) -> bool:
    """NumPy files most of ml_dtypes' floats and integers under the kind of raw bytes."""
    return dtype.kind in "fiu" or (dtype.kind == "V" and np.can_cast(dtype, np.float64))


def _existing(op: str, name: str, x: Any, gpu: Call | None) -> Placed:
    if isinstance(x, np.ndarray | np.generic):
        if hasattr(x, "mask") and np.ma.is_masked(x):
            raise ValueError(f"{op}: {name} has masked elements; fill them or leave them out first")
        return _reachable(op, name, np.asarray(x))
    device = _cuda.device_of(x)
    if device is not None:
        _cuda.check_device(op, name, x, gpu)
    if isinstance(x, DeviceArray):
        return x
    try:
        array = _from_dlpack(x) if gpu is None or device is None else gpu.borrow(x)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{op}: cannot read {name}, a {type(x).__name__}: {error}") from None
    return _reachable(op, name, array)


def _reachable(op: str, name: str, array: Placed) -> Placed:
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
    tensor = _dlpack.exportable(tensor)
    if tensor.__dlpack_device__()[0] not in _dlpack.HOST_DEVICES:
        device = getattr(tensor, "device", tensor.__dlpack_device__())
        raise ValueError(f"it is on the device {device}, not the CPU or an NVIDIA GPU")
    try:
        bits, code = _core.from_dlpack(tensor)
    except RuntimeError:
        tensor.__dlpack__()  # Raises the exporter's reason, such as a sparse layout.
        raise ValueError("what it exports through DLPack is not supported") from None
    return bits.view(_dlpack.dtype_of(tensor, code, 8 * bits.itemsize))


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
