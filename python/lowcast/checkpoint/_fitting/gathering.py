"""Runs the quantized stream up to a stage, and sums its inputs against the float model's aims."""

from collections.abc import Iterator, Sequence

from lowcast.checkpoint._fitting.aims import Aims
from lowcast.checkpoint._fitting.notes import Notes
from lowcast.checkpoint._fitting.passes import Passes
from lowcast.checkpoint._fitting.stages import LayerSet, Stage
from lowcast.checkpoint._fitting.sums import Sums, capped

# The sums of as many experts as fit in this are gathered in one pass.
SUMS_BUDGET = 256 << 20


class Gatherer:
    def __init__(self, aims: Aims, floats: Passes, ours: Passes) -> None:
        self.ours = ours
        self._aims = aims
        self._floats = floats
        self._inputs = Notes(ours.stream.store)

    def sums(self, stage: Stage) -> Iterator[Sums]:
        """Those of each of the stage's sets."""
        if not stage.first.is_expert:
            yield self._of_dense(stage)
            return
        step = max(SUMS_BUDGET // Sums.bytes_for(stage.first.shape[1]), 1)
        for start in range(0, len(stage.sets), step):
            yield from self._of_experts(stage, stage.sets[start : start + step])

    def finish(self, stage: Stage) -> None:
        """The stage's layers are quantized now."""
        if stage.branch:
            self.ours.finish_branch(stage, stage.branch, self._inputs)

    def _of_dense(self, stage: Stage) -> Sums:
        sums = Sums(stage.sets[0], aims_at_outputs=stage.aims_at_outputs)
        for batch in range(len(self.ours.stream)):
            seen = self.ours.watch(batch, stage, stage.sets)
            aim, weights = self._aims.rows.take(stage, batch), self._aims.weights.take(stage, batch)
            if (z := seen.rows(stage.sets[0])) is None or aim is None:
                continue
            z = self.ours.roundings[stage.first.name](z)
            if stage.branch:
                self._inputs.add(stage, batch, z)
            aim = aim.to(z) if seen.residual is None else aim.to(z).sub_(seen.residual)
            sums.add(z, aim, capped(z) if weights is None else weights.to(z))
        return sums

    def _of_experts(self, stage: Stage, sets: Sequence[LayerSet]) -> list[Sums]:
        totals = [Sums(layers, aims_at_outputs=False) for layers in sets]
        for batch in range(len(self.ours.stream)):
            seen = self.ours.watch(batch, stage, sets)
            wanted = self._floats.watch(batch, stage, sets, seen.routes)
            for layers, sums in zip(sets, totals, strict=True):
                if (z := seen.rows(layers)) is not None:
                    # Without a router's output to repeat, the two may have had other tokens.
                    x = wanted.rows(layers) if seen.routes else None
                    x = z if x is None or x.shape != z.shape else x
                    sums.add(self.ours.roundings[layers[0].name](z), x, capped(z))
        return totals
