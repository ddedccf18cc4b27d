"""What the converter asks of a format, to read it and to write it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

import lowcast
from lowcast._files.safetensors import Spec, Tensor
from lowcast.checkpoint._layers import PlannedLayer, PlannedModel
from lowcast.checkpoint._schemes import SCHEMES, Scheme
from lowcast.checkpoint._streamed import Array, DecodedTensor, DType

# Each tensor of an output by its name, with its layer's scheme if that is quantized.
Outputs = Iterable[tuple[str, Scheme | None]]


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
