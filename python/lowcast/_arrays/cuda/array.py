"""The array that operators return for inputs on a GPU."""

import math
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lowcast import _core
from lowcast._arrays import dlpack

from . import streams
from .memory import Memory
from .ordered_work import OrderedWork


class DeviceArray:
    """An array in a GPU's memory. It is for passing on, and has no arithmetic or indexing.

    lowcast's operators take it, and so do ``torch.from_dlpack`` and its like, without a copy.
    Each first makes its stream wait until the array is ready.
    """

    __slots__ = ("__weakref__", "_address", "_dtype", "_memory", "_shape", "_strides", "_writable")
    __module__ = "lowcast"

    _memory: Memory
    _address: int
    _dtype: np.dtype[Any]
    _shape: tuple[int, ...]
    _strides: tuple[int, ...]
    _writable: bool

    def __init__(self) -> None:
        raise TypeError("a DeviceArray is made by an operator whose input is on a GPU")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self._strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def device(self) -> str:
        """Such as ``cuda:0``."""
        return f"cuda:{self._memory.device}"

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def itemsize(self) -> int:
        return self._dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        """The same memory as another type of the same width, such as uint8 for FP8 codes."""
        other = np.dtype(dtype)
        if other.itemsize != self.itemsize or not other.isnative:
            raise ValueError(
                f"view: dtype must be as wide as {self._dtype} and in its byte order, not {other}"
            )
        return wrap(self._memory, self._address, other, self._shape, self._strides, self._writable)

    def numpy(self, *, stream: object = None) -> NDArray[Any]:
        """Waits until the array is ready, and copies it to the CPU."""
        return OrderedWork("numpy", self._memory.device, stream).to_host("the array", self)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._memory.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self._memory.device
        exporter = _core.exporter(self, device, dlpack.code_of(self._dtype))
        capsule = exporter.__dlpack__(max_version=max_version, dl_device=dl_device, copy=copy)
        if stream != -1:  # With -1, the consumer sees to the order itself.
            theirs = streams.of_consumer(device, stream)
            self._memory.wait_for_owner(theirs)
            self._memory.use(theirs, writes=True)
        return capsule

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("an array with no axes has no length")
        return self._shape[0]

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"this array is on {self.device}; copy it to the CPU with .numpy() first")

    def __bool__(self) -> NoReturn:
        self.__array__()

    def __reduce__(self) -> NoReturn:
        self.__array__()

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self._shape}, dtype={self._dtype}, device={self.device!r})"


def wrap(
    memory: Memory,
    address: int,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    writable: bool = True,
) -> DeviceArray:
    array = DeviceArray.__new__(DeviceArray)
    array._memory, array._address, array._writable = memory, address, writable
    array._dtype, array._shape, array._strides = dtype, shape, strides
    return array


def reshaped(array: DeviceArray, shape: tuple[int, ...]) -> DeviceArray:
    """With axes of extent 1 added or dropped, or with one element repeated. It is not a copy."""
    if shape == array.shape:
        return array
    long_axes = (
        step for extent, step in zip(array.shape, array.strides, strict=True) if extent != 1
    )
    strides = tuple(array.itemsize if extent == 1 else next(long_axes, 0) for extent in shape)
    writable = array._writable and math.prod(shape) == array.size
    return wrap(array._memory, array._address, array.dtype, shape, strides, writable)


def overlap(first: DeviceArray, second: DeviceArray) -> bool:
    """Judged by the range from each one's lowest address to its highest."""
    (start, end), (other_start, other_end) = _bounds(first), _bounds(second)
    return max(start, other_start) < min(end, other_end)


def _bounds(array: DeviceArray) -> tuple[int, int]:
    if array.size == 0:
        return 0, 0
    reaches = [(extent - 1) * step for extent, step in zip(array.shape, array.strides, strict=True)]
    return (
        array._address + sum(reach for reach in reaches if reach < 0),
        array._address + sum(reach for reach in reaches if reach > 0) + array.itemsize,
    )
