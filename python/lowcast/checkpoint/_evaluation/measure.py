"""Runs a source and its candidates side by side, a block at a time."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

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
from lowcast.checkpoint._progress import OnProgress, start_progress
from lowcast.checkpoint._streamed import Array

# For the activations of all the models together. The rest go to disk.
STORE_BUDGET = 64 << 20


def measure(
    source: BlockModel,
    candidates: Sequence[Candidate],
    batches: Sequence[Array],
    *,
    folder: Path | None = None,
    on_progress: OnProgress | None = None,
    on_outputs: OnProgress | None = None,
) -> list[Quality]:
    """Each candidate against the source, which runs once for all.

    Args:
        folder: Where to make the temporary folder, if not in the system's place.
        on_progress: Called with the blocks that are done, and their total.
        on_outputs: Called after the blocks with the windows whose outputs are done, and theirs.
    """
    with tempfile.TemporaryDirectory(prefix="lowcast-", dir=folder) as spill, torch.no_grad():
        store = Store(Path(spill), STORE_BUDGET)
        advance = start_progress(on_progress, source.block_count)
        exact = _Pass(Candidate(source), batches, store)
        others = [_Pass(candidate, batches, store) for candidate in candidates]
        for index in range(source.block_count):
            exact.advance(index)
            for other in others:
                other.advance(index)
                other.note_block_error(exact)
            advance(1)
        advance = start_progress(on_outputs, sum(map(len, batches)))
        _compare_outputs(exact, others, advance)
        return [other.quality(exact) for other in others]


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
        self._block_errors: list[float] = []
        self._predictions = [_Series(batches) for _ in Predictions._fields]
        self._cosines = _Series(batches, np.float64)

    def advance(self, index: int) -> None:
        with self.model.block(index) as block:
            block.advance(self.stream, self._new_watcher())

    def note_block_error(self, exact: "_Pass") -> None:
        errors = [distances.relative_error(*states) for states in self._hidden_states(exact)]
        sizes = [batch.size for batch in self.stream.batches]
        self._block_errors.append(float(np.average(errors, weights=sizes)))

    def outputs(self, batch: int) -> Iterator[Outputs]:
        return self.model.outputs(self.stream, batch, self._new_watcher())

    def note_outputs(self, exact: Outputs, own: Outputs) -> None:
        if self.model.is_encoder:
            self._cosines.extend(distances.cosines(exact.values, own.values))
        else:
            found = distances.compare_logits(exact.values, own.values, exact.targets)
            for series, values in zip(self._predictions, found, strict=True):
                series.extend(values)

    def quality(self, exact: "_Pass") -> Quality:
        lengths = [len(window) for batch in self.stream.batches for window in batch]
        if self.model.is_encoder:
            result = with_cosines(Quality(sum(lengths)), self._cosines.values, lengths)
        else:
            joined = Predictions(*(series.values for series in self._predictions))
            result = of_predictions(joined, lengths)
            # A model that predicts no next token fills gaps, and is mostly used as an encoder.
            if result.source_perplexity is None and max(lengths) > 1:
                result = with_cosines(result, self._last_block_cosines(exact), lengths)
        return replace(
            result, source_nan_tokens=exact.nan_tokens, block_errors=tuple(self._block_errors)
        )

    def _hidden_states(self, exact: "_Pass") -> Iterator[tuple[Tensor, Tensor]]:
        for batch in range(len(self.stream)):
            yield exact.stream.hidden(batch), self.stream.hidden(batch)

    def _last_block_cosines(self, exact: "_Pass") -> Array:
        """A model that pads its input within has more states than tokens."""
        for batch, states in zip(self.stream.batches, self._hidden_states(exact), strict=True):
            self._cosines.extend(distances.cosines(*(x[:, : batch.shape[1]] for x in states)))
        return self._cosines.values


def _compare_outputs(exact: _Pass, others: Sequence[_Pass], advance: Callable[[int], None]) -> None:
    """Only two pieces of logits are held at a time, however many models there are."""
    for batch, windows in enumerate(exact.stream.batches):
        pieces = [other.outputs(batch) for other in others]
        for expected in exact.outputs(batch):
            exact.nan_tokens += distances.count_faulty(expected.values)
            for other, own in zip(others, pieces, strict=True):
                other.note_outputs(expected, next(own))
        advance(len(windows))
