"""Fits the blocks in order. To import this is to import torch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from lowcast.checkpoint._explain import explained
from lowcast.checkpoint._fitting.block import fit_block, sample_of
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._forward.store import Store
from lowcast.checkpoint._forward.stream import Stream
from lowcast.checkpoint._forward.windows import batches
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._progress import OnProgress, start_progress
from lowcast.checkpoint._streamed import Array
from lowcast.checkpoint._with_data.estimate import STORE_BUDGET
from lowcast.checkpoint._with_data.state import State

Layers = Mapping[str, PlannedLayer]


def fit_blocks(
    model: BlockModel,
    layers: Layers,
    windows: Sequence[Array],
    state: State,
    on_progress: OnProgress | None,
    *,
    with_offset: bool,
    rescale: bool,
) -> None:
    """Fits those that `state` lacks, and adds each to it."""
    advance = start_progress(on_progress, model.block_count, state.finished)
    if state.finished == model.block_count:
        return
    with explaining("start the model on the text"):
        streams = _streams(model, windows, state)
    for index in range(state.finished, model.block_count):
        own = {name: layers[name] for name in model.layer_names(index) if name in layers}
        with explaining(f"fit block {index}"), model.block(index) as block:
            fitted = fit_block(block, own, **streams, with_offset=with_offset, rescale=rescale)
        if index + 1 < model.block_count:
            with state.saving_streams() as folder:
                for name, stream in streams.items():
                    stream.save(folder / name)
        state.finish_block(fitted, own)
        del fitted, block
        advance(1)


def _streams(model: BlockModel, windows: Sequence[Array], state: State) -> dict[str, Stream]:
    inputs, store = batches(windows), Store(state.scratch, STORE_BUDGET)
    if state.finished:
        texts = {"exact": inputs, "rounded": inputs, "sample": sample_of(windows)}
        saved = state.streams(state.finished)
        return {name: model.restore(text, store, saved / name) for name, text in texts.items()}
    exact, sample = model.start(inputs, store), model.start(sample_of(windows), store)
    return {"exact": exact, "rounded": exact.copy(), "sample": sample}


@contextmanager
def explaining(action: str) -> Iterator[None]:
    """torch has this one type for a device that is out of memory, and for most else."""
    try:
        yield
    except RuntimeError:
        with explained(f"cannot {action}"):
            raise
