"""Quantization that keeps a layer's outputs close, given the Hessian of its inputs."""

import numpy as np
from numpy.typing import DTypeLike

from lowcast._arrays import Array

from .block_quant import block_quant
from .cast import cast, decode
from .hessian import FactoredHessian
from .mx_quant import mx_quant
from .quantize import quantize
from .quantized_tensor import QuantizedTensor


def quantize_factored(
    weight: Array,
    hessian: FactoredHessian,
    format: str,
    block: tuple[int, int],
    *,
    scale_dtype: DTypeLike = "float32",
    microscaling: bool = False,
) -> QuantizedTensor:
    """Chooses codes and scales for a float32 weight of shape [N, K]."""
    if microscaling:
        nearest = mx_quant(weight, format, block_size=block[1], scale_rule="even")
    else:
        nearest = block_quant(weight, format, block, scale_dtype=scale_dtype)
    scale = np.where(nearest.scale.astype(np.float32) > 0, nearest.scale, 1).astype(nearest.scale.dtype)
    order, r = hessian.order, hessian.factor
    steps = scale.astype(np.float32).repeat(block[0], 0)[: len(weight)].T[order // block[1]]
    w = weight.T[order]
    errors = np.zeros_like(w)
    pair = np.zeros((len(weight), 2), np.float32)
    for j in range(hessian.size):
        pair[:, 0] = (w[j] + r[:j, j] @ errors[:j] / r[j, j]) / steps[j]
        errors[j] = w[j] - decode(cast(pair, format), format)[:, 0] * steps[j]
    return quantize((w - errors)[np.argsort(order)].T, format, scale, block=block)
