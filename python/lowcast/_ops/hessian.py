"""A layer's Hessian, damped, ordered and factored once for any number of weights."""

import numpy as np

from lowcast._arrays import Array

# The columns that are factored at once.
_BLOCK = 128
_LEAST_RAISED_DAMPING = 1e-6


class FactoredHessian:
    """H + λI = R·Rᵀ, with the columns in the order in which they are rounded, and R upper.

    λ is ``damping`` times the mean of H's diagonal. It is raised until H factors.
    """

    def __init__(self, h: Array, damping: float = 0.01) -> None:
        diagonal = h.diagonal().astype(np.float64)
        if not np.isfinite(h.sum(dtype=np.float64)):
            raise ValueError("the Hessian holds a NaN or an Inf")
        self.size = len(h)
        self.order = np.argsort(-diagonal, kind="stable")
        self._unit = float(diagonal.mean()) or 1.0
        self.factor = np.empty(h.shape, np.float32)
        while not self._factors(h, damping):
            damping = max(10 * damping, _LEAST_RAISED_DAMPING)
        self.damping = damping

    def solve(self, b: Array) -> Array:
        """b·(H + λI)⁻¹, for b of shape [N, K]."""
        r = self.factor
        x = (np.take(b, self.order, axis=1) / self._unit).astype(np.float32, copy=False)
        blocks = [slice(at, at + _BLOCK) for at in range(0, self.size, _BLOCK)]
        inverses = [np.linalg.inv(r[at, at]) for at in blocks]
        for at, inverse in zip(blocks[::-1], inverses[::-1], strict=True):
            x[:, at] = (x[:, at] - x[:, at.stop :] @ r[at, at.stop :].T) @ inverse.T
        for at, inverse in zip(blocks, inverses, strict=True):
            x[:, at] = (x[:, at] - x[:, : at.start] @ r[: at.start, at]) @ inverse
        return np.take(x, np.argsort(self.order), axis=1)

    def _factors(self, h: Array, damping: float) -> bool:
        r = self.factor
        for start in reversed(range(0, self.size, _BLOCK)):
            stop = min(start + _BLOCK, self.size)
            at = slice(start, stop)
            strip = (h[self.order[at]][:, self.order[:stop]] / self._unit).T.astype(np.float32)
            strip[at] += damping * np.eye(stop - start, dtype=np.float32)
            strip -= r[:stop, stop:] @ r[at, stop:].T
            try:
                corner = np.linalg.cholesky(strip[at][::-1, ::-1].astype(np.float64))[::-1, ::-1]
            except np.linalg.LinAlgError:
                return False
            r[:start, at] = strip[:start] @ np.linalg.inv(corner).T.astype(np.float32)
            r[at, at] = corner
            r[stop:, at] = 0
        return True
