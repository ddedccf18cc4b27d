"""Reads a group list and the experts' tensors, and multiplies the groups that have rows."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import rules
from . import operand
from .modes import Mode
from .operand import Operand, is_traced
from .product import Product, has_shape, typed_scale

MOST_GROUPS = 1024


class Group(NamedTuple):
    expert: int
    span: slice


def read_groups(
    group_list: Tensor | list[int], list_type: int, experts: int, extent: int
) -> list[Group] | None:
    """The groups, in the order in which they cut ``extent``. A trace cannot know them."""
    if isinstance(group_list, Tensor):
        rules.dtype("group_list", group_list, ["int64"])
        shape = list(group_list.shape)
    else:
        shape = [len(group_list)]
    if shape != ([*shape[:1], 2] if list_type == 2 else [experts]):
        expected = "[groups, 2]" if list_type == 2 else f"[{experts}], one for each expert"
        raise ValueError(f"group_list must have shape {expected}, not {shape}")
    if shape[0] > MOST_GROUPS:
        raise ValueError(f"group_list may have at most {MOST_GROUPS} groups, not {shape[0]}")
    if not isinstance(group_list, Tensor):
        return _cut(_counts(group_list, list_type), experts, extent)
    if is_traced(group_list):
        return None
    entries = group_list.tolist()
    return _cut(entries if list_type == 2 else _counts(entries, list_type), experts, extent)


def _counts(entries: list[int], list_type: int) -> list[tuple[int, int]]:
    if list_type == 0:
        entries = [end - start for start, end in itertools.pairwise([0, *entries])]
    return list(enumerate(entries))


def _cut(counts: list[tuple[int, int]], experts: int, extent: int) -> list[Group]:
    groups, end = [], 0
    for expert, count in counts:
        if not 0 <= expert < experts:
            raise ValueError(f"group_list names expert {expert}, but there are {experts}")
        if count < 0:
            raise ValueError(
                f"group_list gives expert {expert} a size of {count}. "
                "group_list_type is 0 for cumulative ends, and 1 for counts"
            )
        groups.append(Group(expert, slice(end, end + count)))
        end += count
    if end > extent:
        raise ValueError(f"group_list's groups add up to {end}, but x has only {extent}")
    return groups


@dataclass(frozen=True)
class Experts:
    """Weights and their parameters: each one tensor with a first axis of E, or E tensors."""

    names: Mapping[str, str]
    weights: Sequence[Operand]
    parameters: Mapping[str, Sequence[Tensor]]
    """By their fields in ``Product``."""

    def __post_init__(self) -> None:
        shapes = [list(weight.shape) for weight in self.weights]
        if not self.is_stacked and (not shapes or any(len(shape) != 2 for shape in shapes)):
            raise ValueError(f"weight must hold one [E, k, n] tensor or E matrices, not {shapes}")
        if self.count == 0:
            raise ValueError("weight must have at least one expert")
        for field, tensors in self.parameters.items():
            name = self.names[field]
            if len(tensors) != len(self.weights):
                raise ValueError(
                    f"{name} must hold as many tensors as weight, {len(self.weights)}, "
                    f"not {len(tensors)}"
                )
            if self.is_stacked and tensors[0].shape[:1] != (self.count,):
                raise ValueError(
                    f"{name} must have a first axis of {self.count}, one for each expert, "
                    f"but its shape is {list(tensors[0].shape)}"
                )

    @property
    def is_stacked(self) -> bool:
        return len(self.weights) == 1 and len(self.weights[0].shape) == 3

    @property
    def count(self) -> int:
        return self.weights[0].shape[0] if self.is_stacked else len(self.weights)

    def check_alike(self) -> None:
        """One result, or one x, needs experts of one kind and size."""
        kinds = {"weight": [(w.format, w.shape) for w in self.weights]}
        for field, tensors in self.parameters.items():
            kinds[self.names[field]] = [(str(t.dtype), t.shape) for t in tensors]
        for name, (first, *others) in kinds.items():
            if any(other != first for other in others):
                raise ValueError(f"the tensors of {name} must have one dtype and shape")

    def product(self, expert: int, x: Operand, token_scale: Tensor | None) -> Product:
        stacked = self.is_stacked
        weight = self.weights[0].expert(expert) if stacked else self.weights[expert]
        parameters = {
            field: (tensors[0] if stacked else tensors)[expert]
            for field, tensors in self.parameters.items()
        }
        names = {
            **self.names,
            **{field: f"an expert's {self.names[field]}" for field in parameters},
        }
        return Product(names, x, weight, token_scale=token_scale, **parameters)


def read_weights(tensors: Sequence[Tensor], code: int | None, x: Operand) -> list[Operand]:
    is_quantized = x.format != "float32"
    return [operand.read("weight", tensor, code, is_quantized=is_quantized) for tensor in tensors]


def typed_scales(name: str, scales: Sequence[Tensor] | None, code: int | None) -> list[Tensor]:
    given: Sequence[Tensor | None] = scales or [None]
    typed = [typed_scale(name, scale, code) for scale in given]
    return [scale for scale in typed if scale is not None]


def multiply_rows(
    mode: Mode,
    experts: Experts,
    x: Operand,
    token_scale: Tensor | None,
    groups: Sequence[Group] | None,
    dtype: torch.dtype,
) -> Tensor:
    """One result for all of x's rows. Those of no group are zeros."""
    result = x.stored.new_zeros((x.shape[0], experts.weights[0].shape[-1]), dtype=dtype)
    busy = [group for group in groups or [] if group.span.stop > group.span.start]
    # With no rows, a product still checks its arguments.
    for group in busy or [Group(0, slice(0, 0))]:
        result[group.span] = mode.multiply(rows_of(experts, x, token_scale, group), dtype)
    return result


def check_rows(x: Operand, name: str, token_scale: Tensor | None) -> None:
    if len(x.shape) != 2:
        raise ValueError(f"x must be a matrix, but its shape is {list(x.shape)}")
    if token_scale is not None and not has_shape(token_scale, [x.shape[0], *token_scale.shape[1:]]):
        raise ValueError(
            f"{name} must have a first axis of {x.shape[0]}, one for each row of x, "
            f"but its shape is {list(token_scale.shape)}"
        )


def rows_of(experts: Experts, x: Operand, token_scale: Tensor | None, group: Group) -> Product:
    scale = None if token_scale is None else token_scale[group.span]
    return experts.product(group.expert, x.rows(group.span), scale)
