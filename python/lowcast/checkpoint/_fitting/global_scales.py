"""The global scale of each fused set's weights, which must be settled before any is rounded."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import lowcast
from lowcast._models.roles import scale_key
from lowcast.checkpoint._fitting.stages import Stage
from lowcast.checkpoint._forward.block import Block
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._streamed import Array


class WeightScales:
    """A fit moves the weights a little, for which `nvfp4_global_scale` leaves room."""

    def __init__(self, block: Block, planned: Mapping[str, PlannedLayer]) -> None:
        self._block = block
        self._planned = planned
        self._sets: dict[str, list[str]] = defaultdict(list)
        self._scales: dict[str, float] = {}
        for name, layer in planned.items():
            if layer.scheme.has_global_scale:
                self._sets[scale_key(name)].append(name)

    def are_within(self, stage: Stage) -> bool:
        """No layer outside shares a global scale with it, so its columns may get factors."""
        names = {layer.name for layer in stage.layers}
        return all(names.issuperset(self._sets.get(scale_key(name), ())) for name in names)

    def settled(self, name: str, factors: Array | int = 1) -> PlannedLayer:
        """The layer with its global scale, if it has one. The factors are those of its set."""
        layer, key = self._planned[name], scale_key(name)
        if not layer.scheme.has_global_scale:
            return layer
        if key not in self._scales:
            amax = max(self._largest(member, factors) for member in self._sets[key])
            self._scales[key] = lowcast.nvfp4_global_scale(amax)
        return replace(layer, global_scale=self._scales[key])

    def _largest(self, name: str, factors: Array | int) -> float:
        low, high = self._block.layers[name].weight.aminmax(dim=0)
        return float((high.maximum(-low).cpu().numpy() * factors).max())
