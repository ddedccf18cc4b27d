"""Parts of the tensors that hold several experts, and such tensors made from parts."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

import lowcast
from lowcast.checkpoint._streamed.tensors import FLOAT32, Array, Coding, DType, StreamedTensor

# Each piece of a transposed matrix takes a pass over all of it, so those are larger.
_TRANSPOSED_PIECE_ELEMENTS = 1 << 23
_TRANSPOSED_BAND_ELEMENTS = 1 << 18


class PartOfStack(StreamedTensor):
    """Some rows or some columns of one matrix in a stack. Columns become rows."""

    __slots__ = ("_first_row", "_picked", "_stack", "_transposed")

    def __init__(
        self, name: str, stack: StreamedTensor, index: int, picked: range, *, transposed: bool
    ) -> None:
        if isinstance(stack, TransposedStack):
            stack, transposed = stack.stored, not transposed
        height, width = stack.shape[-2:]
        shape = (len(picked), height if transposed else width)
        share = stack.stored_bytes * math.prod(shape) // math.prod(stack.shape)
        super().__init__(name, shape, stack.dtype, stack.origin, share)
        self._stack = stack
        self._first_row = index * height
        self._picked = picked
        self._transposed = transposed

    @property
    def piece_elements(self) -> int:
        return _TRANSPOSED_PIECE_ELEMENTS if self._transposed else self._stack.piece_elements

    def read(self, start: int, stop: int, dtype: DType) -> Array:
        picked = self._picked[start:stop]
        if not self._transposed:
            return self._stack.read(*self._span(picked), dtype)[:: picked.step]
        result = np.empty((len(picked), self.columns), dtype)
        bits = f"u{dtype.itemsize}"  # NumPy moves its own types faster than bfloat16.
        for band in self._bands():
            values = self._stack.read(*self._span(band), dtype)
            result.view(bits)[:, _slice(band)] = values.view(bits)[:, _slice(picked)].T
        return result

    @property
    def coding(self) -> Coding | None:
        coding, picked = self._stack.coding, self._picked
        if coding is None:
            return None
        height, width = coding.block
        if self._transposed:
            is_plain = coding == Coding(coding.format, coding.block, coding.scale_dtype)
            if not (is_plain and coding.format.startswith("float8")):
                return None
            height, width = width, height
        if picked[0] // height == picked[-1] // height:
            height = self.rows
        elif picked.step != 1 or picked.start % height:
            height = 1
        return coding._replace(block=(height, width))

    def read_codes(self, start: int, stop: int) -> lowcast.QuantizedTensor:
        picked, coding = self._picked[start:stop], self._stack.coding
        if not self._transposed or coding is None:
            return self._stack.read_codes(*self._span(picked))[:: picked.step]
        height, width = coding.block
        codes = np.empty((len(picked), self.columns), np.uint8)
        scale = np.empty((len(picked), -(-self.columns // height)), FLOAT32)
        for band in self._bands():
            part = self._stack.read_codes(*self._span(band))
            codes[:, _slice(band)] = part.codes.view(np.uint8)[:, _slice(picked)].T
            blocks = np.arange(-(-band.start // height), -(-band.stop // height))
            first_rows = part.scale[blocks * height - band.start]
            scale[:, blocks] = first_rows[:, np.array(picked) // width].T
        typed = codes.view(part.codes.dtype)
        return lowcast.QuantizedTensor(typed, coding.format, scale, block=(1, height))

    def column_order(self) -> Array | None:
        return self._stack.column_order()

    def smooth_scales(self) -> Array | None:
        return self._stack.smooth_scales()

    def global_scale(self) -> float | None:
        return self._stack.global_scale()

    def needs_zero_points(self) -> bool:
        return self._stack.needs_zero_points()

    def _span(self, rows: range) -> tuple[int, int]:
        """The stack's rows, from the first of these in the matrix to the last."""
        return self._first_row + rows[0], self._first_row + rows[-1] + 1

    def _bands(self) -> Iterator[range]:
        """The rows of a matrix that is to be transposed, as many as stay in the cache."""
        step = max(_TRANSPOSED_BAND_ELEMENTS // self._stack.columns, 16)
        return (range(self.columns)[row : row + step] for row in range(0, self.columns, step))


class TransposedStack(StreamedTensor):
    """A stack that is stored the other way round from the float model's.

    A transposed `PartOfStack` of it reads plain rows of what is stored, and so has their codes.
    """

    __slots__ = ("stored",)

    def __init__(self, name: str, stored: StreamedTensor) -> None:
        *stack, rows, columns = stored.shape
        shape = (*stack, columns, rows)
        super().__init__(name, shape, stored.dtype, stored.origin, stored.stored_bytes)
        self.stored = stored

    @property
    def piece_elements(self) -> int:
        return _TRANSPOSED_PIECE_ELEMENTS

    def read(self, start: int, stop: int, dtype: DType) -> Array:
        height = self.shape[-2]
        bands = [
            PartOfStack(self.name, self, index, rows, transposed=False).read(0, len(rows), dtype)
            for index, rows in by_matrix(start, stop, height)
        ]
        return np.concatenate(bands)


class PartOfRow(StreamedTensor):
    """Some elements of one row of a matrix: an expert's bias."""

    __slots__ = ("_index", "_matrix", "_picked")

    def __init__(self, name: str, matrix: StreamedTensor, index: int, picked: range) -> None:
        share = len(picked) * matrix.dtype.itemsize
        super().__init__(name, (len(picked),), matrix.dtype, matrix.origin, share)
        self._matrix = matrix
        self._index = index
        self._picked = picked

    def read(self, start: int, stop: int, dtype: DType) -> Array:
        return self._matrix.read(self._index, self._index + 1, dtype)[start:stop, self._picked]


class JoinedStack(StreamedTensor):
    """A stack, of which each matrix is one or more parts side by side.

    Args:
        axis: 0 puts the parts one below the other.
        interleaved: The parts' columns alternate.
    """

    __slots__ = ("_axis", "_interleaved", "_parts")

    def __init__(
        self, name: str, parts: Sequence[Sequence[StreamedTensor]], axis: int, *, interleaved: bool
    ) -> None:
        first = parts[0][0]
        shape = list(first.shape)
        shape[axis] *= len(parts[0])
        size = sum(part.stored_bytes for matrix in parts for part in matrix)
        super().__init__(name, (len(parts), *shape), first.dtype, first.origin, size)
        self._parts = parts
        self._axis = axis
        self._interleaved = interleaved

    @property
    def piece_elements(self) -> int:
        return self._parts[0][0].piece_elements

    def read(self, start: int, stop: int, dtype: DType) -> Array:
        bands = []
        for index, rows in by_matrix(start, stop, self._parts[0][0].rows):
            if self._axis == 0:
                matrix, part = divmod(index, len(self._parts[0]))
                band = self._parts[matrix][part].read(rows.start, rows.stop, dtype)
            else:
                sides = [part.read(rows.start, rows.stop, dtype) for part in self._parts[index]]
                band = np.stack(sides, axis=2 if self._interleaved else 1).reshape(len(rows), -1)
            bands.append(band)
        return np.concatenate(bands)


def by_matrix(start: int, stop: int, height: int) -> Iterator[tuple[int, range]]:
    """Rows of a stack, as the number of each matrix and the rows within it."""
    for index in range(start // height, -(-stop // height)):
        yield index, range(max(start - index * height, 0), min(stop - index * height, height))


def _slice(picked: range) -> slice:
    return slice(picked.start, picked.stop, picked.step)
