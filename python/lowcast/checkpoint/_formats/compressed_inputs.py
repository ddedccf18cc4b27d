"""Tells from the settings of compressed-tensors how each layer's input is rounded."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lowcast._models.roles import WEIGHT
from lowcast.checkpoint._activations import FP4, FP8, INT8, InputRounding
from lowcast.checkpoint._formats import config_groups
from lowcast.checkpoint._formats.compressed_weights import fitting_groups, stored_modules
from lowcast.checkpoint._formats.format import StoredModel

_FORMATS = {("int", 8): INT8, ("float", 8): FP8, ("float", 4): FP4}
_WIDE_SCALES = (None, "torch.float32")


class _Inputs(NamedTuple):
    # With no scale yet.
    rounding: InputRounding
    # The tensor of each layer that has the scale, if one does.
    stored_scale: str | None = None


def read_inputs(model: StoredModel) -> dict[str, _Inputs | None]:
    """By the name of each group that quantizes weights."""
    found = {}
    for group in config_groups.read_groups(model.name, model.settings):
        name = group.name
        if group.outputs:
            raise model.not_applied(f"the output_activations of {name}")
        if group.inputs and not group.weights:
            raise model.not_applied(f"the input_activations of {name}, which has no weights")
        if group.weights:
            config_groups.targets_of(model.name, group)
            found[name] = _read(model, name, group.inputs) if group.inputs else None
    return found


def input_roundings(model: StoredModel) -> dict[str, InputRounding]:
    by_group, groups = read_inputs(model), config_groups.read_groups(model.name, model.settings)
    modules = stored_modules(model.tensors)
    fitting = {module: fitting_groups(groups, parts) for module, parts in modules.items()}
    chosen = config_groups.assign(model.name, fitting, lambda group: by_group[group.name])
    return {
        module + WEIGHT: _with_scale(model, module, inputs)
        for module, group in chosen.items()
        if (inputs := by_group[group.name])
    }


def _with_scale(model: StoredModel, module: str, inputs: _Inputs) -> InputRounding:
    rounding, key = inputs
    if key is None:
        return rounding
    offset = None if rounding.symmetric else f"{module}.input_zero_point"
    static = model.static_rounding(rounding.format, f"{module}.{key}", offset)
    if rounding.group_size is None:
        return static
    return replace(rounding, global_scale=float(1 / np.float32(static.scale)))


def _read(model: StoredModel, name: str, inputs: object) -> _Inputs:
    def refusal(what: str) -> ValueError:
        return model.not_applied(f"{what} in the input_activations of {name}")

    if not isinstance(inputs, dict) or not isinstance(inputs.get("num_bits", 8), int):
        raise refusal(repr(inputs))
    kind, bits = config_groups.number_type(inputs)
    size, symmetric = inputs.get("group_size"), bool(inputs.get("symmetric", True))
    format = _FORMATS.get((kind, bits))
    if format is None or not (symmetric or format == INT8):
        raise refusal(f"{'' if symmetric else 'asymmetric '}{kind}{bits}")
    strategy = str(inputs.get("strategy") or ("group" if size else "tensor")).lower()
    scale_dtype, dynamic = inputs.get("scale_dtype"), inputs.get("dynamic") or False
    match strategy, dynamic, size, scale_dtype:
        case "tensor_group", "local", 16, None | "torch.float8_e4m3fn" if format == FP4:
            return _Inputs(InputRounding(FP4, group_size=size), "input_global_scale")
        case "group", True, int(), "torch.uint8" if size > 0 and format != INT8:
            return _Inputs(InputRounding(format, group_size=size, scale_rule="even"))
    if scale_dtype not in _WIDE_SCALES:
        raise refusal(f"the scale_dtype {scale_dtype}")
    rounding = InputRounding(format, symmetric=symmetric, spans_all_codes=True)
    match strategy, dynamic, size:
        case "tensor", False, _:
            return _Inputs(rounding, "input_scale")
        case "token", True, _:
            return _Inputs(rounding)
        case "group", True, int() if size > 0:
            return _Inputs(replace(rounding, group_size=size))
    # A dynamic scale for the whole tensor would depend on how a server batches its requests.
    raise refusal(f"{'dynamic' if dynamic else 'static'} scales by {strategy}")
