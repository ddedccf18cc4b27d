"""Quantized matrices that are stored as [in, out], so that a row of values is a stored column."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowcast._files.safetensors import Tensor
from lowcast.checkpoint._streamed import bits
from lowcast.checkpoint._streamed.decoded import DecodedTensor, Extras, fault_in
from lowcast.checkpoint._streamed.stacks import by_matrix
from lowcast.checkpoint._streamed.tensors import Array, Coding

# A piece takes a read from each stored row, so it is larger than usual.
_PIECE_ELEMENTS = 1 << 22
# Reading past fewer bytes than this takes less time than another call.
_LEAST_GAP = 1 << 13
_BAND_BYTES = 1 << 20
_TRANSPOSED_ROWS = 32
# The element in each half of an AWQ word's four bytes.
_AWQ_LOW, _AWQ_HIGH = [0, 4, 1, 5], [2, 6, 3, 7]


def read_columns(tensor: Tensor, start: int, stop: int, matrix: int = 0) -> Array:
    """`tensor[matrix, :, start:stop]`, in a time that does not grow with the other columns."""
    (height, width), size = tensor.shape[-2:], tensor.dtype.itemsize
    result, first = np.empty((height, stop - start), tensor.dtype), matrix * height * width
    if (width - (stop - start)) * size < _LEAST_GAP:
        step = max(_BAND_BYTES // (width * size), 1)
        for row in range(0, height, step):
            end = min(row + step, height)
            band = tensor.read_elements(first + row * width, first + end * width)
            result[row:end] = band.reshape(-1, width)[:, start:stop]
        return result
    offset = tensor.offset + (first + start) * size
    with tensor.opened() as read_into:
        for row, target in enumerate(result.view(np.uint8)):
            if read_into(target.data, offset + row * width * size) != len(target):
                raise tensor.cut_off()
    return result


def _as_rows(tensor: Tensor, start: int, stop: int) -> Array:
    """Columns of a matrix, or of a stack's matrices in turn."""
    spans = by_matrix(start, stop, tensor.shape[-1])
    bands = [_transposed(read_columns(tensor, x.start, x.stop, index)) for index, x in spans]
    return bands[0] if len(bands) == 1 else np.concatenate(bands)


def _transposed(matrix: Array) -> Array:
    """A few rows at a time, so that they stay in the cache."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for row in range(0, len(matrix), _TRANSPOSED_ROWS):
        result[:, row : row + _TRANSPOSED_ROWS] = matrix[row : row + _TRANSPOSED_ROWS].T
    return result


class ColumnMajorTensor(DecodedTensor):
    """Its codes and its scales are the transposes of a `QuantizedTensor`'s."""

    __slots__ = ()

    @property
    def piece_elements(self) -> int:
        return _PIECE_ELEMENTS

    def _codes(self, start: int, stop: int) -> Array:
        return _as_rows(self.origin, start, stop)

    def _scales(self, start: int, stop: int) -> Array:
        return _as_rows(self._scale, start, stop)


class Integers(NamedTuple):
    """What the settings of GPTQ or AWQ say of a layer."""

    bits: int
    # None stands for a whole row.
    group_size: int | None
    symmetric: bool
    is_reordered: bool = False


class _UnsignedTensor(ColumnMajorTensor):
    """Unsigned codes, and zero points that are packed along the outputs.

    Args:
        parts: The codes, the scales, the zero points and any others.
    """

    __slots__ = ("_bits", "_zeros")

    def __init__(
        self, name: str, columns: int, parts: Sequence[Tensor], stated: Integers, extras: Extras
    ) -> None:
        _, scale, self._zeros = parts[:3]
        self._bits = stated.bits
        coding = Coding(
            bits.holding_format(stated.bits, columns),
            (1, min(stated.group_size or columns, columns)),
            scale.dtype,
            has_zero_points=not stated.symmetric,
            is_reordered=stated.is_reordered and scale.shape[0] > 1,
        )
        super().__init__(name, (scale.shape[1], columns), parts, coding, extras)

    def _zero_fields(self, words: Array) -> Array:
        """From whole words of each group's zero points, one unsigned byte for each output."""
        return bits.unpack(words, self._bits)

    def _zero_points(self, start: int, stop: int) -> Array | None:
        word_bits = 8 * self._zeros.dtype.itemsize
        # Runs of this many outputs begin with a word, whatever their width.
        first, last = start // word_bits * self._bits, -(-stop // word_bits) * self._bits
        words = read_columns(self._zeros, first, min(last, self._zeros.shape[1]))
        fields = self._zero_fields(words)[:, start % word_bits :][:, : stop - start]
        zero_points = np.ascontiguousarray(bits.centered(fields, self._bits).T)
        if self.coding.has_zero_points:
            return zero_points
        if zero_points.any():
            raise fault_in(
                self._zeros,
                "has zero points off the middle, though the settings say that it is symmetric; "
                "that setting is wrong, or the one that names the format's version",
            )
        return None


class GptqTensor(_UnsignedTensor):
    """Its codes are packed along the inputs. This is the second version of the format."""

    __slots__ = ()

    def _codes(self, start: int, stop: int) -> Array:
        return bits.offset_codes(super()._codes(start, stop), self._bits, self.columns)


class GptqLessOne(GptqTensor):
    """The first version, which stores each zero point less one. A 0 wraps round."""

    __slots__ = ()

    def _zero_fields(self, words: Array) -> Array:
        return (super()._zero_fields(words) + np.uint8(1)) & np.uint8((1 << self._bits) - 1)


class GptqWordsLessOne(GptqLessOne):
    """GPTQModel takes the ones from whole words, so that a 0 also borrows from its neighbour."""

    __slots__ = ()

    def _zero_fields(self, words: Array) -> Array:
        if 8 % self._bits:  # Its fields of three bits wrap each on its own.
            return super()._zero_fields(words)
        unsigned = words.view(f"u{words.itemsize}")
        ones = int(np.iinfo(unsigned.dtype).max) // ((1 << self._bits) - 1)
        return bits.unpack(unsigned + unsigned.dtype.type(ones), self._bits)


class AwqTensor(_UnsignedTensor):
    """Its 4-bit codes are packed along the outputs too, the even ones first in each word."""

    __slots__ = ()

    @property
    def piece_elements(self) -> int:
        return 2 * _PIECE_ELEMENTS  # It has eight times GPTQ's stored rows.

    def _zero_fields(self, words: Array) -> Array:
        stored = super()._zero_fields(words).reshape(len(words), -1, 2, 4)
        return stored.transpose(0, 1, 3, 2).reshape(len(words), -1)

    def _codes(self, start: int, stop: int) -> Array:
        words = read_columns(self.origin, start // 8, -(-stop // 8)).view(np.uint32)
        # Each step moves eight codes at once. The bytes are sorted only at the end.
        even, odd = words[0::2], words[1::2]
        low, signs, four = np.uint32(0x0F0F0F0F), np.uint32(0x88888888), np.uint32(4)
        halves = (even & low | odd << four & ~low, even >> four & low | odd & ~low)
        codes = np.empty((words.shape[1], 8, len(even)), np.uint8)
        for places, half in zip((_AWQ_LOW, _AWQ_HIGH), halves, strict=True):
            pairs = _transposed(half) ^ signs
            for byte, place in enumerate(places):
                codes[:, place] = pairs >> np.uint32(8 * byte)
        return codes.reshape(-1, len(even))[start % 8 :][: stop - start]
