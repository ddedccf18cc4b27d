"""The modes in which x is a float tensor."""

import torch
from torch import Tensor

import lowcast.torch as ops

from .pairs import MX_BLOCK
from .product import Product, count_of


def unquantized(product: Product, dtype: torch.dtype) -> Tensor:
    product.refuse("scale", "offset", "token_scale")
    return product.plus_bias(product.sums()).to(dtype)


def weight_only(product: Product, dtype: torch.dtype, group_size: int | None = None) -> Tensor:
    """A ``group_size`` of 0 means no groups, and None as many equal ones as the scale has rows."""
    product.refuse("token_scale")
    scale, offset, group_size = _parameters(product, group_size)
    x = product.x.values()

    def panel(columns: slice) -> Tensor:
        # The device holds the weight in x's dtype, so each of these steps rounds to it.
        weight = product.weight.columns(columns).values(product.x.stored.dtype)
        for values, groups in _in_groups(weight, group_size):
            if offset is not None:
                values.add_(offset[groups, None, columns])
            values.mul_(scale[groups, None, columns])
        return x @ weight.float()

    return product.plus_bias(product.by_panels(panel, torch.float32)).to(dtype)


def _parameters(product: Product, group_size: int | None) -> tuple[Tensor, Tensor | None, int]:
    """The scale and the offset as ``[groups, n]``, and the size of a group."""
    _, k, n = product.extents
    own_dtype = product.x.format
    scale = product.required("scale", [own_dtype, "uint8", "float8_e8m0fnu"])
    if scale.element_size() == 1:
        if group_size not in (None, 0, MX_BLOCK):
            raise ValueError(f"antiquant_group_size must be 32 for e8m0 scales, not {group_size}")
        product.refuse("offset")
        product.required("scale", ["uint8", "float8_e8m0fnu"], [count_of(k, MX_BLOCK), n])
        return ops.decode(scale.view(torch.float8_e8m0fnu), "float8_e8m0fnu"), None, MX_BLOCK

    if group_size is None and scale.dim() == 2 and (groups := scale.shape[0]) > 1:
        if k % groups != 0:
            raise ValueError(f"{product.name('scale')} has {groups} groups, but k is {k}")
        group_size = k // groups
    shapes = [[count_of(k, group_size), n]] if group_size else [[n], [1, n], [1], [1, 1], []]
    product.required("scale", [own_dtype], *shapes)
    offset = product.optional("offset", [own_dtype], scale.shape)
    if offset is not None:
        offset = torch.atleast_2d(offset).expand(-1, n)
    return torch.atleast_2d(scale).expand(-1, n), offset, group_size or k


def _in_groups(weight: Tensor, size: int) -> list[tuple[Tensor, slice]]:
    """Views ``[..., groups, rows, n]`` of the whole groups and of a last short one."""
    whole, rest = divmod(weight.shape[-2], size)
    views = [(weight[..., : whole * size, :].unflatten(-2, (whole, size)), slice(0, whole))]
    if rest:
        views.append((weight[..., None, whole * size :, :], slice(whole, whole + 1)))
    return views
