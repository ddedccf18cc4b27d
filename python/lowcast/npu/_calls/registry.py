"""Makes ``torch.ops.npu`` operators of Python functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lowcast.torch._autograd import NotDifferentiable, autograd_kernel

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

LIBRARY = torch.library.Library("npu", "FRAGMENT")
OPERATORS: dict[str, object] = {}


def operator(schema: str, gradient: type = NotDifferentiable) -> Callable[[Kernel], Kernel]:
    """Registers a function under its own name, with the arguments and results of ``schema``.

    The function reads no tensor's values, so it is its own fake kernel. As in the real package,
    there is no kernel for the CPU. ``gradient`` is the call's autograd Function.
    """

    def register(function: Kernel) -> Kernel:
        name = function.__name__
        kernel = _as_on_device(function)
        LIBRARY.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
        LIBRARY.impl(name, kernel, "PrivateUse1")
        torch.library.register_fake(f"npu::{name}", kernel, lib=LIBRARY)
        packet = OPERATORS[name] = getattr(torch.ops.npu, name)
        LIBRARY.impl(name, autograd_kernel(packet.default, gradient), "Autograd")
        return function

    return register


def _as_on_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds what holds for every call: one device, contiguous results, and the kinds of error."""
    name = function.__name__
    parameters = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            _check_one_device(dict(zip(parameters, args, strict=False), **kwargs))
            # A call is one step to autocast and autograd, which must not see those inside it.
            with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowAutograd():
                result = function(*args, **kwargs)
        except NotImplementedError as error:
            raise NotImplementedError(f"{name}: {error}") from None
        except (TypeError, ValueError) as error:
            raise RuntimeError(f"{name}: {error}") from None
        if isinstance(result, tuple):
            return tuple(tensor.contiguous() for tensor in result)
        return result.contiguous()

    return kernel


def _check_one_device(arguments: dict[str, object]) -> None:
    (first, device), *others = (
        (name, value.device) for name, value in arguments.items() if isinstance(value, torch.Tensor)
    )
    for name, other in others:
        if other != device:
            raise ValueError(
                "Expected all tensors to be on the same device, "
                f"but {first} is on {device} and {name} is on {other}"
            )
