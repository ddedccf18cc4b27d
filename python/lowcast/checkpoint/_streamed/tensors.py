"""What every streamed tensor offers, and the kinds that need no decoding."""

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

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


class Coding(NamedTuple):
    """How a quantized tensor's values are stored, as far as the files' headers tell."""

    # That of the `QuantizedTensor` that holds its codes. They may be narrower: int4 holds 3 bits.
    format: str
    # The rows and columns of one matrix that share a scale.
    block: tuple[int, int]
    # A type that holds the blocks' scales exactly.
    scale_dtype: DType
    # Negative scales bring zero points too, which only `needs_zero_points` can tell.
    has_zero_points: bool = False
    has_global_scale: bool = False
    # The settings say that a group's columns lie apart. Only `column_order` knows for certain.
    is_reordered: bool = False
    is_smoothed: bool = False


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

    @property
    def coding(self) -> Coding | None:
        """None unless `read_codes` can give the source's own codes."""
        return None

    def read_codes(self, start: int, stop: int) -> lowcast.QuantizedTensor:
        """Rows `start:stop` as the source has them, with scales for each row.

        Its columns are in the order of `column_order`.
        """
        raise TypeError(f"tensor {self.name!r} has no codes")

    def column_order(self) -> Array | None:
        """For each column of the codes, its place among the values. None if they are in order."""
        return None

    def is_reordered(self) -> bool:
        return self.column_order() is not None

    def smooth_scales(self) -> Array | None:
        """What multiplies each column of the input. `read` folds it in, and the codes do not."""
        return None

    def global_scale(self) -> float | None:
        """What multiplies every scale of the codes."""
        return None

    def needs_zero_points(self) -> bool:
        """Whether `read_codes` gives any."""
        return bool(self.coding and self.coding.has_zero_points)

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
