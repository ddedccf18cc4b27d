"""Fits the blocks in order, and measures the result. To import this is to import torch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from lowcast import QuantizedTensor
from lowcast.checkpoint._evaluation.candidates import plainly_rounded, replacing
from lowcast.checkpoint._evaluation.measure import measure
from lowcast.checkpoint._explain import explained
from lowcast.checkpoint._fitting.block import fit_block, sample_of
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._forward.store import Store
from lowcast.checkpoint._forward.windows import batches
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._plan import Fitted
from lowcast.checkpoint._progress import OnProgress, start_progress
from lowcast.checkpoint._report import HeldOut
from lowcast.checkpoint._streamed import Array
from lowcast.checkpoint._with_data.estimate import STORE_BUDGET
from lowcast.checkpoint._with_data.split import Split, count
from lowcast.checkpoint._with_data.state import State

Layers = Mapping[str, PlannedLayer]

# Divergences that differ by less than this are the same but for float arithmetic.
_TIE = 1e-6


def fit_blocks(
    model: BlockModel,
    layers: Layers,
    windows: Sequence[Array],
    state: State,
    on_progress: OnProgress | None,
    with_offset: bool,
    rescale: bool,
) -> None:
    """Fits those that `state` lacks, and adds each to it."""
    advance = start_progress(on_progress, model.block_count, state.finished)
    if state.finished == model.block_count:
        return
    inputs, store = batches(windows), Store(state.scratch, STORE_BUDGET)
    texts = {"exact": inputs, "rounded": inputs, "sample": sample_of(windows)}
    saved = state.streams(state.finished)
    with _explaining("start the model on the text"):
        streams = {
            name: model.restore(text, store, saved / name)
            if state.finished
            else model.start(text, store)
            for name, text in texts.items()
        }
    # A norm that several blocks share could suit the factors of only one.
    rescale = rescale and not model.shared_layers
    for index in range(state.finished, model.block_count):
        own = {name: layers[name] for name in model.layer_names(index) if name in layers}
        with _explaining(f"fit block {index}"), model.block(index) as block:
            fitted = fit_block(block, own, **streams, with_offset=with_offset, rescale=rescale)
        if index + 1 < model.block_count:
            with state.saving_streams() as folder:
                for name, stream in streams.items():
                    stream.save(folder / name)
        state.finish_block(fitted, own)
        del fitted, block
        advance(1)


def measure_held_out(
    model: BlockModel,
    rescaled: BlockModel,
    layers: Layers,
    fitted: Fitted,
    text: Split,
    scratch: Path,
    on_progress: OnProgress | None,
    with_offset: bool,
) -> HeldOut:
    """Plain rounding gets the same input scales, so that only the weights differ."""

    def codes(layer: PlannedLayer) -> QuantizedTensor:
        if stored := fitted.get(layer.module):
            return stored.read(layer, 0, layer.weight.rows)
        return plainly_rounded(layer)

    candidates = [
        replacing(rescaled, layers.values(), codes, with_offset=with_offset),
        replacing(model, layers.values(), with_offset=with_offset),
    ]
    with _explaining("measure the result"):
        own, plain = measure(
            model, candidates, batches(text.held_out), folder=scratch, on_progress=on_progress
        )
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


@contextmanager
def _explaining(action: str) -> Iterator[None]:
    """torch has this one type for a device that is out of memory, and for most else."""
    try:
        yield
    except RuntimeError:
        with explained(f"cannot {action}"):
            raise
