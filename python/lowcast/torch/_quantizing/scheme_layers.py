"""Makes the layers of the converter's schemes, with the converter's codes."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import lowcast
from lowcast._files.activation_scales import InputScales
from lowcast._models import roles
from lowcast._torch_base.linear import weight_of
from lowcast.checkpoint import _global_scales, _static
from lowcast.checkpoint._activations import InputRounding, rounding_of
from lowcast.checkpoint._methods.nearest import nearest
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._streamed import DType

from .._linear_layers import LinearLayers, not_finite
from .._packed.choice import quantized_linear
from .._packed.linear import PackedLinear
from .._packed.matrix import PackedMatrix
from .._packed.state import as_array, numpy_dtype
from .._shapes import stored_dtype
from .calibration import Calibration, gains_from_smoothing, static_scales, static_warnings


@dataclass(frozen=True)
class _Recipe:
    """Layers with one weight and one recipe have the same codes."""

    scheme: Scheme
    scale_dtype: DType
    global_scale: float | None


def scheme_layers(
    model: nn.Module,
    selection: LinearLayers,
    schemes: Mapping[str, Scheme],
    calibration: Calibration,
    activations: str | None,
    copies: dict[int, Any] | None,
) -> tuple[dict[nn.Module, nn.Module], list[str]]:
    """What takes each layer's place, and the warnings.

    Args:
        copies: The memo with which the model will be copied, if it will, so that biases stay tied.
    """
    layers = selection.layers
    if not layers:
        return {}, []
    dtype = numpy_dtype(stored_dtype(model, next(iter(layers.values())).weight.dtype))
    smoothing = calibration.smoothing(model, _to_smooth(selection, schemes, calibration))
    global_scales = _weight_global_scales(layers, schemes, smoothing)
    roundings, warnings = _input_roundings(model, layers, schemes, smoothing, calibration, dtype)

    made: dict[nn.Module, nn.Module] = {}
    for group in selection.groups:
        matrices: dict[_Recipe, PackedMatrix] = {}
        for name, layer in group.items():
            recipe = _Recipe(schemes[name], dtype, global_scales.get(name))
            bias = layer.bias if copies is None else copy.deepcopy(layer.bias, copies)
            new = _quantized(layer, bias, recipe, activations, roundings[name], smoothing.get(name))
            if isinstance(new, PackedLinear):
                new.quantized = matrices.setdefault(recipe, new.quantized)
            made[layer] = new.train(layer.training)
    return made, warnings


def _to_smooth(
    selection: LinearLayers, schemes: Mapping[str, Scheme], calibration: Calibration
) -> LinearLayers:
    """Layers that share a weight are smoothed together, or not at all."""

    def takes_it(name: str) -> bool:
        scheme = schemes[name]
        return (
            gains_from_smoothing(scheme)
            if calibration.smooths_by_default
            else bool(scheme.activations)
        )

    return LinearLayers([group for group in selection.groups if all(map(takes_it, group))], {})


def _weight(layer: nn.Module, factors: Tensor | None) -> Tensor:
    weight = weight_of(layer)
    if factors is not None:
        return weight.float() / factors
    return weight.float() if weight.dtype == torch.float64 else weight


def _weight_global_scales(
    layers: Mapping[str, nn.Module], schemes: Mapping[str, Scheme], smoothing: Mapping[str, Tensor]
) -> dict[str, float]:
    """It also refuses weights that are not finite."""
    peaks: dict[str, float] = defaultdict(float)
    for name, layer in layers.items():
        if not layer.weight.is_meta:
            least, most = _weight(layer, smoothing.get(name)).aminmax()
            if not math.isfinite(peak := max(-least.item(), most.item())):
                raise not_finite(name)
            peaks[roles.scale_key(name)] = max(peaks[roles.scale_key(name)], peak)
    return {
        name: lowcast.nvfp4_global_scale(peaks[roles.scale_key(name)])
        for name in layers
        if schemes[name].has_global_scale
    }


def _input_roundings(
    model: nn.Module,
    layers: Mapping[str, nn.Module],
    schemes: Mapping[str, Scheme],
    smoothing: Mapping[str, Tensor],
    calibration: Calibration,
    dtype: DType,
) -> tuple[dict[str, InputRounding | None], list[str]]:
    # An expert sees too few tokens for a static scale, and no loader takes one there.
    static = {
        name
        for name in layers
        if schemes[name].activations == "static" and not roles.ROUTED_EXPERT.match(name)
    }
    measured = {
        name: layer
        for name, layer in layers.items()
        if name in static or schemes[name].activations == "local"
    }
    counts: dict[str, lowcast.Calibrator] = {}
    peaks: dict[str, float] = {}
    if measured:
        counts, peaks = calibration.measure(model, measured, smoothing, static)
    found = {name: InputScales(s, s, 0) for name, (s, _) in static_scales(counts).items()}
    scales = _static.loadable_scales("quantize_model", {n: found.get(n) for n in counts}, dtype)
    global_scales = _global_scales.of_inputs(
        {name: lowcast.nvfp4_global_scale(peak) if peak else None for name, peak in peaks.items()}
    )
    roundings = {
        name: rounding_of(
            schemes[name], scales.get(name), global_scales.get(name), with_offset=False
        )
        for name in layers
    }
    return roundings, list(static_warnings(counts, scales))


def _quantized(
    layer: nn.Module,
    bias: Tensor | None,
    recipe: _Recipe,
    activations: str | None,
    rounding: InputRounding | None,
    factors: Tensor | None,
) -> nn.Module:
    weight, dtype = _weight(layer, factors), layer.weight.dtype
    if weight.is_meta:  # `load_state_dict` will give it the rest.
        return PackedLinear(PackedMatrix.on_meta(weight.shape, recipe.scheme.format, dtype), bias)
    codes = nearest(as_array(weight), recipe.scheme, recipe.scale_dtype, recipe.global_scale)
    return quantized_linear(
        codes,
        bias,
        activations=activations,
        dtype=dtype,
        input_rounding=rounding,
        smooth_scales=factors,
    )
