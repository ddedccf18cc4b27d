"""The 64-bit words in which the device takes its scales.

A word holds a float32's top 19 bits in place, a signed 9-bit offset from bit 37, and bit 46.
"""

import torch
from torch import Tensor

import lowcast.torch as ops

_SCALE_MASK = ~0x1FFF
_OFFSET_SHIFT = 37
_MARK_SHIFT = 46


def words_of(scale: Tensor, offset: Tensor | None) -> Tensor:
    words = truncated(scale).view(torch.int32).long() & 0xFFFFFFFF | 1 << _MARK_SHIFT
    if offset is None:
        return words
    nine_bits = ops.cast(offset, "int32").clamp(-256, 255).long() & 0x1FF
    return words | nine_bits << _OFFSET_SHIFT


def truncated(scale: Tensor) -> Tensor:
    return (scale.view(torch.int32) & _SCALE_MASK).view(torch.float32)


def scale_in(scale: Tensor) -> Tensor:
    """A scale that is not in words is returned as it is."""
    return scale.int().view(torch.float32) if scale.dtype == torch.int64 else scale


def offset_in(words: Tensor) -> Tensor:
    # A negative float32 that a checkpoint widened as an int32 has ones there, but no offset.
    nine_bits = torch.where(words < 0, 0, words >> _OFFSET_SHIFT & 0x1FF)
    return ((nine_bits ^ 0x100) - 0x100).float()
