"""Keeps the codes and scales of a source that is quantized already, in the blocks of a scheme."""

import numpy as np

import lowcast
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._streamed import FLOAT32, Array, bits


def repack_rows(layer: PlannedLayer, start: int, rows: Array) -> lowcast.QuantizedTensor:
    return repacked(layer, layer.weight.read_codes(start, start + len(rows)))


def repacked(layer: PlannedLayer, source: lowcast.QuantizedTensor) -> lowcast.QuantizedTensor:
    """The plan has made sure that each of the scheme's blocks lies within one of the source's."""
    scheme, columns, repacking = layer.scheme, layer.weight.columns, layer.repacking
    assert repacking is not None
    codes, scale, zero_point = source.codes, source.scale, source.zero_point
    if source.format != scheme.format:
        codes = bits.from_codes(codes, source.format)
    if source.global_scale is not None and repacking.global_scale is not None:
        ratio = float(source.global_scale) / repacking.global_scale
        scale = scale if ratio == 1 else times(scale, ratio)
    elif not scheme.microscaling:
        scale = scale.astype(FLOAT32, copy=False)
        if not scale.all():
            # Formats store a scale of 0 as 1, so its block must be zeros by its codes alone.
            is_kept = -(scale != 0).astype(np.int8)
            of_columns = is_kept.repeat(source.block[1], 1)[:, :columns]
            mask = bits.as_codes(of_columns, scheme.format).view(np.uint8)
            codes = (codes.view(np.uint8) & mask).view(codes.dtype)
            zero_point = None if zero_point is None else zero_point & is_kept
    height, width = scheme.block_rows, scheme.block_columns or columns
    blocks = np.arange(0, columns, width) // source.block[1]

    def in_blocks(part: Array) -> Array:
        is_as_it_was = height == 1 and len(blocks) == part.shape[1] and width == source.block[1]
        return part if is_as_it_was else part[::height].take(blocks, 1)

    return lowcast.QuantizedTensor(
        codes,
        scheme.format,
        in_blocks(scale),
        None if zero_point is None else in_blocks(zero_point),
        block=(height, width),
        global_scale=repacking.global_scale,
    )


def times(scale: Array, ratio: float) -> Array:
    """Scales for another global scale."""
    result: Array = (scale.astype(FLOAT32) * np.float32(ratio)).astype(scale.dtype)
    return result
