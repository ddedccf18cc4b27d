"""What the converter asks of a format, to read it and to write it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

import lowcast
from lowcast._files.safetensors import Spec, Tensor
from lowcast._models import roles
from lowcast.checkpoint._activations import InputRounding
from lowcast.checkpoint._layers import PlannedLayer, PlannedModel
from lowcast.checkpoint._schemes import SCHEMES, Scheme
from lowcast.checkpoint._streamed import Array, DType, StreamedTensor

# Each tensor of an output by its name, with its layer's scheme if that is quantized.
Outputs = Iterable[tuple[str, Scheme | None]]


class Place(NamedTuple):
    """Where in a model a scheme is asked for."""

    module: str
    # A rule of --layers names it.
    is_named: bool
    # The model has routed experts, here or elsewhere.
    among_experts: bool


class Substitute(NamedTuple):
    """What a layer gets in place of the scheme that was asked for. None stands for float."""

    scheme: Scheme | None
    reason: str


class StoredModel(NamedTuple):
    """A quantized checkpoint as its files have it, with what decoding it leaves behind."""

    name: str
    format: "Format"
    settings: Mapping[str, Any]
    weights: Sequence[StreamedTensor]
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
    # A file that may have its settings too, or in the config's place.
    side_file: ClassVar[str | None] = None
    shard_stem: ClassVar[str] = "model"
    # It stores GPT-2's Conv1D layers, which are [in, out], as it does any Linear.
    transposes_conv1d: ClassVar[bool] = False
    # Some of its writers give a bias of zeros to each layer that has none.
    writes_zero_biases: ClassVar[bool] = False

    def refusal(self, source: str, what: str) -> ValueError:
        return ValueError(f"{source}: lowcast cannot decode {self.title} with {what}")

    @abstractmethod
    def take_weights(
        self, source: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> Sequence[StreamedTensor]:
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

    @property
    def row_multiple(self) -> int:
        """`encode` gets whole runs of this many rows, but for the layer's last."""
        return self.layer.scheme.block_rows

    def position(self, key: str, start: int) -> int:
        """Of the first element that `encode` gives for the rows from `start` on."""
        return start * math.prod(self.specs()[key].shape) // self.layer.weight.rows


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
    # Its config can have transformers unpack the weights as it loads them.
    unpacks_on_request: ClassVar[bool] = False
    # A layer's experts are stored together, a tensor for each part of their packing.
    stacks_experts: ClassVar[bool] = False
    # It can tell loaders to keep keys and values in FP8.
    holds_kv_cache: ClassVar[bool] = False
    # If given, it is these families' own layout: their default, and of no use to another.
    model_types: ClassVar[tuple[str, ...]] = ()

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
        return "every scheme" if len(held) == len(SCHEMES) else listed(held)

    def suits(self, model_type: str) -> bool:
        return not self.model_types or model_type in self.model_types

    def as_stored(self, scheme: Scheme) -> Scheme:
        """The scheme that the user named, with the blocks that this format has for it."""
        return scheme

    def loaded_dtype(self, dtype: DType, schemes: Collection[Scheme]) -> DType:
        """The type to which its loaders cast the scales of a model that is stored as `dtype`."""
        return dtype

    def substitute(self, scheme: Scheme, place: Place) -> Substitute | None:
        """None if a layer there gets the scheme."""
        return None

    def misfit(
        self, scheme: Scheme, module: str, shape: tuple[int, ...], loaders: Collection[str]
    ) -> str | None:
        """Why one of these loaders would not take a matrix of this shape."""
        return scheme.misfit(shape)

    def remedy(
        self, scheme: Scheme, module: str, shape: tuple[int, ...], option: str
    ) -> str | None:
        """The nearest options that a misfit does fit. `option` is what named the scheme."""
        return scheme.remedy(shape, option)

    def objection(self, loader: str, model: PlannedModel) -> str | None:
        """Why a loader that does not count will not take a shape that `misfit` let pass."""
        return None

    def divides(self, model: PlannedModel, devices: int) -> bool:
        """Whether this many can share the layers, given that each gets whole blocks."""
        return True

    def notes(self, model: PlannedModel) -> Iterator[str]:
        """For the plan: where a scheme means something else here than in other formats."""
        yield from ()

    def server_flags(self, dtype: DType) -> str:
        """What `vllm serve` must be told, given the `loaded_dtype`."""
        return ""


def float_experts(model: PlannedModel) -> list[str]:
    """The modules that each hold all of a layer's routed experts, where those stay in float."""
    owners = (roles.fusion_key(module) for module in model.float_modules)
    return list(dict.fromkeys(owner for owner in owners if owner.endswith(".experts")))


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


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
