"""Runs the float model's block once, and keeps what each stage is to aim at."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any

from torch import Tensor, nn

import lowcast
from lowcast.checkpoint._fitting.notes import Notes, as_rows, first_state
from lowcast.checkpoint._fitting.sensitivity import Sensitivity
from lowcast.checkpoint._fitting.stages import Stage
from lowcast.checkpoint._fitting.sums import Columns, row_norms
from lowcast.checkpoint._forward.block import Block, BlockLayer, Watcher
from lowcast.checkpoint._forward.stream import Stream
from lowcast.checkpoint._worker import Worker

# To trace the sensitivity of every batch would add a tenth to the time of a fit.
_TRACED_STEP = 3


class Aims(Watcher):
    """Moves the stream on to the next block. Routed experts' aims wait for the other's routing.

    Args:
        counted: The stages whose inputs need one scale.
        sized: Those whose columns are to get factors, or whose inputs need a global scale.

    Attributes:
        rows: For each stage and batch: the residual stream after the layer's write if it has one,
            or else its inputs or its outputs less the bias, as `Stage.aims_at_outputs` says.
        weights: A column for the tokens of those that have a reason to prefer some.
    """

    def __init__(
        self,
        block: Block,
        stages: Sequence[Stage],
        counted: Collection[Stage],
        sized: Collection[Stage],
        stream: Stream,
    ) -> None:
        self.rows, self.weights = Notes(stream.store), Notes(stream.store)
        self.sensitivity = Sensitivity(stages)
        self.calibrators = {stage: lowcast.Calibrator("ifmr") for stage in counted}
        self.columns = {stage: Columns() for stage in sized}
        self._block = block
        self._stream = stream
        self._stages = {stage.first.name: stage for stage in stages if not stage.first.is_expert}
        self._batch = 0

    def advance(self, worker: Worker) -> None:
        def next_batch() -> None:
            self._batch += 1

        with self._watching_sums():
            self._block.advance(self._stream, self, next_batch)
        self.sensitivity.merge(worker)
        for stage, own in self.calibrators.items():
            if parts := worker.gather(own, to=[0]):  # Only the leader chooses scales.
                self.calibrators[stage] = reduce(lowcast.Calibrator.merge, parts)
        for stage, columns in self.columns.items():
            if not stage.first.is_expert:
                columns.merge(worker)

    def product(self, layer: BlockLayer, x: Tensor) -> Tensor:
        if layer.name in self.sensitivity.outlets:
            hidden = self._stream.hidden(self._batch)
            for fed, weights in self.sensitivity.weigh(layer, x, hidden).items():
                self.weights.add(fed, self._batch, weights)
        output = layer.multiply(x)
        if stage := self._stages.get(layer.name):
            if stage in self.calibrators:
                self.calibrators[stage].update(as_rows(x).cpu())
            if stage in self.columns:
                self.columns[stage].add(as_rows(x))
            if not stage.aims_at_outputs:
                self.rows.add(stage, self._batch, x)
            elif stage.sum_reader is None:
                unbiased = output if layer.bias is None else output - layer.bias
                self.rows.add(stage, self._batch, unbiased)
        is_traced = (self._stream.first + self._batch) % _TRACED_STEP == 0
        return self.sensitivity.trace(layer, output) if is_traced else output

    @contextmanager
    def _watching_sums(self) -> Iterator[None]:
        def before(stage: Stage, _: nn.Module, args: Any, kwargs: Any) -> None:
            self._note_sum(stage, first_state(args, kwargs))

        def after(stage: Stage, _: nn.Module, args: Any, output: Any) -> None:
            self._note_sum(stage, first_state(output))

        with ExitStack() as hooks:
            for stage in self._stages.values():
                if (reader := stage.sum_reader) is self._block.module:
                    hooks.enter_context(reader.register_forward_hook(partial(after, stage)))
                elif reader is not None:
                    hook = partial(before, stage)
                    hooks.enter_context(reader.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def _note_sum(self, stage: Stage, residual: Tensor) -> None:
        if not self.rows.has(stage, self._batch):
            self.rows.add(stage, self._batch, residual)
            self.weights.add(stage, self._batch, 1 / row_norms(as_rows(residual)))
