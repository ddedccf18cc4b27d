"""The operators' arithmetic in NumPy, one float32 step at a time. Nothing here calls lowcast."""

import math

import numpy as np

import format_oracles

F = np.float32


def quiet(array):
    """Makes each NaN the positive quiet one."""
    return np.where(np.isnan(array), F(np.nan), array)


def per_element(per_block, shape, block):
    """Repeats one value per block over the block's elements."""
    counts = [-(-extent // size) for extent, size in zip(shape, block, strict=True)]
    indices = [np.arange(extent) // size for extent, size in zip(shape, block, strict=True)]
    return per_block.reshape(counts)[np.ix_(*indices)]


@np.errstate(all="ignore")
def quantize(x, format, scale, zero_point=0):
    """The scale and the zero point broadcast against x."""
    scaled = x.astype(F) / scale
    if format in format_oracles.FLOAT_TYPES:
        return format_oracles.cast(np.where(np.isnan(x), x.astype(F), scaled), format)
    levels = np.rint(np.where(np.isnan(scaled), 0, scaled).astype(np.float64))
    return format_oracles.integer_codes(levels + zero_point, format)


@np.errstate(all="ignore")
def dynamic_quant(x, format, mode="pertoken", symmetric=True, smooth=1, limit=0):
    """Returns (codes, scale, offset or None). `smooth` broadcasts against x."""
    v = x.astype(F) * np.asarray(smooth, F)
    least, greatest = (-limit, limit) if limit else format_oracles.LIMITS[format]
    axis = {"pertoken": -1, "perchannel": -2, "pertensor": None}[mode]

    def stored(array):
        return quiet(array.reshape(1) if axis is None else array.squeeze(axis))

    if symmetric:
        scale = abs(v).max(axis, keepdims=True) * (1 / F(greatest))
        return format_oracles.sat(np.where(scale == 0, 0, v / scale), format), stored(scale), None

    low, high = v.min(axis, keepdims=True), v.max(axis, keepdims=True)
    constant = (low == high) & np.isfinite(high)
    low = np.where(constant, np.minimum(low, 0), low)
    high = np.where(constant, np.maximum(high, 0), high)
    inverse = 1 / F(greatest - least)
    scale = np.where(np.isinf(high - low), high * inverse - low * inverse, (high - low) * inverse)
    scale = abs(scale)  # NumPy's min and max may return either zero.
    offset = np.where(scale == 0, 0, F(greatest) - high / scale)
    codes = format_oracles.sat(np.where(scale == 0, 0, v / scale + offset), format)
    return codes, stored(scale), stored(offset)


@np.errstate(all="ignore")
def grouped_quant_max(x, scales, ends, format, rounding=None):
    wide = x.astype(F)
    factors = np.repeat(np.asarray(scales, F), np.diff(ends, prepend=0))
    codes = format_oracles.sat(wide * factors.reshape(-1, *[1] * (x.ndim - 1)), format, rounding)
    amax = np.array([abs(group).max(initial=0) for group in np.split(wide, ends[:-1])], F)
    return codes, quiet(amax).astype(x.dtype)


@np.errstate(over="ignore")
def _step(exact):
    """Rounds float64 to float32, but for a result that would overflow."""
    rounded = np.asarray(exact).astype(F).astype(np.float64)
    return np.where(np.isfinite(rounded), rounded, exact)


def range_from_order(data, min_percentile=0.999999, max_percentile=0.999999):
    ordered = np.sort(data.astype(np.float64), axis=None)
    low_rank, high_rank = (
        max(1, data.size - math.floor(percentile * data.size))
        for percentile in (min_percentile, max_percentile)
    )
    return ordered[low_rank - 1], ordered[-high_rank]


def range_from_cumsum(size, least, greatest, cumsum, min_percentile, max_percentile):
    cdf = cumsum.astype(F) / F(size)
    width = _step(float(greatest) - float(least))
    shares = [F((cdf < F(p)).sum()) / F(cdf.size) for p in (1 - min_percentile, max_percentile)]
    return tuple(float(_step(_step(float(share) * width) + float(least))) for share in shares)


def ifmr_candidates(
    low, high, with_offset=True, bits=8, search_start=0.7, search_end=1.3, search_step=0.01
):
    """Returns each (scale, offset), in the order of the search."""
    count = math.floor((F(search_end) - F(search_start)) / F(search_step) + 0.5) + 1
    factors = (F(search_start) + np.arange(count, dtype=F) * F(search_step)).astype(np.float64)
    half = 2 ** (bits - 1)
    if with_offset:
        low = np.float64(min(low, 0))
        scales = _step(_step(factors * max(high, 0)) - low) / (2 * half - 1)
    else:
        scales = _step(factors * max(abs(low), abs(high))) / (half - 1)
    scales = np.minimum(scales, np.finfo(F).max).astype(F)
    scales[scales == 0] = 1
    offsets = -np.rint((low / scales).astype(F)) - half if with_offset else np.zeros_like(scales)
    return list(zip(scales, np.minimum(offsets, half - 1), strict=True))


@np.errstate(over="ignore")
def ifmr_loss(values, scale, offset, bits=8, counts=1):
    half = 2 ** (bits - 1)
    levels = np.clip(np.rint(values / scale) + offset, -half, half - 1) - offset
    return float((counts * (_step(levels.astype(np.float64) * float(scale)) - values) ** 2).sum())


def assert_least_loss(result, candidates, values, bits=8, counts=1):
    """ifmr's result must be a candidate, with a loss within 1e-5 of the least."""
    assert [(array.dtype, array.shape) for array in result] == [(F, (1,))] * 2
    choice = (result[0][0], result[1][0])
    assert choice in candidates
    values = values.astype(F)
    losses = [ifmr_loss(values, *candidate, bits, counts) for candidate in candidates]
    assert losses[candidates.index(choice)] <= min(losses) * (1 + 1e-5)
