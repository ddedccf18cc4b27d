"""Chooses the layers on which `--size` is spent. To import this is to import torch."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from lowcast.checkpoint._fitting.gains import Gains
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._forward.store import Store
from lowcast.checkpoint._forward.windows import batches
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._progress import OnProgress, start_progress
from lowcast.checkpoint._run.runner import Runner
from lowcast.checkpoint._streamed import Array
from lowcast.checkpoint._with_data.blocks import explaining
from lowcast.checkpoint._with_data.budget import Budget
from lowcast.checkpoint._with_data.estimate import STORE_BUDGET
from lowcast.checkpoint._with_data.split import count
from lowcast.checkpoint._worker import Worker

# To rank the layers takes less text than to fit them.
_SHARE, _FEW_TOKENS = 4, 2048
# All blocks' activations of a batch are stored at once.
_BATCH_TOKENS = 512


def traced_batches(windows: Sequence[Array]) -> list[Array]:
    """From all over the data, which may be sorted by topic."""
    order = np.random.RandomState(0).permutation(len(windows))
    starts = np.cumsum([0, *(len(windows[index]) for index in order[:-1])])
    taken = order[starts < max(count(windows) // _SHARE, _FEW_TOKENS)]
    return batches((windows[index] for index in taken), _BATCH_TOKENS)


def choose_layers(
    model: BlockModel,
    budget: Budget,
    windows: Sequence[Array],
    runner: Runner,
    on_progress: OnProgress | None,
    *,
    with_offset: bool,
) -> list[str]:
    """Those that get 8 bits."""
    if not budget.needs_gains:
        return budget.choose({})
    inputs = traced_batches(windows)
    advance = start_progress(on_progress, sum(map(len, inputs)))
    work = partial(_gains_on_share, model, budget.choices, inputs, with_offset)
    parts = runner.in_shares(work, runner.count_shares(len(inputs)), lambda n, _: advance(n))
    return budget.choose({name: sum(part[name] for part in parts) for name in budget.choices})


def _gains_on_share(
    model: BlockModel,
    choices: Mapping[str, Sequence[PlannedLayer]],
    inputs: Sequence[Array],
    with_offset: bool,
    worker: Worker,
) -> dict[str, float]:
    store, share = Store(worker.scratch, STORE_BUDGET), worker.share([x.size for x in inputs])
    gains = Gains(choices, store, with_offset=with_offset)
    for seed, batch in enumerate(inputs[share], share.start):
        with explaining("find the layers that suffer most"):
            model.send_back(batch, store, seed, gains.add)
        worker.advance(len(batch))
    return gains.totals
