"""Chooses a family's own layout, where its loaders take its quantized experts in no other."""

from dataclasses import replace

from lowcast._models import roles
from lowcast.checkpoint._formats import FORMATS
from lowcast.checkpoint._formats.format import WritableFormat, listed
from lowcast.checkpoint._options import Options
from lowcast.checkpoint._selection import select
from lowcast.checkpoint._source import Source


def own_format(source: Source) -> WritableFormat | None:
    model_type = source.model_types[0]
    return next((each for each in FORMATS.values() if model_type in each.model_types), None)


def with_format_for(source: Source, options: Options) -> Options:
    """Refuses another family's layout."""
    own, named = own_format(source), options.writer
    if not named.suits(source.model_types[0]):
        raise ValueError(
            f"{source.name}: the format {named.name} is only for the model type "
            f"{listed(named.model_types)}, not {source.model_types[0]!r}"
        )
    if own is None or options.is_format_named or not _serves(own, options):
        return options
    modules = (name.removesuffix(roles.WEIGHT) for name in select(source, options).choices)
    has_experts = any(map(roles.ROUTED_EXPERT.match, modules))
    return replace(options, format=own.name) if has_experts else options


def _serves(format: WritableFormat, options: Options) -> bool:
    if options.size or options.kv_cache:
        return False
    schemes = (*options.schemes, *(options.assigned or {}).values())
    return all(map(format.holds, schemes)) and set(options.loaders_that_count) <= {*format.loaders}
