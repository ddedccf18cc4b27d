"""One call of an operator on a GPU."""

import math
import re
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lowcast import _core
from lowcast._arrays import dlpack

from . import memory, streams
from .array import DeviceArray, wrap
from .ordered_work import OrderedWork, device_of, strides_like

AnyArray: TypeAlias = NDArray[Any] | DeviceArray


class Call(OrderedWork):
    """An operator's work, which makes arrays. The compiled module calls ``new_result``."""

    def borrow(self, tensor: object) -> DeviceArray:
        """Another library's tensor, on this call's device."""
        tensor = dlpack.exportable(tensor)
        capsule = memory.capsule_of(tensor, self.stream)
        owner, address, shape, steps, code, bits, writable = _core.take_capsule(capsule)
        dtype = dlpack.dtype_of(tensor, code, bits)
        strides = tuple(step * dtype.itemsize for step in steps)
        loan = memory.Loan(tensor, owner, self.stream)
        loan.use(self.stream, writes=False)
        self._ordered[loan] = False
        return wrap(loan, address, dtype, tuple(shape), strides, writable)

    def new_result(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]
    ) -> DeviceArray:
        if self.stream.is_capturing():
            raise RuntimeError(
                f"{self.op}: a result cannot be allocated while a CUDA graph is being captured; "
                "make it beforehand, and pass it as out="
            )
        return self._allocate(shape, strides, dtype)

    def duplicate(self, name: str, array: AnyArray, dtype: DTypeLike | None = None) -> DeviceArray:
        """A copy on the GPU, in the same layout. One from the GPU may become float32 or int32."""
        wanted = array.dtype if dtype is None else np.dtype(dtype)
        copy = self._allocate(array.shape, strides_like(array, wanted.itemsize), wanted)
        self.copy(name, array, copy)
        return copy

    def _allocate(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]
    ) -> DeviceArray:
        block = memory.Allocation(self.stream, math.prod(shape) * dtype.itemsize)
        self._ordered[block] = True
        return wrap(block, block.address, dtype, shape, strides)


def call_for(op: str, data: object, stream: object, out: object = None) -> Call | None:
    """An operator runs where its data is. None stands for the CPU."""
    if stream is None and type(data) is np.ndarray:
        return None
    outputs = out if isinstance(out, tuple | list) else (out,)
    return _call(op, device_of(data), stream, data, *outputs)


def call_on(op: str, device: object, stream: object) -> Call | None:
    """From a name such as ``cpu``, ``cuda`` or ``cuda:1``, or from a ``torch.device``."""
    return _call(op, parse_device(op, device), stream)


def parse_device(op: str, device: object) -> int | None:
    if str(device) == "cpu":
        return None
    if match := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", str(device)):
        return streams.current_device() if match[1] is None else int(match[1])
    raise ValueError(f"{op}: device must be 'cpu', 'cuda' or such as 'cuda:1', not {device!r}")


def _call(op: str, device: int | None, stream: object, *tensors: object) -> Call | None:
    if device is not None:
        return Call(op, device, stream, *tensors)
    if stream is not None:
        raise ValueError(f"{op}: stream is given, but this call runs on the CPU")
    return None
