"""Multiplies a set's columns by factors that make them easier to round, and divides its feeder.

The float model computes the same either way, so both streams stay in the source's own terms.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from torch import Tensor

import lowcast
from lowcast.checkpoint._fitting.feeders import Feeder, Norm
from lowcast.checkpoint._fitting.stages import Stage
from lowcast.checkpoint._forward.block import Block
from lowcast.checkpoint._layers import FittedLayer, PlannedLayer
from lowcast.checkpoint._methods.column_factors import InputSizes, column_factors
from lowcast.checkpoint._streamed import FLOAT32, Array


def rescale_stage(
    block: Block,
    stage: Stage,
    feeder: Feeder,
    sizes: InputSizes,
    planned: Mapping[str, PlannedLayer],
    fitted: dict[str, FittedLayer],
) -> tuple[Array, dict[str, Array]]:
    """The columns' factors, and the float tensors that change. A feeding layer is `fitted` anew."""
    scheme = planned[stage.first.name].scheme
    weights = [layer.weight.cpu().numpy() for layer in stage.layers]
    if isinstance(feeder, Norm):
        return _through_norm(block, feeder, column_factors(scheme, weights, sizes))
    name, ties = feeder.layer.name, feeder.of_column.numpy()
    wanted = np.empty(feeder.layer.shape[0], FLOAT32)
    wanted[ties] = column_factors(scheme, weights, sizes, ties)
    fitted[name], by_row = _through_rows(fitted[name], planned[name], wanted)
    return by_row[ties], _divided(block, feeder.layer.bias, by_row)


def _through_norm(block: Block, norm: Norm, wanted: Array) -> tuple[Array, dict[str, Array]]:
    name, weight = _stored_values(block, norm.module.weight)
    gain = weight.astype(FLOAT32) + norm.offset
    new_weight = (gain / wanted - norm.offset).astype(weight.dtype)
    # The factors are those that the rounded weight really gives.
    with np.errstate(divide="ignore", invalid="ignore"):
        factors = gain / (new_weight.astype(FLOAT32) + norm.offset)
    is_usable = np.isfinite(factors) & (factors > 0)
    factors = np.where(is_usable, factors, np.float32(1))
    changed = {name: np.where(is_usable, new_weight, weight)}
    return factors, changed | _divided(block, getattr(norm.module, "bias", None), factors)


def _through_rows(
    layer: FittedLayer, planned: PlannedLayer, wanted: Array
) -> tuple[FittedLayer, Array]:
    """The layer with its scales divided and rounded again, and the factor that each row got.

    With one scale to a row that factor is exact. With more, each is off by far less than a code.
    """
    q = layer.quantized
    scale = (q.scale / wanted[:, None]).astype(planned.dtype).astype(FLOAT32)
    quantized = lowcast.QuantizedTensor(q.codes, q.format, scale, q.zero_point, block=q.block)
    before, after = q.scale.sum(axis=1), scale.sum(axis=1)
    factors = np.divide(before, after, out=wanted.copy(), where=after > 0)
    return replace(layer, quantized=quantized), factors


def _divided(block: Block, bias: Tensor | None, factors: Array) -> dict[str, Array]:
    if bias is None:
        return {}
    name, values = _stored_values(block, bias)
    return {name: (values.astype(FLOAT32) / factors).astype(values.dtype)}


def _stored_values(block: Block, vector: Tensor) -> tuple[str, Array]:
    stored = block.stored(vector)
    assert stored is not None  # Or it would be no feeder.
    return stored.name, stored.read(0, stored.rows, stored.dtype).ravel()
