"""A checkpoint's tensors, and parts and stacks of them, read a few rows at a time.

Whatever its rank, a tensor is read as a matrix whose rows run along its last axis.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lowcast
from lowcast._files.safetensors import DTYPES, Tensor

Array = NDArray[Any]
DType = np.dtype[Any]

FLOAT32 = DTYPES["F32"]
MODEL_DTYPES = {dtype.name: dtype for dtype in (DTYPES["BF16"], DTYPES["F16"], FLOAT32)}
FLOAT_DTYPES = (*MODEL_DTYPES.values(), DTYPES["F64"])

# The widest matrix that is read by rows. It bounds the memory that a block of rows takes.
MAX_COLUMNS = 1 << 17
# A piece stays in the cache between being read, quantized, measured and written.
_PIECE_ELEMENTS = 1 << 20
# Each piece of a transposed matrix takes a pass over all of it, so those are larger.
_TRANSPOSED_PIECE_ELEMENTS = 1 << 23
_TRANSPOSED_BAND_ELEMENTS = 1 << 18


class StreamedTensor(ABC):
    __slots__ = ("dtype", "name", "origin", "shape", "stored_bytes")

    def __init__(
        self, name: str, shape: tuple[int, ...], dtype: DType, origin: Tensor, stored_bytes: int
    ) -> None:
        self.name = name
        self.shape = shape
        self.dtype = dtype  # One that holds the values exactly.
        self.origin = origin  # The tensor in the source, or the first of several.
        self.stored_bytes = stored_bytes

    @property
    def path(self) -> Path:
        return self.origin.path

    @property
    def is_decoded(self) -> bool:
        return self.origin.dtype not in FLOAT_DTYPES and self.dtype in FLOAT_DTYPES

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // max(self.columns, 1)

    @property
    def piece_elements(self) -> int:
        """About how many to read at once."""
        return _PIECE_ELEMENTS

    @abstractmethod
    def read(self, start: int, stop: int, dtype: DType) -> Array:
        """Rows `start:stop`, rounded once to `dtype`."""

    def refusal(self, fault: str) -> ValueError:
        return ValueError(f"{self.path}: tensor {self.origin.name!r} {fault}")


class PlainTensor(StreamedTensor):
    """A tensor as it lies in its file."""

    __slots__ = ()

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.name, tensor.shape, tensor.dtype, tensor, tensor.nbytes)

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape and self.shape[-1] <= MAX_COLUMNS else 1

    def read(self, start: int, stop: int, dtype: DType) -> Array:
        flat = self.origin.read_elements(start * self.columns, stop * self.columns)
        with np.errstate(over="ignore"):  # Infinities are found and reported later.
            return flat.reshape(stop - start, self.columns).astype(dtype, copy=False)


class ChangedTensor(PlainTensor):
    """A tensor of the source whose values are now those in another file."""

    __slots__ = ("_values",)

    def __init__(self, original: StreamedTensor, values: Tensor) -> None:
        super().__init__(original.origin)
        self._values = PlainTensor(values)

    def read(self, start: int, stop: int, dtype: DType) -> Array:
        return self._values.read(start, stop, dtype)


class SubByteTensor(StreamedTensor):
    """A tensor whose elements are smaller than a byte. It can only be copied, a byte to a row."""

    __slots__ = ()

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.name, tensor.shape, tensor.dtype, tensor, tensor.nbytes)

    @property
    def columns(self) -> int:
        return 1

    @property
    def rows(self) -> int:
        return self.stored_bytes

    def read(self, start: int, stop: int, dtype: DType) -> Array:
        return self.origin.as_bytes().read_elements(start, stop).reshape(-1, 1)


class DecodedTensor(StreamedTensor):
    """A quantized matrix, or a stack of them, with a scale for each block.

    Args:
        adjust: Turns the rows of scales at the given positions into what multiplies the codes, and
            checks whatever the headers could not tell.
        unpack: Turns rows as they are stored into the codes of a `QuantizedTensor`.
    """

    __slots__ = ("_adjust", "_block", "_format", "_scale", "_unpack")

    def __init__(
        self,
        name: str,
        parts: Sequence[Tensor],
        format: str,
        block: tuple[int, int] | None = None,
        adjust: Callable[[Array, slice], Array] | None = None,
        unpack: Callable[[Array], Array] | None = None,
    ) -> None:
        codes, scale = parts[:2]
        if len(codes.shape) < 2 or 0 in codes.shape:
            raise ValueError(f"{codes.path}: tensor {codes.name!r} is quantized but not a matrix")
        *stack, rows, width = codes.shape
        columns = width * codes.dtype.itemsize * 8 // lowcast.format_info(format).bits
        if columns > MAX_COLUMNS:
            raise ValueError(
                f"{codes.path}: tensor {codes.name!r} has over {MAX_COLUMNS:,} columns"
            )
        super().__init__(
            name, (*stack, rows, columns), FLOAT32, codes, sum(part.nbytes for part in parts)
        )
        self._scale = scale
        self._format = format
        self._adjust = adjust
        self._unpack = unpack
        self._block = self._checked_block(block)

    def _checked_block(self, block: tuple[int, int] | None) -> tuple[int, int]:
        *stack, rows, columns = self.shape
        shape = self._scale.shape
        if (not stack and math.prod(shape) == 1) or shape in ((*stack,), (*stack, 1, 1)):
            return rows, columns
        if shape == (*stack, rows):
            return 1, columns
        if block and shape == (*stack, -(-rows // block[0]), -(-columns // block[1])):
            return block
        if shape[:-1] == (*stack, rows) and shape[-1] and columns % shape[-1] == 0:
            return 1, columns // shape[-1]
        blocks = f" in blocks of {block[0]}x{block[1]}" if block else ""
        raise ValueError(
            f"{self._scale.path}: tensor {self._scale.name!r} of {list(shape)} cannot be the "
            f"scales of {list(self.shape)}{blocks}"
        )

    def read(self, start: int, stop: int, dtype: DType) -> Array:
        width = self.origin.shape[-1]
        codes = self.origin.read_elements(start * width, stop * width).reshape(-1, width)
        if width != self.columns:  # Several codes share an element.
            codes = codes.view(np.uint8)
        if self._unpack:
            codes = self._unpack(codes)
        scale = self._scale_of_each_row(start, stop)
        if not (scale.min() >= 0 and scale.max() < np.inf):
            raise ValueError(
                f"{self._scale.path}: tensor {self._scale.name!r} is negative, NaN or Inf"
            )
        quantized = lowcast.QuantizedTensor(codes, self._format, scale, block=(1, self._block[1]))
        return quantized.dequantize(dtype)

    def _scale_of_each_row(self, start: int, stop: int) -> Array:
        (height, width), rows = self._block, self.shape[-2]
        across = -(-self.columns // width)
        matrix, row = np.divmod(np.arange(start, stop), rows)
        bands = matrix * -(-rows // height) + row // height
        first, last = int(bands[0]), int(bands[-1]) + 1
        scale = self._scale.read_elements(first * across, last * across).reshape(-1, across)
        if scale.dtype == np.uint8:
            scale = scale.view(DTYPES["F8_E8M0"])
        if self._adjust:
            scale = self._adjust(scale, slice(first, last))
        of_each_row: Array = scale.astype(FLOAT32)[bands - first]
        return of_each_row


class PartOfStack(StreamedTensor):
    """Some rows or some columns of one matrix in a stack. Columns become rows."""

    __slots__ = ("_first_row", "_picked", "_stack", "_transposed")

    def __init__(
        self, name: str, stack: StreamedTensor, index: int, picked: range, *, transposed: bool
    ) -> None:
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
        return _TRANSPOSED_PIECE_ELEMENTS if self._transposed else _PIECE_ELEMENTS

    def read(self, start: int, stop: int, dtype: DType) -> Array:
        picked = self._picked[start:stop]
        if not self._transposed:
            first, last = self._first_row + picked[0], self._first_row + picked[-1]
            return self._stack.read(first, last + 1, dtype)[:: picked.step]
        result = np.empty((len(picked), self.columns), dtype)
        bits = f"u{dtype.itemsize}"  # NumPy moves its own types faster than bfloat16.
        step = max(_TRANSPOSED_BAND_ELEMENTS // self._stack.columns, 16)
        for row in range(0, self.columns, step):
            end = min(row + step, self.columns)
            band = self._stack.read(self._first_row + row, self._first_row + end, dtype).view(bits)
            result.view(bits)[:, row:end] = band[:, picked.start : picked.stop : picked.step].T
        return result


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
        height = self._parts[0][0].rows
        bands = []
        while start < stop:
            index, row = divmod(start, height)
            count = min(stop - start, height - row)
            if self._axis == 0:
                matrix, part = divmod(index, len(self._parts[0]))
                band = self._parts[matrix][part].read(row, row + count, dtype)
            else:
                sides = [part.read(row, row + count, dtype) for part in self._parts[index]]
                band = np.stack(sides, axis=2 if self._interleaved else 1).reshape(count, -1)
            bands.append(band)
            start += count
        return np.concatenate(bands)
