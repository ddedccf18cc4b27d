"""Gradients: exact ones for pooling, and an error wherever a result's gradient is not offered.

``torch.library.register_autograd`` would drop forward-mode tangents in silence, and does not work
under ``torch.func``. These kernels differentiate one level of it at a time, as torch's own do.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from . import _fused, _operators, _schemas  # noqa: F401  # The first two define the operators.
from ._library import library, ops

Function: TypeAlias = _SingleLevelFunction

# Codes are step functions of the inputs, so like any integer result they carry no gradient.
_ONLY_CODES = (
    "cast",
    "grouped_scale_cast",
    "mx_quant",
    "quantize",
    "quantized_adaptive_avg_pool2d",
    "scale_cast",
)
# Their gradients are in _fused_gradients.py.
_FUSED = ("rms_norm", "swiglu")
# Both are linear, and each is the other's transpose.
_TRANSPOSES = {
    ops.adaptive_avg_pool2d.default: ops.adaptive_avg_pool2d_backward.default,
    ops.adaptive_avg_pool2d_backward.default: ops.adaptive_avg_pool2d.default,
}


@dataclass(frozen=True)
class Call:
    """An operator that takes all its arguments by position, where a Function looks for tensors."""

    op: Any
    keywords: tuple[str, ...]
    """The names of the last arguments."""

    def __call__(self, *arguments: Any) -> Any:
        count = len(arguments) - len(self.keywords)
        named = dict(zip(self.keywords, arguments[count:], strict=True))
        # `forward` runs with differentiation off, which enclosing transforms still need.
        with (
            torch.enable_grad(),
            forward_ad._set_fwd_grad_enabled(True),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            result = self.op(*arguments[:count], **named)
        # A Function sees no tensors inside a list.
        return tuple(result) if isinstance(result, list) else result


class Pooling(Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, size: list[int]) -> Tensor:
        ctx.op, ctx.input_size, ctx.output_size = call.op, x.shape[-2:], size
        return call(x, size)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, _TRANSPOSES[ctx.op](gradient, ctx.input_size), None

    @staticmethod
    def jvp(ctx: Any, _call: None, tangent: Tensor, _size: None) -> Tensor:
        with forward_ad._set_fwd_grad_enabled(True):
            return ctx.op(tangent, ctx.output_size)


class NotDifferentiable(Function):  # type: ignore[misc]
    """Fails only when a gradient arrives, so that inference needs no ``no_grad``.

    ``torch.compile`` traces every backward pass ahead of time and fills unused gradients with
    zeros, so the failure is left to an operator that looks at the values.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, *arguments: Any) -> Any:
        ctx.operator = call.op.overloadpacket.__name__
        ctx.inputs = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in arguments]
        ctx.set_materialize_grads(False)
        return call(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        zeros = [ops._refuse_gradient(g.detach(), ctx.operator) for g in gradients if g is not None]
        results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for index, needed in enumerate(ctx.needs_input_grad):
            if needed and zeros:
                shape, dtype = ctx.inputs[index - 1]
                results[index] = torch.stack(zeros).sum().to(dtype).expand(shape)
        return tuple(results)

    @staticmethod
    def jvp(ctx: Any, *_: object) -> None:
        raise _no_gradient(ctx.operator)


class NotDifferentiableWithCodes(NotDifferentiable):
    """Its 8-bit float results are codes, which like integers never require a gradient."""

    @staticmethod
    def forward(ctx: Any, call: Call, *arguments: Any) -> Any:
        result = NotDifferentiable.forward(ctx, call, *arguments)
        outputs = result if isinstance(result, tuple) else (result,)
        ctx.mark_non_differentiable(*(codes for codes in outputs if codes.element_size() == 1))
        return result


def _no_gradient(operator: str) -> NotImplementedError:
    return NotImplementedError(
        f"{operator} is not differentiable: detach its inputs or its results. For a "
        "straight-through estimate, write x + (rounded - x).detach()"
    )


def _refuse_gradient(gradient: Tensor, operator: str) -> Tensor:
    if gradient.any():
        raise _no_gradient(operator)
    return _zero(gradient, operator)


def _zero(gradient: Tensor, _operator: str) -> Tensor:
    return gradient.new_zeros((), dtype=torch.float32)


def _is_differentiated(x: object) -> bool:
    return isinstance(x, Tensor) and (
        (x.requires_grad and torch.is_grad_enabled())
        or forward_ad.unpack_dual(x).tangent is not None
    )


def autograd_kernel(op: Any, function: type[Function]) -> Callable[..., Any]:
    """Applies ``function`` to a ``Call`` and its arguments, if one of them is differentiated."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        arguments = (*args, *kwargs.values())
        if any(map(_is_differentiated, arguments)):
            with enable_single_level_autograd_function():
                return function.apply(Call(op, tuple(kwargs)), *arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args, **kwargs)

    return kernel


def _differentiate(op: Any, function: type[Function]) -> None:
    library.impl(op, autograd_kernel(op, function), "Autograd")


library.define("_refuse_gradient(Tensor gradient, str operator) -> Tensor")
library.impl("_refuse_gradient", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("lowcast::_refuse_gradient", _zero, lib=library)

for _name in _schemas.defined:
    _op = getattr(ops, _name).default
    if _name in _ONLY_CODES:
        library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    elif _name not in _FUSED:
        _differentiate(_op, Pooling if _op in _TRANSPOSES else NotDifferentiableWithCodes)
