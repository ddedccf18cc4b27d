"""Divides the solving of a stage's layers among the workers of a team."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lowcast.checkpoint._fitting.stages import Stage
from lowcast.checkpoint._forward.block import BlockLayer

# The covariance of a layer with more outputs would cost more than all else of its block.
MOST_COUPLED_ROWS = 8192
# So many fill the solver's vectors.
_LEAST_ROWS = 32


class Part(NamedTuple):
    """Rows of a layer that are solved together."""

    layer: BlockLayer
    rows: slice


def whole(layers: Sequence[BlockLayer]) -> list[Part]:
    return [Part(layer, slice(0, layer.shape[0])) for layer in layers]


def coupled_layers(stage: Stage, count: int) -> dict[BlockLayer, int]:
    """Those whose rows make up for each other, each with the rank that solves it whole."""
    layers = (x for x in stage.layers if stage.outlet and x.shape[0] <= MOST_COUPLED_ROWS)
    loads, ranks = [0] * count, {}
    for layer in sorted(layers, key=lambda layer: -layer.shape[0]):
        rank = ranks[layer] = loads.index(min(loads))
        loads[rank] += layer.shape[0]
    return ranks


def divide(stage: Stage, block_rows: int, count: int) -> list[list[Part]]:
    """Each rank's parts. The rows of a layer that is not coupled follow each other by rank."""
    parts: list[list[Part]] = [[] for _ in range(count)]
    coupled, unit = coupled_layers(stage, count), math.lcm(block_rows, _LEAST_ROWS)
    for layer in stage.layers:
        if layer in coupled:
            parts[coupled[layer]] += whole([layer])
            continue
        height = layer.shape[0]
        step = unit * math.ceil(height / unit / count)
        for own, start in zip(parts, range(0, height, step), strict=False):
            own.append(Part(layer, slice(start, min(start + step, height))))
    return parts
