"""Multiplies by a 16-bit float matrix in float32, and never widens all of it."""

import torch
from torch import Tensor

from ._library import ops

# With more, the time goes into arithmetic, at which torch's own product is faster.
_FEW_TOKENS = 8
# A widened slice stays in the cache until it has been used.
_SLICE_ELEMENTS = 1 << 18


def narrow_product(x: Tensor, weight: Tensor) -> Tensor:
    """``x @ weight.T``, for two matrices."""
    if weight.dtype == x.dtype:
        return x @ weight.T
    is_half = x.dtype == torch.float32 and weight.dtype in (torch.bfloat16, torch.float16)
    if is_half and len(x) <= _FEW_TOKENS and weight.is_contiguous():
        return ops.half_linear.default(x, weight, None)
    step = max(_SLICE_ELEMENTS // max(weight.shape[1], 1), 256)
    return torch.cat([x @ rows.to(x.dtype).T for rows in weight.split(step)], dim=1)
