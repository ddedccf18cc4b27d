"""The three ways in which a grouped product forms groups: by rows, by pairs, and along k."""

import dataclasses

import torch
from torch import Tensor

from .. import rules
from ..rules import FLOATS
from . import groups, modes
from .groups import Experts, Group
from .operand import Operand
from .product import Product


@dataclasses.dataclass(frozen=True)
class Call:
    tokens: list[tuple[Operand, Tensor | None]]
    """Each tensor of x, and its scale."""
    group_list: Tensor | list[int] | None
    list_type: int
    output_dtype: int | torch.dtype

    def cut(self, experts: int, extent: int) -> list[Group] | None:
        if self.group_list is None:
            raise ValueError("group_list is required, to cut one x into groups")
        return groups.read_groups(self.group_list, self.list_type, experts, extent)

    def choose(self, product: Product) -> tuple[modes.Mode, torch.dtype]:
        mode = (modes.for_floats if product.x.format in FLOATS else modes.for_codes)(product)
        return mode, mode.result_dtype(product, self.output_dtype)

    def multiply(self, product: Product) -> Tensor:
        mode, dtype = self.choose(product)
        return mode.multiply(product, dtype)


def by_rows(call: Call, experts: Experts, *, is_joined: bool) -> list[Tensor]:
    ((x, token_scale),) = call.tokens
    groups.check_rows(x, "per_token_scale", token_scale)
    cuts = call.cut(experts.count, x.shape[0])
    if is_joined:
        experts.check_alike()
        mode, dtype = call.choose(experts.product(0, x, token_scale))
        return [groups.multiply_rows(mode, experts, x, token_scale, cuts, dtype)]
    rules.one_of("group_list_type", call.list_type, [0, 1], "for a result for each group")
    known = cuts or [Group(expert, slice(0, 0)) for expert in range(experts.count)]
    results = [call.multiply(groups.rows_of(experts, x, token_scale, group)) for group in known]
    if cuts is None:
        context = torch.library.get_ctx()
        return [y.new_empty((context.new_dynamic_size(), y.shape[1])) for y in results]
    return results


def paired(call: Call, experts: Experts, *, is_joined: bool) -> list[Tensor]:
    if len(call.tokens) != experts.count:
        raise ValueError(
            f"x must hold a tensor for each of the {experts.count} weights, not {len(call.tokens)}"
        )
    if is_joined or call.group_list is not None:
        for x, token_scale in call.tokens:
            groups.check_rows(x, "per_token_scale", token_scale)
    if call.group_list is not None:
        rows = [x.shape[0] for x, _ in call.tokens]
        _check_counts(call.cut(experts.count, sum(rows)), rows)
    if is_joined and any(w.shape[-1] != experts.weights[0].shape[-1] for w in experts.weights):
        raise ValueError("the weights must have the same n, for one result")
    results = [call.multiply(experts.product(i, *tokens)) for i, tokens in enumerate(call.tokens)]
    return [torch.cat(results)] if is_joined else results


def _check_counts(cuts: list[Group] | None, rows: list[int]) -> None:
    if cuts is not None:
        counts = [0] * len(rows)
        for expert, span in cuts:
            counts[expert] += span.stop - span.start
        if counts != rows:
            raise ValueError(f"group_list gives {counts} rows, but x's tensors have {rows}")


def by_depth(
    call: Call,
    names: dict[str, str],
    weights: list[Operand],
    parameters: dict[str, list[Tensor]],
    *,
    is_joined: bool,
) -> Tensor:
    """Each group is a run of k, as in the gradient of the experts' weights."""
    if len(call.tokens) != 1 or len(weights) != 1 or not is_joined:
        rules.lacking("group_type 2 with more than one x, weight or result")
    ((x, token_scale),), (weight,) = call.tokens, weights
    if len(x.shape) != 2 or len(weight.shape) != 2:
        raise ValueError("x and weight must be matrices for group_type 2")
    rules.one_of("group_list_type", call.list_type, [0, 1], "for group_type 2")
    if set(parameters) - {"scale"}:
        raise ValueError("group_type 2 takes no bias or offset")
    scale = next(iter(parameters.get("scale", [])), None)
    if scale is not None and (scale.dim() > 2 or scale.element_size() == 1):
        rules.lacking("group_type 2 with MX, block or group scales")
    count = 0 if call.group_list is None else len(call.group_list)
    cuts = call.cut(count, x.shape[1])
    if count == 0:
        raise ValueError("group_list must have at least one group")
    for name, tensor in ((names["scale"], scale), ("per_token_scale", token_scale)):
        if tensor is not None and tensor.shape[:1] != (count,):
            raise ValueError(f"{name} must have a first axis of {count}, one for each group")

    def product_of(group: int, run: slice) -> Product:
        right = None if scale is None else scale[group]
        left = None if token_scale is None else token_scale[group].expand(x.shape[0])
        return Product(names, x.columns(run), weight.rows(run), right, token_scale=left)

    Product(names, x, weight).check_operands()
    nothing = call.multiply(product_of(0, slice(0, 0)))
    result = nothing.new_zeros((count, *nothing.shape))
    for group, run in cuts or []:
        if run.stop > run.start:
            result[group] = call.multiply(product_of(group, run))
    return result
