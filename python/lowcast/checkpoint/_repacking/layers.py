"""Finds the layers whose codes and scales their scheme can hold exactly."""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from lowcast._files.safetensors import DTYPES
from lowcast._models import roles
from lowcast.checkpoint._layers import PlannedLayer, Repacking
from lowcast.checkpoint._methods.repacked import times
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import (
    FLOAT32,
    MODEL_DTYPES,
    Coding,
    DecodedTensor,
    DType,
    StreamedTensor,
)

_POWERS_OF_TWO = DTYPES["F8_E8M0"]
_SHARDS_AT_ONCE = 8
_UNLIKE_GLOBAL_SCALES = "loaders fuse them under one global scale, and the source's differ"


def obstacle(source: Source, weight: StreamedTensor, scheme: Scheme) -> str | None:
    """Why the scheme cannot hold the codes of such weights. On the hub, it goes by the settings."""
    if (coding := weight.coding) is None:
        return "their codes do not lie along the rows of a layer"
    if not holds_codes(scheme, coding):
        return f"their codes are {coding.format}, which {scheme.name} does not hold"
    if coding.is_smoothed:
        return "the source scales their inputs, and that is folded into the weights"
    if not _holds_scales(scheme, coding):
        return f"their scales are of another kind than those of {scheme.name}"
    if not _nests(scheme, coding, weight):
        height, width = coding.block
        return f"their blocks of {height}x{width} are not made of those of {scheme.description}"
    if weight.is_reordered() if source.is_readable else coding.is_reordered:
        return "the columns of each group lie apart (act-order), which the output cannot say"
    if scheme.symmetric and has_zero_points(source, weight):
        return f"they have zero points or negative scales, and {scheme.name} is symmetric here"
    return None


def look_ahead(source: Source, schemes: Sequence[Scheme]) -> None:
    """Has the tensors learn what `obstacle` will ask. On the hub, that is a request for each."""
    by_shard: dict[Path, list[StreamedTensor]] = defaultdict(list)
    for weight in source.tensors:
        if (coding := weight.coding) and any(holds_codes(scheme, coding) for scheme in schemes):
            by_shard[weight.path].append(weight)
    pool = ThreadPoolExecutor(_SHARDS_AT_ONCE)
    try:
        for _ in pool.map(_learn, by_shard.values()):
            pass
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _learn(weights: Sequence[StreamedTensor]) -> None:
    for weight in weights:
        weight.is_reordered(), weight.needs_zero_points()


def has_zero_points(source: Source, weight: StreamedTensor) -> bool:
    if source.is_readable:
        return weight.needs_zero_points()
    return bool(weight.coding and weight.coding.has_zero_points)


def holds_codes(scheme: Scheme, coding: Coding) -> bool:
    return coding.format == scheme.format or (coding.format, scheme.format) == ("int4", "int8")


def _holds_scales(scheme: Scheme, coding: Coding) -> bool:
    if scheme.has_global_scale or coding.has_global_scale:
        is_fp8 = coding.scale_dtype == DTYPES["F8_E4M3"]
        return scheme.has_global_scale and coding.has_global_scale and is_fp8
    if scheme.microscaling:
        return coding.scale_dtype == _POWERS_OF_TWO
    return coding.scale_dtype.itemsize <= FLOAT32.itemsize


def _nests(scheme: Scheme, coding: Coding, weight: StreamedTensor) -> bool:
    """Whether each block of the scheme lies within one of the source."""
    own = (scheme.block_rows, scheme.block_columns or weight.columns)
    extents = zip(coding.block, own, weight.shape[-2:], strict=True)
    return all(outer >= whole or outer % inner == 0 for outer, inner, whole in extents)


def with_repacking(source: Source, layers: Sequence[PlannedLayer]) -> list[PlannedLayer]:
    """Each layer that the source has quantized gets either a `repacking` or an `obstacle`."""
    if source.quantization is None:
        return list(layers)
    sets = defaultdict(list)
    for layer in layers:
        shares = layer.scheme.has_global_scale
        sets[roles.scale_key(layer.module) if shares else layer.module, shares].append(layer)
    settled = {each.module: each for members in sets.values() for each in _settle(source, members)}
    return [settled[layer.module] for layer in layers]


def _settle(source: Source, members: Sequence[PlannedLayer]) -> list[PlannedLayer]:
    """Layers that share a global scale keep their codes together, or none of them does."""
    weights = [layer.weight for layer in members]
    if not any(weight.is_decoded for weight in weights):
        return list(members)
    obstacles = (obstacle(source, layer.weight, layer.scheme) for layer in members)
    why, overall = next(filter(None, obstacles), None), None
    if why is None and members[0].scheme.has_global_scale:
        overall = _shared_global_scale(weights) if source.is_readable else 1.0
        why = None if overall else _UNLIKE_GLOBAL_SCALES
    if why:
        return [replace(layer, obstacle=why) for layer in members]
    return [replace(layer, repacking=Repacking(_scale_dtype(layer), overall)) for layer in members]


def _shared_global_scale(weights: Sequence[StreamedTensor]) -> float | None:
    """The largest, if the others' scales can make up for it: that takes a power of two."""
    own = [weight.global_scale() or 1.0 for weight in weights]
    largest = max(own)
    for weight, ratio in zip(weights, (each / largest for each in own), strict=True):
        if ratio == 1:
            continue
        if math.frexp(ratio)[0] != 0.5 or not isinstance(weight, DecodedTensor):
            return None
        for scale in weight.all_scales():
            if (times(scale, ratio).astype(FLOAT32) != scale.astype(FLOAT32) * ratio).any():
                return None
    return largest


def _scale_dtype(layer: PlannedLayer) -> DType:
    """The model's own type if that holds the source's scales. Else they keep theirs."""
    assert layer.weight.coding is not None
    stored = layer.weight.coding.scale_dtype
    if layer.dtype == FLOAT32:
        return FLOAT32
    if stored.name in MODEL_DTYPES:
        return stored
    return FLOAT32 if (stored, layer.dtype) == (_POWERS_OF_TWO, DTYPES["F16"]) else layer.dtype
