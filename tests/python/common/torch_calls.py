"""Calls that reach every operator of lowcast.torch, for tests of what all of them promise.

Each takes a float tensor of rank 4 with an even last axis, and makes its other arguments to fit.
"""

import torch

import lowcast.torch as lt

E4M3 = "float8_e4m3fn"
WITH_A_FIXED_WEIGHT = ("grouped_linear", "half_linear", "linear", "weight_rows")


def ramp(count, beside):
    """Positive factors that all differ, and are exact however they are computed."""
    return torch.arange(1, count + 1, device=beside.device).float() / 64


def _halves(x):
    return torch.arange(1, 3, device=x.device) * x.shape[0] // 2


def _int8(x):
    return lt.quantize(x, "int8", 0.02, -3)


def _matrix(x):
    return x.flatten(0, 2)


def _mx_round_trip(x):
    codes, scale = lt.mx_quant(x, "float4_e2m1fn", block_size=4)
    return lt.dequantize(codes, "float4_e2m1fn", scale, block=4, dtype=torch.bfloat16)


def _nvfp4_round_trip(x):
    codes, scale, global_scale = lt.nvfp4_quant(x, search=True)
    return lt.dequantize(codes, "float4_e2m1fn", scale, block=16, global_scale=global_scale)


def _experts(x):
    rows, smooth = _matrix(x), ramp(2 * x.shape[-1], x).reshape(2, -1)
    return lt.dynamic_quant(rows, smooth_scales=smooth, group_index=_halves(rows))


def _grouped_scale_cast(x):
    rows = _matrix(x)
    scale = ramp(2 * x.shape[-1], x).reshape(2, -1) * 64
    return lt.grouped_scale_cast(rows, "int8", scale, _halves(rows), 0.5)


def _linear(x):
    codes, scale = lt.dynamic_quant(_matrix(x))
    factors = ramp(codes.shape[0], x)
    product = lt.int_mm(codes, codes.T)
    return lt.matmul_epilogue(product, factors, pertoken_scale=scale, bias=factors)


def _per_channel_pool(x):
    zero_point = torch.arange(x.shape[1], device=x.device)
    return lt.quantized_adaptive_avg_pool2d(lt.cast(x, "uint8"), (None, 2), zero_point)


ON_GPU = {
    "cast": lambda x: lt.cast(x, E4M3),
    "cast to 4 bits": lambda x: lt.cast(x, "float4_e2m1fn", rounding="floor"),
    "decode": lambda x: lt.decode(lt.cast(x, "hifloat8"), "hifloat8", torch.float16),
    "decode FP8": lambda x: lt.decode(lt.cast(x, E4M3), E4M3),
    "decode 4 bits": lambda x: lt.decode(lt.cast(x, "int4"), "int4"),
    "quantize": lambda x: lt.quantize(x, "uint8", ramp(x.shape[1], x), 99, axis=1),
    "dequantize": lambda x: lt.dequantize(_int8(x), "int8", 0.02, -3),
    "global scale": lambda x: lt.quantize(x, "int8", ramp(x.shape[1], x), axis=1, global_scale=3),
    "squared_error": lambda x: lt.squared_error(x, _int8(x), "int8", 0.02, -3),
    "pertoken": lambda x: lt.dynamic_quant(x),
    "perchannel": lambda x: lt.dynamic_quant(x, "int4", mode="perchannel", symmetric=False),
    "pertensor": lambda x: lt.dynamic_quant(x, "float8_e5m2", mode="pertensor"),
    "experts": _experts,
    "quant_max": lambda x: lt.quant_max(x, 90, E4M3),
    "grouped_quant_max": lambda x: lt.grouped_quant_max(x, [3, 50], _halves(x), "hifloat8"),
    "block_quant": lambda x: lt.block_quant(x, E4M3, (2, 4), scale_dtype=torch.bfloat16),
    "mx_quant": lambda x: lt.mx_quant(x, E4M3, axis=1, block_size=2, scale_rule="ceil"),
    "mx round trip": _mx_round_trip,
    "scale_cast": lambda x: lt.scale_cast(x, "int8", ramp(x.shape[1], x), 2, axis=1, divide=True),
    "grouped_scale_cast": _grouped_scale_cast,
    "scale_decode": lambda x: lt.scale_decode(_int8(x), "int8", ramp(x.shape[-1], x), 3),
    "linear": _linear,
    "int8 epilogue": lambda x: lt.matmul_epilogue(x.float(), 40, offset=2, dtype=torch.int8),
    "ifmr": lambda x: lt.ifmr(x),
    "pool": lambda x: lt.adaptive_avg_pool2d(x, (None, 3)),
    "pool backward": lambda x: torch.ops.lowcast.adaptive_avg_pool2d_backward(x, (7, 3)),
    "pool codes": _per_channel_pool,
}
CALLS = ON_GPU | {
    "zero points": lambda x: lt.block_quant(x, "int4", (2, 4), symmetric=False, search=True),
    "nvfp4_quant": lambda x: lt.nvfp4_quant(x),
    "nvfp4 round trip": _nvfp4_round_trip,
    "rms_norm": lambda x: lt.rms_norm(x, ramp(x.shape[-1], x), residual=-2 * x, return_rstd=True),
    "rms_norm_quant": lambda x: lt.rms_norm_quant(x, format="int4", mode="static", scale=3),
    "swiglu": lambda x: lt.swiglu(x, gate="even", limit=1.0),
    "swiglu_quant": lambda x: lt.swiglu_quant(x),
}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def tensors_of(result):
    return result if isinstance(result, tuple | list) else (result,)


def assert_same_tensors(actual, expected):
    """Compares tensors or whole results by their bits."""
    for got, wanted in zip(tensors_of(actual), tensors_of(expected), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        bits = getattr(torch, f"int{8 * got.element_size()}")
        torch.testing.assert_close(got.view(bits), wanted.view(bits), rtol=0, atol=0)
