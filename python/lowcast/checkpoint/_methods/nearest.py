"""Rounds each weight to the nearest code, with a scale from its block's largest magnitude."""

import lowcast
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._streamed import Array, DType


def nearest(rows: Array, scheme: Scheme, dtype: DType) -> lowcast.QuantizedTensor:
    if scheme.microscaling:
        return lowcast.mx_quant(rows, scheme.format, scale_rule="even")
    block = (scheme.block_rows, scheme.block_columns or rows.shape[1])
    return lowcast.block_quant(rows, scheme.format, block, scale_dtype=dtype)


def round_rows(layer: PlannedLayer, start: int, rows: Array) -> lowcast.QuantizedTensor:
    return nearest(rows, layer.scheme, layer.dtype)
