"""Fits the blocks in order. To import this is to import torch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lowcast.checkpoint._explain import explained
from lowcast.checkpoint._fitting.block import fit_block, sample_of
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._forward.store import Store
from lowcast.checkpoint._forward.stream import Stream
from lowcast.checkpoint._forward.windows import batches
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._progress import OnProgress, start_progress
from lowcast.checkpoint._run.runner import Runner
from lowcast.checkpoint._streamed import Array
from lowcast.checkpoint._with_data.estimate import STORE_BUDGET
from lowcast.checkpoint._with_data.state import State
from lowcast.checkpoint._worker import Worker

Layers = Mapping[str, PlannedLayer]


def fit_blocks(
    model: BlockModel,
    layers: Layers,
    windows: Sequence[Array],
    state: State,
    runner: Runner,
    on_progress: OnProgress | None,
    *,
    with_offset: bool,
    rescale: bool,
) -> None:
    """Fits those that `state` lacks, and adds each to it."""
    advance = start_progress(on_progress, model.block_count, state.finished)
    if state.finished == model.block_count:
        return
    work = partial(
        _fit_share, model, layers, windows, state, with_offset=with_offset, rescale=rescale
    )
    # A worker that has no text may still solve layers.
    most = max(len(batches(windows)), *map(len, map(model.layer_names, range(model.block_count))))
    runner.as_team(work, most, lambda amount, _: advance(amount))
    state.catch_up(model.block_count)


def _fit_share(
    model: BlockModel,
    layers: Layers,
    windows: Sequence[Array],
    state: State,
    worker: Worker,
    *,
    with_offset: bool,
    rescale: bool,
) -> None:
    """A worker's part in the rest of the fit. The leader keeps the state."""
    known = state.finished
    start = worker.once(partial(state.catch_up, known))
    if worker.leads and start > known:  # An earlier team got so far.
        worker.advance(start - known)
    if start == model.block_count:
        return
    with explaining("start the model on the text"):
        streams = _streams(model, windows, worker, state.streams(start) if start else None)
    for index in range(start, model.block_count):
        own = {name: layers[name] for name in model.layer_names(index) if name in layers}
        with explaining(f"fit block {index}"), model.block(index) as block:
            options = {"with_offset": with_offset, "rescale": rescale}
            fitted = fit_block(block, own, **streams, worker=worker, **options)
        if index + 1 < model.block_count:
            _save(streams, state.streams(index + 1), worker)
        if worker.leads:
            state.finish_block(fitted, own)
            worker.advance(1)
        del fitted, block


def _streams(
    model: BlockModel, windows: Sequence[Array], worker: Worker, saved: Path | None
) -> dict[str, Stream]:
    every, store = batches(windows), Store(worker.scratch, STORE_BUDGET)
    share = worker.share([batch.size for batch in every])
    if saved:
        return {
            "exact": model.restore(every[share], store, saved / "exact", share.start),
            "rounded": model.restore(every[share], store, saved / "rounded", share.start),
            "sample": model.restore(sample_of(windows), store, saved / "sample"),
        }
    exact = model.start(every[share], store, first=share.start)
    return {
        "exact": exact,
        "rounded": exact.copy(),
        "sample": model.start(sample_of(windows), store),
    }


def _save(streams: Mapping[str, Stream], folder: Path, worker: Worker) -> None:
    """It returns once all workers have saved theirs."""
    folder.mkdir(exist_ok=True)
    for name, stream in streams.items():
        if len(stream) and (name != "sample" or worker.leads):
            stream.save(folder / name)
    worker.gather(None)


@contextmanager
def explaining(action: str) -> Iterator[None]:
    """torch has this one type for a device that is out of memory, and for most else."""
    try:
        yield
    except RuntimeError:
        with explained(f"cannot {action}"):
            raise
