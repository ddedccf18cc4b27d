"""The sums over tokens from which a set of layers is fitted."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowcast._arrays import Array
from lowcast.checkpoint._fitting.division import Part, whole
from lowcast.checkpoint._fitting.merging import add_up
from lowcast.checkpoint._forward.block import BlockLayer
from lowcast.checkpoint._methods.column_factors import InputSizes
from lowcast.checkpoint._worker import Worker

_LEAST_BAND, _MOST_BANDS = 192, 16
# No token's input counts as if it were more than this many times as long as the median one.
_MOST_NORM = 4
# A column's energy counts only by a small power, so one token in this many is enough for it.
_ENERGY_STEP = 4


def row_norms(rows: Tensor) -> Tensor:
    """As a column that may be divided by."""
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_(min=1e-12)


def capped(rows: Tensor) -> Tensor:
    """Weights for tokens, under which the few with huge activations do not decide everything."""
    norms = row_norms(rows)
    return (_MOST_NORM * norms.median() / norms).clamp_(max=1)


class Columns:
    """The sizes of an input's columns."""

    def __init__(self) -> None:
        self._energy = self._peak = torch.zeros(())

    def add(self, rows: Tensor) -> None:
        self._peak = self._peak.maximum(rows.amax(0).maximum(-rows.amin(0)).cpu())
        rows = rows[::_ENERGY_STEP]
        self._energy = self._energy + (capped(rows).square().T @ rows.square())[0].cpu()

    def merge(self, worker: Worker) -> None:
        """With those of the others in the team."""
        (self._energy, self._peak), *others = worker.gather((self._energy, self._peak))
        for energy, peak in others:
            self._energy, self._peak = self._energy + energy, self._peak.maximum(peak)

    def sizes(self) -> InputSizes:
        return InputSizes(self._energy.numpy(), self._peak.numpy())


class Gram:
    """The sum of xᵀx. Only the bands on and above the diagonal are multiplied."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._sum = torch.zeros(size, size, device=device)
        self._band = max(_LEAST_BAND, size // _MOST_BANDS)

    def add(self, x: Tensor) -> None:
        for start in range(0, len(self._sum), self._band):
            stop = start + self._band
            self._sum[start:stop, start:].addmm_(x[:, start:stop].T, x[:, start:])

    def bands(self) -> list[Tensor]:
        """Views of all that has been summed."""
        starts = range(0, len(self._sum), self._band)
        return [self._sum[start : start + self._band, start:] for start in starts]

    def total(self) -> Tensor:
        for start in range(0, len(self._sum), self._band):
            stop = start + self._band
            self._sum[stop:, start:stop] = self._sum[start:stop, stop:].T
        return self._sum


class Sums:
    """H = ZᵀZ, and for each layer MᵀZ, where M is what its outputs miss of the float model's.

    Args:
        aims_at_outputs: `add` is given what the one layer should put out, and not the float inputs.

    Attributes:
        parts: Those of the layers that are to be solved from it.
    """

    def __init__(self, layers: Sequence[BlockLayer], *, aims_at_outputs: bool) -> None:
        self.parts = whole(layers)
        self.tokens = 0
        self._aims_at_outputs = aims_at_outputs
        (rows, columns), device = layers[0].shape, layers[0].device
        self._hessian = Gram(columns, device)
        self._cross = torch.zeros(rows if aims_at_outputs else columns, columns, device=device)

    def add(self, z: Tensor, aim: Tensor, weights: Tensor) -> None:
        """Each token's rows count as if multiplied by its entry of the column `weights`."""
        self.tokens += len(z)
        weighted = z * weights
        self._hessian.add(weighted)
        left = aim * weights if self._aims_at_outputs else (aim - z).mul_(weights)
        self._cross.addmm_(left.T, weighted)

    def merge(self, worker: Worker, parts: Sequence[list[Part]]) -> None:
        """With those of the others in the team, of which each is to solve its `parts`."""
        self.tokens = sum(worker.gather(self.tokens))
        solvers = [rank for rank, own in enumerate(parts) if own]
        add_up(worker, [*self._hessian.bands(), self._cross], solvers)
        self.parts = parts[worker.rank]

    def take_totals(self) -> tuple[Array, list[Array]]:
        """H, and each part's MᵀZ. The sums are gone afterwards."""
        hessian = self._hessian.total()
        if self._aims_at_outputs:
            ((layer, rows),) = self.parts
            # One product with H, in place of one with every token.
            crosses = [self._cross[rows].addmm_(layer.weight[rows], hessian, alpha=-1)]
        else:
            crosses = [layer.weight[rows] @ self._cross for layer, rows in self.parts]
        del self._hessian, self._cross
        return hessian.cpu().numpy(), [cross.cpu().numpy() for cross in crosses]
