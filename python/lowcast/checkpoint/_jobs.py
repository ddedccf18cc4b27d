"""The work on one tensor of the source, in pieces that do not depend on each other."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import ml_dtypes

import lowcast
from lowcast._files.safetensors import Spec
from lowcast.checkpoint._formats.format import Packing
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._methods import Method
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._streamed import FLOAT32, FLOAT_DTYPES, Array, DType, StreamedTensor

# Attention masks and clipping bounds are meant to hold infinities.
_MAY_BE_INFINITE = re.compile(r"(mask|masked_bias|attn\.bias|attention\.bias|put_min|put_max)$")


class Piece(NamedTuple):
    # By tensor name: the position of the first element, and the elements.
    parts: Mapping[str, tuple[int, Array]]
    signal: float = 0
    noise: float = 0


class Job(ABC):
    __slots__ = ("tensor",)

    def __init__(self, tensor: StreamedTensor) -> None:
        self.tensor = tensor

    @property
    def scheme(self) -> Scheme | None:
        """None if the tensor is not quantized."""
        return None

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
        return self.scheme.block_rows

    def outputs(self) -> dict[str, Spec]:
        constants = {key: Spec(x.dtype, x.shape) for key, x in self._packing.constants().items()}
        specs = self._packing.specs() | constants
        return {f"{self.module}.{key}": spec for key, spec in specs.items()}

    def run(self, start: int, stop: int) -> Piece:
        packing, model_dtype = self._packing, self._packing.layer.dtype
        dtype = FLOAT32 if self.tensor.dtype.itemsize > 4 else self.tensor.dtype
        rows = self.tensor.read(start, stop, dtype)
        quantized = self._method(packing.layer, start, rows)
        signal, noise = lowcast.squared_error(rows, quantized)
        if not math.isfinite(signal):
            raise self._not_finite(start, stop, dtype)
        if not math.isfinite(noise):
            raise self.tensor.refusal(f"holds values too large for a model in {model_dtype.name}")
        specs = packing.specs()
        parts = {
            key: (start * math.prod(specs[key].shape) // self.tensor.rows, part)
            for key, part in packing.encode(quantized, start).items()
        }
        if start == 0:
            parts |= {key: (0, constant) for key, constant in packing.constants().items()}
        return Piece({f"{self.module}.{key}": part for key, part in parts.items()}, signal, noise)


def _is_finite(values: Array) -> bool:
    # On the bits, as NumPy has no fast test for 16-bit floats. The greatest signed integer is
    # the greatest positive value, and the greatest unsigned one the most negative.
    if values.size == 0:
        return True
    info, size = ml_dtypes.finfo(values.dtype), values.itemsize
    infinity, sign = ((1 << info.nexp) - 1) << info.nmant, 1 << (8 * size - 1)
    positive, negative = (int(values.view(f"{kind}{size}").max()) for kind in "iu")
    return bool(positive < infinity and negative < sign + infinity)
