"""Reads an index of rows, and takes those rows from an array on any device."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import cuda
from .aliases import CpuOrGpuArray
from .cuda import Call, DeviceArray
from .inputs import existing, is_array

# Row numbers that are in range and not negative. An integer or a range can be had as a view.
Rows: TypeAlias = int | range | NDArray[np.int64]


def read_rows(op: str, index: object, shape: tuple[int, ...]) -> Rows:
    """Follows NumPy's rules for the first axis. An index on a GPU is copied to the CPU."""
    if not shape:
        raise IndexError(f"{op}: a tensor with no axes has no rows")
    count = shape[0]
    if isinstance(index, tuple):
        index = _first_of(op, index, len(shape))
    if index is Ellipsis:
        return range(count)
    if isinstance(index, slice):
        rows = range(count)[index]
        if len(rows) > 1:
            return rows
        return range(rows[0], rows[0] + 1) if rows else range(0)  # The step may be any size.
    if isinstance(index, int | np.integer) and not isinstance(index, bool):
        return _in_range(op, int(index), count)
    return _from_array(op, _on_host(op, index), count)


def take_rows(
    array: CpuOrGpuArray, rows: Rows, gpu: Call | None, *, writable: bool = True
) -> CpuOrGpuArray:
    """A view for an integer or a range, and a copy for an array."""
    if gpu is None:
        if isinstance(rows, range):
            taken = array[rows.start : None if rows.stop < 0 else rows.stop : rows.step]
        else:
            taken = array[rows, ...]
        if not writable:
            taken.flags.writeable = False
        return taken
    assert isinstance(array, DeviceArray)
    if isinstance(rows, range) and rows.step < 0:  # torch takes no negative strides.
        rows = np.asarray(rows)
    if isinstance(rows, np.ndarray):
        array = cuda.gathered(array, rows, gpu)
        rows = range(len(array))
    return cuda.viewed(array, rows, writable=writable)


def _first_of(op: str, indices: tuple[object, ...], rank: int) -> object:
    first, *others = indices or (Ellipsis,)
    whole = [each for each in others if isinstance(each, slice) and each == slice(None)]
    if len(whole) >= rank:
        raise IndexError(f"{op}: too many indices for a tensor of rank {rank}")
    if len(whole) + any(each is Ellipsis for each in others) < len(others):
        raise IndexError(
            f"{op}: only rows, the first axis, can be indexed; for other axes, dequantize() first"
        )
    return first


def _in_range(op: str, row: int, count: int) -> int:
    if not -count <= row < count:
        raise IndexError(f"{op}: index {row} is out of range for {count} rows")
    return row % count


def _on_host(op: str, index: object) -> NDArray[Any]:
    if not is_array(index):
        array = np.asarray(index)
        return array if array.size else array.astype(np.int64)  # NumPy makes floats of [].
    gpu = cuda.call_for(op, index, None)
    given = existing(op, "the index", index, gpu)
    if gpu is not None and isinstance(given, DeviceArray):
        return gpu.to_host("the index", given)
    return given


def _from_array(op: str, index: NDArray[Any], count: int) -> Rows:
    if index.dtype == np.bool_:
        if index.shape != (count,):
            raise IndexError(f"{op}: a mask must have shape [{count}], not {list(index.shape)}")
        return np.flatnonzero(index)
    if index.dtype.kind not in "iu":
        given = f"an array of {index.dtype.name}" if index.ndim else repr(index.item())
        raise IndexError(
            f"{op}: an index must be an integer, a slice, an array of integers or a mask, "
            f"not {given}"
        )
    if index.ndim == 0:
        return _in_range(op, int(index), count)
    if index.size:
        _in_range(op, int(index.min()), count)
        _in_range(op, int(index.max()), count)
    rows = index.astype(np.int64)
    rows[rows < 0] += count
    return rows
