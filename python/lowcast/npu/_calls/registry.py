"""Makes ``torch.ops.npu`` operators of Python functions."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lowcast.torch._autograd import NotDifferentiable, _is_differentiated, autograd_kernel

from .lists import autograd_kernel_for_lists

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

LIBRARY = torch.library.Library("npu", "FRAGMENT")
OPERATORS: dict[str, object] = {}


def operator(
    schema: str, gradient: type | None = NotDifferentiable, *, name: str | None = None
) -> Callable[[Kernel], Kernel]:
    """Registers a function under its own name, with the arguments and results of ``schema``.

    The function reads no tensor's values, so it is its own fake kernel. As in the real package,
    there is no kernel for the CPU. ``gradient`` is the call's autograd Function, or None for
    autograd to follow the function's steps. An overload gives its ``name``: ``"call.Overload"``.
    """

    def register(function: Kernel) -> Kernel:
        full_name = name or function.__name__
        call, _, overload = full_name.partition(".")
        kernel = _as_on_device(call, function)
        LIBRARY.define(full_name + schema, tags=torch.Tag.pt2_compliant_tag)
        LIBRARY.impl(full_name, kernel, "PrivateUse1")
        torch.library.register_fake(f"npu::{full_name}", kernel, lib=LIBRARY)
        packet = OPERATORS[call] = getattr(torch.ops.npu, call)
        differentiated = autograd_kernel_for_lists if "Tensor[]" in schema else autograd_kernel
        op = getattr(packet, overload or "default")
        LIBRARY.impl(full_name, differentiated(op, gradient or NotDifferentiable), "Autograd")
        if gradient is None:
            steps = _as_on_device(call, function, autograd=contextlib.nullcontext)
            LIBRARY.impl(full_name, _followed_by_autograd(op, steps), "AutogradPrivateUse1")
        return function

    return register


def _followed_by_autograd(op: Any, steps: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any) -> Any:
        if any(map(_is_differentiated, args)):
            return steps(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)

    return kernel


def _as_on_device(
    name: str,
    function: Callable[..., Any],
    autograd: Callable[[], Any] = torch._C._AutoDispatchBelowAutograd,
) -> Callable[..., Any]:
    """Adds what holds for every call: one device, contiguous results, and the kinds of error."""
    parameters = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            _check_one_device(dict(zip(parameters, args, strict=False), **kwargs))
            # A call is one step to autocast and, by default, to autograd.
            with torch._C._DisableAutocast(), autograd():
                result = function(*args, **kwargs)
        except NotImplementedError as error:
            raise NotImplementedError(f"{name}: {error}") from None
        except (TypeError, ValueError) as error:
            raise RuntimeError(f"{name}: {error}") from None
        if isinstance(result, (tuple, list)):
            return type(result)(tensor.contiguous() for tensor in result)
        return result.contiguous()

    return kernel


def _check_one_device(arguments: dict[str, object]) -> None:
    (first, device), *others = (
        (name, entry.device)
        for name, value in arguments.items()
        for entry in (value if isinstance(value, list) else [value])
        if isinstance(entry, torch.Tensor)
    )
    for name, other in others:
        if other != device:
            raise ValueError(
                "Expected all tensors to be on the same device, "
                f"but {first} is on {device} and {name} is on {other}"
            )
