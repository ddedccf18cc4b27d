"""What the plan settles for each layer. Methods and formats work from this alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import lowcast
from lowcast._files.activation_scales import InputScales
from lowcast._models.roles import WEIGHT, Rule
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._streamed import Array, DType, StreamedTensor


@dataclass(frozen=True, slots=True)
class Repacking:
    """How a layer keeps the codes and scales that its source has."""

    # One that holds the scales exactly. It may not be the model's.
    scale_dtype: DType
    # If the scheme has one: that of its fused set.
    global_scale: float | None = None


@dataclass(frozen=True, slots=True)
class PlannedLayer:
    weight: StreamedTensor
    scheme: Scheme
    # The type that loaders cast its scales to.
    dtype: DType
    bias: StreamedTensor | None = None
    # Present if the scheme's activations are static.
    input_scales: InputScales | None = None
    # If the scheme has one: that of its fused set, once the weights have been measured. A format
    # stores the global scale that comes with the codes, which a method may choose otherwise.
    global_scale: float | None = None
    # If the scheme's activations are local: what multiplies the scales of the input's blocks.
    input_global_scale: float | None = None
    # If the source has it quantized: how its codes are kept, or else why they cannot be.
    repacking: Repacking | None = None
    obstacle: str | None = None

    @property
    def module(self) -> str:
        return self.weight.name.removesuffix(WEIGHT)


@dataclass(frozen=True, slots=True)
class FittedLayer:
    """What the data chose for a planned layer."""

    quantized: lowcast.QuantizedTensor
    # Those that reached it.
    tokens: int
    # It is rounded as without data, since it had too few tokens.
    is_nearest: bool = False
    # Present if the planned scheme is static. With `per_token`, it was fitted for that rounding.
    input_scales: InputScales | None = None
    # Its columns are multiplied by factors, and what feeds it is divided by them.
    is_rescaled: bool = False
    # Present if the scheme's activations are local, and any token reached it or its fellow experts.
    input_global_scale: float | None = None


@dataclass(frozen=True)
class FittedBlock:
    layers: Mapping[str, FittedLayer]
    # The norms' weights and the biases that make up for rescaled columns, by their names.
    vectors: Mapping[str, Array]


@dataclass(frozen=True)
class PlannedModel:
    """All that a format needs in order to describe the model to its loaders."""

    # The one that the user named. Layers may have others.
    scheme: Scheme
    layers: Sequence[PlannedLayer]
    # The modules of float matrices. Only the model's code knows which of them are a Linear.
    float_modules: Sequence[str]
    # Those that keep whole parts of this model in float, such as its vision tower.
    float_parts: Sequence[Rule]
    # From a module's name within its block to the names that loaders give it.
    renames: Mapping[str, Sequence[str]]
    # transformers joins or splits some of its float tensors as it loads them.
    converts_floats: bool
    # transformers is to unpack the weights as it loads them, and not at the first call.
    unpack_at_load: bool = False
    # Each attention has the scales of an FP8 cache.
    has_kv_cache: bool = False

    @property
    def schemes(self) -> list[Scheme]:
        """Those that layers have, each once."""
        return list(dict.fromkeys(layer.scheme for layer in self.layers))
