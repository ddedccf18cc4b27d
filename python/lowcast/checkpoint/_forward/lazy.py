"""A tensor that stands for a weight in the files.

A product with it goes to its owner, which knows the checkpoint's layers. Any other operation reads
the values, so no model's code needs to know of it.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Owner(Protocol):
    def values(self, name: str) -> Tensor: ...

    def rows(self, name: str, rows: Tensor) -> Tensor: ...

    def note_change(self, name: str) -> None: ...

    def product(self, weight: "LazyWeight", x: Tensor, bias: Tensor | None) -> Tensor | None:
        """`x @ weight.T + bias`, or None if that is no product with the checkpoint's layers."""


class LazyWeight(Tensor):  # type: ignore[misc]
    """One of the model's tensors or one expert's matrix in it, maybe with swapped axes."""

    _is_param = True  # torch then takes it for a Parameter.
    owner: Owner
    key: str
    expert: int | None
    is_swapped: bool

    @staticmethod
    def of(
        owner: Owner, key: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> "LazyWeight":
        weight: LazyWeight = Tensor._make_wrapper_subclass(
            LazyWeight, shape, dtype=dtype, device=device
        )
        weight.owner, weight.key, weight.expert, weight.is_swapped = owner, key, None, False
        return weight

    def like(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> "LazyWeight":
        other = LazyWeight.of(self.owner, self.key, shape, dtype or self.dtype, self.device)
        other.expert, other.is_swapped = self.expert, self.is_swapped
        return other

    def swapped(self) -> "LazyWeight":
        *stack, height, width = self.shape
        other = self.like((*stack, width, height))
        other.is_swapped = not self.is_swapped
        return other

    def of_expert(self, expert: int) -> "LazyWeight":
        other = self.like(self.shape[1:])
        other.expert = expert
        return other

    def real(self) -> Tensor:
        values = self.owner.values(self.key)
        values = values if self.expert is None else values[self.expert]
        return (values.mT if self.is_swapped else values).to(self.dtype)

    def __repr__(self) -> str:
        return f"LazyWeight({self.key})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            handler = _HANDLERS.get(func)
            result = handler(*args, **(kwargs or {})) if handler else None
            return func(*args, **(kwargs or {})) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first: Any = args[0] if args else None
        if _is_matrix(first) and first.expert is None and not first.is_swapped:
            if func is aten.embedding.default:
                return first.owner.rows(first.key, args[1]).to(first.dtype)
            if func is aten.select.int and args[1] == 0:
                row = torch.tensor(args[2] % len(first))
                return first.owner.rows(first.key, row).to(first.dtype)
        if isinstance(first, LazyWeight) and func._schema.is_mutable:
            first.owner.note_change(first.key)
        args, kwargs = tree_map_only(LazyWeight, LazyWeight.real, (args, kwargs or {}))
        return func(*args, **kwargs)


def _is_matrix(value: Any, rank: int = 2) -> Any:
    return isinstance(value, LazyWeight) and value.ndim == rank


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    return weight.owner.product(weight, input, bias) if _is_matrix(weight) else None


def _matmul(left: Any, right: Any, **options: Any) -> Any:
    if options or isinstance(left, LazyWeight) == isinstance(right, LazyWeight):
        return None
    if _is_matrix(right):
        return _linear(left, right.swapped())
    if _is_matrix(left) and right.ndim > 1:
        result = _linear(right.mT, left)
        return None if result is None else result.mT
    if _is_matrix(right, 3) and left.ndim == 3 and len(left) == len(right):
        return _by_all_experts(left, right)
    return None


def _by_all_experts(x: Tensor, stack: LazyWeight) -> Tensor | None:
    """Each expert is given every token, with zeros in the place of those that are not its own."""
    result = x.new_zeros(*x.shape[:2], stack.shape[2])
    for expert, rows in enumerate(x):
        own = rows.any(dim=1)
        if (product := _linear(rows[own], stack.of_expert(expert).swapped())) is None:
            return None
        result[expert, own] = product
    return result


def _addmm(bias: Any, x: Any, weight: Any, **options: Any) -> Any:
    return _linear(x, weight.swapped(), bias) if _is_matrix(weight) and not options else None


def _item(stack: Any, index: Any) -> Any:
    is_number = type(index) is int or (
        isinstance(index, Tensor) and index.ndim == 0 and index.dtype != torch.bool
    )
    return stack.of_expert(int(index)) if _is_matrix(stack, 3) and is_number else None


def _transpose(weight: Any, dim0: int = -2, dim1: int = -1) -> Any:
    rank = weight.ndim
    is_last_two = rank > 1 and {dim0 % rank, dim1 % rank} == {rank - 2, rank - 1}
    return weight.swapped() if is_last_two else None


def _cast(weight: Any, *args: Any, **kwargs: Any) -> Any:
    match [*args, *kwargs.values()]:
        case [torch.dtype() as dtype] if _is_matrix(weight):
            return weight.like(weight.shape, dtype)
    return None


_HANDLERS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.mm, Tensor.mm, torch.bmm, Tensor.bmm), _matmul),
    torch.addmm: _addmm,
    Tensor.__getitem__: _item,
    **dict.fromkeys((Tensor.T.__get__, Tensor.mT.__get__, Tensor.t, Tensor.transpose), _transpose),
    **dict.fromkeys((Tensor.to, Tensor.type), _cast),
    Tensor.float: lambda weight: _cast(weight, torch.float32),
}
