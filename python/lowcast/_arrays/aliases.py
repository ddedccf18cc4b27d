"""The types of what operators take and return."""

from typing import Any, Protocol, TypeAlias

from numpy.typing import ArrayLike, NDArray


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...


Array: TypeAlias = NDArray[Any]
# A NumPy array, or a DeviceArray if the input was on a GPU, or the ``out`` that was given. Callers
# know which, so they are not made to tell them apart.
CpuOrGpuArray: TypeAlias = Array | Any
TensorLike: TypeAlias = ArrayLike | SupportsDLPack
