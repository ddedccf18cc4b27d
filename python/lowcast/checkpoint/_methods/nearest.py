"""Rounds each weight to the nearest code, with a scale from its block's own values."""

import lowcast
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._streamed import Array, DType


def nearest(
    rows: Array,
    scheme: Scheme,
    dtype: DType,
    global_scale: float | None = None,
    *,
    search: bool = True,
) -> lowcast.QuantizedTensor:
    """With no `global_scale`, a scheme that has one takes it from these rows.

    Only such a scheme searches: its FP8 scales are so coarse that the nearest is often not best.
    """
    if scheme.has_global_scale:
        return lowcast.nvfp4_quant(rows, global_scale=global_scale, search=search)
    if scheme.microscaling:
        return lowcast.mx_quant(rows, scheme.format, scale_rule="even")
    block = (scheme.block_rows, scheme.block_columns or rows.shape[1])
    if scheme.symmetric:
        return lowcast.block_quant(rows, scheme.format, block, scale_dtype=dtype)
    return lowcast.block_quant(rows, scheme.format, block, scale_dtype=dtype, symmetric=False)


def round_rows(layer: PlannedLayer, start: int, rows: Array) -> lowcast.QuantizedTensor:
    # Each piece of a layer would otherwise find a global scale of its own.
    assert layer.global_scale or not layer.scheme.has_global_scale or len(rows) == layer.weight.rows
    return nearest(rows, layer.scheme, layer.dtype, layer.global_scale)
