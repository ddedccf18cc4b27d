"""Factors for a weight's columns, by which its inputs are then divided.

The columns of a group share a scale, so the largest make the others coarse. The factors even the
columns out, and give those with large inputs more of the codes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowcast.checkpoint._activations import FP8
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._streamed import FLOAT32, Array

MOST_FACTOR = 4
# Inputs beyond this are not made larger, since a loader may hold them in float16.
_LARGE_INPUT = 1000


class InputSizes(NamedTuple):
    """For each column, a sum of its inputs' squares and their largest magnitude."""

    energy: Array
    peak: Array


def gains_from_factors(scheme: Scheme) -> bool:
    """8-bit floats are as precise at any size. A static scale is found before any factor is."""
    return scheme.bits < 8 or (scheme.is_integer and scheme.activations == "token")


def column_factors(
    scheme: Scheme, weights: Sequence[Array], inputs: InputSizes, ties: Array | None = None
) -> Array:
    """For weights that share their inputs. Columns with one number in `ties` get one factor."""
    ties = np.arange(len(inputs.energy)) if ties is None else ties

    def shared(values: Array) -> Array:
        means = (np.bincount(ties, values) / np.bincount(ties))[ties]
        floored: Array = means + 0.1 * np.median(means) + 1e-30
        return floored

    # Where inputs are rounded too, a large column of them costs all the others their precision.
    exponent = 0.1 if scheme.input_format in (None, FP8) else 0.25
    shares = np.sum([_shares(weight) for weight in weights], axis=0)
    factors = shared(inputs.energy) ** exponent / shared(shares) ** 0.25
    factors = (factors / np.median(factors)).clip(1 / MOST_FACTOR, MOST_FACTOR)
    peaks = np.zeros(len(ties))
    np.maximum.at(peaks, ties, inputs.peak)
    limited: Array = np.maximum(factors, np.minimum(peaks[ties] / _LARGE_INPUT, 1))
    return limited.astype(FLOAT32)


def _shares(weight: Array) -> Array:
    """Each column's mean share of a row's energy, as every row has scales of its own."""
    energies = np.einsum("nk,nk->n", weight, weight) + np.float32(1e-30)
    shares: Array = np.einsum("nk,nk,n->k", weight, weight, 1 / energies) / len(weight)
    return shares
