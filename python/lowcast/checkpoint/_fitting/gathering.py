"""Runs the quantized stream up to a stage, and sums its inputs against the float model's aims."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from lowcast.checkpoint._fitting.aims import Aims
from lowcast.checkpoint._fitting.division import divide
from lowcast.checkpoint._fitting.notes import Notes
from lowcast.checkpoint._fitting.passes import Passes
from lowcast.checkpoint._fitting.stages import LayerSet, Stage
from lowcast.checkpoint._fitting.sums import Sums, capped
from lowcast.checkpoint._streamed import Array
from lowcast.checkpoint._worker import Worker

# For each batch, an expert's inputs in the quantized model and in the float one.
_Rows = Iterable[tuple[Array, Array]]


class Gatherer:
    """Only a block with routed experts needs `floats`, the float model's passes."""

    def __init__(self, aims: Aims, floats: Passes | None, ours: Passes, worker: Worker) -> None:
        self.ours = ours
        self.worker = worker
        self._aims = aims
        self._floats = floats
        self._batches = range(len(ours.stream))
        self._inputs = Notes(ours.stream.store)

    def begin(self, stage: Stage) -> None:
        """The stages before it are quantized now."""
        self.ours.release()
        if stage.first.is_expert:
            self._note_experts(stage)
            if stage in self._aims.columns:
                self._aims.columns[stage].merge(self.worker)

    def sums(self, stage: Stage, block_rows: int) -> Iterator[Sums]:
        """Over all workers' tokens, for the parts that this one solves, a set at a time."""
        if stage.first.is_expert:
            return self._of_experts(stage.sets)
        return self._of_dense(stage, block_rows)

    def finish(self, stage: Stage) -> None:
        """The stage's layers are quantized now."""
        if stage.branch:
            self.ours.finish_branch(stage, stage.branch, self._inputs)

    def _of_dense(self, stage: Stage, block_rows: int) -> Iterator[Sums]:
        sums = Sums(stage.sets[0], aims_at_outputs=stage.aims_at_outputs)
        for batch in self._batches:
            seen = self.ours.watch(batch, stage)
            aim, weights = self._aims.rows.take(stage, batch), self._aims.weights.take(stage, batch)
            if (z := seen.rows(stage.sets[0])) is None or aim is None:
                continue
            z = self.ours.roundings[stage.first.name](z)
            if stage.branch:
                self._inputs.add(stage, batch, z)
            aim = aim.to(z) if seen.residual is None else aim.to(z).sub_(seen.residual)
            sums.add(z, aim, capped(z) if weights is None else weights.to(z))
        self.ours.release()
        sums.merge(self.worker, divide(stage, block_rows, self.worker.count))
        if sums.parts:
            yield sums

    def _note_experts(self, stage: Stage) -> None:
        assert self._floats is not None
        for batch in self._batches:
            seen = self.ours.watch(batch, stage)
            wanted = self._floats.watch(batch, stage, seen.routes)
            for layers in stage.sets:
                if (z := seen.rows(layers)) is not None:
                    # Without a router's output to repeat, the two may have had other tokens.
                    x = wanted.rows(layers) if seen.routes else None
                    self._aims.rows.add(layers, batch, z if x is None or x.shape != z.shape else x)
                    self._inputs.add(layers, batch, z)
                    if stage in self._aims.columns:
                        self._aims.columns[stage].add(z)

    def _of_experts(self, sets: Sequence[LayerSet]) -> Iterator[Sums]:
        """An expert's few tokens are far fewer numbers than its sums, so it is they that travel."""
        count, rank = self.worker.count, self.worker.rank
        for first in range(0, len(sets), count):
            turn = sets[first : first + count]
            parts: list[_Rows] = [()] * count
            for solver, layers in enumerate(turn):
                rows = self._rows_of(layers)
                parts[solver] = rows if solver == rank else list(rows)
            parts = self.worker.exchange(parts)
            if rank < len(turn):
                sums = self._of_expert(turn[rank], (pair for part in parts for pair in part))
                del parts
                self.ours.release()
                yield sums

    def _rows_of(self, layers: LayerSet) -> _Rows:
        for batch in self._batches:
            z, x = self._inputs.take(layers, batch), self._aims.rows.take(layers, batch)
            if z is not None and x is not None:
                yield z.numpy(), x.numpy()

    def _of_expert(self, layers: LayerSet, rows: _Rows) -> Sums:
        sums = Sums(layers, aims_at_outputs=False)
        for pair in rows:
            z, x = (torch.tensor(each, device=layers[0].device) for each in pair)
            z = self.ours.roundings[layers[0].name](z)
            sums.add(z, x, capped(z))
        return sums
