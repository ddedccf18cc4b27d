"""Makes each operator's schema in ``torch.ops.lowcast`` from its function's signature."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from ._library import library

Function = TypeVar("Function", bound=Callable[..., Any])

Numbers: TypeAlias = Tensor | float | Sequence[float] | Sequence[Sequence[float]]
Block: TypeAlias = int | Sequence[int]
OutputSize: TypeAlias = int | Sequence[int | None]
Pair: TypeAlias = tuple[Tensor, Tensor]

_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Numbers: "Tensor",
    Block: "int[]",
    OutputSize: "SymInt[2]",
    torch.dtype: "ScalarType",
    bool: "bool",
    float: "float",
    int: "int",
    str: "str",
}
_TYPES |= {annotation | None: f"{name}?" for annotation, name in _TYPES.items()}  # type: ignore[operator]
# A schema has None for these, and the kernel reads it as the same.
_ABSENT_DEFAULTS = (torch.float32, math.inf)
# A result's layout follows its input's strides, so the compiler must not change those.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

defined: list[str] = []
"""The operators that have a kernel in C++."""


def operator(results: int | None = 1) -> Callable[[Function], Function]:
    """Defines the operator of the function's name, which takes every argument by position too.

    With ``results`` of None, it returns a list whose length depends on its options.
    """

    def define(function: Function) -> Function:
        arguments = ", ".join(map(_argument, inspect.signature(function).parameters.values()))
        returns = "Tensor[]" if results is None else ", ".join(["Tensor"] * results)
        library.define(f"{function.__name__}({arguments}) -> ({returns})", tags=_TAGS)
        defined.append(function.__name__)
        return function

    return define


def _argument(parameter: inspect.Parameter) -> str:
    kind, default = _TYPES[parameter.annotation], parameter.default
    if default is parameter.empty:
        return f"{kind} {parameter.name}"
    if default in _ABSENT_DEFAULTS:
        return f"{kind}? {parameter.name}=None"
    return f"{kind} {parameter.name}={list(default) if isinstance(default, tuple) else default!r}"
