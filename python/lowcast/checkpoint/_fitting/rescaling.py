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
    factors = column_factors(scheme, weights, sizes, ties=feeder.of_column.numpy())
    by_row = np.empty(feeder.layer.shape[0], FLOAT32)
    by_row[feeder.of_column.numpy()] = factors
    name = feeder.layer.name
    fitted[name] = _with_rows_divided(fitted[name], planned[name], by_row)
    return factors, _divided(block, feeder.layer.bias, by_row)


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


def _with_rows_divided(layer: FittedLayer, planned: PlannedLayer, by_row: Array) -> FittedLayer:
    """Its scales are rounded again, which moves a weight far less than its code's rounding did."""
    q = layer.quantized
    scale = (q.scale / by_row[:, None]).astype(planned.dtype).astype(FLOAT32)
    quantized = lowcast.QuantizedTensor(q.codes, q.format, scale, block=q.block)
    return replace(layer, quantized=quantized)


def _divided(block: Block, bias: Tensor | None, factors: Array) -> dict[str, Array]:
    if bias is None:
        return {}
    name, values = _stored_values(block, bias)
    return {name: (values.astype(FLOAT32) / factors).astype(values.dtype)}


def _stored_values(block: Block, vector: Tensor) -> tuple[str, Array]:
    stored = block.stored(vector)
    assert stored is not None  # Or it would be no feeder.
    return stored.name, stored.read(0, stored.rows, stored.dtype).ravel()
