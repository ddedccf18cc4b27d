"""Runs a source and its candidates side by side, a block at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowcast.checkpoint._evaluation import distances
from lowcast.checkpoint._evaluation.candidates import Candidate
from lowcast.checkpoint._evaluation.quality import (
    Predictions,
    Quality,
    of_predictions,
    with_cosines,
)
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._forward.outputs import Outputs
from lowcast.checkpoint._forward.store import Store
from lowcast.checkpoint._progress import OnProgress, start_progress, start_shared_progress
from lowcast.checkpoint._run.runner import Runner
from lowcast.checkpoint._streamed import Array
from lowcast.checkpoint._worker import Worker

# For the activations of all the models together. The rest go to disk.
STORE_BUDGET = 64 << 20

_OUTPUTS = "outputs"


class _Findings(NamedTuple):
    """What a share of the text showed of one model."""

    predictions: Predictions
    # Of an encoder's outputs. Or of the last block's, for a model that predicts no next token.
    cosines: Array
    # For each block, and in it each batch.
    block_errors: Array
    source_nan_tokens: int


def measure(
    source: BlockModel,
    candidates: Sequence[Candidate],
    batches: Sequence[Array],
    runner: Runner,
    *,
    on_progress: OnProgress | None = None,
    on_outputs: OnProgress | None = None,
) -> list[Quality]:
    """Each candidate against the source, which runs once for all.

    Args:
        on_progress: Called with the blocks that are done, and their total.
        on_outputs: Called after the blocks with the windows whose outputs are done, and theirs.
    """
    shares = runner.count_shares(len(batches))
    progress = _Progress(
        source.block_count, sum(map(len, batches)), shares, on_progress, on_outputs
    )
    work = partial(_measure_share, source, candidates, batches)
    found = runner.in_shares(work, shares, progress.advance)
    return [_quality(source, parts, batches) for parts in zip(*found, strict=True)]


class _Progress:
    """Some workers compare outputs while others are still at the blocks, which are told first."""

    def __init__(
        self,
        blocks: int,
        windows: int,
        workers: int,
        on_blocks: OnProgress | None,
        on_outputs: OnProgress | None,
    ) -> None:
        self._step = start_shared_progress(on_blocks, blocks, workers)
        self._steps_left = blocks * workers
        self._start_outputs = partial(start_progress, on_outputs, windows)
        self._early = 0

    def advance(self, amount: int, kind: str) -> None:
        if kind != _OUTPUTS:
            self._step(amount)
            self._steps_left -= amount
            if not self._steps_left:
                self._add_outputs = self._start_outputs(self._early)
        elif self._steps_left:
            self._early += amount
        else:
            self._add_outputs(amount)


def _measure_share(
    source: BlockModel, candidates: Sequence[Candidate], every: Sequence[Array], worker: Worker
) -> list[_Findings]:
    batches = every[worker.share([batch.size for batch in every])]
    with torch.no_grad():
        store = Store(worker.scratch, STORE_BUDGET)
        exact = _Pass(Candidate(source), batches, store)
        others = [_Pass(candidate, batches, store) for candidate in candidates]
        for index in range(source.block_count):
            exact.advance(index)
            for other in others:
                other.advance(index)
                other.note_block_error(exact)
            worker.advance(1)
        _compare_outputs(exact, others, worker)
        return [other.findings(exact) for other in others]


def _quality(source: BlockModel, parts: Sequence[_Findings], batches: Sequence[Array]) -> Quality:
    lengths = [len(window) for batch in batches for window in batch]
    cosines = np.concatenate([part.cosines for part in parts])
    if source.is_encoder:
        result = with_cosines(Quality(sum(lengths)), cosines, lengths)
    else:
        series = zip(*(part.predictions for part in parts), strict=True)
        result = of_predictions(Predictions(*map(np.concatenate, series)), lengths)
        # A model that predicts no next token fills gaps, and is mostly used as an encoder.
        if result.source_perplexity is None and max(lengths) > 1:
            result = with_cosines(result, cosines, lengths)
    errors = np.concatenate([part.block_errors for part in parts], axis=1)
    means = np.average(errors, axis=1, weights=[batch.size for batch in batches])
    nan_tokens = sum(part.source_nan_tokens for part in parts)
    return replace(result, source_nan_tokens=nan_tokens, block_errors=tuple(means.tolist()))


class _Series:
    """A number for each token, at most.

    It is one array from the start: a small one for each batch would pin the freed memory between.
    """

    def __init__(self, batches: Sequence[Array], dtype: type = np.float32) -> None:
        self._values: Array = np.empty(sum(batch.size for batch in batches), dtype)
        self._count = 0

    @property
    def values(self) -> Array:
        return self._values[: self._count]

    def extend(self, values: Array) -> None:
        self._values[self._count : self._count + len(values)] = values
        self._count += len(values)


class _Pass:
    """One model on its way through the text, and what is known of it so far."""

    def __init__(self, candidate: Candidate, batches: Sequence[Array], store: Store) -> None:
        self.model, self._new_watcher = candidate
        self.stream = self.model.start(batches, store, self._new_watcher())
        self.nan_tokens = 0
        self._block_errors: list[list[float]] = []
        self._predictions = [_Series(batches) for _ in Predictions._fields]
        self._cosines = _Series(batches, np.float64)

    def advance(self, index: int) -> None:
        with self.model.block(index) as block:
            block.advance(self.stream, self._new_watcher())

    def note_block_error(self, exact: "_Pass") -> None:
        errors = [distances.relative_error(*states) for states in self._hidden_states(exact)]
        self._block_errors.append(errors)

    def outputs(self, batch: int) -> Iterator[Outputs]:
        return self.model.outputs(self.stream, batch, self._new_watcher())

    def note_outputs(self, exact: Outputs, own: Outputs) -> None:
        if self.model.is_encoder:
            self._cosines.extend(distances.cosines(exact.values, own.values))
        else:
            found = distances.compare_logits(exact.values, own.values, exact.targets)
            for series, values in zip(self._predictions, found, strict=True):
                series.extend(values)

    def findings(self, exact: "_Pass") -> _Findings:
        predictions = Predictions(*(series.values for series in self._predictions))
        if not (self.model.is_encoder or len(predictions.source_loss)):
            self._note_last_block(exact)
        errors = np.array(self._block_errors, np.float64)
        return _Findings(predictions, self._cosines.values, errors, exact.nan_tokens)

    def _hidden_states(self, exact: "_Pass") -> Iterator[tuple[Tensor, Tensor]]:
        for batch in range(len(self.stream)):
            yield exact.stream.hidden(batch), self.stream.hidden(batch)

    def _note_last_block(self, exact: "_Pass") -> None:
        """A model that pads its input within has more states than tokens."""
        for batch, states in zip(self.stream.batches, self._hidden_states(exact), strict=True):
            self._cosines.extend(distances.cosines(*(x[:, : batch.shape[1]] for x in states)))


def _compare_outputs(exact: _Pass, others: Sequence[_Pass], worker: Worker) -> None:
    """Only two pieces of logits are held at a time, however many models there are."""
    for batch, windows in enumerate(exact.stream.batches):
        pieces = [other.outputs(batch) for other in others]
        for expected in exact.outputs(batch):
            exact.nan_tokens += distances.count_faulty(expected.values)
            for other, own in zip(others, pieces, strict=True):
                other.note_outputs(expected, next(own))
        worker.advance(len(windows), _OUTPUTS)
