"""``gradient @ weight``, for the backward passes of the products.

Each is one operator that widens a few rows of the weight at a time, so that not even a compiled
graph holds the whole weight in float32.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ._library import library, ops

# 4 MiB of float32, which stays in the cache between its decoding and its use.
_PIECE_ELEMENTS = 2**20

RowsOf = Callable[[int, int], Tensor]


def _linear_backward(
    gradient: Tensor, packed: Sequence[Tensor], in_features: int, group_index: Tensor | None
) -> Tensor:
    def rows_of(weight: Tensor, start: int, stop: int) -> Tensor:
        indices = torch.arange(start, stop, device=weight.device)
        return ops.weight_rows.default(weight, in_features, indices, torch.float32)

    ends = None if group_index is None else group_index.long().tolist()
    return _product(gradient, [partial(rows_of, weight) for weight in packed], in_features, ends)


def _times_matrix(gradient: Tensor, matrix: Tensor) -> Tensor:
    return _product(gradient, [lambda start, stop: matrix[start:stop].float()], matrix.shape[1])


def _product(
    gradient: Tensor, weights: Sequence[RowsOf], in_features: int, ends: list[int] | None = None
) -> Tensor:
    *batch, out_features = gradient.shape
    tokens = gradient.reshape(gradient.shape[:-1].numel(), out_features)
    total = tokens.new_zeros((len(tokens), in_features), dtype=torch.float32)
    step = max(1, _PIECE_ELEMENTS // max(1, in_features))
    groups = itertools.pairwise([0, *(ends or [len(tokens)])])
    for rows_of, (first, last) in zip(weights, groups, strict=True):
        for start in range(0, out_features if last > first else 0, step):
            stop = min(start + step, out_features)
            # Autocast leaves a product in place alone.
            total[first:last].addmm_(tokens[first:last, start:stop].float(), rows_of(start, stop))
    return total.to(gradient.dtype).view(*batch, in_features)


def _define(schema: str, kernel: Callable[..., Tensor], width: Callable[..., int]) -> None:
    def fake(gradient: Tensor, *others: object) -> Tensor:
        return gradient.new_empty((*gradient.shape[:-1], width(*others)))

    name = library.define(f"{schema} -> Tensor")
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lowcast::{name}", fake, lib=library)


_define(
    "_linear_backward(Tensor gradient, Tensor[] packed, SymInt in_features, Tensor? group_index)",
    _linear_backward,
    lambda _packed, in_features, _ends: in_features,
)
_define("_times_matrix(Tensor gradient, Tensor matrix)", _times_matrix, lambda m: m.shape[1])
