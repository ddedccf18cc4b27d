"""The conversions that each family is tried in."""

import re
import zlib

from lowcast._files import activation_scales
from lowcast._files.activation_scales import ActivationScales, InputScales
from lowcast._models import roles, trials
from lowcast.checkpoint import quantize
from lowcast.checkpoint._formats import FORMATS
from lowcast.checkpoint._schemes import SCHEMES

_STATIC = "w8a8-static"


def quantized_modules(source, ignore=()):
    plan = quantize(source, source.with_name("unused"), "w8a8", **_plan_only(ignore))
    return [layer.name for layer in plan.layers]


def cases(source):
    """The keywords of `quantize` for each case, by its name in the table."""
    try:
        modules = quantized_modules(source)
    except ValueError as error:
        if "--ignore experts" not in str(error):
            raise
        modules, has_experts = quantized_modules(source, ["experts"]), True
    else:
        has_experts = any(map(roles.ROUTED_EXPERT.match, modules))
    experts = [expert[1] for expert in map(roles.ROUTED_EXPERT.match, modules) if expert]
    dense = [module for module in modules if not roles.ROUTED_EXPERT.match(module)]
    turns = _turns(dense)
    scales = write_scales(source.with_name("scales.json"), dense)
    mixed = write_scales(source.with_name("mixed.json"), dense, per_token=turns[1])

    found = {name: {"scheme": name} for name in SCHEMES}
    found[_STATIC]["calibration"] = scales
    found[trials.SOME_LAYERS] = {"scheme": "w8a8", "ignore": _exactly(turns[0])}
    found[trials.SOME_STATIC] = {
        "scheme": _STATIC,
        "calibration": mixed,
        "ignore": _exactly(turns[2]),
    }
    if has_experts:
        found |= {
            trials.float_experts(name): options
            | {"ignore": [*options.get("ignore", ()), "experts"]}
            for name, options in found.items()
        }
        for scheme in ("w8a8", "w4a16"):
            first = [experts[0]] if len(set(experts)) > 1 else ["*"]  # Which leaves it untried.
            found[trials.some_experts(SCHEMES[scheme].bits)] = {"scheme": scheme, "ignore": first}
        found[trials.only_experts("w4a16")] = {"scheme": "w4a16", "ignore": _exactly(dense)}
    return {
        trials.in_format(format.name, name): options | {"format": format.name}
        for format in FORMATS.values()
        for name, options in found.items()
        if format.holds(SCHEMES[options["scheme"]])
    }, {*map(roles.last_part, modules), *[trials.EXPERTS] * has_experts}


def write_scales(path, modules, per_token=()):
    """Each fused set gets a scale of its own, so that one in the wrong place shows."""
    layers = {}
    for module in modules:
        scale = (1 + zlib.crc32(roles.fusion_key(module).encode()) % 64 / 64) / 16
        layers[module] = InputScales(scale, scale, 3, per_token=module in per_token)
    activation_scales.write(path, ActivationScales("a model", "minmax", 16, layers))
    return path


def _turns(modules):
    """Deals the fused sets into three, so that neighbours differ both in a block and across."""
    kinds, turns = {}, ([], [], [])
    for module in modules:
        key = roles.fusion_key(module)
        kind = kinds.setdefault(re.sub(r"\b\d+\b", "", key), len(kinds))
        turns[(kind + sum(map(int, re.findall(r"\b\d+\b", key)))) % 3].append(module)
    return turns


def _exactly(modules):
    return [f"re:{re.escape(module)}$" for module in modules]


def _plan_only(ignore):
    return {"ignore": ignore, "loader": "lowcast", "dry_run": True}
