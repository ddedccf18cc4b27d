"""Adds up what the workers of a team have each summed over their own tokens."""

from collections.abc import Collection, Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from lowcast.checkpoint._worker import Worker


def add_up(worker: Worker, parts: Sequence[Tensor], to: Collection[int]) -> None:
    """On the workers `to`, each part becomes its sum over all workers, in the order of the ranks.

    Each worker adds a slice of the rows, so that none has to take in everyone's matrices.
    """
    if worker.count == 1:
        return
    slices = list(zip(*(part.tensor_split(worker.count) for part in parts), strict=True))
    arrived = worker.exchange([[each.cpu().numpy() for each in own] for own in slices])
    totals = [reduce(np.add, terms) for terms in zip(*arrived, strict=True)]
    del arrived
    for places, values in zip(slices, worker.gather(totals, to), strict=False):
        for place, total in zip(places, values, strict=True):
            place.copy_(torch.from_numpy(total))
