"""CUDA streams, in the forms that users give them and that other libraries keep current."""

import sys
from dataclasses import dataclass, field
from typing import Any

from lowcast import _core

# CUDA and DLPack agree on these two. CUDA also takes 0 for the first, which DLPack forbids.
LEGACY_DEFAULT = 1
_PER_THREAD_DEFAULT = 2


@dataclass(frozen=True, slots=True)
class Stream:
    device: int
    handle: int
    owner: object = field(default=None, compare=False)
    """What would destroy the stream if it were collected."""

    def is_capturing(self) -> bool:
        return _core.cuda_is_capturing(self)

    def wait_for(self, other: "Stream") -> None:
        # A wait across the edge of a graph capture is an error, or draws the stream into it.
        if other != self and other.is_capturing() == self.is_capturing():
            _core.cuda_wait(self, other)


def given(op: str, device: int, stream: Any) -> Stream:
    """From a handle, or from a stream of PyTorch, CuPy or cuda.core."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int:
        raise TypeError(f"{op}: stream must be a CUDA stream or its handle, not {stream!r}")
    if not 0 <= handle < 2**64:
        raise ValueError(f"{op}: stream must be a CUDA stream's handle, not {handle}")
    if handle == _PER_THREAD_DEFAULT:
        # Results are freed on their stream, by whichever thread drops them.
        raise ValueError(f"{op}: stream cannot be 2, the per-thread default stream")
    # CuPy's default stream belongs to no device, which it calls -1.
    streams_device = getattr(stream, "device_index", getattr(stream, "device_id", -1))
    if streams_device not in (device, -1):
        raise ValueError(
            f"{op}: stream is of cuda:{streams_device}, but this call runs on cuda:{device}"
        )
    return Stream(device, handle or LEGACY_DEFAULT, stream)


def current_for(op: str, device: int, tensor: object) -> Stream | None:
    """The current stream of the tensor's library, if that is PyTorch or CuPy."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(tensor, torch.Tensor):
        return given(op, device, torch.cuda.current_stream(device))
    if cupy is not None and isinstance(tensor, cupy.ndarray):
        return given(op, device, cupy.cuda.get_current_stream(device))
    return None


def current(op: str, device: int, *tensors: object) -> Stream:
    """That of the first tensor's library that has one, else of the library in use."""
    for tensor in tensors:
        if stream := current_for(op, device, tensor):
            return stream
    if torch := _torch_on_a_gpu():
        return given(op, device, torch.cuda.current_stream(device))
    if cupy := sys.modules.get("cupy"):
        return given(op, device, cupy.cuda.get_current_stream(device))
    return Stream(device, LEGACY_DEFAULT)


def current_device() -> int:
    """That of the library in use."""
    if torch := _torch_on_a_gpu():
        return int(torch.cuda.current_device())
    if cupy := sys.modules.get("cupy"):
        return int(cupy.cuda.runtime.getDevice())
    return 0


def of_consumer(device: int, handle: object) -> Stream:
    """The stream that was passed to ``__dlpack__``."""
    stream = given("__dlpack__", device, LEGACY_DEFAULT if handle is None else handle)
    # CuPy destroys a stream with its object, perhaps before the array that it imported there.
    if (cupy := sys.modules.get("cupy")) is not None:
        theirs = cupy.cuda.get_current_stream(device)
        if theirs.ptr == stream.handle:
            return Stream(device, stream.handle, theirs)
    return stream


def _torch_on_a_gpu() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None
