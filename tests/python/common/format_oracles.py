"""The number formats according to ml_dtypes, en_dtypes and NumPy. Nothing here calls lowcast."""

import en_dtypes
import ml_dtypes
import numpy as np

FLOAT8_TYPES = {
    "float8_e4m3fn": ml_dtypes.float8_e4m3fn,
    "float8_e5m2": ml_dtypes.float8_e5m2,
    "hifloat8": en_dtypes.hifloat8,
}
FLOAT4_TYPES = {"float4_e2m1fn": ml_dtypes.float4_e2m1fn, "float4_e1m2fn": en_dtypes.float4_e1m2}
FLOAT_TYPES = FLOAT8_TYPES | FLOAT4_TYPES
LIMITS = {
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int32": (-(2**31), 2**31 - 1),
    "int4": (-8, 7),
    "float8_e4m3fn": (-448, 448),
    "float8_e5m2": (-57344, 57344),
    "hifloat8": (-32768, 32768),
    "float4_e2m1fn": (-6, 6),
    "float4_e1m2fn": (-1.75, 1.75),
}


def pack(nibbles):
    nibbles = nibbles.view(np.uint8) & 0xF
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def unpack(codes):
    nibbles = np.stack([codes & 0xF, codes >> 4], axis=-1)
    return nibbles.reshape(*codes.shape[:-1], 2 * codes.shape[-1])


def decode(codes, format):
    if format == "int4":
        return unpack(codes).view(ml_dtypes.int4).astype(np.float32)
    if format in FLOAT4_TYPES:
        codes = unpack(codes)
    return codes.view(FLOAT_TYPES.get(format, codes.dtype)).astype(np.float32)


def integer_codes(values, format):
    """Clamps and stores whole numbers."""
    clamped = np.clip(values, *LIMITS[format])
    return pack(clamped.astype(np.int8)) if format == "int4" else clamped.astype(format)


@np.errstate(all="ignore")
def cast(x, format, rounding=None, saturate=True):
    x = x.astype(np.float32)
    if format not in FLOAT8_TYPES:
        x = np.where(np.isnan(x), 0, x)
    if format not in FLOAT_TYPES:
        return integer_codes(np.rint(x.astype(np.float64)), format)
    if rounding == "hybrid":
        x = _round_hybrid(x)
    if saturate or format in FLOAT4_TYPES:
        x = np.where(np.isnan(x), x, np.clip(x, *LIMITS[format]))
    codes = x.astype(FLOAT_TYPES[format])
    if format in FLOAT4_TYPES:
        return pack(codes)
    return codes.view(np.uint8) if format == "hifloat8" else codes


def sat(v, format, rounding=None):
    """The cast of the operators that report a NaN through their scale or amax."""
    return cast(np.where(np.isnan(v), 0, v), format, rounding)


def _round_hybrid(x):
    """The value that hybrid rounding picks, or x itself where it rounds as usual."""
    bits = x.view(np.uint32).astype(np.int64)
    exponent, fraction = (bits >> 23 & 0xFF) - 127, bits & 0x7FFFFF
    width = np.select([abs(exponent) < 8, abs(exponent) < 16], [2, 1], 0)
    underflows = exponent == -23
    dropped = np.where(underflows, 0x2000 + (fraction >> 10), fraction >> (9 - width) & 0x3FFF)
    up = dropped >= (fraction & 0x3FFF)
    steps = np.where(underflows, 2 * up, 2**width + (fraction >> (23 - width)) + up)
    rounded = np.copysign(np.ldexp(steps.astype(np.float64), exponent - width), x)
    applies = (abs(exponent) >= 4) & (exponent >= -23) & np.isfinite(x)
    return np.where(applies, rounded, x).astype(np.float32)
