"""Runs a model once, on a few tokens and with weights of 0, to learn how to run it by blocks.

Each tensor is marked with the blocks whose results it was computed from. The marks tell which
results later steps need, and whether a block takes anything by a way other than its arguments.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lowcast.checkpoint._forward import architecture, calls, nested
from lowcast.checkpoint._forward.layer import BlockLayer, Watcher
from lowcast.checkpoint._forward.lazy import LazyWeight
from lowcast.checkpoint._forward.outputs import logits_in
from lowcast.checkpoint._forward.weights import Weights

# Marks other than a block's number: rows of an embedding, and what no replay can bring back.
EMBEDDED, _LOST = -1, -2
_TOKENS = 8

Marks = frozenset[int]


@dataclass(frozen=True)
class Route:
    """The blocks in the order of their calls. Step `i` leads up to block `i`, or to the end.

    Attributes:
        needs: For each step, the blocks whose results it uses, and maybe `EMBEDDED`.
        head: The layer that gives the logits.
        outside: The layers that are in no block, by the step in which they run.
        read: The model's tensors that it uses in some other way than by a product.
    """

    blocks: list[str]
    needs: list[Marks]
    head: BlockLayer | None
    outside: list[dict[str, BlockLayer]]
    read: set[str]
    hidden_size: int


class _Marker(TorchDispatchMode):  # type: ignore[misc]
    """Passes marks from the inputs of each operation to its outputs, and so to their views."""

    def __init__(self) -> None:
        super().__init__()
        self._marks: WeakKeyDictionary[Any, Marks] = WeakKeyDictionary()
        self.block: int | None = None
        # What the model turned into numbers between blocks. It may steer all that follows.
        self.escaped: Marks = frozenset()

    def marks(self, value: Any) -> Marks:
        return frozenset().union(*(self._marks.get(each, ()) for each in _storages(value)))

    def mark(self, value: Any, marks: Iterable[int]) -> None:
        for storage in _storages(value):
            self._marks[storage] = self._marks.get(storage, frozenset()).union(marks)

    def replace(self, value: Any, mark: int) -> None:
        self._marks.update(dict.fromkeys(_storages(value), frozenset([mark])))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        marks = self.marks((args, kwargs))
        if self.block is None and func is torch.ops.aten.embedding.default:
            marks |= {EMBEDDED}
        if self.block is None and isinstance(result, bool | int | float):
            self.escaped |= marks
        if marks:
            self.mark((result, args[0] if func._schema.is_mutable else None), marks)
        return result


def _storages(value: Any) -> list[Any]:
    tensors = nested.tensors_in(value)
    return [each.untyped_storage() for each in tensors if not isinstance(each, LazyWeight)]


class _Trial(Watcher):
    def __init__(self, blocks: Mapping[str, nn.Module]) -> None:
        self.marker = _Marker()
        self._forwards = {name: block.forward for name, block in blocks.items()}
        self.called: list[str] = []
        self.needs: list[Marks] = [frozenset()]
        self.outside: list[dict[str, BlockLayer]] = [{}]
        self.input_rows: dict[str, torch.Size] = {}
        self.hidden_size = 0

    def product(self, layer: BlockLayer, x: Tensor) -> Tensor:
        if self.marker.block is None:
            self.outside[-1][layer.name] = layer
            self.input_rows[layer.name] = x.shape[:-1]
            self.need(x)
        return x[..., :1] * x.new_zeros(layer.shape[0])

    def need(self, value: Any) -> None:
        self.needs[-1] |= self.marker.marks(value) | self.marker.escaped
        if min(self.needs[-1], default=0) <= _LOST:
            raise ValueError("a block leaves state behind that is not among its outputs")

    def stand_in(self, name: str, arguments: calls.Arguments) -> Any:
        forward, marker = self._forwards[name], self.marker
        if marker.block is not None:
            return calls.call(forward, arguments)
        self.need(arguments)
        given = nested.pack(arguments)
        self.hidden_size = nested.main_state(given.tensors).shape[-1]
        number = marker.block = len(self.called)
        # Within the block, whatever stems from its arguments has a mark that no other block has.
        inside = _LOST - 1 - number
        own = self._copies(given.tensors, inside)
        versions = [tensor._version for tensor in own]
        outline, tensors = nested.pack(calls.result_of(forward, nested.unpack(given.outline, own)))
        if marker.marks(tensors) - {inside}:
            raise ValueError(f"{name} takes state that is not among its arguments")
        for original, copy, version in zip(given.tensors, own, versions, strict=True):
            if copy._version != version:
                marker.mark(original, [_LOST])
        result = nested.unpack(outline, self._copies(tensors, number))
        nested.main_state(nested.tensors_in(result))
        marker.block = None
        self.called.append(name)
        self.needs.append(frozenset())
        self.outside.append({})
        return calls.repeat(result, arguments)

    def _copies(self, tensors: Iterable[Tensor], mark: int) -> list[Tensor]:
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        self.marker.replace(copies, mark)
        return copies


def find_route(model: Any, weights: Weights) -> Route:
    """Raises whatever the model's code does, or a ValueError if it cannot be run by blocks."""
    blocks = dict(architecture.possible_blocks(model))
    trial = _Trial(blocks)
    inputs = architecture.inputs_for(model, np.arange(3, 3 + _TOKENS)[None])
    with (
        torch.no_grad(),
        weights.on_trial() as read,
        weights.watched_by(trial),
        calls.intercepted(blocks, trial.stand_in),
        trial.marker,
    ):
        output = model(**inputs)
        trial.need(output)
    if not trial.called:
        raise ValueError("text runs through no list of blocks")
    head = _head(model, weights, trial.outside[-1].values(), output)
    if head is None and model.can_generate():
        raise ValueError("its logits come from no product with a stored matrix")
    if head and not trial.input_rows[head.name] == logits_in(output).shape[:-1] == (1, _TOKENS):
        raise ValueError("its head does not give one row of logits for each token")
    return Route(trial.called, trial.needs, head, trial.outside, read, trial.hidden_size)


def _head(
    model: Any, weights: Weights, last: Collection[BlockLayer], output: Any
) -> BlockLayer | None:
    logits = logits_in(output)
    if logits is None or logits.ndim != 3:
        return None
    weight = getattr(model.get_output_embeddings(), "weight", None)
    named = weights.layers_in(weight.key) if isinstance(weight, LazyWeight) else []
    size = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
    names = [layer.name for layer in last if layer.shape[0] == size]
    names += [layer.name for layer in named if layer.name in {each.name for each in last}]
    return weights.layer(names[-1]) if names else None
