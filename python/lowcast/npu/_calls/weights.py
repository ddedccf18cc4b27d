"""Packing a weight's values eight to a 32-bit word."""

import torch
from torch import Tensor

import lowcast.torch as ops

from . import layouts, rules
from .products.operand import is_traced
from .registry import operator

_VALUES_AT_A_TIME = 1 << 20
# The sign, the exponent and the one bit of mantissa that e2m1 has.
_E2M1_BITS = ~0x3FFFFF


@operator("(Tensor weight, int inner_k_tiles=0) -> Tensor")
def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    rules.dtype("weight", weight, ["int32", "float32"])
    rules.rank("weight", weight, 2, 3)
    if weight.numel() == 0 or weight.shape[-1] % 8 != 0:
        raise ValueError(
            "weight must not be empty, and its last axis must be divisible by 8, "
            f"but its shape is {list(weight.shape)}"
        )
    if not weight.is_contiguous():
        raise ValueError("weight must be contiguous")

    words = weight.new_empty((*weight.shape[:-1], weight.shape[-1] // 8))
    if is_traced(words):
        return words
    pack = _e2m1_pairs if weight.is_floating_point() else _low_nibble_pairs
    targets = words.view(-1).view(torch.uint8).split(_VALUES_AT_A_TIME // 2)
    for values, target in zip(weight.view(-1).split(_VALUES_AT_A_TIME), targets, strict=True):
        target.copy_(pack(values))
    return layouts.marked_like(words, weight)


def _low_nibble_pairs(values: Tensor) -> Tensor:
    nibbles = values.to(torch.uint8) & 0xF
    return nibbles[0::2] | nibbles[1::2] << 4


def _e2m1_pairs(values: Tensor) -> Tensor:
    """Nothing is rounded: what is not an e2m1 value, once cut short, gives code 0."""
    cut = (values.view(torch.int32) & _E2M1_BITS).view(torch.float32)
    is_exact = ops.decode(ops.cast(cut, "float4_e2m1fn"), "float4_e2m1fn") == cut
    return ops.cast(torch.where(is_exact, cut, 0), "float4_e2m1fn")
