"""Runs the quantized stream up to a stage, and sums its inputs against the float model's aims."""

from collections.abc import Iterator

from lowcast.checkpoint._fitting.aims import Aims
from lowcast.checkpoint._fitting.notes import Notes
from lowcast.checkpoint._fitting.passes import Passes
from lowcast.checkpoint._fitting.stages import LayerSet, Stage
from lowcast.checkpoint._fitting.sums import Sums, capped


class Gatherer:
    """Only a block with routed experts needs `floats`, the float model's passes."""

    def __init__(self, aims: Aims, floats: Passes | None, ours: Passes) -> None:
        self.ours = ours
        self._aims = aims
        self._floats = floats
        self._batches = range(len(ours.stream))
        self._inputs = Notes(ours.stream.store)

    def begin(self, stage: Stage) -> None:
        """The stages before it are quantized now."""
        self.ours.release()
        if stage.first.is_expert:
            self._note_experts(stage)

    def sums(self, stage: Stage) -> Iterator[Sums]:
        """Those of each of the stage's sets, of which only one need be in memory."""
        for layers in stage.sets:
            sums = self._of_expert(layers) if stage.first.is_expert else self._of_dense(stage)
            self.ours.release()
            yield sums

    def finish(self, stage: Stage) -> None:
        """The stage's layers are quantized now."""
        if stage.branch:
            self.ours.finish_branch(stage, stage.branch, self._inputs)

    def _of_dense(self, stage: Stage) -> Sums:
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
        return sums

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

    def _of_expert(self, layers: LayerSet) -> Sums:
        sums, device = Sums(layers, aims_at_outputs=False), layers[0].device
        for batch in self._batches:
            z, x = self._inputs.take(layers, batch), self._aims.rows.take(layers, batch)
            if z is not None and x is not None:
                z = self.ours.roundings[layers[0].name](z.to(device))
                sums.add(z, x.to(device), capped(z))
        return sums
