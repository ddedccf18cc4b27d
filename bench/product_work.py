"""One product to be timed, and lowcast's ways of computing it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import lowcast
from data import Array, as_tensor

Product = Callable[[], Any]
"""It multiplies x by each copy of the weight in turn, and returns one of the results."""


@dataclass(frozen=True)
class Work:
    """The weight is one band of rows, repeated. That is quick to make, and no quicker to read."""

    x: Array
    band: lowcast.QuantizedTensor
    rows: int
    copies: int

    def repeated(self, part: Array) -> Array:
        """An array for the whole weight, from that for the band."""
        return np.concatenate([part] * (self.rows // len(self.band)))

    def weight(self) -> lowcast.QuantizedTensor:
        band = self.band
        return lowcast.QuantizedTensor(
            self.repeated(band.codes),
            band.format,
            self.repeated(band.scale),
            axis=band.axis,
            block=band.block if band.axis is None else None,
            global_scale=band.global_scale,
        )

    def expected(self) -> Array:
        return self.repeated(self.band.dequantize() @ self.x.T).T

    def empty_result(self) -> Array:
        return np.empty((len(self.x), self.rows), np.float32)


def in_turn(multiply: Callable[[Any], Any], weights: Sequence[Any]) -> Product:
    return lambda: [*map(multiply, weights)][-1]


def linear(activations: str | None) -> Callable[[Work], Product]:
    def make(work: Work) -> Product:
        x, q, out = work.x, work.weight(), work.empty_result()
        return in_turn(
            lambda weight: lowcast.linear(x, weight, activations=activations, out=out),
            [lowcast.pack(q) for _ in range(work.copies)],
        )

    return make


def w8a8_layer(work: Work) -> Product:
    from lowcast.torch import W8A8Linear  # It takes seconds, which a short run is spared.

    x, q = as_tensor(work.x), work.weight()
    layers = [W8A8Linear(torch.tensor(q.codes), torch.tensor(q.scale)) for _ in range(work.copies)]
    return in_turn(lambda layer: layer(x), layers)
