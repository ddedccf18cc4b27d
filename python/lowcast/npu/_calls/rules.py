"""Checks for the device's rules. The caller sees their ValueError as a RuntimeError."""

from collections.abc import Sequence
from typing import NoReturn, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32")


def one_of(name: str, value: T, allowed: Sequence[T], where: str = "") -> T:
    if value not in allowed:
        *others, last = map(str, allowed)
        choices = f"{', '.join(others)} or {last}" if others else last
        shown = value if str(value).isprintable() else repr(value)
        raise ValueError(f"{name} must be {choices}{where and ' ' + where}, not {shown}")
    return value


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype(name: str, tensor: Tensor, allowed: Sequence[str], where: str = "") -> str:
    return one_of(f"{name}'s dtype", dtype_name(tensor.dtype), allowed, where)


def rank(name: str, tensor: Tensor, least: int, most: int) -> None:
    if not least <= tensor.dim() <= most:
        raise ValueError(
            f"{name} must have rank {least} to {most}, but its shape is {list(tensor.shape)}"
        )


def shape(name: str, tensor: Tensor, expected: Sequence[int]) -> None:
    if list(tensor.shape) != list(expected):
        raise ValueError(f"{name} must have shape {list(expected)}, not {list(tensor.shape)}")


def values(condition: Tensor, message: str) -> None:
    """A rule about a tensor's values, which a fake tensor passes."""
    try:
        torch._assert_async(condition.all(), message)
    except RuntimeError:
        raise ValueError(message) from None


def at_most(name: str, tensor: Tensor, limit: int, things: str) -> None:
    if tensor.numel() > limit:
        raise ValueError(f"{name} may have at most {limit} {things}, not {tensor.numel()}")


def lacking(what: str) -> NoReturn:
    """For what a device can do and the stand-in cannot."""
    raise NotImplementedError(f"lowcast's stand-in for torch_npu lacks {what}")
