"""Runs a block on one stream's batches, as far as a stage needs."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lowcast import QuantizedTensor
from lowcast.checkpoint._fitting.notes import Notes, as_rows, first_state
from lowcast.checkpoint._fitting.stages import Branch, LayerSet, Stage
from lowcast.checkpoint._forward import calls
from lowcast.checkpoint._forward.block import Block, BlockLayer, Watcher
from lowcast.checkpoint._forward.rounding import dequantized
from lowcast.checkpoint._forward.stream import Stream
from lowcast.checkpoint._streamed import Array

Rounding = Callable[[Tensor], Tensor]
Routes = Mapping[str, list[Any]]

# A block this small is left in memory, since fresh pages would cost a tenth of its time.
_FEW_WEIGHTS = 1 << 23


class _SeenEnoughError(Exception):
    """Ends a pass early."""


@dataclass
class Seen:
    """What a pass over one batch met.

    Attributes:
        inputs: Each call's, by the name of a set's first layer.
        residual: The stream after the stage's write, but with only the bias for the layer's output.
        routes: The routers' outputs, for a stage of experts.
    """

    inputs: dict[str, list[Tensor]] = field(default_factory=dict)
    residual: Tensor | None = None
    routes: dict[str, list[Any]] = field(default_factory=dict)

    def rows(self, layers: LayerSet) -> Tensor | None:
        parts = list(map(as_rows, self.inputs.get(layers[0].name, ())))
        return torch.cat(parts) if len(parts) > 1 else next(iter(parts), None)


class Passes(Watcher):
    """The block as one stream meets it: in float, but for the layers that have been quantized.

    Each stage runs the block from its start, so a branch that is finished is not run again.

    Attributes:
        codes: Of the quantized layers, by their names, each with its columns' factors.
        roundings: What their inputs go through.
    """

    def __init__(self, block: Block, stream: Stream) -> None:
        self.block = block
        self.stream = stream
        self.codes: dict[str, tuple[QuantizedTensor, Array]] = {}
        self.roundings: dict[str, Rounding] = {}
        self._weights: dict[str, Tensor] = {}
        self._branches: dict[str, Branch] = {}
        self._outputs = Notes(stream.store)
        self._batch = 0
        self._is_large = sum(math.prod(x.shape) for x in block.layers.values()) > _FEW_WEIGHTS

    def product(self, layer: BlockLayer, x: Tensor) -> Tensor:
        if layer.name not in self.codes:
            return layer.multiply(x)
        return self._multiply(layer, self.roundings[layer.name](x))

    def watch(self, batch: int, stage: Stage, routes: Routes | None = None) -> Seen:
        """The inputs of the stage. With `routes` of another pass, experts get the same tokens."""
        spy, reader = _Spy(self, stage, routes or {}), stage.sum_reader

        def stop_at_sum(_: nn.Module, args: Any, kwargs: Any) -> None:
            spy.seen.residual = as_rows(first_state(args, kwargs))
            raise _SeenEnoughError

        self._batch = batch
        with ExitStack() as hooks, self._skipping_branches(), suppress(_SeenEnoughError):
            if reader is not None and reader is not self.block.module:
                hooks.enter_context(reader.register_forward_pre_hook(stop_at_sum, with_kwargs=True))
            output = self.block.run(self.stream, batch, spy)
            spy.seen.residual = None if reader is None else as_rows(output)
        return spy.seen

    def finish_branch(self, stage: Stage, branch: Branch, inputs: Notes) -> None:
        """Takes the rounded inputs of the stage's layer, which is now quantized."""
        layer = stage.first
        for batch in range(len(self.stream)):
            if (rows := inputs.take(stage, batch)) is not None:
                self._outputs.add(layer.name, batch, self._multiply(layer, rows.to(layer.device)))
        self._branches[layer.name] = branch

    def release(self) -> None:
        """Frees all weights in float, to make room for a stage's sums or for its solver."""
        if self._is_large:
            self._weights.clear()
            self.block.release()

    def advance(self) -> None:
        def next_batch() -> None:
            self._batch += 1

        self._batch = 0
        with self._skipping_branches():
            self.block.advance(self.stream, self, next_batch)
        self._outputs.clear()

    def _multiply(self, layer: BlockLayer, x: Tensor) -> Tensor:
        weight = self._weights.get(layer.name)
        if weight is None:
            codes, factors = self.codes[layer.name]
            weight = dequantized(codes).div_(torch.from_numpy(factors)).to(x)
            if not layer.is_expert:
                self._weights[layer.name] = weight
        return functional.linear(x, weight, layer.bias)

    @contextmanager
    def _skipping_branches(self) -> Iterator[None]:
        def stand_in(name: str, arguments: calls.Arguments) -> Any:
            state, padding = first_state(arguments), self._branches[name].padding
            output = self._outputs.get(name, self._batch).to(state).view(state.shape)
            return output if padding is None else (output, *padding)

        modules = {name: branch.module for name, branch in self._branches.items()}
        with calls.intercepted(modules, stand_in):
            yield


class _Spy(Watcher):
    def __init__(self, passes: Passes, stage: Stage, routes: Routes) -> None:
        self.seen = Seen()
        self._passes = passes
        self._stage = stage
        self._names = {layers[0].name for layers in stage.sets}
        # Experts' outputs are of no use to this pass, nor is that of a layer which runs once.
        self._idle = {each.name for each in stage.layers if each.is_expert or stage.runs_once}
        self._routes = {router: iter(outputs) for router, outputs in routes.items()}

    def product(self, layer: BlockLayer, x: Tensor) -> Tensor:
        if layer.name in self._names:
            self.seen.inputs.setdefault(layer.name, []).append(x)
            if self._stage.runs_once and self._stage.sum_reader is None:
                raise _SeenEnoughError
        if layer.name in self._idle:
            nothing = x.new_zeros(*x.shape[:-1], layer.shape[0])
            return nothing if layer.bias is None else nothing.add_(layer.bias)
        return self._passes.product(layer, x)

    def route(self, router: str, output: Any) -> Any:
        if router in self._routes:
            return next(self._routes[router], output)
        if self._stage.first.is_expert:
            self.seen.routes.setdefault(router, []).append(output)
        return output
