"""Changes of a tensor's dtype."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import lowcast.torch as ops
from lowcast._ascend.dtype_numbers import name_of
from lowcast.torch._autograd import Call, Function

from . import dtypes, rules
from .dtypes import FLOAT4, FLOAT8, HIFLOAT8, INT4
from .registry import operator

_ENCODED = INT4 | FLOAT8 | HIFLOAT8 | FLOAT4
_DECODED = _ENCODED | {"float8_e8m0fnu": "float8_e8m0fnu"}
_PLAIN = [
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
]
KNOWN_DTYPES = [*_PLAIN, *_DECODED]


class Cast(Function):  # type: ignore[misc]
    """As for ``Tensor.to``, gradients and tangents pass through, in the dtype of the other side."""

    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, *options: object) -> Tensor:
        result = call(x, *options)
        ctx.source, ctx.target = x.dtype, result.dtype
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, gradient.to(ctx.source), *[None] * (len(ctx.needs_input_grad) - 2)

    @staticmethod
    def jvp(ctx: Any, _call: None, tangent: Tensor, *_options: None) -> Tensor | None:
        if not (ctx.target.is_floating_point or ctx.target.is_complex):
            return None
        with forward_ad._set_fwd_grad_enabled(True):
            return tangent.to(ctx.target, copy=True)


@operator("(Tensor self, int dtype, int? input_dtype=None) -> Tensor", Cast)
def npu_dtype_cast(self: Tensor, dtype: int, input_dtype: int | None = None) -> Tensor:
    values, source = dtypes.typed("input_dtype", self, input_dtype)
    target = name_of(dtype)
    if target == "float8_e8m0fnu":
        rules.lacking("casts with dtype=float8_e8m0fnu")
    rules.one_of("dtype", target, [*_PLAIN, *_ENCODED])

    if source in _DECODED:
        values = ops.decode(values, _DECODED[source])
    if target in _PLAIN:
        return values.to(getattr(torch, target), copy=True)
    if not values.is_floating_point():
        values = values.float()
    return ops.cast(values, _ENCODED[target], saturate=False)
