"""NumPy, DLPack and CUDA arrays on their way into the core, and out of it."""

from .aliases import Array, CpuOrGpuArray, TensorLike
from .conversions import as_float32, as_int32, filled, reshaped, result_dtype
from .cuda import DeviceArray
from .inputs import codes, counts, floats, numbers, optional_floats, values
from .outputs import is_writable, output, output_pair, overlap
from .rows import Rows, read_rows, take_rows

__all__ = [
    "Array",
    "CpuOrGpuArray",
    "DeviceArray",
    "Rows",
    "TensorLike",
    "as_float32",
    "as_int32",
    "codes",
    "counts",
    "filled",
    "floats",
    "is_writable",
    "numbers",
    "optional_floats",
    "output",
    "output_pair",
    "overlap",
    "read_rows",
    "reshaped",
    "result_dtype",
    "take_rows",
    "values",
]
