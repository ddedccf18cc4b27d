"""The ``quantization_config`` of a saved model."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from lowcast._models.families import family_of
from lowcast.checkpoint._formats.compressed_tensors import CompressedTensors
from lowcast.checkpoint._layers import PlannedLayer, PlannedModel

from .._shapes import ShapeOnly, model_types

# Every other loader checks this field against its own list, and so raises.
_ONLY_OURS = "lowcast-"


def quantization_config(
    skeleton: Any,
    layers: Mapping[str, PlannedLayer],
    float_modules: Iterable[str],
    in_file: Mapping[str, str],
) -> dict[str, Any]:
    """Some loaders match its patterns against the model's names, and others against the file's."""
    both = {in_file.get(name, name): layer for name, layer in layers.items()} | dict(layers)
    planned = [
        replace(each, weight=ShapeOnly(name, each.weight.shape)) for name, each in both.items()
    ]
    in_float = [name for own in float_modules for name in (own, in_file.get(own, own))]
    converts_floats = family_of(model_types(skeleton)).converts_floats
    config: dict[str, Any] = {}
    model = PlannedModel(planned[0].scheme, planned, in_float, (), {}, converts_floats)
    CompressedTensors().describe(model, (), config)

    settings: dict[str, Any] = config["quantization_config"]
    settings["ignore"] = [name for name in settings["ignore"] if name not in both]
    for group in settings["config_groups"].values():
        group["targets"] = [_with_any_head(skeleton, target) for target in group["targets"]]
        if has_offsets(layers.values()) and (inputs := group["input_activations"]):
            inputs["symmetric"] = bool(inputs["dynamic"])
    return settings


def has_offsets(layers: Iterable[PlannedLayer]) -> bool:
    return any(layer.input_scales and layer.input_scales.offset for layer in layers)


def only_for_lowcast(settings: Mapping[str, Any]) -> dict[str, Any]:
    """An unknown ``quant_method`` would not do, since transformers passes over that in silence."""

    def marked(group: Mapping[str, Any]) -> dict[str, Any]:
        weights = group["weights"]
        return {**group, "weights": {**weights, "type": _ONLY_OURS + weights["type"]}}

    groups = {name: marked(group) for name, group in settings["config_groups"].items()}
    return {**settings, "config_groups": groups}


def _with_any_head(model: Any, target: str) -> str:
    """A whole name changes if the model is loaded with a head, or without one.

    A module that it then missed would load its codes as floats, with no error.
    """
    prefix = f"{model.base_model_prefix}."
    is_of_base = model.base_model is model or target.startswith(prefix)
    if target.startswith("re:") or not (model.base_model_prefix and is_of_base):
        return target
    inner = target if model.base_model is model else target.removeprefix(prefix)
    return f"re:({re.escape(prefix)})?{re.escape(inner)}$"
