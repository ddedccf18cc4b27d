"""One call of an operator on a GPU."""

import functools
import math
import re
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lowcast import _core
from lowcast._arrays import dlpack

from . import memory, streams
from .array import DeviceArray, wrap

AnyArray: TypeAlias = NDArray[Any] | DeviceArray

_status = functools.cache(_core.cuda_status)


class Call:
    """A call's device and stream. The compiled module uses ``order`` and ``new_result``."""

    def __init__(self, op: str, device: int, stream: object, *tensors: object) -> None:
        _, names, reason = _status()
        if not names:
            raise RuntimeError(f"{op}: cannot run on cuda:{device}: {reason}")
        if not 0 <= device < len(names):
            raise ValueError(f"{op}: there is no cuda:{device}; the last is cuda:{len(names) - 1}")
        self.op = op
        if stream is None:
            self.stream = streams.current(op, device, *tensors)
        else:
            self.stream = streams.given(op, device, stream)
        # Whether each is written. Holding them keeps temporaries until their last use is queued.
        self._ordered: dict[memory.Memory, bool] = {}
        memory.release_postponed()

    def order(self, name: str, array: DeviceArray, writes: bool) -> None:
        used = array._memory
        if used.device != self.stream.device:
            check_device(self.op, name, array, self)
        if used not in self._ordered:
            used.wait_for_owner(self.stream)
        if used not in self._ordered or (writes and not self._ordered[used]):
            used.use(self.stream, writes=writes)
            self._ordered[used] = writes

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
        copy = self._allocate(array.shape, _strides_like(array, wanted.itemsize), wanted)
        self.copy(name, array, copy)
        return copy

    def to_host(self, name: str, array: DeviceArray) -> NDArray[Any]:
        if self.stream.is_capturing():
            raise RuntimeError(
                f"{self.op}: cannot copy {name} to the CPU while a CUDA graph is being captured"
            )
        copy: NDArray[Any] = np.ndarray(
            array.shape, array.dtype, strides=_strides_like(array, array.itemsize)
        )
        self.copy(name, array, copy)
        memory.release_postponed()
        return copy

    def copy(self, name: str, source: AnyArray, target: AnyArray) -> None:
        if source.dtype == target.dtype and source.itemsize == 1:
            # The core knows FP8 codes as bytes.
            source, target = source.view(np.uint8), target.view(np.uint8)
        _core.cuda_copy(self.op, name, source, target, self)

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


def device_of(tensor: Any) -> int | None:
    """The number of the GPU that it is on, if any."""
    try:
        kind, number = tensor.__dlpack_device__()
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return None  # Reading it will say what is wrong.
    return int(number) if kind in dlpack.CUDA_DEVICES else None


def check_device(op: str, name: str, tensor: object, gpu: Call | None) -> None:
    def shown(device: int | None) -> str:
        return "the CPU" if device is None else f"cuda:{device}"

    actual = device_of(tensor)
    expected = None if gpu is None else gpu.stream.device
    if actual != expected:
        raise ValueError(
            f"{op}: {name} is on {shown(actual)}, but this call runs on {shown(expected)}"
        )


def _call(op: str, device: int | None, stream: object, *tensors: object) -> Call | None:
    if device is not None:
        return Call(op, device, stream, *tensors)
    if stream is not None:
        raise ValueError(f"{op}: stream is given, but this call runs on the CPU")
    return None


def _strides_like(array: AnyArray, itemsize: int) -> tuple[int, ...]:
    """With no gaps, and with the axes in the order that they have in the array's memory."""
    axes = list(range(array.ndim))
    if 0 not in array.strides:
        axes.sort(key=lambda axis: -abs(array.strides[axis]))
    strides = [0] * array.ndim
    for axis in reversed(axes):
        strides[axis] = itemsize
        itemsize *= max(array.shape[axis], 1)
    return tuple(strides)
