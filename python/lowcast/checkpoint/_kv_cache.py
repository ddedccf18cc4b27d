"""The scales of an FP8 cache of keys and values, as checkpoints store them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

import lowcast
from lowcast.checkpoint._activations import FP8
from lowcast.checkpoint._formats.format import StoredModel
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import FLOAT32, Array, DType, StreamedTensor

# Loaders look for scales only in an attention that has one of these.
QUERY_WEIGHTS = (".q_proj.weight", ".qkv_proj.weight")
# ModelOpt keeps a scale with a projection, and the first FP8 checkpoints have one for both.
_SCALE = re.compile(r"(.+?)(?:\.(?:k|v|qkv)_proj)?\.(k|v|kv)_scale")
_ONE = np.ones(1, FLOAT32)


class CacheScales(NamedTuple):
    """Each multiplies the codes. It has one element, or one for each head."""

    keys: Array = _ONE
    values: Array = _ONE


# By the attention's name in the checkpoint.
Caches = Mapping[str, CacheScales]


def scale_for(amax: float, dtype: DType) -> Array:
    """Never 0, since loaders divide by it."""
    scale = amax / lowcast.format_info(FP8).max or 1
    return np.array([max(scale, float(ml_dtypes.finfo(dtype).tiny))], dtype)


def with_scales(source: Source, caches: Caches) -> Source:
    """Each is written to a shard that holds a part of its attention."""
    parts = {tensor.name.rsplit(".", 2)[0]: tensor for tensor in source.tensors}
    added = [
        _ScaleTensor(f"{attention}.{name}", scale, source.dtype, parts[attention])
        for attention, scales in caches.items()
        for name, scale in zip(("k_scale", "v_scale"), scales, strict=True)
    ]
    return replace(source, tensors=[*source.tensors, *added])


class _ScaleTensor(StreamedTensor):
    __slots__ = ("_values",)

    def __init__(self, name: str, values: Array, dtype: DType, beside: StreamedTensor) -> None:
        super().__init__(name, values.shape, dtype, beside.origin, 0)
        self._values = values

    @property
    def is_decoded(self) -> bool:
        return False

    def read(self, start: int, stop: int, dtype: DType) -> Array:
        return self._values[None][start:stop].astype(dtype)


def is_quantized(model: StoredModel) -> bool:
    """Whether its settings ask for an FP8 cache. Any other kind of quantized cache is refused."""
    key = "kv_cache_scheme" if model.settings.get("kv_cache_scheme") else "kv_cache_quant_algo"
    match setting := model.settings.get(key):
        case None | "none":
            return False
        case "static" | "FP8":
            return True
        case {"type": "float", "num_bits": 8} if (
            setting.get("symmetric", True)
            and not setting.get("dynamic")
            and setting.get("strategy") in (None, "tensor", "attn_head")
        ):
            return True
    raise model.not_applied(f"the {key} {setting!r}; it knows a cache of FP8 with stored scales")


def scale_names(model: StoredModel) -> dict[str, str]:
    """The tensors that hold such scales, each with its attention. This reads none of them."""
    return {name: match[1] for name in model.tensors if (match := _SCALE.fullmatch(name))}


def stored_scales(model: StoredModel) -> dict[str, CacheScales]:
    """Of an attention that has only one of the two, the other is 1, as in vLLM."""
    found: dict[str, CacheScales] = {}
    for name, tensor in model.tensors.items():
        if match := _SCALE.fullmatch(name):
            scale = tensor.read().astype(FLOAT32).ravel()
            if not (scale.size and (np.isfinite(scale) & (scale > 0)).all()):
                raise ValueError(f"{model.name}: tensor {name!r} must hold positive numbers")
            keys, values = found.get(match[1], CacheScales())
            found[match[1]] = CacheScales(
                scale if "k" in match[2] else keys, scale if "v" in match[2] else values
            )
    return found
