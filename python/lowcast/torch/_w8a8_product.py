"""What a W8A8 layer computes, as one operator: a cast to int8, the product, and the epilogue.

It multiplies floats ``[..., K]`` by codes ``[N, K]``. With ``input_offset`` the codes of ``x`` are
those of ``x * input_factors + input_offset``. Without it each row of ``x * input_factors`` gets a
scale of its own. Either way, a row with a NaN or an Inf gives NaN.
"""

from typing import Any

import torch
from torch import Tensor

from ._fakes import _check_one_device
from ._library import library, ops


def _fake(x: Tensor, weight_codes: Tensor, *others: Any) -> Tensor:
    _check_one_device((x, weight_codes, *others))
    return x.new_empty((*x.shape[:-1], weight_codes.shape[0]), dtype=others[-1])


library.define(
    "_w8a8_product(Tensor x, Tensor weight_codes, Tensor? input_factors, Tensor? input_offset, "
    "Tensor output_scale, Tensor? output_bias, ScalarType dtype) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
torch.library.register_fake("lowcast::_w8a8_product", _fake, lib=library)

w8a8_product = ops._w8a8_product.default
