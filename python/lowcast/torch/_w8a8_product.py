"""What a W8A8 layer computes: a cast to int8, the int8 product, and the fused epilogue."""

import torch
from torch import Tensor

from . import _autograd
from ._library import library, ops


def w8a8_product(
    x: Tensor,
    weight_codes: Tensor,
    input_factors: Tensor | None,
    input_offset: Tensor | None,
    output_scale: Tensor,
    output_bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Multiplies ``[M, K]`` floats by ``[N, K]`` codes.

    With ``input_offset`` the codes of ``x`` are those of ``x * input_factors + input_offset``.
    Without it each row of ``x * input_factors`` gets a scale of its own. Either way, a row with a
    NaN or an Inf gives NaN.
    """
    arguments = (x, weight_codes, input_factors, input_offset, output_scale, output_bias, dtype)
    if torch.compiler.is_compiling() or any(map(_autograd._is_differentiated, (x, output_bias))):
        return ops._w8a8_product.default(*arguments)
    # On one token, the operators' own checks for gradients would cost as much as their work.
    with torch._C._AutoDispatchBelowAutograd():
        return _kernel(*arguments)


def _kernel(
    x: Tensor,
    weight_codes: Tensor,
    input_factors: Tensor | None,
    input_offset: Tensor | None,
    output_scale: Tensor,
    output_bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    if input_offset is None:
        codes, row_scale, _ = ops.dynamic_quant.default(x, "int8", "pertoken", True, input_factors)
    else:
        codes = ops.scale_cast.default(x, "int8", input_factors, input_offset)
        # Codes cannot hold a NaN or an Inf. These scales are NaN for such a row, and else 1.
        row_scale = x.sum(1, dtype=torch.float32).mul_(0).add_(1)
    product = ops.int_mm.default(codes, weight_codes.t())
    return ops.matmul_epilogue.default(product, output_scale, row_scale, output_bias, None, dtype)


# As one operator it refuses gradients. Static codes alone would drop them in silence.
library.define(
    "_w8a8_product(Tensor x, Tensor weight_codes, Tensor? input_factors, Tensor? input_offset, "
    "Tensor output_scale, Tensor? output_bias, ScalarType dtype) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
library.impl("_w8a8_product", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("lowcast::_w8a8_product", _kernel, lib=library)
_autograd._differentiate(ops._w8a8_product.default, _autograd.NotDifferentiable)
