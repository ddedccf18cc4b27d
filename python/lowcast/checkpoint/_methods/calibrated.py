"""Chooses the codes with which a layer's outputs come nearest to the float model's.

docs/internals/fitting.md has the method, and the reasons for these numbers.
"""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

import lowcast
from lowcast._ops.gptq_quant import quantize_factored
from lowcast._ops.hessian import FactoredHessian
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._streamed import Array

# A layer that had fewer is rounded as without data.
LEAST_TOKENS = 32

# The share of the earlier layers' errors that a layer tries to make up for.
_CORRECTION = 0.9
# With as many tokens as columns, H's diagonal gets these shares of its median and of itself added.
_MEDIAN_DAMPING, _OWN_DAMPING = 0.9, 0.3
_LEAST_DAMPING = 1e-4
_COUPLING_DAMPING = 0.1
# Rows that are rounded together fill the solver's vectors, but cannot make up for each other.
_LEAST_BAND, _MOST_BANDS = 32, 32


def factor_inputs(
    layer: PlannedLayer, hessian: Array, tokens: int, factors: Array
) -> FactoredHessian:
    """Damps H in place, by as much as chance may have shaped it, and divides by the factors."""
    diagonal, scheme = hessian.diagonal(), layer.scheme
    if not np.isfinite(diagonal).all():
        raise ValueError(f"the text gives {layer.module} inputs that are NaN or Inf")
    noise = math.sqrt(len(hessian) / tokens)
    added = noise * (_MEDIAN_DAMPING * np.median(diagonal) + _OWN_DAMPING * diagonal)
    np.fill_diagonal(hessian, diagonal + added)
    hessian /= factors
    hessian /= factors[:, None]
    group = (scheme.block_columns or len(hessian)) if scheme.bits < 8 else None
    return FactoredHessian(hessian, _LEAST_DAMPING, group)


def calibrated(
    layer: PlannedLayer,
    weight: Array,
    factors: Array,
    inputs: FactoredHessian,
    cross: Array,
    coupling: Array | None,
) -> lowcast.QuantizedTensor:
    """The codes for `weight` with its columns multiplied by `factors`.

    Args:
        cross: MᵀZ, where M is what the outputs miss of the float model's. It is overwritten.
        coupling: The Hessian of the loss in the layer's outputs, if they do not count alike.
    """
    cross /= factors
    aim = inputs.solve(cross)
    aim *= _CORRECTION
    aim += np.multiply(weight, factors, out=cross)
    if coupling is None or layer.scheme.block_rows > 1:
        return _round(layer, aim, inputs)
    return _round_coupled(layer, aim, inputs, FactoredHessian(coupling, _COUPLING_DAMPING))


def _round_coupled(
    layer: PlannedLayer, aim: Array, inputs: FactoredHessian, outputs: FactoredHessian
) -> lowcast.QuantizedTensor:
    """Each band of rows makes up for the errors of those before it, as columns do in GPTQ."""
    aim = aim[outputs.order]
    errors, bands = np.empty_like(aim), []
    step = max(_LEAST_BAND, len(aim) // _MOST_BANDS)
    for start in range(0, len(aim), step):
        at = slice(start, min(start + step, len(aim)))
        shift = np.linalg.inv(np.tril(outputs.factor(at))) @ outputs.carried(at, errors)
        bands.append(_round(layer, aim[at] + shift, inputs))
        errors[at] = aim[at] - bands[-1].dequantize()
    return stacked(bands, np.argsort(outputs.order))


def stacked(
    bands: Sequence[lowcast.QuantizedTensor], order: Array | None = None
) -> lowcast.QuantizedTensor:
    """Bands of a layer's rows as one tensor. Only rows that share no scale can take an order."""
    first = bands[0]
    if len(bands) == 1 and order is None:
        return first

    def joined(part: str) -> Array:
        rows = np.concatenate([getattr(band, part) for band in bands])
        return rows if order is None else rows[order]

    return lowcast.QuantizedTensor(
        joined("codes"),
        first.format,
        joined("scale"),
        None if first.zero_point is None else joined("zero_point"),
        block=first.block,
        global_scale=first.global_scale,
    )


def _round(layer: PlannedLayer, rows: Array, inputs: FactoredHessian) -> lowcast.QuantizedTensor:
    scheme = layer.scheme
    return quantize_factored(
        rows,
        inputs,
        scheme.format,
        (scheme.block_rows, scheme.block_columns or rows.shape[1]),
        scale_dtype=ml_dtypes.float8_e4m3fn if scheme.has_global_scale else layer.dtype,
        microscaling=scheme.microscaling,
        symmetric=scheme.symmetric,
        global_scale=layer.global_scale,
        passes=1,
    )
