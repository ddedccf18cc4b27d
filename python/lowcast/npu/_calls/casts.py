"""Changes of a tensor's dtype, and of the device's private layout."""

import enum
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


class Format(enum.IntEnum):
    """The layouts in which an NPU can store a tensor."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54


@operator(
    "(Tensor self, int acl_format, int? customize_dtype=None, int? input_dtype=None) -> Tensor",
    Cast,
)
def npu_format_cast(
    self: Tensor,
    acl_format: int,
    customize_dtype: int | None = None,
    input_dtype: int | None = None,
) -> Tensor:
    rules.one_of("acl_format", acl_format, [layout.value for layout in Format])
    if customize_dtype is not None:
        rules.lacking("the argument customize_dtype")
    if input_dtype is not None:
        rules.lacking("the argument input_dtype")
    return self.clone(memory_format=torch.contiguous_format)
