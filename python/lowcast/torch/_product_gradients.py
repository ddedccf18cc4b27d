"""The products' gradients, which pass straight through any rounding of the input."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _backward_products, _products, _w8a8_product  # noqa: F401  # They define operators.
from ._autograd import Call, Function, NotDifferentiable, _differentiate, _no_gradient
from ._library import ops

Gradients: TypeAlias = tuple[Tensor | None, ...]


class Product(Function):  # type: ignore[misc]
    """It keeps the arguments by name. Of the first it keeps only the width, since it is large."""

    @staticmethod
    def forward(ctx: Any, call: Call, *arguments: Any) -> Tensor:
        names = [argument.name for argument in call.op._schema.arguments]
        # The dispatcher leaves out trailing arguments that have their default, which is None.
        ctx.names = names[: len(arguments)]
        ctx.given = dict(itertools.zip_longest(names[1:], arguments[1:]))
        result = call(*arguments)
        ctx.operator, ctx.width = call.op.overloadpacket.__name__, arguments[0].shape[-1]
        return result

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Tensor:
        raise _no_gradient(f"in forward mode, {ctx.operator}")


class Linear(Product):
    """It serves ``grouped_linear`` too."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        packed, ends = ctx.given["packed"], ctx.given.get("group_index")
        weights = [packed] if ends is None else packed
        return _gradients(
            ctx,
            gradient,
            x=lambda: ops._linear_backward(gradient, weights, ctx.width, ends),
            bias=lambda: _of_bias(gradient, ends),
        )

    @staticmethod
    def jvp(ctx: Any, _call: None, *tangents: Tensor | None) -> Tensor:
        if ctx.given.get("token_scale") is not None:
            raise _no_gradient("in forward mode, linear with a token_scale")
        of = dict(zip(ctx.names, tangents, strict=True))
        others = ctx.given | {"bias": of.get("bias"), "activations": None}
        with forward_ad._set_fwd_grad_enabled(True):
            return getattr(ops, ctx.operator)(of["x"], *others.values())


class LinearBackward(Product):
    """It is linear too, and ``linear`` is its transpose."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        packed, _, ends = ctx.given.values()
        if ends is None:
            result = ops.linear(gradient, packed[0], ctx.width, None, None)
        else:
            result = ops.grouped_linear(gradient, packed, ctx.width, ends, None, None)
        return None, result, None, None, None

    @staticmethod
    def jvp(ctx: Any, _call: None, tangent: Tensor, *_: None) -> Tensor:
        with forward_ad._set_fwd_grad_enabled(True):
            return ops._linear_backward(tangent, *ctx.given.values())


class HalfLinear(Product):
    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return Product.forward(ctx, call, x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        return _gradients(
            ctx,
            gradient,
            x=lambda: ops._times_matrix(gradient, weight),
            weight=lambda: _tokens(gradient).T @ _tokens(x),
            bias=lambda: _of_bias(gradient),
        )


class W8A8Product(Product):
    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        codes, factors, _, scale, _, _ = ctx.given.values()

        def of_x() -> Tensor:
            of_codes = ops._times_matrix(gradient * scale, codes)
            return of_codes if factors is None else of_codes * factors

        return _gradients(ctx, gradient, x=of_x, output_bias=lambda: _of_bias(gradient))


def _gradients(ctx: Any, gradient: Tensor, **offered: Any) -> Gradients:
    """Computes those that are wanted. A scale's is refused, if a gradient that is not 0 arrives."""

    def of(name: str) -> Tensor:
        if name in offered:
            return offered[name]()
        refusal = ops._refuse_gradient(gradient.detach(), f"for its {name}, {ctx.operator}")
        return refusal.expand(ctx.given[name].shape)

    wanted: Sequence[bool] = ctx.needs_input_grad[1:]
    return None, *(of(name) if it else None for name, it in zip(ctx.names, wanted, strict=True))


def _tokens(values: Tensor) -> Tensor:
    return torch.atleast_2d(values).flatten(0, -2).float()


def _of_bias(gradient: Tensor, ends: Tensor | None = None) -> Tensor:
    rows = _tokens(gradient)
    if ends is None:
        return rows.sum(0)
    places = torch.arange(rows.shape[0], device=rows.device)
    groups = torch.searchsorted(ends.long().contiguous(), places, right=True)
    return rows.new_zeros((ends.shape[0], rows.shape[1])).index_add(0, groups, rows)


_differentiate(ops.linear.default, Linear)
_differentiate(ops.grouped_linear.default, Linear)
_differentiate(ops.half_linear.default, HalfLinear)
_differentiate(ops._w8a8_product.default, W8A8Product)
_differentiate(ops._linear_backward.default, LinearBackward)
_differentiate(ops._times_matrix.default, NotDifferentiable)
