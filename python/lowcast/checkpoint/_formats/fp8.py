"""Reads the checkpoints whose `quant_method` is fp8, such as DeepSeek-V3's."""

from collections.abc import Mapping
from typing import Any

from lowcast._files.safetensors import Tensor
from lowcast.checkpoint._values import Decoded, block_of

_FORMATS = ("float8_e4m3fn", "float8_e5m2")
# Both multiply, whatever the first one's name suggests.
_SCALE_SUFFIXES = ("_scale_inv", "_scale")


def take_weights(
    source: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
) -> list[Decoded]:
    """Take each FP8 weight and its scale out of `tensors`. They may be in different shards."""
    block = block_of(source, "weight_block_size", settings.get("weight_block_size"))
    weights = []
    for name in [name for name, tensor in tensors.items() if tensor.dtype.name in _FORMATS]:
        if scale := next((name + end for end in _SCALE_SUFFIXES if name + end in tensors), None):
            parts = (tensors.pop(name), tensors.pop(scale))
            weights.append(Decoded(name, parts, parts[0].dtype.name, block))
    return weights
