"""Work on one stream of one GPU, kept in order with all else that uses its arrays."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowcast import _core
from lowcast._arrays import dlpack

from . import memory, streams

_status = functools.cache(_core.cuda_status)


class OrderedWork:
    """Its arrays are `DeviceArray`s, which use it in turn. The compiled module calls ``order``."""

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

    def order(self, name: str, array: Any, writes: bool) -> None:
        used = array._memory
        if used.device != self.stream.device:
            check_device(self.op, name, array, self)
        if used not in self._ordered:
            used.wait_for_owner(self.stream)
        if used not in self._ordered or (writes and not self._ordered[used]):
            used.use(self.stream, writes=writes)
            self._ordered[used] = writes

    def to_host(self, name: str, array: Any) -> NDArray[Any]:
        if self.stream.is_capturing():
            raise RuntimeError(
                f"{self.op}: cannot copy {name} to the CPU while a CUDA graph is being captured"
            )
        copy: NDArray[Any] = np.ndarray(
            array.shape, array.dtype, strides=strides_like(array, array.itemsize)
        )
        self.copy(name, array, copy)
        memory.release_postponed()
        return copy

    def copy(self, name: str, source: Any, target: Any) -> None:
        if source.dtype == target.dtype and source.itemsize == 1:
            # The core knows FP8 codes as bytes.
            source, target = source.view(np.uint8), target.view(np.uint8)
        _core.cuda_copy(self.op, name, source, target, self)


def device_of(tensor: Any) -> int | None:
    """The number of the GPU that it is on, if any."""
    try:
        kind, number = tensor.__dlpack_device__()
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return None  # Reading it will say what is wrong.
    return int(number) if kind in dlpack.CUDA_DEVICES else None


def check_device(op: str, name: str, tensor: object, gpu: OrderedWork | None) -> None:
    def shown(device: int | None) -> str:
        return "the CPU" if device is None else f"cuda:{device}"

    actual = device_of(tensor)
    expected = None if gpu is None else gpu.stream.device
    if actual != expected:
        raise ValueError(
            f"{op}: {name} is on {shown(actual)}, but this call runs on {shown(expected)}"
        )


def strides_like(array: Any, itemsize: int) -> tuple[int, ...]:
    """With no gaps, and with the axes in the order that they have in the array's memory."""
    axes = list(range(array.ndim))
    if 0 not in array.strides:
        axes.sort(key=lambda axis: -abs(array.strides[axis]))
    strides = [0] * array.ndim
    for axis in reversed(axes):
        strides[axis] = itemsize
        itemsize *= max(array.shape[axis], 1)
    return tuple(strides)
