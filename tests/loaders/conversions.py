"""The conversions that each family is tried in."""

import json
import re
import zlib
from functools import cache

import made_up_data
from lowcast._files import activation_scales
from lowcast._files.activation_scales import ActivationScales, InputScales
from lowcast._files.model_files import open_model
from lowcast._models import roles, trials
from lowcast.checkpoint import quantize
from lowcast.checkpoint._formats import FORMATS
from lowcast.checkpoint._schemes import SCHEMES, find_scheme

_STATIC = "w8a8-static"
# By their fewest bits, three schemes to put side by side. A format takes the first that it holds.
_MIXES = {
    8: [("w8a8", "fp8", "w8a8"), ("w8a8", "mxfp8", "w8a8")],
    4: [("w4a16", "fp8", "nvfp4a16"), ("w4a8", "mxfp8", "w8a16")],
}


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

    layers = list(dict.fromkeys(experts))
    found = {}
    for format in FORMATS.values():
        if not format.suits(json.loads((source / "config.json").read_text())["model_type"]):
            continue
        held = [name for name, each in SCHEMES.items() if format.holds(format.as_stored(each))]
        own = _in_any_model(held, turns, scales, mixed)
        if has_experts:
            own |= _with_experts(own, held, dense, layers)
        if format.holds_kv_cache and made_up_data.attentions(dense):
            with_cache = {"kv_cache": "fp8", "data": made_up_data.DATA}
            ignore = ["experts"] * has_experts
            own[trials.KV_CACHE] = {"scheme": held[0], "ignore": ignore} | with_cache
        for name, options in own.items():
            if _can_write(format, options):
                ignore = [*options.get("ignore", ()), *_exactly(_for_vllm_alone(source, format))]
                own_options = {"format": format.name, "ignore": ignore}
                found[trials.in_format(format.name, name)] = options | own_options
    return found, {*map(roles.last_part, modules), *[trials.EXPERTS] * has_experts}


def _in_any_model(held, turns, scales, mixed_scales):
    found = {name: {"scheme": name} for name in SCHEMES}
    found[_STATIC]["calibration"] = scales
    for name in (name for name, each in SCHEMES.items() if each.activations == "local"):
        found[name]["data"] = made_up_data.DATA
    for name in (name for name, each in SCHEMES.items() if each.takes_zero_points):
        found[find_scheme(name, asymmetric=True).label] = {"scheme": name, "asymmetric": True}
    found[trials.SOME_LAYERS] = {"scheme": held[0], "ignore": _exactly(turns[0])}
    found[trials.SOME_STATIC] = {
        "scheme": _STATIC,
        "calibration": mixed_scales,
        "ignore": _exactly(turns[2]),
    }
    for bits, choices in _MIXES.items():
        if schemes := next((each for each in choices if set(each) <= set(held)), None):
            rules = {k: v for turn, v in zip(turns, schemes, strict=True) for k in _exactly(turn)}
            found[trials.mixed(bits)] = {"scheme": schemes[0], "layers": rules}
    return found


def _with_experts(others, held, dense, layers):
    """`layers` are the modules that each hold a layer's experts."""
    found = {
        trials.float_experts(name): options | {"ignore": [*options.get("ignore", ()), "experts"]}
        for name, options in others.items()
    }
    first = layers[0] if len(layers) > 1 else "*"  # Which leaves it untried.
    plain = next((name for name in held if not SCHEMES[name].is_packed), None)
    packed = next((name for name in held if SCHEMES[name].bits == 4), None)
    for bits, scheme in ((8, plain), (4, packed)):
        if scheme:
            found[trials.some_experts(bits)] = {"scheme": scheme, "ignore": [first]}
    for case in trials.TRIED_IN_EXPERTS_ALONE:
        found[trials.only_experts(case)] = others[case] | {"ignore": _exactly(dense)}
    if plain and packed and layers:
        found[trials.EXPERTS_APART] = {"scheme": plain, "layers": {"experts": packed}}
        if len(layers) > 1:
            found[trials.MIXED_EXPERTS] = {"scheme": plain, "layers": {first: packed}}
    return found


@cache
def _for_vllm_alone(source, format):
    """The layers that stay in float unless `--for` is given, as the trials give it."""
    scheme = next(each for each in SCHEMES.values() if format.holds(format.as_stored(each)))
    shapes = {
        tensor.name.removesuffix(roles.WEIGHT): tensor.shape
        for tensor in open_model(str(source)).tensors
        if len(tensor.shape) == 2
    }
    return [
        module
        for module, shape in shapes.items()
        if format.misfit(scheme, module, shape, format.default_loaders)
        and not format.misfit(scheme, module, shape, ["vllm"])
    ]


def _can_write(format, options):
    scheme = find_scheme(options["scheme"], asymmetric=options.get("asymmetric", False))
    return format.holds(format.as_stored(scheme))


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
