"""Runs the fitted model: for the scales of its cache, and to measure it on held-out text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lowcast import QuantizedTensor
from lowcast.checkpoint._evaluation.candidates import Candidate, plainly_rounded, replacing
from lowcast.checkpoint._evaluation.measure import measure
from lowcast.checkpoint._forward.caches import CachePeaks
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._forward.store import Store
from lowcast.checkpoint._forward.windows import batches
from lowcast.checkpoint._kv_cache import Caches
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._methods.column_factors import MOST_FACTOR
from lowcast.checkpoint._planned_model import Fitted
from lowcast.checkpoint._progress import OnProgress, start_shared_progress
from lowcast.checkpoint._report import HeldOut
from lowcast.checkpoint._run.runner import Runner
from lowcast.checkpoint._streamed import FLOAT32, Array
from lowcast.checkpoint._with_data.blocks import Layers, explaining
from lowcast.checkpoint._with_data.estimate import STORE_BUDGET
from lowcast.checkpoint._with_data.split import Split, count
from lowcast.checkpoint._worker import Worker

# Divergences that differ by less than this are the same but for float arithmetic.
_TIE = 1e-6


@dataclass(frozen=True)
class FittedModel:
    source: BlockModel
    # With the norms and biases that make up for rescaled columns. It may be the source.
    rescaled: BlockModel
    layers: Layers
    fitted: Fitted
    with_offset: bool

    def cache_peaks(
        self, windows: Sequence[Array], runner: Runner, on_progress: OnProgress | None
    ) -> Mapping[str, list[float]]:
        """For each attention that fills a cache, the largest magnitudes of its keys and values."""
        inputs = batches(windows)
        shares = runner.count_shares(len(inputs))
        advance = start_shared_progress(on_progress, self.source.block_count, shares)
        work = partial(_peaks_on_share, self._own({}), inputs)
        peaks: dict[str, Array] = {}
        for part in runner.in_shares(work, shares, lambda amount, _: advance(amount)):
            peaks |= {name: np.maximum(own, peaks.get(name, 0)) for name, own in part.items()}
        for attention, both in peaks.items():
            if not math.isfinite(both.sum()):
                raise ValueError(f"the text gives {attention} keys or values that are NaN or Inf")
        return {attention: both.tolist() for attention, both in peaks.items()}

    def held_out(
        self, text: Split, caches: Caches, runner: Runner, on_progress: OnProgress | None
    ) -> HeldOut:
        candidates, inputs = [self._own(caches), self._plain(caches)], batches(text.held_out)
        with explaining("measure the result"):
            own, plain = measure(self.source, candidates, inputs, runner, on_progress=on_progress)
        return HeldOut(
            tokens=count(text.held_out),
            is_unseen=text.is_unseen,
            is_worse=own.nan_tokens > plain.nan_tokens or own.divergence - plain.divergence > _TIE,
            kl=own.kl,
            top1=own.top1,
            cosine=own.cosine,
            plain_kl=plain.kl,
            plain_top1=plain.top1,
            plain_cosine=plain.cosine,
        )

    def _own(self, caches: Caches) -> Candidate:
        def codes(layer: PlannedLayer) -> QuantizedTensor:
            if stored := self.fitted.get(layer.module):
                return stored.read(layer, 0, layer.weight.rows)
            return plainly_rounded(layer)

        layers = self.layers.values()
        return replacing(self.rescaled, layers, codes, with_offset=self.with_offset, caches=caches)

    def _plain(self, caches: Caches) -> Candidate:
        """It gets the same scales for inputs and caches, so that only the weights differ.

        Its activations are not rescaled and may be larger, so FP8 gets that much more range.
        """
        room = MOST_FACTOR if any(layer.is_rescaled for layer in self.fitted.values()) else 1
        layers = [
            replace(x, input_global_scale=x.input_global_scale and x.input_global_scale * room)
            for x in self.layers.values()
        ]
        wider = {k: x._replace(values=x.values.astype(FLOAT32) * room) for k, x in caches.items()}
        return replacing(self.source, layers, with_offset=self.with_offset, caches=wider)


def _peaks_on_share(own: Candidate, inputs: Sequence[Array], worker: Worker) -> dict[str, Array]:
    model, new_watcher = own
    peaks: dict[str, Array] = {}
    share = inputs[worker.share([batch.size for batch in inputs])]
    with explaining("find the scales of the KV cache"):
        stream = model.start(share, Store(worker.scratch, STORE_BUDGET), new_watcher())
        for index in range(model.block_count):
            with model.block(index) as block:
                block.advance(stream, CachePeaks(new_watcher(), peaks))
            worker.advance(1)
    return peaks
