"""The arrays that users pass as ``out``."""

import numpy as np

from . import cuda, dlpack
from .aliases import CpuOrGpuArray
from .cuda import Call, DeviceArray
from .inputs import existing, is_array


def output(op: str, name: str, out: object, gpu: Call | None = None) -> CpuOrGpuArray | None:
    """The memory behind an ``out`` argument."""
    if out is None or (type(out) is np.ndarray and gpu is None):
        return out
    if not is_array(out) or isinstance(out, np.generic):
        raise TypeError(f"{op}: {name} must be an array, not {type(out).__name__}")
    if getattr(out, "requires_grad", False):
        raise ValueError(f"{op}: {name} requires a gradient, which writing to it would falsify")
    if form := dlpack.lazy_form(out):
        raise ValueError(f"{op}: {name} is {form}, whose memory does not hold its values")
    cuda.check_device(op, name, out, gpu)
    return existing(op, name, out, gpu)


def output_pair(
    op: str, names: tuple[str, str], out: object, gpu: Call | None = None
) -> tuple[CpuOrGpuArray | None, CpuOrGpuArray | None]:
    if out is None:
        return None, None
    if not isinstance(out, tuple | list) or len(out) != 2 or out[0] is None or out[1] is None:
        raise TypeError(f"{op}: out must be a pair of arrays, ({names[0]}, {names[1]})")
    return output(op, f"out {names[0]}", out[0], gpu), output(op, f"out {names[1]}", out[1], gpu)


def is_writable(array: CpuOrGpuArray) -> bool:
    return array._writable if isinstance(array, DeviceArray) else array.flags.writeable


def overlap(first: CpuOrGpuArray, second: CpuOrGpuArray) -> bool:
    if isinstance(first, DeviceArray):
        return isinstance(second, DeviceArray) and cuda.overlap(first, second)
    return not isinstance(second, DeviceArray) and np.may_share_memory(first, second)
