"""The order in which a block's layers are fitted, and what each does in the block.

No model family is named here. Layers form a set if they are given one tensor, and a layer writes
to the residual stream if a change in its output comes out of a sum unchanged.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowcast.checkpoint._fitting.probe import Call, Probe, is_near
from lowcast.checkpoint._forward import nested
from lowcast.checkpoint._forward.block import Block, BlockLayer
from lowcast.checkpoint._layers import PlannedLayer

LayerSet = tuple[BlockLayer, ...]

_EXPERT_NUMBER = re.compile(r"\d+(?=\.\w+$)")


class Branch(NamedTuple):
    """A module whose whole effect is one layer's output, as an MLP's is its last layer's."""

    module: nn.Module
    # The Nones that follow the output, if it is returned in a tuple.
    padding: tuple[None, ...] | None


@dataclass(frozen=True, eq=False)
class Stage:
    """Layers whose inputs are settled once all earlier stages are quantized.

    Attributes:
        sets: Those of a set share an input and a scheme. There is one set, or one for each
            routed expert.
        runs_once: Each layer is called once in a pass.
        sum_reader: If the one layer is added to the residual stream, the module that is given the
            sum. It is the block itself if the sum is the block's output.
        outlet: For layers that feed an attention, the name of the one that takes its result.
    """

    sets: tuple[LayerSet, ...]
    runs_once: bool = False
    sum_reader: nn.Module | None = None
    branch: Branch | None = None
    outlet: str | None = None

    @property
    def first(self) -> BlockLayer:
        return self.sets[0][0]

    @property
    def layers(self) -> list[BlockLayer]:
        return [layer for layers in self.sets for layer in layers]

    @property
    def aims_at_outputs(self) -> bool:
        """The float outputs are kept as its aim. Otherwise the float inputs are, being fewer."""
        rows, columns = self.first.shape
        is_alone = len(self.sets[0]) == 1 and not (self.outlet or self.first.is_expert)
        return self.sum_reader is not None or (is_alone and rows <= columns)


def find_stages(probe: Probe, planned: Mapping[str, PlannedLayer]) -> list[Stage]:
    """For those of the planned layers that text reaches, in the order in which they run."""
    first_of_kind: dict[str, Call] = {}
    for name, call in probe.calls.items():
        if name in planned:
            first_of_kind.setdefault(_kind(call.layer), call)
    sharers: dict[object, list[Call]] = {}
    for call in first_of_kind.values():
        tensor = call.x.data_ptr(), call.x.shape, call.x.stride()
        key = tensor, call.layer.is_expert, call.attention, planned[call.layer.name].scheme
        sharers.setdefault(key, []).append(call)

    stages, width = [], probe.hidden.shape[-1]
    for calls in sharers.values():
        layers = tuple(call.layer for call in calls)
        if layers[0].is_expert:
            stages.append(Stage(_sets_of_experts(probe.block, planned, layers)))
            continue
        stage = Stage((layers,), all(probe.counts[layer.name] == 1 for layer in layers))
        if stage.runs_once and (outlet := _outlet(probe, calls)):
            stage = replace(stage, outlet=outlet)
        elif stage.runs_once and len(calls) == 1 and layers[0].shape[0] == width:
            changed = Probe(probe.block, probe.sample, {layers[0].name: torch.neg})
            reader = _sum_reader(probe, changed, calls[0].output)
            stage = replace(stage, sum_reader=reader, branch=_branch(probe, changed, layers[0]))
        stages.append(stage)
    return stages


def _kind(layer: BlockLayer) -> str:
    """The same for the layers that have one place in each expert."""
    return _EXPERT_NUMBER.sub("*", layer.name) if layer.is_expert else layer.name


def _sets_of_experts(block: Block, names: Collection[str], like: LayerSet) -> tuple[LayerSet, ...]:
    kinds = set(map(_kind, like))
    sets: dict[str, list[BlockLayer]] = {}
    for name, layer in block.layers.items():
        if name in names and layer.is_expert and _kind(layer) in kinds:
            sets.setdefault(layer.name.rpartition(".")[0], []).append(layer)
    return tuple(map(tuple, sets.values()))


def _outlet(probe: Probe, calls: list[Call]) -> str | None:
    if (attention := calls[0].attention) is None:
        return None
    *_, last = (call for call in probe.calls.values() if call.attention is attention)
    is_plain = probe.counts[last.layer.name] == 1 and last.layer.shape[0] == probe.hidden.shape[-1]
    return last.layer.name if is_plain and all(call is not last for call in calls) else None


def _sum_reader(probe: Probe, changed: Probe, output: Tensor) -> nn.Module | None:
    for module, state in probe.states.items():
        other = changed.states.get(module)
        # A dropout, or a norm before the sum, is given the output alone.
        if other is not None and is_near(state - other, 2 * output) and not _is(state, output):
            return module
    return None


def _branch(probe: Probe, changed: Probe, layer: BlockLayer) -> Branch | None:
    def is_branch(module: nn.Module, seen: Probe) -> bool:
        result = next(nested.tensors_in(seen.results.get(module)), None)
        fits = result is not None and result.shape == seen.states[module].shape
        return fits and _is(result, seen.calls[layer.name].output)

    found = [each for each in probe.results if is_branch(each, probe) and is_branch(each, changed)]
    if not found:
        return None
    module = max(found, key=lambda each: len(list(each.modules())))
    result = probe.results[module]
    return Branch(module, result[1:] if isinstance(result, tuple) else None)


def _is(a: Tensor, b: Tensor) -> bool:
    return bool(a.flatten().equal(b.flatten()))
