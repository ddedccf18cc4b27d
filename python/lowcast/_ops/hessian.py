"""A layer's Hessian, damped, ordered and factored once for any number of weights."""

import numpy as np

from lowcast._arrays import Array

# The most columns that the core takes at once.
PANEL = 128
# A pivot below this share of its diagonal element is float32's rounding error.
_LEAST_PIVOT = 1e-6
_LEAST_RAISED_DAMPING = 1e-3
# A sum of x·xᵀ factors long before this.
_GREATEST_RAISED_DAMPING = 100.0


def panels(start: int, stop: int) -> list[slice]:
    return [slice(at, min(at + PANEL, stop)) for at in range(start, stop, PANEL)]


class FactoredHessian:
    """H + λI = LᵀL, with L lower triangular and the columns in the order of their rounding.

    λ is ``damping`` times the mean of H's diagonal, and is raised until H factors. ``h`` is only
    read, and one more array of its size is made.

    Columns with large inputs come first, so that the others can make up for their errors. Each
    ``group`` of columns that share a scale stays together, which the scale search needs.
    """

    def __init__(self, h: Array, damping: float, group: int | None = None) -> None:
        self.size = len(h)
        self.group = min(group or self.size, self.size)
        self.panels = panels(0, self.size)
        if not all(np.isfinite(h[at]).all() for at in self.panels):
            raise ValueError("the Hessian holds a NaN or an Inf")
        diagonal = h.diagonal().astype(np.float64)
        self.order = _rounding_order(diagonal, self.group)
        # H is divided by this, so that its size does not matter to float32.
        self._unit = np.abs(diagonal / self.size).sum() or np.float64(1)
        # L, and H itself in the blocks above the diagonal, where L is 0.
        self._matrix = np.empty(h.shape, np.float32)
        # H's diagonal blocks and the inverses of L's, by their first column.
        self._corners: dict[int, Array] = {}
        self._inverses: dict[int, Array] = {}
        with np.errstate(over="ignore", invalid="ignore"):
            while not all(self._eliminate(h, damping, at) for at in reversed(self.panels)):
                if damping >= _GREATEST_RAISED_DAMPING:
                    raise ValueError("the Hessian is far from positive semidefinite")
                damping = max(10 * damping, _LEAST_RAISED_DAMPING)
        self.damping = damping

    def solve(self, b: Array) -> Array:
        """b·(H + λI)⁻¹, for b of shape [N, K]."""
        factor = self._matrix
        x = np.take(b, self.order, axis=1)
        np.divide(x, self._unit, out=x)
        for at in reversed(self.panels):
            x[:, at] -= x[:, at.stop :] @ factor[at.stop :, at]
            x[:, at] = x[:, at] @ self._inverses[at.start]
        for at in self.panels:
            x[:, at] -= x[:, : at.start] @ factor[at, : at.start].T
            x[:, at] = x[:, at] @ self._inverses[at.start].T
        return np.take(x, np.argsort(self.order), axis=1)

    def factor(self, at: slice) -> Array:
        """These columns' block of L. What lies above its diagonal means nothing."""
        return self._matrix[at, at]

    def carried(self, at: slice, errors: Array) -> Array:
        """What the errors [K, N] of all earlier columns carry to these."""
        return self._matrix[at, : at.start] @ errors[: at.start]

    def descent_terms(self, at: slice, errors: Array) -> tuple[Array, Array]:
        """For one of ``panels``: its rows of H times the errors [K, N], and its block of H."""
        corner = self._corners[at.start]
        gradient = corner @ errors[at]
        gradient += self._matrix[: at.start, at].T @ errors[: at.start]
        gradient += self._matrix[at, at.stop :] @ errors[at.stop :]
        return gradient, corner

    def _eliminate(self, h: Array, damping: float, at: slice) -> bool:
        """Finds these rows of L from those below them, if H is positive definite so far."""
        rows, below = self._matrix[at], self._matrix[at.stop :]
        np.divide(np.take(h[self.order[at]], self.order, axis=1), self._unit, out=rows)
        rows[:, at] += damping * np.eye(len(rows))
        corner = self._corners[at.start] = rows[:, at].copy()
        rows[:, : at.stop] -= below[:, at].T @ below[:, : at.stop]
        try:
            # Reversing both axes turns Cholesky's L·Lᵀ into LᵀL.
            block = np.linalg.cholesky(rows[:, at][::-1, ::-1].astype(np.float64))[::-1, ::-1].T
        except np.linalg.LinAlgError:
            return False
        if not (block.diagonal() ** 2 > _LEAST_PIVOT * corner.diagonal()).all():
            return False
        inverse = self._inverses[at.start] = np.linalg.inv(block).astype(np.float32)
        rows[:, : at.start] = inverse.T @ rows[:, : at.start]
        rows[:, at] = block
        return True


def _rounding_order(diagonal: Array, group: int) -> Array:
    """Groups by their descending mean, and the columns of each by descending size."""
    groups = np.arange(len(diagonal)) // group
    means = np.bincount(groups, diagonal) / np.bincount(groups)
    return np.lexsort((-diagonal, groups, -means[groups]))
