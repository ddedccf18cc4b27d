"""FlatQuant's quantizer, which first multiplies each token by a Kronecker product."""

import torch
from torch import Tensor

import lowcast.torch as ops

from . import dtypes, rules
from .dtypes import INT4
from .microscaling import in_pairs
from .registry import operator

_FORMATS = {"int32": "int4", **INT4, "float4_e2m1fn_x2": "float4_e2m1fn"}
_LARGEST_SIDE = 256
_INT4_MAX = 7


@operator(
    "(Tensor x, Tensor kronecker_p1, Tensor kronecker_p2, float? clip_ratio=None, "
    "int? dst_dtype=None, float? dst_type_max=None) -> (Tensor out, Tensor quant_scale)"
)
def npu_kronecker_quant(
    x: Tensor,
    kronecker_p1: Tensor,
    kronecker_p2: Tensor,
    clip_ratio: float | None = None,
    dst_dtype: int | None = None,
    dst_type_max: float | None = None,
) -> tuple[Tensor, Tensor]:
    if dst_type_max:
        rules.lacking("the argument dst_type_max")
    _check_matrices(x, kronecker_p1=kronecker_p1, kronecker_p2=kronecker_p2)
    ratio = 1.0 if clip_ratio is None else clip_ratio
    if not 0 < ratio <= 1:
        raise ValueError(f"clip_ratio must be above 0 and at most 1, not {ratio}")
    format = "int4" if dst_dtype is None else dtypes.format_of("dst_dtype", dst_dtype, _FORMATS)
    dtypes.check_packable("x", x, format)
    if x.shape[-1] % 2 != 0:
        raise ValueError(f"x's last axis must be even for FP4, but its shape is {list(x.shape)}")

    right = (x.float() @ kronecker_p2.float()).to(x.dtype)
    mixed = (kronecker_p1.float() @ right.float()).to(x.dtype)
    if format != "int4":
        codes, scale = ops.mx_quant(mixed.flatten(1), format)
        return codes, in_pairs(scale.view(torch.uint8), 1)
    amax = mixed.abs().amax((1, 2)).float()
    factor = torch.where(amax == 0, 0, torch.full_like(amax, _INT4_MAX) / ratio / amax)
    codes = ops.cast((mixed * factor[:, None, None]).half(), format)
    return dtypes.packed(codes, format), amax * ratio / _INT4_MAX


def _check_matrices(x: Tensor, **matrices: Tensor) -> None:
    dtype = rules.dtype("x", x, rules.HALVES)
    if x.dim() != 3 or not all(0 < side <= _LARGEST_SIDE for side in x.shape[1:]):
        raise ValueError(
            f"x must be [tokens, M, N], with M and N from 1 to {_LARGEST_SIDE}, not {list(x.shape)}"
        )
    for (name, matrix), side in zip(matrices.items(), x.shape[1:], strict=True):
        rules.dtype(name, matrix, [dtype], "like x's")
        if matrix.shape != (side, side):
            raise ValueError(f"{name} must have shape {[side, side]}, not {list(matrix.shape)}")
