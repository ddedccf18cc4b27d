"""What the converter asks of a format, to read it and to write it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

import lowcast
from lowcast._files.safetensors import Spec, Tensor
from lowcast.checkpoint._activations import InputRounding
from lowcast.checkpoint._layers import PlannedLayer, PlannedModel
from lowcast.checkpoint._schemes import SCHEMES, Scheme
from lowcast.checkpoint._streamed import Array, DecodedTensor, DType

# Each tensor of an output by its name, with its layer's scheme if that is quantized.
Outputs = Iterable[tuple[str, Scheme | None]]


class StoredModel(NamedTuple):
    """A quantized checkpoint as its files have it, with what decoding it leaves behind."""

    name: str
    format: "Format"
    settings: Mapping[str, Any]
    weights: Sequence[DecodedTensor]
    tensors: Mapping[str, Tensor]

    def not_applied(self, what: str) -> ValueError:
        return ValueError(f"{self.name}: lowcast cannot measure a model with {what}")

    def static_rounding(self, format: str, scale: str, offset: str | None = None) -> InputRounding:
        """From the tensors of these names."""
        step, shift = self._number(scale), self._number(offset) if offset else 0.0
        if not 0 < step < np.inf:
            raise ValueError(f"{self.name}: tensor {scale!r} must be a positive number, got {step}")
        if not (shift.is_integer() and -128 <= shift <= 127):
            raise ValueError(f"{self.name}: tensor {offset!r} must be an int8 number, got {shift}")
        return InputRounding(format, step, int(shift))

    def _number(self, tensor: str) -> float:
        if tensor not in self.tensors:
            raise ValueError(f"{self.name}: tensor {tensor!r} is missing")
        values = np.unique(self.tensors[tensor].read().astype(np.float32))
        if len(values) != 1:
            raise self.not_applied(f"more than one value in {tensor!r}")
        return float(values[0])


class Format(ABC):
    """A layout of quantized checkpoints that lowcast reads."""

    # In messages.
    title: ClassVar[str]
    # Its settings are the config's `quantization_config` with this method, or a file of its own.
    quant_method: ClassVar[str | None] = None
    settings_file: ClassVar[str | None] = None
    shard_stem: ClassVar[str] = "model"

    @abstractmethod
    def take_weights(
        self, source: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> list[DecodedTensor]:
        """Takes the parts of each quantized weight out of `tensors`. They may span shards."""

    @abstractmethod
    def check_activations(self, model: StoredModel) -> None:
        """Refuses what a loader would do to activations, and `input_roundings` cannot describe."""

    @abstractmethod
    def input_roundings(self, model: StoredModel) -> dict[str, InputRounding]:
        """For each weight whose input is rounded, by its name. This reads static scales."""


class Packing(ABC):
    """How a format stores one layer's codes and scales."""

    __slots__ = ("layer",)

    def __init__(self, layer: PlannedLayer) -> None:
        self.layer = layer

    @abstractmethod
    def specs(self) -> dict[str, Spec]:
        """The tensors that grow with the rows, by their names within the module."""

    @abstractmethod
    def encode(self, quantized: lowcast.QuantizedTensor, start: int) -> dict[str, Array]:
        """Their parts for the rows from `start` on."""

    def constants(self) -> dict[str, Array]:
        """The module's other tensors."""
        return {}


class WritableFormat(Format):
    """One that lowcast also writes."""

    # As `--format` takes it.
    name: ClassVar[str]
    # Those that read it, and those that must run it rightly unless the user names one.
    loaders: ClassVar[tuple[str, ...]]
    default_loaders: ClassVar[tuple[str, ...]]
    # Its loaders look for each expert on its own even if it is not quantized.
    splits_float_experts: ClassVar[bool] = False
    # A static input has a scale and an offset, in place of the symmetric scale.
    input_offset: ClassVar[bool] = False

    @abstractmethod
    def holds(self, scheme: Scheme) -> bool: ...

    @abstractmethod
    def packing(self, layer: PlannedLayer) -> Packing: ...

    @abstractmethod
    def describe(
        self, model: PlannedModel, outputs: Outputs, config: dict[str, Any]
    ) -> dict[str, Any]:
        """Adds what loaders need to `config`, and returns any other JSON files by their names."""

    @property
    def held_schemes(self) -> str:
        """For messages."""
        held = [name for name, scheme in SCHEMES.items() if self.holds(scheme)]
        return "every scheme" if len(held) == len(SCHEMES) else " and ".join(held)

    def loaded_dtype(self, dtype: DType) -> DType:
        """The type in which its loaders run a model that is stored as `dtype`."""
        return dtype

    def server_flags(self, dtype: DType) -> str:
        """What `vllm serve` must be told."""
        return ""


def nonzero_scale(quantized: lowcast.QuantizedTensor) -> Array:
    """Loaders divide by scales, so a block of zeros gets 1."""
    return np.where(quantized.scale == 0, np.float32(1), quantized.scale)


def block_of(source: str, key: str, setting: object) -> tuple[int, int] | None:
    """A block's extents, as a config gives them."""
    match setting:
        case None:
            return None
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise ValueError(f"{source}: {key} in config.json must be two sizes, got {setting!r}")
