"""The work on one tensor of the source, in pieces that do not depend on each other."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np

import lowcast
from lowcast._files.safetensors import Spec
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._values import FLOAT32, FLOAT_DTYPES, Array, DType, Values

# Attention masks and clipping bounds are meant to hold infinities.
_MAY_BE_INFINITE = re.compile(r"(mask|masked_bias|attn\.bias|attention\.bias|put_min|put_max)$")


class Piece(NamedTuple):
    # By tensor name: the position of the first element, and the elements.
    parts: Mapping[str, tuple[int, Array]]
    signal: float = 0
    noise: float = 0


class Job(ABC):
    __slots__ = ("values",)

    def __init__(self, values: Values) -> None:
        self.values = values

    @property
    def row_multiple(self) -> int:
        return 1

    @property
    def piece_rows(self) -> int:
        rows = self.values.piece_elements // max(self.values.columns, 1)
        return max(rows // self.row_multiple, 1) * self.row_multiple

    def spans(self) -> Iterator[tuple[int, int]]:
        rows, step = self.values.rows, self.piece_rows
        return ((start, min(start + step, rows)) for start in range(0, rows, step))

    @abstractmethod
    def outputs(self) -> dict[str, Spec]: ...

    @abstractmethod
    def run(self, start: int, stop: int) -> Piece: ...

    def refusal(self, fault: str) -> ValueError:
        return ValueError(f"{self.values.path}: tensor {self.values.origin.name!r} {fault}")

    def _not_finite(self, start: int, stop: int, dtype: DType) -> ValueError:
        """The error for rows that held NaN or Inf once they were read as `dtype`."""
        if _is_finite(self.values.read(start, stop, self.values.dtype)):
            return self.refusal(f"holds values beyond the range of {dtype.name}")
        return self.refusal("holds NaN or Inf")


class Copy(Job):
    """Writes the values as `dtype`."""

    __slots__ = ("_dtype",)

    def __init__(self, values: Values, dtype: DType) -> None:
        super().__init__(values)
        self._dtype = dtype

    def outputs(self) -> dict[str, Spec]:
        return {self.values.name: Spec(self._dtype, self.values.shape)}

    def run(self, start: int, stop: int) -> Piece:
        name, rows = self.values.name, self.values.read(start, stop, self._dtype)
        must_be_finite = self._dtype in FLOAT_DTYPES and not _MAY_BE_INFINITE.search(name)
        if must_be_finite and not _is_finite(rows):
            raise self._not_finite(start, stop, self._dtype)
        return Piece({name: (start * self.values.columns, rows)})


class Quantize(Job):
    """Quantizes a matrix. Each format says how the codes and scales are stored."""

    __slots__ = ("dtype", "scheme")

    def __init__(self, values: Values, scheme: Scheme, dtype: DType) -> None:
        super().__init__(values)
        self.scheme = scheme
        self.dtype = dtype

    @property
    def module(self) -> str:
        return self.values.name.removesuffix(WEIGHT)

    @property
    def row_multiple(self) -> int:
        return self.scheme.block_rows

    @abstractmethod
    def specs(self) -> dict[str, Spec]:
        """The tensors that grow with the rows, by their names within the module."""

    @abstractmethod
    def encode(self, quantized: lowcast.QuantizedTensor, start: int) -> dict[str, Array]:
        """Their parts for the rows from `start` on."""

    @abstractmethod
    def constants(self) -> dict[str, Array]:
        """The module's other tensors."""

    def outputs(self) -> dict[str, Spec]:
        specs = self.specs() | {key: Spec(x.dtype, x.shape) for key, x in self.constants().items()}
        return {f"{self.module}.{key}": spec for key, spec in specs.items()}

    def run(self, start: int, stop: int) -> Piece:
        dtype = FLOAT32 if self.values.dtype.itemsize > 4 else self.values.dtype
        rows = self.values.read(start, stop, dtype)
        quantized = self.scheme.quantize(rows, self.dtype)
        signal, noise = lowcast.squared_error(rows, quantized)
        if not math.isfinite(signal):
            raise self._not_finite(start, stop, dtype)
        if not math.isfinite(noise):
            raise self.refusal(f"holds values too large for a model in {self.dtype.name}")
        specs = self.specs()
        parts = {
            key: (start * math.prod(specs[key].shape) // self.values.rows, part)
            for key, part in self.encode(quantized, start).items()
        }
        if start == 0:
            parts |= {key: (0, constant) for key, constant in self.constants().items()}
        return Piece({f"{self.module}.{key}": part for key, part in parts.items()}, signal, noise)


def nonzero_scale(quantized: lowcast.QuantizedTensor) -> Array:
    """Loaders divide by scales, so a block of zeros gets 1."""
    return np.where(quantized.scale == 0, np.float32(1), quantized.scale)


def _is_finite(values: Array) -> bool:
    # On the bits, as NumPy has no fast test for 16-bit floats. The greatest signed integer is
    # the greatest positive value, and the greatest unsigned one the most negative.
    if values.size == 0:
        return True
    info, size = ml_dtypes.finfo(values.dtype), values.itemsize
    infinity, sign = ((1 << info.nexp) - 1) << info.nmant, 1 << (8 * size - 1)
    positive, negative = (int(values.view(f"{kind}{size}").max()) for kind in "iu")
    return bool(positive < infinity and negative < sign + infinity)
