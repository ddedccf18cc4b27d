"""The layers that ``quantize_model`` makes when no scheme is named."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from lowcast import Calibrator
from lowcast._torch_base.linear import weight_of

from .._linear_layers import LinearLayers, not_finite
from .._operators import block_quant, dynamic_quant
from .._w8a8_linear import W8A8Linear
from .calibration import Calibration, static_scales, static_warnings

_HALF_FLOATS = (torch.float16, torch.bfloat16)


def w8a8_layers(
    model: nn.Module, selection: LinearLayers, calibration: Calibration
) -> tuple[dict[nn.Module, nn.Module], list[str]]:
    """What takes each layer's place, and the warnings."""
    smoothing, layers = calibration.smoothing(model, selection), selection.layers
    counts: dict[str, Calibrator] = {}
    if calibration.calibrator is not None:
        counts, _ = calibration.measure(model, layers, smoothing, static=layers)
    static = static_scales(counts)
    return dict(_layers(selection, smoothing, static)), list(static_warnings(counts, static))


def _layers(
    selection: LinearLayers,
    smoothing: Mapping[str, Tensor],
    static: Mapping[str, tuple[float, float]],
) -> Iterator[tuple[nn.Module, W8A8Linear]]:
    for group in selection.groups:
        first = next(iter(group))
        weight, factors = weight_of(group[first]), smoothing.get(first)
        codes, scale = _quantized_weight(weight, factors)
        if not weight.is_meta and not scale.isfinite().all():
            raise not_finite(first)
        for name, layer in group.items():
            input_scale = input_offset = None
            if name in static:
                input_scale, input_offset = (scale.new_full((1,), each) for each in static[name])
            quantized = W8A8Linear(
                codes,
                scale,
                None if layer.bias is None else layer.bias.detach().clone(),
                smooth_scales=factors,
                input_scale=input_scale,
                input_offset=input_offset,
                dtype=weight.dtype,
            )
            yield layer, quantized.train(layer.training)


def _quantized_weight(weight: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    if factors is not None:
        return dynamic_quant(weight, smooth_scales=1 / factors)
    if weight.dtype not in _HALF_FLOATS:
        return dynamic_quant(weight)
    # A checkpoint holds the scales in the model's dtype, so the codes are made for those.
    codes, scale = block_quant(weight, "int8", (1, weight.shape[1]), scale_dtype=weight.dtype)
    return codes, scale.flatten()
