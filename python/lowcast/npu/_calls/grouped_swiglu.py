"""The first half of an expert's MLP in one call: the grouped product, SwiGLU and a quantizer."""

from typing import Any

import torch
from torch import Tensor

import lowcast.torch as ops
from lowcast._ascend.dtype_numbers import name_of

from . import dtypes, rules
from .dtypes import FLOAT4, FLOAT8, HIFLOAT8, INT8
from .microscaling import in_pairs
from .products import groups, modes, operand
from .products.groups import Experts
from .products.operand import Operand
from .products.product import has_shape, typed_scale
from .registry import operator

_NAMES = {"scale": "weight_scale", "token_scale": "x_scale"}
_MX = 2


@operator(
    "(Tensor x, Tensor[] weight, Tensor[] weight_scale, Tensor x_scale, Tensor group_list, *, "
    "Tensor? smooth_scale=None, Tensor[]? weight_assist_matrix=None, Tensor? bias=None, "
    "int? dequant_mode=0, int? dequant_dtype=0, int? quant_mode=0, int? quant_dtype=1, "
    "int? group_list_type=0, int[]? tuning_config=None, int? x_dtype=None, int? weight_dtype=None, "
    "int? weight_scale_dtype=None, int? x_scale_dtype=None) -> (Tensor, Tensor)"
)
def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    smooth_scale: Tensor | None = None,
    weight_assist_matrix: list[Tensor] | None = None,
    bias: Tensor | None = None,
    dequant_mode: int | None = 0,
    dequant_dtype: int | None = 0,
    quant_mode: int | None = 0,
    quant_dtype: int | None = 1,
    group_list_type: int | None = 0,
    tuning_config: list[int] | None = None,
    x_dtype: int | None = None,
    weight_dtype: int | None = None,
    weight_scale_dtype: int | None = None,
    x_scale_dtype: int | None = None,
) -> tuple[Tensor, Tensor]:
    if bias is not None:
        raise ValueError("bias must be None")
    list_type = rules.one_of("group_list_type", group_list_type or 0, [0, 1])
    tokens = operand.read("x", x, x_dtype, is_quantized=False)
    scales = groups.typed_scales("weight_scale", weight_scale, weight_scale_dtype)
    correction = ("weight_assist_matrix", weight_assist_matrix)
    experts = _experts(tokens, weight, weight_dtype, scales, *correction)
    is_mx = any(scale.dtype == torch.float8_e8m0fnu for scale in scales)
    where = "for e8m0 scales" if is_mx else "unless weight_scale_dtype is float8_e8m0fnu"
    rules.one_of("dequant_mode", dequant_mode or 0, [_MX] if is_mx else [0, 1], where)
    quantizer = _quantizer(quant_mode or 0, quant_dtype, experts)
    if smooth_scale is not None:
        quantizer |= _smoothing(smooth_scale, tokens, experts, group_list, list_type)

    token_scale = typed_scale("x_scale", x_scale, x_scale_dtype)
    dtype = _product_dtype(dequant_dtype)
    product = _product(experts, tokens, token_scale, group_list, list_type, dtype)
    codes, scale = ops.swiglu_quant(product, **quantizer)
    return codes, in_pairs(scale.view(torch.uint8), 1) if quant_mode == _MX else scale


@operator(
    "(Tensor x, Tensor weight, Tensor group_list, Tensor weight_scale, Tensor x_scale, *, "
    "Tensor? bias=None, Tensor? offset=None) -> (Tensor, Tensor, Tensor)"
)
def npu_grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    *,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if offset is not None:
        rules.lacking("the argument offset")
    rules.dtype("x", x, ["int8"])
    tokens = operand.read("x", x, None)
    scales = groups.typed_scales("weight_scale", [weight_scale], None)
    experts = _experts(tokens, [weight], None, scales, "bias", None if bias is None else [bias])
    codes, scale = ops.swiglu_quant(
        _product(experts, tokens, x_scale, group_list, 0, torch.float32)
    )
    return codes, scale, scale.new_zeros(())


def _experts(
    x: Operand,
    weights: list[Tensor],
    weight_dtype: int | None,
    scales: list[Tensor],
    correction_name: str,
    corrections: list[Tensor] | None,
) -> Experts:
    # Five axes are a view in the shape of the device's tiles, which here moves no value.
    weights = [w.reshape(w.shape[0], x.shape[-1], -1) if w.dim() == 5 else w for w in weights]
    parameters = {"scale": [s.float() if s.dtype == torch.float16 else s for s in scales]}
    if corrections:
        parameters["offset"] = corrections
    names = _NAMES | {"offset": correction_name}
    experts = Experts(names, groups.read_weights(weights, weight_dtype, x), parameters)
    experts.check_alike()
    if corrections and (x.format, experts.weights[0].format) != ("int8", "int4"):
        raise ValueError(f"{correction_name} must be None, unless x is int8 and weight is int4")
    if (n := experts.weights[0].shape[-1]) % 2 != 0:
        raise ValueError(f"weight's n must be even, for the two halves of SwiGLU, not {n}")
    return experts


def _product(
    experts: Experts,
    x: Operand,
    token_scale: Tensor | None,
    group_list: Tensor,
    list_type: int,
    dtype: torch.dtype,
) -> Tensor:
    groups.check_rows(x, "x_scale", token_scale)
    cuts = groups.read_groups(group_list, list_type, experts.count, x.shape[0])
    mode = modes.for_codes(experts.product(0, x, token_scale))
    return groups.multiply_rows(mode, experts, x, token_scale, cuts, dtype)


def _product_dtype(code: int | None) -> torch.dtype:
    # The real package takes int8 too, which was its default, and means nothing by it.
    if not code or name_of(code) == "int8":
        return torch.float32
    return dtypes.torch_dtype("dequant_dtype", code, rules.FLOATS)


def _quantizer(mode: int, code: int | None, experts: Experts) -> dict[str, Any]:
    is_mx = rules.one_of("quant_mode", mode, [0, _MX]) == _MX
    formats = FLOAT8 | FLOAT4 if is_mx else INT8 | FLOAT8 | HIFLOAT8
    format = dtypes.format_of("quant_dtype", code or 1, formats, f"for quant_mode {mode}")
    if is_mx and (n := experts.weights[0].shape[-1]) % 128 != 0:
        raise ValueError(f"weight's n must be a multiple of 128 for quant_mode 2, not {n}")
    return {"format": format, "mode": "mx" if is_mx else "pertoken"}


def _smoothing(
    scale: Tensor, x: Operand, experts: Experts, group_list: Tensor, list_type: int
) -> dict[str, Tensor]:
    rules.one_of("x", x.format, ["int4"], "for a smooth_scale")
    rules.dtype("smooth_scale", scale, ["float32"])
    shape = [experts.count, experts.weights[0].shape[-1] // 2]
    if not has_shape(scale, shape) and not has_shape(scale, shape[:1]):
        raise ValueError(
            f"smooth_scale must have shape {shape} or {shape[:1]}, not {list(scale.shape)}"
        )
    ends = group_list.flatten() if list_type == 0 else group_list.flatten().cumsum(0)
    # The rows of no group are zeros, which the last group may take.
    ends = torch.cat([ends[:-1], ends.new_full((1,), x.shape[0])])
    return {"smooth_scales": scale.reshape(shape[0], -1).expand(shape), "group_index": ends}
