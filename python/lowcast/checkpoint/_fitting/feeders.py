"""Finds the norm or the layer that can divide a set's input columns by any factors.

A candidate is tried on a probe. It counts only if it scales those columns and changes nothing else.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowcast.checkpoint._fitting.notes import as_rows, first_state
from lowcast.checkpoint._fitting.probe import Probe, is_near
from lowcast.checkpoint._fitting.stages import Stage
from lowcast.checkpoint._forward.block import BlockLayer
from lowcast.checkpoint._layers import PlannedLayer

# Large enough to meet any clamp on the way, which factors would move.
_LEAST_FACTOR = 1024


class Norm(NamedTuple):
    """Its gain is its weight plus `offset`."""

    module: nn.Module
    offset: int


class Rows(NamedTuple):
    """Each input column is in proportion to the output of this layer that `of_column` gives."""

    layer: BlockLayer
    of_column: Tensor


Feeder = Norm | Rows


def find_feeders(
    probe: Probe,
    stages: Sequence[Stage],
    planned: Mapping[str, PlannedLayer],
    wanted: Collection[Stage],
) -> dict[Stage, Feeder]:
    """For the `wanted` ones among all of the block's stages."""
    # A layer that only images reach could share a norm, and no probe would show it.
    if any(not x.is_expert and name not in probe.calls for name, x in probe.block.layers.items()):
        return {}
    feeders = {}
    before: list[BlockLayer] = []
    for stage in stages:
        if stage.runs_once and stage in wanted:
            rows = (_rows(probe, stage, x) for x in before[::-1] if _scales_rows(planned[x.name]))
            feeder = _norm(probe, stage) or next(filter(None, rows), None)
            if feeder:
                feeders[stage] = feeder
        before = stage.layers if stage.runs_once and not stage.branch else []
    return feeders


def _scales_rows(layer: PlannedLayer) -> bool:
    """Scales of 8 bits are too coarse to take a factor."""
    scheme = layer.scheme
    return scheme.block_rows == 1 and not (scheme.microscaling or scheme.has_global_scale)


def _norm(probe: Probe, stage: Stage) -> Norm | None:
    x = probe.calls[stage.first.name].x
    for module, result in probe.results.items():
        own = dict(module.named_parameters())
        if not (
            {"weight"} <= own.keys() <= {"weight", "bias"}
            and all(each.shape == x.shape[-1:] for each in own.values())
            and all(map(probe.block.stored, own.values()))
            and is_near(first_state(result), x)
        ):
            continue
        factors = _distinct(x.shape[-1], x)
        for offset in (0, 1):
            changed = {name: each * factors for name, each in own.items()}
            changed["weight"] += offset * (factors - 1)
            with _having(module, changed):
                if _scales_only(probe, Probe(probe.block, probe.sample), stage, factors):
                    return Norm(module, offset)
    return None


def _rows(probe: Probe, stage: Stage, layer: BlockLayer) -> Rows | None:
    # A bias that the model adds afterwards is not scaled, and so fails the trial unless it is 0.
    if layer.bias is not None and probe.block.stored(layer.bias) is None:
        return None
    x, count = as_rows(probe.calls[stage.first.name].x), layer.shape[0]
    factors = _distinct(count, x)
    changed = Probe(probe.block, probe.sample, {layer.name: lambda output: output * factors})
    ratios = (as_rows(changed.calls[stage.first.name].x) * x).sum(0) / x.square().sum(0)
    ranks = ((ratios / _LEAST_FACTOR - 1) * count).nan_to_num_().round_().long()
    of_column = factors.argsort()[ranks.clamp_(0, count - 1)]
    is_whole = len(of_column.unique()) == count
    if is_whole and _scales_only(probe, changed, stage, factors[of_column]):
        return Rows(layer, of_column.cpu())
    return None


def _distinct(count: int, like: Tensor) -> Tensor:
    """In no order, so that it shows if neighbouring columns are mixed."""
    ranks = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return _LEAST_FACTOR * (1 + ranks.to(like) / count)


def _scales_only(probe: Probe, changed: Probe, stage: Stage, factors: Tensor) -> bool:
    names = {layer.name for layer in stage.layers}
    if changed.counts != probe.counts:
        return False
    for name, call in probe.calls.items():
        x = changed.calls[name].x
        if not (is_near(x, call.x * factors) if name in names else x.equal(call.x)):
            return False
    return all(map(torch.equal, probe.passed_on, changed.passed_on))


@contextmanager
def _having(module: nn.Module, parameters: Mapping[str, Tensor]) -> Iterator[None]:
    before = dict(module._parameters)
    module._parameters.update(parameters)
    try:
        yield
    finally:
        module._parameters.update(before)
