"""A matrix as a product takes it: its codes, their format, and the axis that they are packed on."""

from dataclasses import dataclass

import torch
from torch import Tensor

import lowcast.torch as ops

from .. import dtypes, rules
from ..dtypes import FLOAT4, FLOAT8, HIFLOAT8, INT4, INT8
from ..rules import FLOATS

INTEGERS = ("int8", "int4")
EIGHT_BIT_FLOATS = (*FLOAT8, *HIFLOAT8)
FOUR_BIT_FLOATS = tuple(FLOAT4.values())

_FORMATS = INT8 | INT4 | FLOAT8 | HIFLOAT8 | FLOAT4


def is_traced(tensor: Tensor) -> bool:
    """A trace needs only shapes. It has no values to read, and a loop would pin its sizes."""
    return bool(tensor.untyped_storage().device.type == "meta")


def is_transposed(tensor: Tensor) -> bool:
    """The device's test for a transposed view, which decides the packed axis."""
    rows, columns = tensor.shape[-2:]
    if tensor.stride(-2) == 1 and tensor.stride(-1) == rows:
        return bool(rows != 1 or columns != 1)
    return False


@dataclass(frozen=True)
class Operand:
    stored: Tensor
    """As ``lowcast.torch`` takes it, with 4-bit codes two to a byte along the last axis."""
    format: str
    transposed: bool
    """Whether the matrix is the transpose of ``stored``."""

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, rows, columns = self.stored.shape
        columns *= self._codes_in_a_byte
        return (*batch, columns, rows) if self.transposed else (*batch, rows, columns)

    @property
    def _codes_in_a_byte(self) -> int:
        return 2 if self.format in ("int4", *FOUR_BIT_FLOATS) else 1

    def expert(self, index: int) -> "Operand":
        return Operand(self.stored[index], self.format, self.transposed)

    def rows(self, span: slice) -> "Operand":
        return self._cut(span, is_last_axis=self.transposed)

    def columns(self, span: slice) -> "Operand":
        return self._cut(span, is_last_axis=not self.transposed)

    def _cut(self, span: slice, *, is_last_axis: bool) -> "Operand":
        if not is_last_axis:
            return Operand(self.stored[..., span, :], self.format, self.transposed)
        count = self._codes_in_a_byte
        if span.start % count or span.stop % count:
            raise ValueError(f"a group of {self.format} codes must start and end on a whole byte")
        stored = self.stored[..., span.start // count : span.stop // count]
        return Operand(stored, self.format, self.transposed)

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.format in FLOATS:
            return self._turned(self.stored.to(dtype))
        return self._turned(ops.decode(self.stored, self.format, dtype))

    def factors(self) -> Tensor:
        """What is multiplied: int8 for the integer formats, and float32 for the others."""
        if self.format == "int4":
            return self._turned(ops.cast(ops.decode(self.stored, "int4"), "int8"))
        return self._turned(self.stored) if self.format == "int8" else self.values()

    def scaled(self, scale: Tensor, block: tuple[int, int]) -> Tensor:
        """The float32 values, with an entry of ``scale`` for each block of the matrix."""
        scale = self._turned(scale.expand(*self.stored.shape[:-2], -1, -1))
        block = block[::-1] if self.transposed else block
        return self._turned(ops.dequantize(self.stored, self.format, scale, block=block))

    def _turned(self, matrix: Tensor) -> Tensor:
        return matrix.mT if self.transposed else matrix


def read(name: str, tensor: Tensor, code: int | None, *, is_quantized: bool = True) -> Operand:
    """``code`` is the argument ``NAME_dtype``. A quantized float32 tensor holds packed e2m1."""
    rules.rank(name, tensor, 2, 6)
    transposed = is_transposed(tensor)
    stored = tensor.mT if transposed else tensor
    words = {torch.int32: ("int4", INT4), torch.float32: ("float4_e2m1fn", FLOAT4)}
    if tensor.dtype in words and (is_quantized or tensor.dtype == torch.int32):
        format, names = words[tensor.dtype]
        if code is not None:
            held = {rules.dtype_name(tensor.dtype): format}
            held |= {key: value for key, value in names.items() if value == format}
            dtypes.format_of(f"{name}_dtype", code, held, f"for {rules.dtype_name(tensor.dtype)}")
        return Operand(dtypes.unpacked(stored), format, transposed)
    stored, held_dtype = dtypes.typed(f"{name}_dtype", stored, code)
    return Operand(stored, _FORMATS.get(held_dtype, held_dtype), transposed)
