"""The dense products, and the call that packs their scales."""

import dataclasses

import torch
from torch import Tensor

import lowcast.torch as ops

from . import rules
from .products import float_inputs, modes, operand, pairs, scale_words
from .products.product import BLOCK, Product, typed_scale
from .registry import operator

_QUANT_MATMUL_NAMES = {"x": "x1", "weight": "x2", "token_scale": "pertoken_scale"}
_WEIGHT_ONLY_NAMES = {"scale": "antiquant_scale", "offset": "antiquant_offset"}
_INT4_GROUP = 256


@operator("(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor")
def npu_trans_quant_param(
    scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0
) -> Tensor:
    if rules.one_of("round_mode", round_mode or 0, [0, 1]) == 1:
        rules.lacking("round_mode=1")
    rules.dtype("scale", scale, ["float32"])
    if offset is not None:
        rules.dtype("offset", offset, ["float32"])
        if scale.numel() != 1 and offset.numel() != 1 and scale.shape != offset.shape:
            raise ValueError(
                "scale and offset must have the same shape unless one is a single value, "
                f"but they have {list(scale.shape)} and {list(offset.shape)}"
            )
    return scale_words.words_of(scale, offset)


@operator(
    "(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None, "
    "Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, int? x2_dtype=None, "
    "int? pertoken_scale_dtype=None, int? scale_dtype=None, int[]? group_sizes=None, "
    "Tensor? y_scale=None) -> Tensor"
)
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: int | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    pertoken_scale_dtype: int | None = None,
    scale_dtype: int | None = None,
    group_sizes: list[int] | None = None,
    y_scale: Tensor | None = None,
) -> Tensor:
    if y_scale is not None:
        rules.lacking("the argument y_scale")
    sizes = group_sizes or [0, 0, 0]
    if len(sizes) != 3 or not all(0 <= size <= 65535 for size in sizes):
        raise ValueError(f"group_sizes must be three numbers from 0 to 65535, not {sizes}")
    product = Product(
        _QUANT_MATMUL_NAMES,
        operand.read("x1", x1, x1_dtype, is_quantized=False),
        operand.read("x2", x2, x2_dtype),
        typed_scale("scale", scale, scale_dtype),
        offset,
        typed_scale("pertoken_scale", pertoken_scale, pertoken_scale_dtype),
        bias,
    )
    mode = modes.for_codes(product)
    dtype = mode.result_dtype(product, torch.int8 if output_dtype is None else output_dtype)

    if mode is modes.BLOCKS:
        return pairs.blockwise(product, dtype, _block_rows(product, sizes))
    if mode in (modes.MX, modes.MIXED_MX):
        _check_sizes(sizes, [1, 1, pairs.MX_BLOCK])
    elif mode in (modes.INT4_GROUPS, modes.A8W4):
        _check_sizes(sizes, [1, 1, _INT4_GROUP])
        _check_int4_groups(product, needs_offset=mode is modes.INT4_GROUPS)
    else:
        _check_sizes(sizes, [0, 0, 0])
        is_narrow = dtype in (torch.int8, torch.float16)
        if is_narrow and scale.dtype == torch.float32 and pertoken_scale is None:
            # For these results the real package makes words of the scale.
            product = dataclasses.replace(product, scale=scale_words.truncated(scale))
    return mode.multiply(product, dtype)


def _check_sizes(sizes: list[int], expected: list[int]) -> None:
    if any(size not in (0, only) for size, only in zip(sizes, expected, strict=True)):
        raise ValueError(f"group_sizes must be {expected} for these scales, not {sizes}")


def _check_int4_groups(product: Product, *, needs_offset: bool) -> None:
    _, k, n = product.extents
    if k % _INT4_GROUP != 0:
        raise ValueError(f"k must be a multiple of {_INT4_GROUP} for groups of int4, not {k}")
    shape = [k // _INT4_GROUP, n]
    product.required("scale", ["float32" if needs_offset else "int64"], shape)
    if needs_offset:
        product.required("offset", ["float16"], shape)


def _block_rows(product: Product, sizes: list[int]) -> int:
    """A size of 0 stands for the operand's extent over its scale's."""
    m, k, n = product.extents
    left, right = (product.required(field, ["float32"]) for field in ("token_scale", "scale"))
    is_per_row = sizes[0] == 1 or (sizes[0] == 0 and left.shape[-2] == m)
    expected = [1 if is_per_row else BLOCK, BLOCK, BLOCK]
    _check_sizes(sizes, expected)
    counts = (left.shape[-2], right.shape[-1], right.shape[-2])
    for size, only, extent, count in zip(sizes, expected, (m, n, k), counts, strict=True):
        if size == 0 and extent != only * count:
            raise ValueError(
                f"group_sizes must be {expected}: no such size follows from {count} scales "
                f"for an extent of {extent}"
            )
    return expected[0]


@operator(
    "(Tensor x, Tensor weight, Tensor antiquant_scale, Tensor? antiquant_offset=None, "
    "Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? bias=None, "
    "int antiquant_group_size=0, int inner_precise=0, int? weight_dtype=None) -> Tensor"
)
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: int | None = None,
) -> Tensor:
    rules.dtype("x", x, rules.HALVES)
    rules.one_of("inner_precise", inner_precise, [0, 1])
    if quant_scale is None and quant_offset is not None:
        raise ValueError("quant_offset is given without quant_scale")
    product = Product(
        _WEIGHT_ONLY_NAMES,
        operand.read("x", x, None),
        operand.read("weight", weight, weight_dtype),
        antiquant_scale,
        antiquant_offset,
        bias=bias,
    )
    if product.weight.format in rules.FLOATS:
        raise ValueError(f"weight must be quantized, but its dtype is {product.weight.format}")
    modes.for_floats(product)
    size, k = antiquant_group_size, product.extents[1]
    if size != 0 and not (size % 32 == 0 and 0 < size < k):
        raise ValueError(
            f"antiquant_group_size must be 0, or a multiple of 32 below k = {k}, not {size}"
        )
    if quant_scale is None:
        return float_inputs.weight_only(product, x.dtype, size)
    rules.dtype("quant_scale", quant_scale, ["float32", "int64"])
    sums = float_inputs.weight_only(product, torch.float32, size)
    return _requantized(sums, quant_scale, quant_offset)


def _requantized(sums: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
    """The real package makes words of a float scale, so this rounds as npu_quant_matmul does."""
    if scale.dtype == torch.float32:
        scale = npu_trans_quant_param(scale, offset)
    words = scale.reshape(-1)
    offset = scale_words.offset_in(words) if offset is None else offset.reshape(-1)
    return ops.matmul_epilogue(sums, scale_words.scale_in(words), offset=offset, dtype=torch.int8)
