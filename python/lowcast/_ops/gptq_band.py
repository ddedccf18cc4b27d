"""GPTQ on a band of a weight's rows. The core works within a panel, and BLAS between panels."""

import itertools

import numpy as np

from lowcast import _core
from lowcast._arrays import Array

from .gptq_scales import ScaleChoices
from .hessian import FactoredHessian, panels


class Band:
    """Its arrays hold each column in a row, in the Hessian's order. Codes lack the zero point."""

    def __init__(
        self,
        rows: Array,
        scales: Array,
        zero_points: Array | None,
        hessian: FactoredHessian,
        format: str,
        block: tuple[int, int],
    ) -> None:
        self._hessian = hessian
        self._format = format
        self._block_rows = block[0]
        self._group_of = hessian.order // block[1]
        self._weight = np.ascontiguousarray(np.take(rows, hessian.order, axis=1).T, np.float32)
        blocks = np.arange(len(rows)) // block[0]
        self._scales = np.ascontiguousarray(scales[blocks].T)
        self._zero_points = (
            None if zero_points is None else np.ascontiguousarray(zero_points[blocks].T, np.float32)
        )
        self._codes = np.empty_like(self._weight)
        self._errors = np.empty_like(self._weight)

    def codes(self) -> Array:
        """The codes' values, in the weight's own layout."""
        codes = self._codes
        if self._zero_points is not None:
            codes = codes + self._zero_points[self._group_of]
        return np.ascontiguousarray(codes[np.argsort(self._hessian.order)].T)

    def scales(self) -> Array:
        return self._scales.T[:: self._block_rows]

    def zero_points(self) -> Array | None:
        return None if self._zero_points is None else self._zero_points.T[:: self._block_rows]

    def sweep(self) -> None:
        """Rounds the columns in turn, each making up for the errors of those before it."""
        for at in self._hessian.panels:
            self._sweep(at, self._hessian.carried(at, self._errors))

    def search_and_sweep(self, choices: ScaleChoices) -> None:
        """The same, but each group gets the scale with which its own sweep loses least."""
        starts = np.flatnonzero(np.diff(self._group_of, prepend=-1, append=-1))
        for start, stop in itertools.pairwise(starts.tolist()):
            first, *others = panels(start, stop)
            carried = self._hessian.carried(first, self._errors)
            self._search(choices, first, carried, others)
            self._sweep(first, carried)
            for at in others:
                self._sweep(at, self._hessian.carried(at, self._errors))

    def descend(self) -> None:
        """Gives each column in turn the codes that are best with all the others as they stand."""
        for at in self._hessian.panels:
            values = self._codes[at] * self._scales[self._group_of[at]]
            self._round(at, values, *self._hessian.descent_terms(at, self._errors))

    def _search(
        self, choices: ScaleChoices, first: slice, carried: Array, others: list[slice]
    ) -> None:
        group = self._group_of[first.start]
        scales, zero_points = self._scales[group], self._zero_points_of(group)
        candidates, moved = choices.candidates(scales, zero_points)
        losses = self._losses(first, carried, candidates, moved)
        for at in others:
            # What is carried to a wide group's later panels is not known until its scale is.
            losses += self._losses(at, np.zeros_like(self._weight[at]), candidates, moved)
        rows = np.arange(len(scales))
        if self._block_rows > 1:
            by_block = np.add.reduceat(losses, rows[:: self._block_rows], axis=1)
            losses = by_block[:, rows // self._block_rows]
        best = losses.argmin(axis=0)
        scales[:] = candidates[best, rows]
        if zero_points is not None and moved is not None:
            zero_points[:] = moved[best, rows]

    def _zero_points_of(self, groups: Array) -> Array | None:
        return None if self._zero_points is None else self._zero_points[groups]

    def _losses(self, at: slice, carried: Array, scales: Array, zero_points: Array | None) -> Array:
        panel = (self._weight[at], carried, self._hessian.factor(at), self._format)
        return _core.gptq_search(panel, scales, zero_points)

    def _sweep(self, at: slice, carried: Array) -> None:
        self._round(at, self._weight[at], carried, self._hessian.factor(at))

    def _round(self, at: slice, start: Array, carried: Array, factor: Array) -> None:
        groups = self._group_of[at]
        panel, scales = (start, carried, factor, self._format), self._scales[groups]
        codes = self._codes[at] = _core.gptq_sweep(panel, scales, self._zero_points_of(groups))
        self._errors[at] = self._weight[at] - codes * scales
