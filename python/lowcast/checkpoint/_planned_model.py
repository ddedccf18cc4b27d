"""Gives each selected layer its scheme and its input's scales, and lists what stays in float."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from lowcast._files.activation_scales import InputScales
from lowcast._models import roles
from lowcast._models.families import family_of
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint import _global_scales, _static
from lowcast.checkpoint._chooser import EMBEDDING
from lowcast.checkpoint._evidence import renames
from lowcast.checkpoint._layers import PlannedLayer, PlannedModel
from lowcast.checkpoint._methods.stored import StoredLayer
from lowcast.checkpoint._options import Options
from lowcast.checkpoint._repacking import activations
from lowcast.checkpoint._repacking.layers import with_repacking
from lowcast.checkpoint._selection import Selection
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import DType, StreamedTensor

# It stands in for each input's scales until the data has given them.
_SCALES_TO_COME = InputScales(1, 1, 0)

# By module.
Fitted = Mapping[str, StoredLayer]


def planned_model(
    source: Source, selection: Selection, options: Options, fitted: Fitted | None
) -> PlannedModel:
    layers = with_repacking(source, _planned_layers(source, selection, options, fitted))
    drafts = roles.draft_blocks(source.setting("num_hidden_layers"))
    in_float = _modules(
        tensor
        for tensor in selection.tensors
        if len(tensor.shape) == 2 and selection.reasons.get(tensor.name, EMBEDDING) != EMBEDDING
    )
    in_float += selection.fused_float_experts
    # A tied head is in no file, and a draft head may be in one that is only copied.
    parts = [roles.HEAD, roles.PREDICTOR]
    if roles.TOWER in selection.rules and any(map(roles.TOWER.pattern.match, in_float)):
        parts.append(roles.TOWER)
    has_more_weights = sum(file.endswith(".safetensors") for file in source.files) > len(
        source.shards
    )
    if has_more_weights and not any(drafts.pattern.match(layer.module) for layer in layers):
        parts.append(drafts)
    in_float = [module for module in in_float if not roles.rule_for(module, parts)]
    converts_floats = family_of(source.model_types).converts_floats
    model = PlannedModel(
        selection.scheme, layers, in_float, parts, renames(source), converts_floats
    )
    return replace(model, has_kv_cache=options.kv_cache is not None)


def _planned_layers(
    source: Source, selection: Selection, options: Options, fitted: Fitted | None
) -> list[PlannedLayer]:
    schemes = {name.removesuffix(WEIGHT): scheme for name, scheme in selection.schemes.items()}
    drafts = roles.draft_blocks(source.setting("num_hidden_layers"))
    scales: dict[str, InputScales] = {}
    if static := [name for name, scheme in schemes.items() if scheme.activations == "static"]:
        # An expert sees too few tokens to be calibrated, and no loader takes a static one.
        # Calibration never runs a draft block.
        dense = [
            name
            for name in static
            if not (roles.ROUTED_EXPERT.match(name) or drafts.pattern.match(name))
        ]
        # A layer that gets no scales changes its scheme, and perhaps the type of the others'.
        for _ in range(2):
            dtype = options.writer.loaded_dtype(source.dtype, schemes.values())
            scales = _input_scales(selection, options, fitted, dense, dtype)
            schemes |= {name: schemes[name].per_token() for name in static if name not in scales}
    dtype = options.writer.loaded_dtype(source.dtype, schemes.values())
    input_global_scales = _global_scales.of_inputs(_found_global_scales(selection, options, fitted))
    biases = {tensor.name: tensor for tensor in selection.tensors if tensor.name.endswith(".bias")}
    return [
        PlannedLayer(
            weight,
            scheme,
            dtype,
            biases.get(f"{module}.bias"),
            scales.get(module),
            input_global_scale=input_global_scales.get(module),
        )
        for weight, (module, scheme) in zip(selection.chosen, schemes.items(), strict=True)
    ]


def _found_global_scales(
    selection: Selection, options: Options, fitted: Fitted | None
) -> Mapping[str, float | None]:
    if options.source_inputs is not None:
        return activations.input_global_scales(selection, options.source_inputs)
    local = _modules(
        v for v in selection.chosen if selection.choices[v.name].scheme.activations == "local"
    )
    fitted = fitted or {}
    return {name: fitted[name].input_global_scale if name in fitted else None for name in local}


def _input_scales(
    selection: Selection, options: Options, fitted: Fitted | None, dense: list[str], dtype: DType
) -> dict[str, InputScales]:
    if options.calibration is not None:
        file, modules = options.calibration_file, _modules(selection.tensors)
        return _static.input_scales(file, options.calibration, dense, modules, dtype)
    if options.source_inputs is not None:
        stated = activations.static_scales(selection, options.source_inputs)
        return _static.loadable_scales("the source", {name: stated[name] for name in dense}, dtype)
    if fitted is None:
        return dict.fromkeys(dense, _SCALES_TO_COME)
    found = {name: fitted[name].input_scales if name in fitted else None for name in dense}
    return _static.loadable_scales("--data", found, dtype)


def _modules(tensors: Iterable[StreamedTensor]) -> list[str]:
    return [tensor.name.removesuffix(WEIGHT) for tensor in tensors if tensor.name.endswith(WEIGHT)]
