"""Keeps a weight packed for a module that multiplies by it in code of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lowcast._arrays import Array
from lowcast.checkpoint._forward.lazy import LazyWeight

from .._lazy_tensor import READ_ONLY, LazyTensor


class JoinedLayers(nn.Module):  # type: ignore[misc]
    """One matrix, of which each layer gives the outputs at some places."""

    def __init__(self, layers: Sequence[nn.Module], places: Sequence[Array]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        order = np.argsort(np.concatenate(places))
        is_in_order = np.array_equal(order, np.arange(len(order)))
        self.register_buffer("order", None if is_in_order else torch.from_numpy(order), False)

    def forward(self, x: Tensor) -> Tensor:
        return self._joined([layer(x) for layer in self.layers], -1)

    def values(self) -> Tensor:
        # A `LazyWeight` asks for them where torch would take a packed layer's weight for a blank.
        weights = (layer.weight for layer in self.layers)
        return self._joined([w.compute() if isinstance(w, LazyTensor) else w for w in weights], 0)

    def _joined(self, parts: list[Tensor], axis: int) -> Tensor:
        whole = torch.cat(parts, axis) if len(parts) > 1 else parts[0]
        return whole if self.order is None else whole.index_select(axis, self.order)


class HeldMatrices(nn.Module):  # type: ignore[misc]
    """The owner of a `LazyWeight`: its one matrix, or one for each expert."""

    cannot_be_saved = "it holds packed weights that the model multiplies in code of its own"

    def __init__(self, matrices: Sequence[JoinedLayers], rank: int, *, is_transposed: bool) -> None:
        super().__init__()
        self.matrices = nn.ModuleList(matrices)
        self._is_stack, self._is_transposed = rank == 3, is_transposed

    def take_place(self, module: nn.Module, leaf: str) -> None:
        like = module._parameters.pop(leaf)
        module.add_module(f"{leaf}_held", self)
        vars(module)[leaf] = _held_weight(self, leaf, like.shape, like.dtype)

    def product(self, weight: LazyWeight, x: Tensor, bias: Tensor | None) -> Tensor | None:
        if weight.is_swapped != self._is_transposed:
            return None
        result = self.matrices[weight.expert or 0](x)
        return result if bias is None else result + bias

    def values(self, _name: str) -> Tensor:
        matrices = [matrix.values() for matrix in self.matrices]
        values = torch.stack(matrices) if self._is_stack else matrices[0]
        return values.mT.contiguous() if self._is_transposed else values

    def rows(self, name: str, rows: Tensor) -> Tensor:
        return self.values(name)[rows]

    def note_change(self, _name: str) -> None:
        raise RuntimeError(READ_ONLY)


class _HeldWeight(LazyWeight):
    """One that is copied and pickled with its model."""

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return _held_weight, (self.owner, self.key, self.shape, self.dtype)

    __deepcopy__ = None  # So that `copy` goes the same way.


def _held_weight(owner: HeldMatrices, key: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    weight = LazyWeight.of(owner, key, shape, dtype, torch.device("cpu"))
    weight.__class__ = _HeldWeight
    return weight
