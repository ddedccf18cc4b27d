"""The modes in which both operands are codes. Each checks its arguments, then multiplies."""

import torch
from torch import Tensor

import lowcast.torch as ops

from .. import rules
from . import scale_words
from .operand import Operand
from .product import BLOCK, Product, count_of, has_shape, multiply, spans

MX_BLOCK = 32
_E8M0 = ["float8_e8m0fnu"]


def per_channel(product: Product, dtype: torch.dtype) -> Tensor:
    if product.scale is None and dtype == torch.int32:
        scale = product.x.stored.new_ones(1, dtype=torch.float32)
    else:
        scale = product.required("scale", ["float32", "bfloat16", "int64"])
    scale = _row(product.name("scale"), scale)
    offset = None if product.offset is None else _row("offset", product.offset)
    if scale.dtype == torch.int64 and dtype == torch.int8 and offset is None:
        offset = scale_words.offset_in(scale)
    return ops.matmul_epilogue(
        product.sums(),
        scale_words.scale_in(scale),
        pertoken_scale=product.token_scale,
        bias=None if product.bias is None else _row(product.name("bias"), product.bias),
        offset=offset,
        dtype=dtype,
    )


def _row(name: str, tensor: Tensor) -> Tensor:
    """Drops the leading extents of 1."""
    if any(extent != 1 for extent in tensor.shape[:-1]):
        rules.lacking(f"a {name} with more than one row, such as one of shape {list(tensor.shape)}")
    return tensor.reshape(-1)


def microscaled(product: Product, dtype: torch.dtype) -> Tensor:
    m, k, n = product.extents
    pairs, blocks = count_of(k, 2 * MX_BLOCK), count_of(k, MX_BLOCK)
    product.refuse("offset")
    left = _scale_of(product, "x", "token_scale", _E8M0, [m, pairs, 2])
    right = _scale_of(product, "weight", "scale", _E8M0, [pairs, n, 2])
    # torch copies e8m0 only as plain bytes.
    left, right = left.view(torch.uint8).flatten(-2), right.view(torch.uint8).transpose(-3, -2)
    x = product.x.scaled(left[..., :blocks].view(torch.float8_e8m0fnu), (1, MX_BLOCK))

    def panel(columns: slice) -> Tensor:
        scale = right[..., columns, :, :].flatten(-2)[..., :blocks].mT.view(torch.float8_e8m0fnu)
        return x @ product.weight.columns(columns).scaled(scale, (MX_BLOCK, 1))

    return product.plus_bias(product.by_panels(panel, torch.float32)).to(dtype)


def blockwise(product: Product, dtype: torch.dtype, block_rows: int = 1) -> Tensor:
    m, k, n = product.extents
    blocks = count_of(k, BLOCK)
    product.refuse("offset")
    left = _scale_of(product, "x", "token_scale", ["float32"], [count_of(m, block_rows), blocks])
    right = _scale_of(product, "weight", "scale", ["float32"], [blocks, count_of(n, BLOCK)])
    x = product.x.factors()

    def panel(columns: slice) -> Tensor:
        weight = product.weight.columns(columns).factors()
        by_row = left[..., torch.arange(m, device=x.device) // block_rows, :]
        by_column = right[..., torch.arange(columns.start, columns.stop, device=x.device) // BLOCK]
        terms = (
            multiply(x[..., run], weight[..., run, :])
            * (by_row[..., block, None] * by_column[..., block, None, :])
            for block, run in enumerate(spans(k, BLOCK))
        )
        return sum(terms, next(terms))

    return product.plus_bias(product.by_panels(panel, torch.float32)).to(dtype)


def _scale_of(
    product: Product, owner: str, field: str, dtypes: list[str], shape: list[int]
) -> Tensor:
    """A scale for blocks of an operand. It may have the operand's batch, and has its layout."""
    operand: Operand = getattr(product, owner)
    scale = product.required(field, dtypes, shape, [*operand.shape[:-2], *shape])
    layouts = {
        _runs_down_columns(operand.stored.mT if operand.transposed else operand.stored),
        _runs_down_columns(scale[..., 0] if len(shape) == 3 else scale),
    }
    if layouts == {True, False}:
        raise ValueError(
            f"{product.name(owner)} and {product.name(field)} must both be transposed views, "
            "or neither"
        )
    return scale


def _runs_down_columns(matrix: Tensor) -> bool | None:
    """None where the strides say nothing."""
    if any(matrix.shape[axis] <= 1 or matrix.stride(axis) == 0 for axis in (-2, -1)):
        return None
    return bool(matrix.stride(-2) < matrix.stride(-1))


def int4_groups(product: Product, dtype: torch.dtype) -> Tensor:
    product.refuse("bias")
    scale = _group_scales(product, ["float32", "int64"])
    offset = product.optional("offset", ["float16"], scale.shape)
    token_scale = _token_column(product)
    x = product.x.factors()

    def term(group: int, run: slice, weight: Tensor, columns: slice) -> Tensor:
        sums = multiply(x[:, run], weight[run]).float()
        if offset is not None:
            sums -= x[:, run].sum(-1, keepdim=True).float() * offset[group, columns]
        return sums * scale[group, columns]

    def panel(columns: slice) -> Tensor:
        weight = product.weight.columns(columns).factors()
        terms = (term(group, run, weight, columns) for group, run in _groups(product, scale))
        return sum(terms, next(terms))

    return (product.by_panels(panel, torch.float32) * token_scale).to(dtype)


def int8_by_int4(product: Product, dtype: torch.dtype) -> Tensor:
    """The device multiplies each half of x's bytes as an int4, and sums in float16."""
    m, _, n = product.extents
    product.refuse("bias")
    scale = _group_scales(product, ["int64"])
    # The low halves are made signed by taking 8 from them, and this gives that back.
    correction = product.required("offset", ["float32"], [n], [1, n])
    token_scale = _token_column(product)
    x = product.x.factors()
    halves = torch.cat([x >> 4, (x & 15) - 8])

    def panel(columns: slice) -> Tensor:
        weight = product.weight.columns(columns).factors()
        terms = (
            ops.matmul_epilogue(
                multiply(halves[:, run], weight[run]), scale[group, columns], dtype=torch.float16
            )
            for group, run in _groups(product, scale)
        )
        sums = sum(terms, next(terms)).float()
        return 16 * sums[:m] + sums[m:]

    return ((product.by_panels(panel, torch.float32) + correction) * token_scale).to(dtype)


def _group_scales(product: Product, dtypes: list[str]) -> Tensor:
    """Float32 ``[G, n]``, for G equal runs of k."""
    for name, operand in (("x", product.x), ("weight", product.weight)):
        if len(operand.shape) != 2:
            raise ValueError(f"{product.name(name)} must be a matrix, not {list(operand.shape)}")
    _, k, n = product.extents
    scale = torch.atleast_2d(product.required("scale", dtypes))
    groups = scale.shape[0]
    if not has_shape(scale, [groups, n]) or groups == 0 or k % groups != 0:
        raise ValueError(
            f"{product.name('scale')} must have shape [G, {n}], where G divides k = {k}, "
            f"not {list(scale.shape)}"
        )
    return scale_words.scale_in(scale)


def _groups(product: Product, scale: Tensor) -> "enumerate[slice]":
    k = product.extents[1]
    return enumerate(spans(k, k // scale.shape[0]))


def _token_column(product: Product) -> Tensor:
    m = product.extents[0]
    return product.required("token_scale", ["float32"], [m], [m, 1]).reshape(m, 1)
