"""Gives the schemes that the user named the source's group size and zero points."""

import math
from collections.abc import Sequence
from dataclasses import replace

from lowcast._models import roles
from lowcast.checkpoint._options import Options
from lowcast.checkpoint._repacking.layers import has_zero_points, holds_codes, obstacle
from lowcast.checkpoint._schemes import LEAST_GROUP, Scheme
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import StreamedTensor, TransposedStack


def with_its_schemes(source: Source, options: Options) -> Options:
    """What the user has said of groups or of zero points stands."""
    weights = _weights(source)
    own = {scheme: _like(source, weights, scheme, options) for scheme in options.schemes}
    rules = tuple(rule._replace(scheme=own[rule.scheme]) for rule in options.layers)
    return replace(options, scheme=own[options.scheme], layers=rules)


def holds_some(source: Source, scheme: Scheme) -> bool:
    return any(obstacle(source, weight, scheme) is None for weight in _weights(source))


def _weights(source: Source) -> list[StreamedTensor]:
    """The quantized ones, but for those that no output has quantized."""
    return [
        weight.stored if isinstance(weight, TransposedStack) else weight
        for weight in (source.stored.weights if source.stored else ())
        if not roles.rule_for(module := weight.name.removesuffix(roles.WEIGHT), [roles.HEAD])
        and not roles.is_embedding(roles.last_part(module))
    ]


def _like(
    source: Source, weights: Sequence[StreamedTensor], scheme: Scheme, options: Options
) -> Scheme:
    held = [each for each in weights if each.coding and holds_codes(scheme, each.coding)]
    alike = [each for each in held if each.coding and each.coding.format == scheme.format] or held
    if not alike:
        return scheme
    own = scheme
    has_a_choice = len(scheme.group_sizes) > 1 or scheme.group_sizes == (None,)
    size = _group_size(alike)
    if has_a_choice and not options.is_group_size_named and (size or 0) % LEAST_GROUP == 0:
        own = replace(own, block_columns=size, group_sizes=(size,))
    may_add = scheme.takes_zero_points and not options.is_symmetry_named
    if may_add and any(has_zero_points(source, each) for each in alike):
        own = replace(own, symmetric=False)
    return own if options.writer.holds(own) and options.writer.as_stored(own) == own else scheme


def _group_size(weights: Sequence[StreamedTensor]) -> int | None:
    """The largest that fills every group of the source, its last one too. None for whole rows."""
    sizes = [(each.coding.block[1], each.columns) for each in weights if each.coding]
    if all(width >= columns for width, columns in sizes):
        return None
    return math.gcd(*(size for pair in sizes for size in pair))
