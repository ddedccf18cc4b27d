"""The gradients of RMS norm and SwiGLU. They are made of torch's operators, so they have theirs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._autograd import Call, Function, _differentiate
from ._library import ops
from ._schemas import Pair


class RmsNorm(Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Call, *arguments: Any) -> Any:
        return _call_and_keep(ctx, 4, call, arguments)

    @staticmethod
    def backward(ctx: Any, of_y: Tensor, of_sum: Tensor, of_rstd: Tensor) -> tuple[Any, ...]:
        x, weight, _, residual = ctx.saved_tensors
        eps, has_rstd = ctx.options
        unit, rstd = _normalized(x, residual, eps)
        of_y = of_y.float()
        of_unit = of_y if weight is None else of_y * weight.float()
        along = (of_unit * unit).mean(-1, keepdim=True)
        if has_rstd:
            along = along + of_rstd * rstd / x.shape[-1]
        of_x = (of_unit - unit * along) * rstd
        if residual is not None:
            of_x = of_x + of_sum
        gradients = (
            lambda: of_x,
            lambda: (of_y * unit).sum_to_size(x.shape[-1]),
            lambda: of_y.sum_to_size(x.shape[-1]),
            lambda: of_x,
        )
        wanted = ctx.needs_input_grad[1:]
        return None, *(gradients[i]() if is_wanted else None for i, is_wanted in enumerate(wanted))

    @staticmethod
    def jvp(ctx: Any, _call: None, *tangents: Any) -> tuple[Tensor, Tensor, Tensor]:
        of_x, of_weight, of_bias, of_residual = (*tangents, None, None, None)[:4]
        eps, has_rstd = ctx.options
        with _primals(ctx) as (x, weight, _, residual):
            unit, rstd = _normalized(x, residual, eps)
            of_sum = _sum(of_x, of_residual)
            along = (of_sum * unit).mean(-1, keepdim=True)
            of_y = (of_sum - unit * along) * rstd
            if weight is not None:
                of_y = of_y * weight + unit * _or_zero(of_weight)
            return (
                _like_result(of_y + _or_zero(of_bias), x),
                _like_result(rstd.new_zeros(0) if residual is None else of_sum, x),
                -along * rstd * rstd if has_rstd else rstd.new_zeros(0),
            )


class Swiglu(Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Call, *arguments: Any) -> Any:
        return _call_and_keep(ctx, 1, call, arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate = ctx.options[0]
        slopes = _slopes(*ctx.saved_tensors, *ctx.options)
        halves = [gradient * slope for slope in (slopes[::-1] if gate == "right" else slopes)]
        of_x = torch.stack(halves, -1 if gate == "even" else -2).flatten(-2)
        return None, of_x, *[None] * len(ctx.needs_input_grad[2:])

    @staticmethod
    def jvp(ctx: Any, _call: None, tangent: Tensor, *_: None) -> Tensor:
        with _primals(ctx) as (x,):
            by_gate, by_up = _slopes(x, *ctx.options)
            of_gate, of_up = _halves(tangent, ctx.options[0])
            return _like_result(by_gate * of_gate + by_up * of_up, x)


def _call_and_keep(ctx: Any, tensors: int, call: Call, arguments: tuple[Any, ...]) -> Any:
    """The first ``tensors`` arguments are tensors or None, and the others are options."""
    # The dispatcher leaves out trailing arguments that have their default.
    defaults = [argument.default_value for argument in call.op._schema.arguments]
    whole = [*arguments, *defaults[len(arguments) :]]
    ctx.save_for_backward(*whole[:tensors])
    ctx.save_for_forward(*whole[:tensors])
    ctx.options = whole[tensors:]
    return call(*arguments)


@contextmanager
def _primals(ctx: Any) -> Iterator[list[Any]]:
    """The inputs without this level's tangents. Enclosing levels go on differentiating."""
    with forward_ad._set_fwd_grad_enabled(True):
        yield [x if x is None else forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]


def _sum(x: Tensor, residual: Tensor | None) -> Tensor:
    return x.float() if residual is None else x.float() + residual.float()


def _or_zero(tangent: Tensor | None) -> Tensor | int:
    return 0 if tangent is None else tangent


def _like_result(values: Tensor, x: Tensor) -> Tensor:
    return values.to(torch.float32 if x.dtype == torch.float64 else x.dtype)


def _normalized(x: Tensor, residual: Tensor | None, eps: float) -> Pair:
    total = _sum(x, residual)
    rstd = (total.square().mean(-1, keepdim=True) + eps).rsqrt()
    return total * rstd, rstd


def _halves(x: Tensor, gate: str) -> Pair:
    """The gates and their values."""
    if gate == "even":
        return x[..., ::2].float(), x[..., 1::2].float()
    left, right = x.float().unflatten(-1, (2, x.shape[-1] // 2)).unbind(-2)
    return (left, right) if gate == "left" else (right, left)


def _slopes(x: Tensor, gate: str, alpha: float, limit: float | None, up_bias: float) -> Pair:
    """The result's derivatives by its gate and by its value."""
    given_gates, given_ups = gates, ups = _halves(x, gate)
    if limit is not None:
        gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit)
    sigmoid = torch.sigmoid(alpha * gates)
    by_up = gates * sigmoid
    by_gate = (sigmoid + alpha * by_up * (1 - sigmoid)) * (ups + up_bias)
    if limit is None:
        return by_gate, by_up
    return by_gate * (given_gates <= limit), by_up * (given_ups.abs() <= limit)


_differentiate(ops.rms_norm.default, RmsNorm)
_differentiate(ops.swiglu.default, Swiglu)
