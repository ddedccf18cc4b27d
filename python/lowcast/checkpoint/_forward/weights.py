"""Gives a model weights that stay in the checkpoint's files until they are used."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowcast._models.conv1d import is_conv1d
from lowcast._models.roles import WEIGHT
from lowcast._torch_base.linear import has_own_forward, is_linear
from lowcast.checkpoint._forward import architecture, nested
from lowcast.checkpoint._forward.heap import Heap
from lowcast.checkpoint._forward.inventory import Inventory
from lowcast.checkpoint._forward.layer import BlockLayer, Watcher
from lowcast.checkpoint._forward.lazy import LazyWeight
from lowcast.checkpoint._forward.reading import gather_rows, read_whole
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import StreamedTensor

# A block's experts are kept up to this many bytes. The others are read for each product.
EXPERT_BUDGET = 1 << 30

_NUMBERED_EXPERT = re.compile(r"\.experts\.\w*\d+\.")


class Weights:
    """Owns every `LazyWeight` of a model.

    Attributes:
        multiplied: The names of the model's tensors that have been in a product.
        skips_embeddings: Nothing depends on the rows that are looked up, so they may be 0.
    """

    def __init__(self, model: Any, source: Source, device: torch.device) -> None:
        self.inventory = Inventory(model, source)
        self._trial: set[str] | None = None
        self.skips_embeddings = False
        self._heap = Heap()
        self._model = model
        self._device = device
        self._watcher = Watcher()
        self._layers: dict[str, BlockLayer] = {}
        self._kept: dict[tuple[str, str], Tensor] = {}
        self._expert_bytes = 0
        self.multiplied: set[str] = set()
        self._split_products: dict[str, tuple[Tensor, Tensor]] = {}

        architecture.work_out_tables(model, self.inventory.computed, device)
        for name, entry in self.inventory.entries.items():
            lazy = LazyWeight.of(self, name, entry.shape, entry.dtype, device)
            architecture.put(model, name, lazy)
        for name, router in architecture.routers(model):
            router.register_forward_hook(partial(self._route, name))
        for name, module in model.named_modules():
            if is_linear(module) and has_own_forward(module):
                module.register_forward_hook(partial(self._note_bypass, name + WEIGHT))

    @property
    def watcher(self) -> Watcher:
        return self._watcher

    @contextmanager
    def watched_by(self, watcher: Watcher) -> Iterator[None]:
        before, self._watcher = self._watcher, watcher
        try:
            yield
        finally:
            self._watcher = before
            self._split_products.clear()
            self._heap.trim_if_grown()

    @contextmanager
    def on_trial(self) -> Iterator[set[str]]:
        """All weights are 0. It gives the names of those that would have been read."""
        self._trial = set()
        try:
            yield self._trial
        finally:
            self._trial = None

    def layer(self, name: str) -> BlockLayer:
        return self._layers[name]

    def free(self) -> None:
        self._kept.clear()
        self._split_products.clear()
        self._expert_bytes = 0
        self._heap.trim()

    def layers_in(self, name: str) -> list[BlockLayer]:
        """The checkpoint's layers that one of the model's tensors is made of."""
        layout = self.inventory.layout(name)
        matrices = layout.matrices if layout else ()
        return [self._layer(name, part) for matrix in matrices for part in matrix.parts]

    def linear_names(self) -> list[str]:
        """The layers that transformers loads as a Linear or a Conv1D, reached by text or not."""
        keys = (name + WEIGHT for name, each in self._model.named_modules() if is_linear(each))
        held = (key for key in keys if key in self.inventory.entries)
        return [layer.name for key in held for layer in self.layers_in(key)]

    def values(self, name: str) -> Tensor:
        entry = self.inventory.entries[name]
        if self._trial is not None:
            self._trial.add(name)
            filler = int(not entry.dtype.is_floating_point)  # A whole number may be a divisor.
            return torch.tensor(filler, dtype=entry.dtype, device=self._device).expand(entry.shape)
        if stored := self.inventory.unconverted(name):
            key, read = stored.name, partial(read_whole, stored, entry.dtype)
        else:
            key, read = name, partial(self.inventory.convert, name)
        if (key, str(entry.dtype)) not in self._kept:
            self._kept[key, str(entry.dtype)] = read().to(self._device)
        return self._kept[key, str(entry.dtype)]

    def rows(self, name: str, rows: Tensor) -> Tensor:
        entry, stored = self.inventory.entries[name], self.inventory.unconverted(name)
        if self._trial is not None:
            self._trial.add(name)
        if self._trial is not None or self.skips_embeddings:
            return torch.zeros(*rows.shape, entry.shape[1], dtype=entry.dtype, device=self._device)
        if stored is None:
            return self.values(name)[rows]
        return gather_rows(stored, rows, entry.dtype).to(self._device)

    def note_change(self, name: str) -> None:
        if self._trial is not None:
            raise ValueError(f"it changes its own weight {name}")

    def product(self, weight: LazyWeight, x: Tensor, bias: Tensor | None) -> Tensor | None:
        layout = self.inventory.layout(weight.key)
        if layout is None or layout.is_transposed != weight.is_swapped:
            return None
        self.multiplied.add(weight.key)
        if x.numel() == 0:
            return x.new_zeros(*x.shape[:-1], weight.shape[0])
        parts, outputs = layout.matrices[weight.expert or 0]
        layers = [self._layer(weight.key, part) for part in parts]
        if len(layers) == 1 and outputs is None:
            layer = layers[0] if bias is layers[0].bias else replace(layers[0], bias=bias)
            return self._watcher.product(layer, x)
        is_split = weight.shape[0] < sum(part.rows for part in parts)
        multiply = self._product_once if is_split else self._watcher.product
        result = torch.cat([multiply(layer, x) for layer in layers], dim=-1)
        result = result if outputs is None else result[..., outputs]
        return result if bias is None else result + bias

    def _product_once(self, layer: BlockLayer, x: Tensor) -> Tensor:
        """transformers has split the layer into several, and each asks for the same product."""
        known = self._split_products.get(layer.name)
        if known is None or known[0] is not x:
            known = self._split_products[layer.name] = x, self._watcher.product(layer, x)
        return known[1]

    def _layer(self, key: str, stored: StreamedTensor) -> BlockLayer:
        entry = self.inventory.entries[key]
        name = (key if entry.is_tied_to_embedding else stored.name).removesuffix(WEIGHT)
        if name not in self._layers:
            module = self._model.get_submodule(key.rpartition(".")[0])
            is_alone = is_linear(module) and self.inventory.unconverted(key) is not None
            self._layers[name] = BlockLayer(
                name,
                stored,
                entry.dtype,
                self._device,
                self._keep,
                bias=module.bias if is_alone else None,
                is_conv1d=is_conv1d(module),
                is_expert=len(entry.shape) == 3 or bool(_NUMBERED_EXPERT.search(name)),
            )
        return self._layers[name]

    def _keep(self, layer: BlockLayer, read: Callable[[], Tensor]) -> Tensor:
        key = layer.stored.name, str(layer.dtype)
        if key in self._kept:
            return self._kept[key]
        weight = read()
        # Experts run in turn, so to drop the oldest would be to drop each before its next use.
        if not layer.is_expert or self._expert_bytes + weight.nbytes <= EXPERT_BUDGET:
            self._expert_bytes += layer.is_expert * weight.nbytes
            self._kept[key] = weight
        return weight

    def _route(self, name: str, _router: nn.Module, _inputs: Any, output: Any) -> Any:
        # The model may change it in place, and the watcher may have kept it.
        return nested.copy_of(self._watcher.route(name, output))

    def _note_bypass(self, key: str, _module: nn.Module, inputs: Any, _output: Any) -> None:
        if key in self.inventory.entries and key not in self.multiplied and inputs:
            for layer in self.layers_in(key):
                self._watcher.bypass(layer, inputs[0])
