"""The quantized matrix product, and the 64-bit words in which the device takes its scales."""

import itertools

import torch
from torch import Tensor

import lowcast.torch as ops
from lowcast._ascend.dtype_numbers import name_of

from . import dtypes, rules
from .dtypes import FLOAT4, FLOAT8, HIFLOAT8, INT4
from .registry import operator

# A word holds a float32's top 19 bits in place, a signed 9-bit offset from bit 37, and bit 46.
_SCALE_MASK = ~0x1FFF
_OFFSET_SHIFT = 37
_MARK_SHIFT = 46

_FLOAT_OPERANDS = FLOAT8 | HIFLOAT8


@operator("(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor")
def npu_trans_quant_param(
    scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0
) -> Tensor:
    if rules.one_of("round_mode", round_mode or 0, [0, 1]) == 1:
        rules.lacking("round_mode=1")
    rules.dtype("scale", scale, ["float32"])
    words = _truncated(scale).view(torch.int32).long() & 0xFFFFFFFF | 1 << _MARK_SHIFT
    if offset is None:
        return words
    rules.dtype("offset", offset, ["float32"])
    if scale.numel() != 1 and offset.numel() != 1 and scale.shape != offset.shape:
        raise ValueError(
            "scale and offset must have the same shape unless one is a single value, "
            f"but they have {list(scale.shape)} and {list(offset.shape)}"
        )
    nine_bits = ops.cast(offset, "int32").clamp(-256, 255).long() & 0x1FF
    return words | nine_bits << _OFFSET_SHIFT


def _truncated(scale: Tensor) -> Tensor:
    return (scale.view(torch.int32) & _SCALE_MASK).view(torch.float32)


def _scale_in(words: Tensor) -> Tensor:
    return words.int().view(torch.float32)


def _offset_in(words: Tensor) -> Tensor:
    # A negative float32 that a checkpoint widened as an int32 has ones there, but no offset.
    nine_bits = torch.where(words < 0, 0, words >> _OFFSET_SHIFT & 0x1FF)
    return ((nine_bits ^ 0x100) - 0x100).float()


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
    if any(group_sizes or []):
        rules.lacking("the argument group_sizes")
    if y_scale is not None:
        rules.lacking("the argument y_scale")
    _check_own_dtype("scale", scale, scale_dtype)
    _check_own_dtype("pertoken_scale", pertoken_scale, pertoken_scale_dtype)
    rules.dtype("scale", scale, ["float32", "bfloat16", "int64"])
    x1, x1_format = _operand("x1", x1, x1_dtype)
    x2, x2_format = _operand("x2", x2, x2_dtype)
    integers = x1_format == "int8"
    partners = ["int8"] if integers else list(_FLOAT_OPERANDS)
    rules.one_of("x2", x2_format, partners, f"for x1 of {x1_format}")
    _check_shapes(x1, x2)
    dtype = _output_dtype(output_dtype, x1_format)

    scale = _row("scale", scale)
    if scale.dtype == torch.int64:
        if dtype == torch.int8 and offset is None:
            offset = _offset_in(scale)
        scale = _scale_in(scale)
    elif scale.dtype == torch.float32 and pertoken_scale is None:
        # For these results the real package makes words of the scale.
        scale = _truncated(scale) if dtype in (torch.int8, torch.float16) else scale

    if integers:
        product = _int8_product(x1, x2)
    else:
        product = ops.decode(x1, x1_format) @ ops.decode(x2, x2_format)
    return ops.matmul_epilogue(
        product,
        scale,
        pertoken_scale=pertoken_scale,
        bias=None if bias is None else _row("bias", bias),
        offset=None if offset is None else _row("offset", offset),
        dtype=dtype,
    )


def _check_own_dtype(name: str, scale: Tensor | None, code: int | None) -> None:
    if scale is None:
        if code is not None:
            raise ValueError(f"{name}_dtype is given without {name}")
    elif (held := dtypes.typed(f"{name}_dtype", scale, code)[1]) == "float8_e8m0fnu":
        rules.lacking(f"MX products, whose {name}_dtype is {held}")


def _operand(name: str, tensor: Tensor, code: int | None) -> tuple[Tensor, str]:
    if code is not None and name_of(code) in INT4 | FLOAT4:
        rules.lacking(f"4-bit operands, such as {name}_dtype={name_of(code)}")
    codes, held = dtypes.typed(f"{name}_dtype", tensor, code)
    if held == "int32" or held in FLOAT4:
        rules.lacking(f"4-bit operands, such as {name} packed in {held}")
    return codes, rules.one_of(name, held, ["int8", *_FLOAT_OPERANDS])


def _check_shapes(x1: Tensor, x2: Tensor) -> None:
    rules.rank("x1", x1, 2, 6)
    rules.rank("x2", x2, 2, 6)
    batches = zip(reversed(x1.shape[:-2]), reversed(x2.shape[:-2]), strict=False)
    if x1.shape[-1] != x2.shape[-2] or any(a != b and 1 not in (a, b) for a, b in batches):
        raise ValueError(
            "x1 and x2 must be [..., m, k] and [..., k, n] with batches that broadcast, "
            f"not {list(x1.shape)} and {list(x2.shape)}"
        )


def _output_dtype(code: int | None, operands: str) -> torch.dtype:
    if code is None:
        return torch.int8
    if operands != "int8" and name_of(code) in _FLOAT_OPERANDS:
        rules.lacking(f"output_dtype={name_of(code)}")
    allowed = ["int8", "float16", "bfloat16", "int32" if operands == "int8" else "float32"]
    return dtypes.torch_dtype("output_dtype", code, allowed, f"for {operands} operands")


def _row(name: str, tensor: Tensor) -> Tensor:
    """Drops the leading extents of 1."""
    if any(extent != 1 for extent in tensor.shape[:-1]):
        rules.lacking(f"a {name} with more than one row, such as one of shape {list(tensor.shape)}")
    return tensor.reshape(-1)


def _int8_product(x1: Tensor, x2: Tensor) -> Tensor:
    if x2.dim() == 2:
        return ops.int_mm(x1.flatten(end_dim=-2), x2).unflatten(0, x1.shape[:-1])
    batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    product = x1.new_empty((*batch, x1.shape[-2], x2.shape[-1]), dtype=torch.int32)
    # A trace needs only the shape, and the loop would pin its batch size.
    if product.untyped_storage().device.type != "meta":
        x1, x2 = x1.expand(*batch, -1, -1), x2.expand(*batch, -1, -1)
        for index in itertools.product(*map(range, batch)):
            product[index] = ops.int_mm(x1[index], x2[index])
    return product
