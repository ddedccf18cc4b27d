"""MX quantization and its inverse. The device keeps the scales of two blocks side by side."""

import torch
from torch import Tensor

import lowcast.torch as ops
from lowcast._ascend.dtype_numbers import TORCH_NPU_CODES, name_of

from . import dtypes, rules
from .dtypes import FLOAT4, FLOAT8
from .registry import operator

_STANDARD_BLOCK_SIZE = 32


@operator(
    '(Tensor input, *, int axis=-1, str round_mode="rint", int dst_type=296, int block_size=32, '
    "int? scale_alg=0, float dst_type_max=0.0, float max_low_bound=0.0) -> (Tensor, Tensor)"
)
def npu_dynamic_mx_quant(
    input: Tensor,
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: int = 296,
    block_size: int = 32,
    scale_alg: int | None = 0,
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
) -> tuple[Tensor, Tensor]:
    rules.rank("input", input, 1, 7)
    format = dtypes.format_of("dst_type", dst_type, FLOAT8 | FLOAT4)
    roundings = ["rint"] if format in FLOAT8 else ["rint", "round", "floor"]
    rules.one_of("round_mode", round_mode, roundings, f"for {format}")
    if block_size not in range(32, 1025, 32):
        raise ValueError(f"block_size must be a multiple of 32 from 32 to 1024, not {block_size}")
    algorithms = [0, 1, 2] if format == "float4_e2m1fn" else [0, 1]
    scale_alg = rules.one_of("scale_alg", scale_alg or 0, algorithms, f"for {format}")
    if scale_alg != 1:
        rules.one_of("max_low_bound", max_low_bound, [0], "unless scale_alg is 1")
    if scale_alg != 2:
        rules.one_of("dst_type_max", dst_type_max, [0], "unless scale_alg is 2")

    codes, scale = ops.mx_quant(
        input,
        format,
        axis=axis,
        block_size=block_size,
        scale_rule="floor" if scale_alg == 0 else "ceil",
        rounding=round_mode,
        dst_type_max=dst_type_max,
        min_amax=max_low_bound,
        bfloat16_amax=scale_alg == 2 and dst_type_max in (0, 6, 7),
    )
    return codes, in_pairs(scale.view(torch.uint8), axis % input.dim())


def in_pairs(scale: Tensor, axis: int) -> Tensor:
    """Puts block b at b // 2 of ``axis`` and b % 2 of a new last axis. The pad is 0."""
    blocks = scale.shape[axis]
    pairs = (blocks + 1) // 2
    padded = torch.constant_pad_nd(scale.movedim(axis, -1), (0, 2 * pairs - blocks))
    return padded.unflatten(-1, (pairs, 2)).movedim(-2, axis)


@operator(
    "(Tensor x, Tensor mxscale, *, int? axis=-1, int? dst_type=15, int? src_type=292) -> Tensor"
)
def npu_anti_mx_quant(
    x: Tensor,
    mxscale: Tensor,
    *,
    axis: int | None = -1,
    dst_type: int | None = 15,
    src_type: int | None = 292,
) -> Tensor:
    rules.rank("x", x, 1, 7)
    if axis not in (None, -1, x.dim() - 1):
        rules.one_of("axis", axis, range(-x.dim(), x.dim()))
        rules.lacking(f"any axis but the last, such as axis={axis}")
    dtype = torch.bfloat16
    if dst_type is not None:
        dtype = dtypes.torch_dtype("dst_type", dst_type, ["float32", "float16", "bfloat16"])
    if src_type is None:  # Not the schema's default: the real package has two.
        src_type = TORCH_NPU_CODES["float4_e2m1fn_x2"]
    format = dtypes.format_of("src_type", src_type, FLOAT8 | FLOAT4)
    # FP8 is not read from plain bytes, or packed FP4 would pass for the default src_type.
    storage = [format] if format in FLOAT8 else ["uint8", name_of(src_type)]
    rules.dtype("x", x, storage, f"for src_type {name_of(src_type)}")
    rules.dtype("mxscale", mxscale, ["uint8", "float8_e8m0fnu"])

    width = x.shape[-1] if format in FLOAT8 else 2 * x.shape[-1]
    blocks = (width + _STANDARD_BLOCK_SIZE - 1) // _STANDARD_BLOCK_SIZE
    expected = [*x.shape[:-1], (blocks + 1) // 2, 2]
    if list(mxscale.shape) != expected:
        raise ValueError(
            f"mxscale must have shape {expected} for {format} codes of shape {list(x.shape)}, "
            f"not {list(mxscale.shape)}"
        )
    codes = x if format in FLOAT8 else x.view(torch.uint8)
    scale = mxscale.view(torch.uint8).flatten(-2)[..., :blocks].view(torch.float8_e8m0fnu)
    return ops.dequantize(codes, format, scale, block=(_STANDARD_BLOCK_SIZE,), dtype=dtype)
