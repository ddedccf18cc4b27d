"""The grouped product, which multiplies the tokens of each expert by that expert's weight."""

import itertools
from typing import Any

import torch
from torch import Tensor

from . import rules
from .products import grouping, groups, operand
from .products.groups import Experts
from .products.operand import FOUR_BIT_FLOATS, Operand
from .registry import operator
from .rules import FLOATS

Tensors = list[Tensor] | None

_ARGUMENTS = (
    "(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
    "Tensor[]? per_token_scale=None, {}? group_list=None, Tensor[]? activation_input=None, "
    "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, "
    "int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0, "
)
_PAIRED, _BY_ROWS, _BY_DEPTH = -1, 0, 2


@operator(
    _ARGUMENTS.format("Tensor")
    + "int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, "
    "int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None) -> Tensor[]"
)
def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    bias: Tensors = None,
    scale: Tensors = None,
    antiquant_scale: Tensors = None,
    antiquant_offset: Tensors = None,
    per_token_scale: Tensors = None,
    group_list: Tensor | list[int] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    tuning_config: list[int] | None = None,
    output_dtype: int | torch.dtype | None = None,
    x_dtype: int | None = None,
    weight_dtype: int | None = None,
    scale_dtype: int | None = None,
    per_token_scale_dtype: int | None = None,
    **lacking: Any,
) -> list[Tensor]:
    for name, value in lacking.items():
        if value:
            rules.lacking(f"the argument {name}")
    rules.one_of("group_type", group_type, [_PAIRED, _BY_ROWS, _BY_DEPTH])
    is_joined = rules.one_of("split_item", split_item or 0, [0, 1, 2, 3]) >= 2
    list_type = rules.one_of("group_list_type", group_list_type or 0, [0, 1, 2])
    if not x or not weight:
        raise ValueError("neither x nor weight may be an empty list")
    inputs = [operand.read("x", tensor, x_dtype, is_quantized=False) for tensor in x]
    weights = groups.read_weights(weight, weight_dtype, inputs[0])
    given = {"bias": bias, "antiquant_scale": antiquant_scale, "antiquant_offset": antiquant_offset}
    given["scale"] = groups.typed_scales("scale", scale, scale_dtype)
    names, parameters = _parameters(inputs[0], weights[0], given)
    token_scales = groups.typed_scales("per_token_scale", per_token_scale, per_token_scale_dtype)
    if len(token_scales) not in (0, len(x)):
        raise ValueError(f"per_token_scale must hold {len(x)} tensors, as x does")
    tokens = list(itertools.zip_longest(inputs, token_scales))
    call = grouping.Call(
        tokens, group_list, list_type, x[0].dtype if output_dtype is None else output_dtype
    )

    if group_type == _BY_DEPTH:
        return [grouping.by_depth(call, names, weights, parameters, is_joined=is_joined)]
    experts = Experts(names, weights, parameters)
    if group_type == _PAIRED and group_list is not None:
        raise ValueError("group_list must be None for group_type -1")
    if group_type == _PAIRED or len(x) > 1:
        return grouping.paired(call, experts, is_joined=is_joined)
    return grouping.by_rows(call, experts, is_joined=is_joined)


@operator(
    _ARGUMENTS.format("int[]") + "ScalarType? output_dtype=None) -> Tensor[]",
    name="npu_grouped_matmul.List",
)
def _with_a_list_of_ends(x: list[Tensor], weight: list[Tensor], **options: Any) -> list[Tensor]:
    rules.one_of("group_list_type", options.get("group_list_type") or 0, [0], "for a list of ends")
    options["group_list"] = options.get("group_list") or None
    if options.get("group_type") in (None, _PAIRED):
        options["group_type"] = _PAIRED if options["group_list"] is None else _BY_ROWS
    return npu_grouped_matmul(x, weight, **options)


def _parameters(
    x: Operand, weight: Operand, given: dict[str, Tensors]
) -> tuple[dict[str, str], dict[str, list[Tensor]]]:
    """Which argument plays each part of a product, and the tensors of those that are given."""
    is_mixed_mx = x.format == "float8_e4m3fn" and weight.format in FOUR_BIT_FLOATS
    if x.format in FLOATS or is_mixed_mx:
        names = {"scale": "antiquant_scale", "offset": "antiquant_offset", "bias": "bias"}
    elif (x.format, weight.format) == ("int8", "int4"):
        if given["antiquant_scale"]:
            rules.lacking("antiquant_scale for int8 by int4")
        names = {"scale": "scale", "offset": "bias"}
    else:
        names = {"scale": "scale", "bias": "bias"}
    for name, tensors in given.items():
        if tensors and name not in names.values():
            raise ValueError(f"{name} must be None for {x.format} by {weight.format}")
    parameters = {field: tensors for field, name in names.items() if (tensors := given[name])}
    if is_mixed_mx and "scale" in parameters:  # No argument names this scale's dtype.
        e8m0 = torch.float8_e8m0fnu
        scales = parameters["scale"]
        parameters["scale"] = [s.view(e8m0) if s.dtype == torch.uint8 else s for s in scales]
    return names | {"token_scale": "per_token_scale"}, parameters
