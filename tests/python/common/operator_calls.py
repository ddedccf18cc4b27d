"""One call of each operator, for tests of what all of them promise.

Each takes a float tensor of rank 4 with an even last axis, and passes on keyword arguments.
"""

import lowcast
from packed_weights import weight


def _grouped_quant_max(x, **options):
    return lowcast.grouped_quant_max(x, [3, 50], [min(1, len(x)), len(x)], "hifloat8", **options)


def _quantized(x):
    return lowcast.quantize(x, "int8", 0.02, -3)


def _packed_for(x):
    """Not every form of a tensor tells its shape."""
    return lowcast.pack(weight("int4 groups", 6, lowcast.cast(x, "int8").shape[-1]))


def _grouped_linear(x, **options):
    tokens = lowcast.cast(x, "int8")[..., 0].size
    ends = [tokens // 3, tokens]
    return lowcast.grouped_linear(x, [_packed_for(x)] * 2, ends, activations="int8", **options)


ELEMENTWISE = {
    "cast": lambda x, **options: lowcast.cast(x, "float8_e4m3fn", **options),
    "cast to 4 bits": lambda x, **options: lowcast.cast(x, "float4_e2m1fn", **options),
    "decode": lambda x, **options: lowcast.decode(lowcast.cast(x, "int8"), "int8", **options),
    "quantize": lambda x, **options: lowcast.quantize(x, "uint8", 0.02, 99, axis=1, **options),
    "quantize under a global scale": lambda x, **options: lowcast.quantize(
        x, "int8", 2, axis=1, global_scale=0.01, **options
    ),
    "dequantize": lambda x, **options: _quantized(x).dequantize("bfloat16", **options),
    "quant_max": lambda x, **options: lowcast.quant_max(x, 90, "float8_e5m2", **options),
    "grouped_quant_max": _grouped_quant_max,
    "scale_cast": lambda x, **options: lowcast.scale_cast(x, "int8", 40, 0.5, **options),
    "scale_decode": lambda x, **options: lowcast.scale_decode(
        lowcast.cast(x, "int8"), "int8", 0.1, 3, **options
    ),
}
ON_GPU_WITH_OUT = ELEMENTWISE | {
    "pertoken": lambda x, **options: lowcast.dynamic_quant(x, **options),
    "perchannel": lambda x, **options: lowcast.dynamic_quant(
        x, "int4", mode="perchannel", symmetric=False, **options
    ),
    "pertensor": lambda x, **options: lowcast.dynamic_quant(x, mode="pertensor", **options),
    "block_quant": lambda x, **options: lowcast.block_quant(x, "hifloat8", (2, 3), **options),
    "mx_quant": lambda x, **options: lowcast.mx_quant(x, "float4_e2m1fn", **options),
    "ifmr": lambda x, **options: lowcast.ifmr(x, **options),
    "pool": lambda x, **options: lowcast.adaptive_avg_pool2d(x, (2, 3), **options),
    "pool codes": lambda x, **options: lowcast.adaptive_avg_pool2d(_quantized(x), 2, **options),
    "pool bare codes": lambda x, **options: lowcast.quantized_adaptive_avg_pool2d(
        lowcast.cast(x, "int8"), 2, -1, **options
    ),
    "pool backward": lambda x, **options: lowcast.adaptive_avg_pool2d_backward(
        x, (7, 3), **options
    ),
    "matmul_epilogue": lambda x, **options: lowcast.matmul_epilogue(
        lowcast.cast(x, "int32"), 0.3, dtype="bfloat16", **options
    ),
}
WITH_OUT = ON_GPU_WITH_OUT | {
    "linear": lambda x, **options: lowcast.linear(x, _packed_for(x), **options),
    "grouped_linear": _grouped_linear,
    "rms_norm": lambda x, **options: lowcast.rms_norm(x, return_rstd=True, **options),
    "rms_norm_quant": lambda x, **options: lowcast.rms_norm_quant(x, **options),
    "swiglu": lambda x, **options: lowcast.swiglu(x, **options),
    "swiglu_quant": lambda x, **options: lowcast.swiglu_quant(
        x, mode="static", scale=40, **options
    ),
    "nvfp4_quant": lambda x, **options: lowcast.nvfp4_quant(x, **options),
    "zero points": lambda x, **options: lowcast.block_quant(
        x, "int4", (2, 3), symmetric=False, **options
    ),
}
# These make another call first, which gets no options.
TWO_STEPS = (
    "decode",
    "dequantize",
    "matmul_epilogue",
    "pool bare codes",
    "pool codes",
    "scale_decode",
    "squared_error",
)
ON_GPU = ON_GPU_WITH_OUT | {"squared_error": lambda x: lowcast.squared_error(x, _quantized(x))}
ALL = ON_GPU | WITH_OUT
