"""Choosing rows of an array on a GPU, with no kernel but the copy."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from .array import DeviceArray, wrap
from .call import Call


def viewed(array: DeviceArray, rows: int | range, *, writable: bool = True) -> DeviceArray:
    """The same memory. An integer drops the first axis."""
    if isinstance(rows, int):
        return _from_row(array, rows, (), (), writable)
    return _from_row(array, rows.start if rows else 0, (len(rows),), (rows.step,), writable)


def gathered(array: DeviceArray, rows: NDArray[np.int64], gpu: Call) -> DeviceArray:
    """A row-major copy, whose first axes are those of ``rows``."""
    shape = (*rows.shape, *array.shape[1:])
    result = gpu.new_result(shape, _dense_strides(shape, array.itemsize), array.dtype)
    flat_shape = (rows.size, *array.shape[1:])
    flat_strides = _dense_strides(flat_shape, array.itemsize)
    flat = wrap(result._memory, result._address, array.dtype, flat_shape, flat_strides)
    done = 0
    for first, count, step in _runs(rows.ravel().tolist()):
        source = _from_row(array, first, (count,), (step,), writable=False)
        gpu.copy("rows", source, viewed(flat, range(done, done + count)))
        done += count
    return result


def _from_row(
    array: DeviceArray, first: int, counts: tuple[int, ...], steps: tuple[int, ...], writable: bool
) -> DeviceArray:
    address = array._address + (first * array.strides[0] if array.size else 0)
    shape = (*counts, *array.shape[1:])
    strides = (*(step * array.strides[0] for step in steps), *array.strides[1:])
    return wrap(array._memory, address, array.dtype, shape, strides, writable and array._writable)


def _runs(rows: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The first row, the count and the step of each evenly spaced run. One copy moves a run."""
    start = 0
    while start < len(rows):
        stop = start + 1
        step = rows[stop] - rows[start] if stop < len(rows) else 1
        while stop < len(rows) and rows[stop] - rows[stop - 1] == step:
            stop += 1
        yield rows[start], stop - start, step
        start = stop


def _dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(extent, 1)
    return tuple(reversed(strides))
