"""Carries the scales of a source's activations and of its cache over, in place of data."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lowcast._files.activation_scales import InputScales
from lowcast._models import roles
from lowcast.checkpoint import _kv_cache
from lowcast.checkpoint._activations import INT8, InputRounding
from lowcast.checkpoint._options import Options, lack_of_data
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._selection import Selection
from lowcast.checkpoint._source import Source

_INPUT_SCALE = re.compile(r"[._]input_(global_)?scale$")
_NUMBER = re.compile(r"\b\d+\b")


def with_its_inputs(source: Source, options: Options) -> tuple[Source, Options]:
    """Refuses a scheme that needs input scales, where neither the user nor the source has them."""
    has_scales = options.data is not None or options.calibration is not None
    lacking = [
        scheme
        for scheme in options.schemes
        if scheme.needs_data
        and not (has_scales if scheme.activations == "static" else options.data)
    ]
    if not lacking:
        return source, options
    stored = source.stored
    if stored is None or not any(map(_INPUT_SCALE.search, stored.tensors)):
        raise lack_of_data(lacking[0])
    if source.is_readable:
        found = stored.format.input_roundings(stored)
        inputs = {
            each.origin.name: found[each.name] for each in stored.weights if each.name in found
        }
        for scheme in lacking:
            if not any(_serves(rounding, scheme) for rounding in inputs.values()):
                raise lack_of_data(scheme)
        options = replace(options, source_inputs=inputs)
    dropped = [name for name in source.dropped_tensors if not _INPUT_SCALE.search(name)]
    return replace(source, dropped_tensors=dropped), options


def _serves(rounding: InputRounding | None, scheme: Scheme) -> bool:
    if rounding is None or scheme.activations == "local":
        return bool(rounding and rounding.global_scale)
    return rounding.format == INT8 and rounding.scale is not None


def _stated(
    selection: Selection, inputs: Mapping[str, InputRounding], activations: str
) -> dict[str, InputRounding | None]:
    """By module, for the layers whose schemes have such activations."""
    found = {}
    for weight in selection.chosen:
        scheme, rounding = selection.choices[weight.name].scheme, inputs.get(weight.origin.name)
        if scheme.activations == activations:
            found[weight.name.removesuffix(roles.WEIGHT)] = (
                rounding if _serves(rounding, scheme) else None
            )
    return found


def input_global_scales(
    selection: Selection, inputs: Mapping[str, InputRounding]
) -> dict[str, float | None]:
    stated = _stated(selection, inputs, "local")
    if lacking := [module for module, rounding in stated.items() if rounding is None]:
        scheme = selection.choices[lacking[0] + roles.WEIGHT].scheme
        raise ValueError(f"the source has no input scale for {lacking[0]}: {lack_of_data(scheme)}")
    return {module: rounding.global_scale for module, rounding in stated.items() if rounding}


def static_scales(
    selection: Selection, inputs: Mapping[str, InputRounding]
) -> dict[str, InputScales | None]:
    """A layer that has none is to find a scale for each token."""

    def scales(step: float, offset: int) -> InputScales:
        # Without the offset, the same range takes a longer step.
        reach = max(128 + offset, 127 - offset) / 127 if offset else 1
        return InputScales(step * reach, step, offset)

    return {
        module: scales(rounding.scale, rounding.offset) if rounding and rounding.scale else None
        for module, rounding in _stated(selection, inputs, "static").items()
    }


def with_its_cache(source: Source) -> Source | None:
    """With the scales of its FP8 cache among its tensors. None unless each attention has them."""
    stored = source.stored
    try:
        if stored is None or not _kv_cache.is_quantized(stored):
            return None
    except ValueError:  # It is another kind of cache.
        return None
    names = _kv_cache.scale_names(stored)
    attentions = set(names.values())
    kinds = {_NUMBER.sub("*", name) for name in attentions}
    drafts = roles.draft_blocks(source.setting("num_hidden_layers"))
    parents = {tensor.name.rsplit(".", 2)[0] for tensor in source.tensors}
    alike = {name for name in parents if _NUMBER.sub("*", name) in kinds}
    lacking = (name for name in alike - attentions if not drafts.pattern.match(name))
    if not attentions or not attentions <= parents or any(lacking):
        return None
    caches = dict.fromkeys(attentions, _kv_cache.CacheScales())
    if source.is_readable:
        caches = _kv_cache.stored_scales(stored)
    # One scale serves all heads.
    largest = {
        name: _kv_cache.CacheScales(*(np.max(each, keepdims=True) for each in caches[name]))
        for name in sorted(caches)
    }
    dropped = [name for name in source.dropped_tensors if name not in names]
    return _kv_cache.with_scales(replace(source, dropped_tensors=dropped), largest)
