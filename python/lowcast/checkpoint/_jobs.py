"""The work on one tensor of the source, in pieces that do not depend on each other."""

import copy
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import lowcast
from lowcast._files.safetensors import Spec
from lowcast.checkpoint._formats.format import Packing
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._methods import Method
from lowcast.checkpoint._methods.nearest import round_rows
from lowcast.checkpoint._methods.repacked import repacked
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._streamed import FLOAT32, FLOAT_DTYPES, Array, DType, StreamedTensor

# Attention masks and clipping bounds are meant to hold infinities.
_MAY_BE_INFINITE = re.compile(r"(mask|masked_bias|attn\.bias|attention\.bias|put_min|put_max)$")

# Codes, with the sums of the squared weights that were rounded and of their squared errors.
_Measured = tuple[lowcast.QuantizedTensor, tuple[float, float]]


class Piece(NamedTuple):
    # By tensor name: the position of the first element, and the elements.
    parts: Mapping[str, tuple[int, Array]]
    # By quantized module: the sums of the squared weights and of their squared errors.
    errors: Mapping[str, tuple[float, float]] = {}


class Job(ABC):
    __slots__ = ("tensor",)

    def __init__(self, tensor: StreamedTensor) -> None:
        self.tensor = tensor

    @property
    def scheme(self) -> Scheme | None:
        """None if the tensor is not quantized."""
        return None

    @property
    def quantizing(self) -> Sequence["Quantize"]:
        """The jobs within it that each quantize a layer."""
        return ()

    @property
    def row_multiple(self) -> int:
        return 1

    @property
    def piece_rows(self) -> int:
        rows = self.tensor.piece_elements // max(self.tensor.columns, 1)
        return max(rows // self.row_multiple, 1) * self.row_multiple

    def spans(self) -> Iterator[tuple[int, int]]:
        rows, step = self.tensor.rows, self.piece_rows
        return ((start, min(start + step, rows)) for start in range(0, rows, step))

    @abstractmethod
    def outputs(self) -> dict[str, Spec]: ...

    @abstractmethod
    def run(self, start: int, stop: int) -> Piece: ...

    def _not_finite(self, start: int, stop: int, dtype: DType) -> ValueError:
        """The error for rows that held NaN or Inf once they were read as `dtype`."""
        if _is_finite(self.tensor.read(start, stop, self.tensor.dtype)):
            return self.tensor.refusal(f"holds values beyond the range of {dtype.name}")
        return self.tensor.refusal("holds NaN or Inf")


class Copy(Job):
    """Writes the values as `dtype`."""

    __slots__ = ("_dtype",)

    def __init__(self, tensor: StreamedTensor, dtype: DType) -> None:
        super().__init__(tensor)
        self._dtype = dtype

    def outputs(self) -> dict[str, Spec]:
        return {self.tensor.name: Spec(self._dtype, self.tensor.shape)}

    def run(self, start: int, stop: int) -> Piece:
        name, rows = self.tensor.name, self.tensor.read(start, stop, self._dtype)
        must_be_finite = self._dtype in FLOAT_DTYPES and not _MAY_BE_INFINITE.search(name)
        if must_be_finite and not _is_finite(rows):
            raise self._not_finite(start, stop, self._dtype)
        return Piece({name: (start * self.tensor.columns, rows)})


class Quantize(Job):
    """Has a method choose a layer's codes, and a format pack them."""

    __slots__ = ("_method", "_packing")

    def __init__(self, method: Method, packing: Packing) -> None:
        super().__init__(packing.layer.weight)
        self._method = method
        self._packing = packing

    @property
    def layer(self) -> PlannedLayer:
        return self._packing.layer

    @property
    def module(self) -> str:
        return self._packing.layer.module

    @property
    def scheme(self) -> Scheme:
        return self._packing.layer.scheme

    @property
    def row_multiple(self) -> int:
        return self._packing.row_multiple

    @property
    def quantizing(self) -> Sequence["Quantize"]:
        return (self,)

    @property
    def needs_global_scale(self) -> bool:
        """Codes that were fitted or repacked come with their own."""
        return self.scheme.has_global_scale and self._method is round_rows

    def with_global_scale(self, scale: float) -> "Quantize":
        packing = copy.copy(self._packing)
        packing.layer = replace(self.layer, global_scale=scale)
        return Quantize(self._method, packing)

    def largest_magnitude(self, start: int, stop: int) -> float:
        magnitude = _largest_magnitude(self.tensor.read(start, stop, self._read_dtype))
        if not math.isfinite(magnitude):
            raise self._not_finite(start, stop, self._read_dtype)
        return magnitude

    @property
    def _read_dtype(self) -> DType:
        return FLOAT32 if self.tensor.dtype.itemsize > 4 else self.tensor.dtype

    def outputs(self) -> dict[str, Spec]:
        constants = {key: Spec(x.dtype, x.shape) for key, x in self._packing.constants().items()}
        specs = self._packing.specs() | constants
        return {f"{self.module}.{key}": spec for key, spec in specs.items()}

    def run(self, start: int, stop: int) -> Piece:
        packing = self._packing
        quantized, errors = (self._repack if self.layer.repacking else self._round)(start, stop)
        parts = {
            key: (packing.position(key, start), part)
            for key, part in packing.encode(quantized, start).items()
        }
        if start == 0:
            parts |= {key: (0, constant) for key, constant in packing.constants().items()}
        named = {f"{self.module}.{key}": part for key, part in parts.items()}
        return Piece(named, {self.module: errors})

    def _round(self, start: int, stop: int) -> _Measured:
        layer, dtype = self.layer, self._read_dtype
        rows = self.tensor.read(start, stop, dtype)
        quantized = self._method(layer, start, rows)
        signal, noise = lowcast.squared_error(rows, quantized)
        if not math.isfinite(signal):
            raise self._not_finite(start, stop, dtype)
        if not math.isfinite(noise):
            raise self.tensor.refusal(f"holds values too large for a model in {layer.dtype.name}")
        return quantized, (signal, noise)

    def _repack(self, start: int, stop: int) -> _Measured:
        """Nothing is rounded, so nothing is decoded or measured."""
        source = self.tensor.read_codes(start, stop)
        if not _is_finite(source.codes):
            raise self._not_finite(start, stop, self._read_dtype)
        return repacked(self.layer, source), (0.0, 0.0)


def _is_finite(values: Array) -> bool:
    return math.isfinite(_largest_magnitude(values))


def _largest_magnitude(values: Array) -> float:
    # On the bits, as NumPy is slow on 16-bit floats. The greatest signed integer is the greatest
    # positive value, and the greatest unsigned one the most negative. NaN is beyond both.
    size = values.itemsize
    positive, negative = (int(values.view(f"{kind}{size}").max(initial=0)) for kind in "iu")
    bits = max(positive, negative - (1 << (8 * size - 1)))
    return float(np.array(bits, f"u{size}").view(values.dtype))
