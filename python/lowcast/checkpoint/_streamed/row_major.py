"""The usual layout of a quantized matrix: rows of codes, and a scale for each block."""

import math
from collections.abc import Callable, Sequence

import numpy as np

import lowcast
from lowcast._files.safetensors import DTYPES, Tensor
from lowcast.checkpoint._streamed.decoded import (
    NO_EXTRAS,
    DecodedTensor,
    Extras,
    check_matrix,
    fault_in,
)
from lowcast.checkpoint._streamed.tensors import FLOAT32, Array, Coding, DType


class RowMajorTensor(DecodedTensor):
    """A matrix, or a stack of them, whose rows of codes lie one after the other.

    Args:
        block: That of the settings. Scales for the matrix, its rows or groups are told by shape.
        adjust: Turns the rows of scales at the given positions into what multiplies the codes, and
            checks whatever the headers could not tell.
        unpack: Turns rows as they are stored into the codes of a `QuantizedTensor`.
        columns: How many a row has, where it is not simply as many codes as its bytes hold.
    """

    __slots__ = ("_adjust", "_unpack")

    def __init__(
        self,
        name: str,
        parts: Sequence[Tensor],
        format: str,
        block: tuple[int, int] | None = None,
        adjust: Callable[[Array, slice], Array] | None = None,
        unpack: Callable[[Array], Array] | None = None,
        *,
        columns: int | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> None:
        codes, scale = parts[:2]
        check_matrix(codes)
        row_bits = codes.shape[-1] * codes.dtype.itemsize * 8
        shape = (*codes.shape[:-1], columns or row_bits // lowcast.format_info(format).bits)
        scale_dtype = FLOAT32 if adjust else _scale_dtype(scale)
        if scale_dtype.kind in "biuc":
            raise fault_in(scale, f"must be floats, but is {scale.dtype.name}")
        coding = Coding(format, _checked_block(shape, scale, block), scale_dtype)
        super().__init__(name, shape, parts, coding, extras)
        self._adjust = adjust
        self._unpack = unpack

    def _codes(self, start: int, stop: int) -> Array:
        width = self.origin.shape[-1]
        codes = self.origin.read_elements(start * width, stop * width).reshape(-1, width)
        if width != self.columns:  # Several codes share an element.
            codes = codes.view(np.uint8)
        return self._unpack(codes) if self._unpack else codes

    def _scales(self, start: int, stop: int) -> Array:
        scale, positions, of_each_row = self._read_blocks(self._scale, start, stop)
        scale = scale.view(_scale_dtype(self._scale))
        result: Array = (self._adjust(scale, positions) if self._adjust else scale)[of_each_row]
        return result

    def _read_blocks(self, part: Tensor, start: int, stop: int) -> tuple[Array, slice, Array]:
        """Of a part with a value for each block: its rows, their positions, and each row's own."""
        (height, width), rows = self.coding.block, self.shape[-2]
        across = -(-self.columns // width)
        matrix, row = np.divmod(np.arange(start, stop), rows)
        if math.prod(part.shape) == 1:  # It serves a whole stack.
            matrix[:] = 0
        bands = matrix * -(-rows // height) + row // height
        first, last = int(bands[0]), int(bands[-1]) + 1
        values = part.read_elements(first * across, last * across).reshape(-1, across)
        return values, slice(first, last), bands - first


def _scale_dtype(scale: Tensor) -> DType:
    return DTYPES["F8_E8M0"] if scale.dtype == np.uint8 else scale.dtype


def _checked_block(
    values: tuple[int, ...], scale: Tensor, block: tuple[int, int] | None
) -> tuple[int, int]:
    *stack, rows, columns = values
    shape = scale.shape
    if math.prod(shape) == 1 or shape in ((*stack,), (*stack, 1, 1)):
        return rows, columns
    if shape == (*stack, rows):
        return 1, columns
    if block and shape == (*stack, -(-rows // block[0]), -(-columns // block[1])):
        return block
    if stack and shape == (*stack, 1, columns):  # Experts that are stored as [in, out].
        return rows, 1
    if shape[:-1] == (*stack, rows) and shape[-1] and columns % shape[-1] == 0:
        return 1, columns // shape[-1]
    blocks = f" in blocks of {block[0]}x{block[1]}" if block else ""
    raise fault_in(scale, f"of {list(shape)} cannot be the scales of {list(values)}{blocks}")
