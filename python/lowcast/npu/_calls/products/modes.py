"""Chooses how to multiply, as the device does: by the operands' formats and the scales."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lowcast._ascend.dtype_numbers import name_of

from .. import rules
from ..dtypes import FLOAT8
from ..rules import FLOATS, HALVES
from . import float_inputs, pairs
from .operand import EIGHT_BIT_FLOATS, FOUR_BIT_FLOATS, INTEGERS
from .product import Product


@dataclass(frozen=True)
class Mode:
    multiply: Callable[[Product, torch.dtype], Tensor]
    results: tuple[str, ...]
    """The dtypes that the device can write."""

    def result_dtype(self, product: Product, asked: int | torch.dtype) -> torch.dtype:
        name = rules.dtype_name(asked) if isinstance(asked, torch.dtype) else name_of(asked)
        if product.x.format in EIGHT_BIT_FLOATS and name in EIGHT_BIT_FLOATS:
            rules.lacking(f"output_dtype={name}")
        where = f"for {product.x.format} operands"
        return getattr(torch, rules.one_of("output_dtype", name, self.results, where))


INTEGER_CHANNELS = Mode(pairs.per_channel, ("int8", *HALVES, "int32"))
FLOAT_CHANNELS = Mode(pairs.per_channel, ("int8", *FLOATS))
MX = Mode(pairs.microscaled, FLOATS)
MIXED_MX = Mode(pairs.microscaled, HALVES)
BLOCKS = Mode(pairs.blockwise, FLOATS)
INT4_GROUPS = Mode(pairs.int4_groups, HALVES)
A8W4 = Mode(pairs.int8_by_int4, HALVES)


def for_codes(product: Product) -> Mode:
    x, scale, token_scale = product.x.format, product.scale, product.token_scale
    if any(s is not None and s.dtype == torch.float8_e8m0fnu for s in (scale, token_scale)):
        return _microscaled(product)
    if x in FOUR_BIT_FLOATS or (scale is not None and scale.dtype == torch.uint8):
        raise ValueError(
            "MX products need e8m0 scales. For scales in uint8, set their dtype arguments to "
            "torch_npu.float8_e8m0fnu"
        )
    rules.one_of(product.name("x"), x, ["int8", *EIGHT_BIT_FLOATS, "int4"])
    _check_weight(product, {"int8": INTEGERS, "int4": ("int4",)}.get(x, EIGHT_BIT_FLOATS))
    if product.weight.format == "int4" and x == "int8":
        return A8W4
    if scale is not None and scale.dim() > 1:
        if x == "int4" and (scale.shape[0] > 1 or product.offset is not None):
            return INT4_GROUPS
        has_one_per_column = scale.shape[-1] == product.extents[2] != 1
        has_runs_of_k = token_scale is not None and token_scale.dim() > 1
        if x != "int4" and has_runs_of_k and not has_one_per_column:
            return BLOCKS
    return INTEGER_CHANNELS if x in INTEGERS else FLOAT_CHANNELS


def for_floats(product: Product) -> Mode:
    x = product.x.format
    if product.weight.format in FLOATS:
        _check_weight(product, (x,))
        return Mode(float_inputs.unquantized, (x,))
    rules.one_of(f"{product.name('x')}'s dtype", x, HALVES, "for a quantized weight")
    _check_weight(product, (*INTEGERS, *EIGHT_BIT_FLOATS, *FOUR_BIT_FLOATS))
    return Mode(float_inputs.weight_only, (x,))


def _microscaled(product: Product) -> Mode:
    x = rules.one_of(product.name("x"), product.x.format, [*FLOAT8, *FOUR_BIT_FLOATS], "for MX")
    if x == "float8_e4m3fn" and product.weight.format in FOUR_BIT_FLOATS:
        if not product.weight.transposed:
            raise ValueError(f"{product.name('weight')} must be a transposed view for FP8 by FP4")
        product.check_operands()
        return MIXED_MX
    _check_weight(product, tuple(FLOAT8) if x in FLOAT8 else FOUR_BIT_FLOATS)
    return MX


def _check_weight(product: Product, formats: tuple[str, ...]) -> None:
    where = f"for {product.name('x')} of {product.x.format}"
    rules.one_of(product.name("weight"), product.weight.format, formats, where)
    product.check_operands()
