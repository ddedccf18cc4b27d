"""Plans a conversion that keeps as much of a quantized source as its loaders allow."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from lowcast.checkpoint._options import KV_CACHES, Options
from lowcast.checkpoint._plan import Plan, plan_quantize
from lowcast.checkpoint._planned_model import Fitted
from lowcast.checkpoint._repacking import activations, layers, schemes
from lowcast.checkpoint._source import Source

_NO_USE_FOR_DATA = "The data is not used: no fitting comes nearer to the source than its own codes."


class _Attempt(NamedTuple):
    source: Source
    options: Options
    # What it has that the next attempt gives up.
    feature: str


def plan_like_the_source(
    source: Source, destination: str, options: Options, fitted: Fitted | None = None
) -> Plan:
    """`plan_quantize`, with the source's own choices for whatever the user has left open."""
    source, options = activations.with_its_inputs(source, options)
    if options.kv_cache and options.data is None:
        source = _with_cache(source)
    if source.quantization is None:
        return plan_quantize(source, destination, options, fitted)
    if source.remote and source.is_readable:
        layers.look_ahead(source, options.schemes)
    plan = _best_plan(source, destination, options, fitted)
    if options.data is None or not all(layer.repacking for layer in plan.layers().values()):
        return plan
    if options.size is not None:
        raise ValueError(
            f"{source.name}: {options.scheme.name} holds its codes exactly, so more bits would "
            "gain nothing; leave out --size"
        )
    if options.kv_cache or any(scheme.needs_data for scheme in options.schemes):
        return plan
    plan = _best_plan(source, destination, replace(options, data=None), None)
    return replace(_with_notes(plan, [_NO_USE_FOR_DATA]), uses_data=False)


def _with_cache(source: Source) -> Source:
    if cached := activations.with_its_cache(source):
        return cached
    raise ValueError("--kv-cache needs --data for the scales of the keys and the values")


def _attempts(source: Source, options: Options) -> Iterator[_Attempt]:
    """From the most that could be kept to the least."""
    own = schemes.with_its_schemes(source, options)
    keeping = replace(own, keeps_source_floats=schemes.holds_some(source, own.scheme))
    is_repacked = any(schemes.holds_some(source, scheme) for scheme in own.schemes)
    is_open = options.kv_cache is None and options.data is None and options.writer.holds_kv_cache
    if is_repacked and is_open and (cached := activations.with_its_cache(source)):
        yield _Attempt(cached, replace(keeping, kv_cache=KV_CACHES[0]), "its FP8 cache")
    if keeping.keeps_source_floats and any(not each.is_decoded for each in source.tensors):
        yield _Attempt(source, keeping, "its float layers")
    if changed := [new for new in own.schemes if new not in options.schemes]:
        yield _Attempt(source, own, changed[0].description)
    symmetric = schemes.with_its_schemes(source, replace(options, is_symmetry_named=True))
    if symmetric.schemes not in (own.schemes, options.schemes):
        yield _Attempt(source, symmetric, "its group size")


def _best_plan(source: Source, destination: str, options: Options, fitted: Fitted | None) -> Plan:
    """That of the first attempt which each loader that counts takes as well as the plain one."""
    plans: list[tuple[_Attempt, Plan | ValueError]] = []
    for attempt in (*_attempts(source, options), _Attempt(source, options, "")):
        try:
            plan = plan_quantize(attempt.source, destination, attempt.options, fitted)
        except ValueError as error:
            plans.append((attempt, error))
            continue
        plans.append((attempt, plan))
        if not _objections(plan, options):
            break
    usable = [(n, plan) for n, (_, plan) in enumerate(plans) if isinstance(plan, Plan)]
    if not usable:
        assert isinstance(plans[0][1], ValueError)
        raise plans[0][1]
    place, best = min(usable, key=lambda item: len(_objections(item[1], options)))
    if place == 0:
        return best
    attempt, outcome = plans[place - 1]
    why = "; ".join(_objections(outcome, options)) if isinstance(outcome, Plan) else str(outcome)
    why = why.removeprefix(f"{source.name}: ").rstrip(".")
    note = f"The output does not follow the source in {attempt.feature}: {why}."
    return _with_notes(best, [note])


def _objections(plan: Plan, options: Options) -> list[str]:
    """Of the loaders that count."""
    return [
        f"{loader.name} would not load it ({loader.note})"
        for loader in plan.report.loaders
        if loader.loads is False and loader.name.lower() in options.loaders_that_count
    ]


def _with_notes(plan: Plan, notes: list[str]) -> Plan:
    return replace(plan, report=replace(plan.report, notes=(*plan.report.notes, *notes)))
