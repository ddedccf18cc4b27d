"""Tells from the `config_groups` of compressed-tensors how each layer's input is rounded."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lowcast._models import roles
from lowcast.checkpoint._activations import FP8, INT8, InputRounding
from lowcast.checkpoint._formats.format import StoredModel

_PATTERN = "re:"
_FORMATS = {("int", 8): INT8, ("float", 8): FP8}
# From the stored type of the codes to the type and the bits of the group's weights.
_WEIGHTS = {
    "int8": ("int", 8),
    "float8_e4m3fn": ("float", 8),
    "int32": ("int", 4),
    "uint8": ("float", 4),
}


class Group(NamedTuple):
    name: str
    targets: Sequence[str]
    weights: tuple[str, int]
    # With no scale yet, if it is static.
    inputs: InputRounding | None
    is_static: bool


def read_groups(model: StoredModel) -> list[Group]:
    """Those that quantize weights, from settings whose weights are known to be readable."""
    if model.settings.get("kv_cache_scheme"):
        raise model.not_applied("a kv_cache_scheme")
    groups = []
    for name, group in model.settings["config_groups"].items():
        weights, inputs = group["weights"], group.get("input_activations")
        if group.get("output_activations"):
            raise model.not_applied(f"the output_activations of {name}")
        if inputs and not weights:
            raise model.not_applied(f"the input_activations of {name}, which has no weights")
        if weights:
            rounding = _read_inputs(model, name, inputs) if inputs else None
            is_static = bool(inputs) and not inputs.get("dynamic")
            targets = _checked_targets(model.name, name, group.get("targets"))
            groups.append(Group(name, targets, _number_type(weights), rounding, is_static))
    return groups


def input_roundings(model: StoredModel) -> dict[str, InputRounding]:
    groups, roundings = read_groups(model), {}
    for stored, kind in _WEIGHTS.items():
        names = [weight.name for weight in model.weights if weight.origin.dtype.name == stored]
        modules = [name.removesuffix(roles.WEIGHT) for name in names]
        chosen = _assign(model.name, [group for group in groups if group.weights == kind], modules)
        for name, module, group in zip(names, modules, chosen, strict=True):
            if (inputs := group.inputs) and group.is_static:
                offset = None if inputs.symmetric else f"{module}.input_zero_point"
                inputs = model.static_rounding(inputs.format, f"{module}.input_scale", offset)
            if inputs:
                roundings[name] = inputs
    return roundings


def _number_type(arguments: Mapping[str, Any]) -> tuple[str, int]:
    return str(arguments.get("type", "int")).lower(), arguments.get("num_bits", 8)


def _read_inputs(model: StoredModel, name: str, inputs: object) -> InputRounding:
    def refusal(what: str) -> ValueError:
        return model.not_applied(f"{what} in the input_activations of {name}")

    if not isinstance(inputs, dict) or not isinstance(inputs.get("num_bits", 8), int):
        raise refusal(repr(inputs))
    kind, bits = _number_type(inputs)
    size, symmetric = inputs.get("group_size"), bool(inputs.get("symmetric", True))
    format = _FORMATS.get((kind, bits))
    if format is None or not (symmetric or format == INT8):
        raise refusal(f"{'' if symmetric else 'asymmetric '}{kind}{bits}")
    if inputs.get("scale_dtype") not in (None, "torch.float32"):
        raise refusal(f"the scale_dtype {inputs['scale_dtype']}")
    strategy = str(inputs.get("strategy") or ("group" if size else "tensor")).lower()
    match strategy, inputs.get("dynamic") or False, size:
        case ("tensor", False, _) | ("token", True, _):
            return InputRounding(format, symmetric=symmetric, spans_all_codes=True)
        case "group", True, int() if size > 0:
            return InputRounding(format, group_size=size, symmetric=symmetric, spans_all_codes=True)
    # A dynamic scale for the whole tensor would depend on how a server batches its requests.
    raise refusal(f"{'dynamic' if inputs.get('dynamic') else 'static'} scales by {strategy}")


def _checked_targets(source: str, name: str, targets: object) -> list[str]:
    if not isinstance(targets, list) or not all(isinstance(each, str) for each in targets):
        raise ValueError(f"{source}: the targets of {name} must be a list of names")
    for target in targets:
        try:
            _matches(target, "")
        except re.error as error:
            raise ValueError(f"{source}: the target {target!r} of {name}: {error}") from None
    return targets


def _assign(source: str, groups: Sequence[Group], modules: Sequence[str]) -> list[Group]:
    """The group of each of the modules, which all store their weights as these groups do."""
    if len({(group.inputs, group.is_static) for group in groups}) == 1:
        return [groups[0]] * len(modules)
    # As loaders have it: a name wins over a pattern, and that over a class.
    by_target = {target: group for group in groups for target in group.targets}
    targets = sorted(by_target, key=lambda target: (target.startswith(_PATTERN), target))
    chosen = []
    for module in modules:
        kind = "Embedding" if roles.is_embedding(module) else "Linear"
        target = next((target for target in targets if _matches(target, module)), kind)
        if target not in by_target:
            raise ValueError(f"{source}: {module} is quantized, but no config group targets it")
        chosen.append(by_target[target])
    # Its targets may be a loader's names for modules that a class has taken here instead.
    unused = {group.name for group in groups} - {group.name for group in chosen}
    if modules and unused and "Linear" in by_target:
        raise ValueError(f"{source}: the targets of {min(unused)} match no layer in the files")
    return chosen


def _matches(target: str, module: str) -> bool:
    if target.startswith(_PATTERN):
        return re.match(target.removeprefix(_PATTERN), module) is not None
    return target == module
