"""Counts the values that go into each Linear layer of a model."""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from lowcast import Calibrator
from lowcast._arrays import Array
from lowcast.checkpoint._explain import explained
from lowcast.checkpoint._forward import architecture
from lowcast.checkpoint._forward.layer import BlockLayer, Watcher
from lowcast.checkpoint._forward.model import BlockModel, NotByBlocksError, lazy_model
from lowcast.checkpoint._forward.store import Store
from lowcast.checkpoint._source import Source

ACTIVATION_BUDGET = 1 << 29

Advance = Callable[[int], object]


class _Counter(Watcher):
    def __init__(self, names: Iterable[str], new_calibrator: Callable[[], Calibrator]) -> None:
        self.calibrators = {name: new_calibrator() for name in names}

    def product(self, layer: BlockLayer, x: Tensor) -> Tensor:
        self.bypass(layer, x)
        # No layer takes the logits.
        return x.new_zeros(*x.shape[:-1], layer.shape[0]) if layer.is_head else layer.multiply(x)

    def bypass(self, layer: BlockLayer, x: Tensor) -> None:
        try:
            if layer.name in self.calibrators:
                self.calibrators[layer.name].update(x.reshape(-1, x.shape[-1]).cpu())
        except ValueError as error:
            if x.isfinite().all():
                raise
            raise ValueError(f"the input of {layer.name} holds a NaN or an Inf") from error


def count_inputs(
    source: Source,
    windows: Sequence[Array],
    new_calibrator: Callable[[], Calibrator],
    advance: Advance,
    *,
    dtype: str,
    device: str,
) -> dict[str, Calibrator]:
    """Returns a calibrator for each Linear layer, by its name in the checkpoint."""
    running = explained(f"{source.name}: cannot run it on the text")
    try:
        model = BlockModel(source, device=device, dtype=getattr(torch, dtype))
    except NotByBlocksError:
        whole, weights = lazy_model(source, device, getattr(torch, dtype))
        counter = _Counter(weights.linear_names(), new_calibrator)
        with running, torch.no_grad(), weights.watched_by(counter):
            for window in windows:
                whole(**architecture.inputs_for(whole, window[None]))
                advance(len(window))
        return counter.calibrators
    counter = _Counter(model.linear_names(), new_calibrator)
    with running, tempfile.TemporaryDirectory(prefix="lowcast-") as folder:
        _run_by_blocks(model, windows, Store(Path(folder), ACTIVATION_BUDGET), counter, advance)
    return counter.calibrators


def _run_by_blocks(
    model: BlockModel, windows: Sequence[Array], store: Store, watcher: Watcher, advance: Advance
) -> None:
    steps = itertools.count(1)

    def count_step() -> None:
        """A window counts as done once as much work is done as it takes in all."""
        done, rest = divmod(next(steps), model.block_count + 1)
        if rest == 0:
            advance(len(windows[done - 1]))

    # Each window runs alone, so that its values do not depend on what else the text holds.
    stream = model.start([window[None] for window in windows], store, watcher)
    for index in range(model.block_count):
        with model.block(index) as block:
            block.advance(stream, watcher, on_batch=count_step)
    for batch in range(len(stream)):
        for _ in model.outputs(stream, batch, watcher):
            pass
        count_step()
