"""float64 formulas for the norm, activation and rotary calls, and how results must meet them."""

import ml_dtypes
import numpy as np

import format_oracles

D = np.float64


def rms_norm(x, gamma, beta=0, epsilon=1e-6):
    """Returns the result and rstd."""
    x, axes = x.astype(D), tuple(range(-gamma.ndim, 0))
    rstd = 1 / np.sqrt(np.square(x).mean(axes, keepdims=True) + epsilon)
    return x * rstd * gamma.astype(D) + np.asarray(beta, D), rstd


def swiglu(gate, up, alpha=1, limit=np.inf, bias=0):
    gate, up = np.minimum(gate.astype(D), limit), np.clip(up.astype(D), -limit, limit)
    return gate / (1 + np.exp(-alpha * gate)) * (up + bias)


def turned(x, firsts, seconds, cos, sin):
    """Turns the pairs of these columns, by tables that are as wide as x."""
    x, cos, sin = (array.astype(D) for array in (x, cos, sin))
    y = x.copy()
    y[..., firsts] = x[..., firsts] * cos[..., firsts] - x[..., seconds] * sin[..., firsts]
    y[..., seconds] = x[..., seconds] * cos[..., seconds] + x[..., firsts] * sin[..., seconds]
    return y


def assert_rounds(actual, exact, dtype):
    """`actual` is `exact` rounded once, but for float32's errors on the way."""
    assert (actual.dtype.name, actual.shape) == (dtype, exact.shape)
    half_step = float(ml_dtypes.finfo(actual.dtype).eps) / 2
    np.testing.assert_allclose(actual.astype(D), exact, rtol=half_step + 1e-5, atol=1e-5)


def assert_codes(codes, exact, format):
    """Each is that of a value that float32's errors could make of `exact`."""
    if format == "int4":
        assert codes.dtype == np.int32
        codes = codes.view(np.uint8)
    slack = 1e-5 * (abs(exact) + abs(exact).max(-1, keepdims=True) / 10)
    low, high = (format_oracles.sat(np.float32(exact + step), format) for step in (-slack, slack))
    assert (codes.dtype, codes.shape) == (low.dtype, low.shape)
    actual, low, high = (format_oracles.decode(each, format) for each in (codes, low, high))
    assert ((low <= actual) & (actual <= high)).all()


def assert_per_token(codes, scale, exact, format="int8"):
    expected = abs(exact).max(-1) / format_oracles.LIMITS[format][1]
    assert scale.dtype == np.float32
    np.testing.assert_allclose(scale, expected, rtol=1e-5, strict=False)
    assert_codes(codes, exact / np.where(expected == 0, 1, expected)[..., None], format)
