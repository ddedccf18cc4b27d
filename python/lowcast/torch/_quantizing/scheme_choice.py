"""Gives each layer its scheme, by the converter's own choice."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from lowcast._models.families import family_of
from lowcast._models.roles import WEIGHT
from lowcast._torch_base.linear import weight_of
from lowcast.checkpoint import _selection
from lowcast.checkpoint._chooser import VECTOR, Reason
from lowcast.checkpoint._formats.compressed_tensors import NAME
from lowcast.checkpoint._layer_rules import LayerRule, LayersLike, read_rules
from lowcast.checkpoint._options import OWN_LOADER, Options
from lowcast.checkpoint._schemes import Scheme, find_schemes
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import FLOAT32

from .._linear_layers import LinearLayers
from .._shapes import ShapeOnly, model_types

_SOURCE = "the model"
_KEYWORDS = {
    r"--group-size (\d+)": r"group_size=\1",
    r"--scheme ([\w-]+)": r"scheme='\1'",
    r"--layers (\S+=[\w-]+)": r"layers='\1'",
    r"--(layers|asymmetric)": r"\1",
    r"^ignore ": "exclude ",
    r"ignored by ": "excluded by ",
    rf"^{_SOURCE}: ": "",
}


def read_options(
    scheme: str, group_size: int | None, asymmetric: bool, layers: LayersLike, exclude: list[str]
) -> Options:
    named = read_rules(layers)
    first, *others = find_schemes([scheme, *(name for _, name in named)], group_size, asymmetric)
    rules = tuple(LayerRule(rule[0], each) for rule, each in zip(named, others, strict=True))
    return Options(first, NAME, tuple(exclude), OWN_LOADER, layers=rules)


def in_keywords(message: str) -> str:
    """The converter's messages name the options of its command."""
    for option, keyword in _KEYWORDS.items():
        message = re.sub(option, keyword, message)
    return message


def choose(
    model: nn.Module, candidates: LinearLayers, options: Options
) -> tuple[LinearLayers, dict[str, Scheme]]:
    """Those of the candidates that are to be quantized, and the scheme of each."""
    types, layers = model_types(model), candidates.layers
    if not layers:
        return candidates, {}
    # They cannot be replaced, so the layers that are fused with them stay in float too.
    fixed = [name for names in candidates.refused.values() for name in names]
    ignore = (*options.ignore, *(f"re:{re.escape(name)}$" for name in fixed))
    options = replace(options, ignore=ignore, takes_every_matrix=not types)
    selection = _selection.select(_source(types, list(_tensors(model, candidates))), options)

    schemes = {name.removesuffix(WEIGHT): scheme for name, scheme in selection.schemes.items()}
    refused = defaultdict(list)
    for name in layers:
        reason = selection.reasons.get(name + WEIGHT)
        if reason and reason.remedy:
            refused[in_keywords(f"{reason.text} (try {reason.remedy})")].append(name)
    for cause, names in candidates.refused.items():
        # The rest would have stayed anyway, as a router does.
        reasons = ((name, selection.reasons[name + WEIGHT]) for name in names)
        refused[cause] += [name for name, reason in reasons if _is_news(reason)]
    kept = {cause: names for cause, names in refused.items() if names}
    return replace(candidates.only(schemes), refused=kept), schemes


def _is_news(reason: Reason) -> bool:
    return reason.is_exception or reason == VECTOR


def _tensors(model: nn.Module, candidates: LinearLayers) -> Iterator[ShapeOnly]:
    """Every module is listed, so that patterns find it. Only Linear layers are matrices."""
    layers = candidates.layers
    refused = {name for names in candidates.refused.values() for name in names}
    for name, module in model.named_modules():
        if name in layers:
            yield ShapeOnly(name, weight_of(module).shape)
        elif name in refused and isinstance(module, nn.Linear):
            yield ShapeOnly(name, (module.out_features, module.in_features))
        else:
            yield ShapeOnly(name, ())


def _source(types: Iterable[str], tensors: list[Any]) -> Source:
    # A family is refused for its Conv1D layers only in files, which do not show the transpose.
    config: dict[str, Any] = {}
    for kind in reversed([kind for kind in types if not family_of([kind]).conv1d]):
        config = {"model_type": kind, "text_config": config}
    return Source(_SOURCE, config, "", FLOAT32, tensors, [], 0, None, [], Path(), ())
