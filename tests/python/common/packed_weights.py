"""Each kind of weight that can be packed, and what its product should be, in float64."""

import ml_dtypes
import numpy as np

import lowcast
from support import normal

E4M3, E5M2, FP4 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"
MODES = [None, "int8", "int8-blocks"]

# Each takes a float matrix with an even number of columns.
KINDS = {
    "int8 per tensor": lambda w: lowcast.dynamic_quant(w, mode="pertensor"),
    "int8 per row": lowcast.dynamic_quant,
    "int8 groups": lambda w: lowcast.block_quant(w, "int8", 64),
    "int8 zero point": lambda w: lowcast.quantize(w, "int8", 0.02, -19),
    "int8 zero points": lambda w: lowcast.block_quant(w, "int8", 32, symmetric=False),
    "int8 offsets": lambda w: lowcast.dynamic_quant(w, symmetric=False),
    "int4 per tensor": lambda w: lowcast.dynamic_quant(w, "int4", mode="pertensor"),
    "int4 per row": lambda w: lowcast.dynamic_quant(w, "int4"),
    "int4 groups": lambda w: lowcast.block_quant(w, "int4", 128, scale_dtype="bfloat16"),
    "int4 odd groups": lambda w: lowcast.block_quant(w, "int4", 22),
    "int4 zero points": lambda w: lowcast.block_quant(w, "int4", 64, symmetric=False),
    "int4 offsets": lambda w: lowcast.dynamic_quant(w, "int4", symmetric=False),
    "FP8 per tensor": lambda w: lowcast.dynamic_quant(w, E4M3, mode="pertensor"),
    "FP8 per row": lambda w: lowcast.dynamic_quant(w, E4M3),
    "FP8 blocks": lambda w: lowcast.block_quant(w, E4M3, (24, 128)),
    "E5M2 per row": lambda w: lowcast.dynamic_quant(w, E5M2),
    "MXFP8": lambda w: lowcast.mx_quant(w, E4M3),
    "MXFP4": lambda w: lowcast.mx_quant(w, FP4),
    "NVFP4": lambda w: lowcast.nvfp4_quant(w, global_scale=0.0123),
}


def weight(kind, rows, columns, seed=1):
    """Its magnitudes differ from place to place, so that a scale in the wrong place shows."""
    return KINDS[kind](uneven((rows, columns), seed=seed))


def uneven(shape, dtype="float32", seed=0):
    columns = 1 + np.arange(shape[-1]) // 16 % 3
    rows = np.exp2(normal((*shape[:-1], 1), seed=seed + 100))
    return (normal(shape, seed=seed) * columns * rows / 4).astype(dtype)


def rounded(x, mode):
    """The values that a mode multiplies, by NumPy alone."""
    x = np.asarray(x, np.float32)
    if mode is None or x.size == 0:
        return x.astype(np.float64)
    step = x.shape[-1] if mode == "int8" else 32
    parts = []
    for block in np.split(x, range(step, x.shape[-1], step), axis=-1):
        amax = np.abs(block).max(-1, keepdims=True)
        scale = amax * np.float32(1 / 127) if mode == "int8" else amax / np.float32(127)
        parts.append(np.rint(block / np.where(scale == 0, 1, scale)) * scale.astype(np.float64))
    return np.concatenate(parts, -1)


def assert_product(y, x, q, bias=None, mode=None):
    """Holds a result to the bound that the manual gives."""
    values, w = rounded(x, mode), q.dequantize().astype(np.float64)
    bias = np.zeros(len(w)) if bias is None else np.asarray(bias, np.float64)
    exact = values @ w.T + bias
    magnitudes = np.abs(values) @ (np.abs(w) + 2 * np.abs(_float_offsets(q))).T + np.abs(bias)
    own = ml_dtypes.finfo(y.dtype)
    bound = (w.shape[1] + 8) * 2.0**-24 * magnitudes
    bound += float(own.eps) / 2 * (np.abs(exact) + bound) + float(own.smallest_subnormal)
    assert y.shape == exact.shape
    np.testing.assert_array_less(np.abs(y.astype(np.float64) - exact), bound)


def _float_offsets(q):
    if q.zero_point is None or q.zero_point.dtype != np.float32:
        return 0
    return (q.zero_point * q.scale).reshape(-1, 1)
