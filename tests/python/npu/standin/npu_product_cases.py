"""Arguments for each mode of the products, beside their results in float64."""

from dataclasses import dataclass

import numpy as np
import torch
import torch_npu
from torch.utils._pytree import tree_map_only

import format_oracles
from npu_arrays import integers, to_npu, to_numpy
from support import normal, uniform

E, K, N = 3, 512, 256
E4M3, E5M2, FP4 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"
E8M0 = torch_npu.float8_e8m0fnu
DTYPE_CODES = {FP4: torch_npu.float4_e2m1fn_x2, "hifloat8": torch_npu.hifloat8}


@dataclass
class Case:
    """The weight and its parameters have a first axis of E. Names are npu_grouped_matmul's."""

    x: torch.Tensor
    weight: torch.Tensor
    options: dict
    expected: np.ndarray
    """[E, m, n]: every expert's result for every row."""


def wide(values):
    return values.astype(np.float64)


def matrix(format, shape, seed, transposed=False, words=False):
    """Random codes as the device takes them, and their values."""
    if transposed:
        codes, values = matrix(format, (*shape[:-2], shape[-1], shape[-2]), seed, words=words)
        return codes.mT, values.swapaxes(-1, -2)
    spread = 40 if format == "int8" else 3
    codes = format_oracles.cast(normal(shape, seed=seed) * spread, format)
    values = wide(format_oracles.decode(codes, format))
    if format == "int4" or words:
        codes = np.ascontiguousarray(codes).view("<i4" if format == "int4" else "<f4")
    return to_npu(codes), values


def operands(m, formats, k=K, transposed=False):
    x, x_values = matrix(formats[0], (m, k), 1)
    weight, weight_values = matrix(formats[1], (E, k, N), 2, transposed)
    codes = zip(("x_dtype", "weight_dtype"), map(DTYPE_CODES.get, formats), strict=True)
    return x, weight, x_values, weight_values, {name: code for name, code in codes if code}


def spread(scale, size, extent, axis):
    return np.repeat(wide(scale), size, axis).take(range(extent), axis)


def as_words(scale):
    return to_npu(scale.view(np.uint32).astype(np.int64))


def per_channel(m, formats, transposed=False):
    x, weight, a, b, options = operands(m, formats, transposed=transposed)
    unit = 1 / (np.sqrt(K) * (1600 if formats[0] == "int8" else 9))
    scale, tokens, bias = uniform(unit, 2 * unit, (E, N)), uniform(1, 2, m), normal((E, N))
    options |= {"scale": to_npu(scale), "per_token_scale": to_npu(tokens), "bias": to_npu(bias)}
    return Case(x, weight, options, a @ b * scale[:, None] * tokens[:, None] + bias[:, None])


def microscaled(m, formats, transposed=False, k=K - 40):
    """k leaves a short last block, and a padding byte, which is NaN here."""
    x, weight, a, b, options = operands(m, formats, k, transposed)
    left = integers((m, 16), "uint8", 3, 122, 126)
    right = integers((E, N, 16), "uint8", 4, 122, 126)
    left[:, -1] = right[..., -1] = 255
    a = a * spread(2 ** (wide(left) - 127), 32, k, -1)
    b = b * spread(2 ** (wide(right) - 127), 32, k, -1).swapaxes(1, 2)
    scale = to_npu(right.reshape(E, N, 8, 2)).transpose(1, 2)
    bias = normal((E, N))
    options |= {"per_token_scale": to_npu(left.reshape(m, 8, 2)), "per_token_scale_dtype": E8M0}
    if formats == (E4M3, FP4):
        bias = bias.astype("bfloat16")
        options |= {"antiquant_scale": scale}
    else:
        options |= {"scale": scale if transposed else scale.contiguous(), "scale_dtype": E8M0}
    return Case(x, weight, options | {"bias": to_npu(bias)}, a @ b + wide(bias)[:, None])


def blocks(m, formats, k=K - 40, block_rows=1):
    x, weight, a, b, options = operands(m, formats, k)
    left = uniform(1, 2, (-(-m // block_rows), 4), seed=3)
    right = uniform(1e-3, 2e-3, (E, 4, N // 128), seed=4)
    a = a * spread(spread(left, block_rows, m, 0), 128, k, 1)
    b = b * spread(spread(right, 128, k, 1), 128, N, 2)
    options |= {"scale": to_npu(right), "per_token_scale": to_npu(left)}
    return Case(x, weight, options, a @ b)


def int4_groups(m, formats=("int4", "int4"), groups=2):
    """For int8 by int4, the result is the plain product, though the call is given a correction."""
    x, weight, a, b, options = operands(m, formats)
    scale, tokens = uniform(1e-3, 2e-3, (E, groups, N)), uniform(0.5, 1, m)
    b = b * spread(scale, K // groups, K, 1)
    options |= {"scale": as_words(scale), "per_token_scale": to_npu(tokens)}
    if formats[0] == "int8":
        options["bias"] = to_npu((8 * b.sum(1)).astype(np.float32))
    return Case(x, weight, options, a @ b * tokens[:, None])


def weight_only(m, format, dtype="bfloat16", group=K, transposed=False, e8m0=False):
    x = normal((m, K), dtype)
    weight, b = matrix(format, (E, K, N), 2, transposed, words=format == FP4)
    shape = (E, -(-K // group), N)
    bias = normal((E, N), dtype, seed=5)
    options = {"weight_dtype": torch_npu.hifloat8} if format == "hifloat8" else {}
    if e8m0:
        scale = integers(shape, "uint8", 3, 120, 124)
        factor = 2 ** (wide(scale) - 127)
    else:
        scale = factor = uniform(0.01, 0.02, shape).astype(dtype)
    if format in ("int8", "int4"):
        offset = uniform(-3, 3, shape, seed=4).astype(dtype)
        b = wide((b + spread(offset, group, K, 1)).astype(dtype))
        options["antiquant_offset"] = to_npu(offset[:, 0] if group == K else offset)
    b = wide((b * spread(factor, group, K, 1)).astype(dtype))
    options["antiquant_scale"] = to_npu(scale[:, 0] if group == K else scale)
    options["bias"] = to_npu(bias)
    return Case(to_npu(x), weight, options, wide(x) @ b + wide(bias)[:, None])


def unquantized(m, dtype):
    x, weight, bias = normal((m, K), dtype), normal((E, K, N), dtype, seed=1), normal((E, N))
    expected = wide(x) @ wide(weight) + bias[:, None]
    return Case(to_npu(x), to_npu(weight), {"bias": to_npu(bias)}, expected)


PAIRS = {
    "int8": lambda m: per_channel(m, ("int8", "int8")),
    "int4": lambda m: per_channel(m, ("int4", "int4")),
    "int4, transposed": lambda m: per_channel(m, ("int4", "int4"), transposed=True),
    "fp8": lambda m: per_channel(m, (E4M3, E5M2)),
    "mxfp8": lambda m: microscaled(m, (E5M2, E4M3)),
    "mxfp8, transposed": lambda m: microscaled(m, (E4M3, E4M3), transposed=True),
    "mxfp4": lambda m: microscaled(m, (FP4, FP4)),
    "mxfp4, transposed": lambda m: microscaled(m, (FP4, FP4), transposed=True),
    "mixed mx": lambda m: microscaled(m, (E4M3, FP4), transposed=True),
    "fp8 blocks": lambda m: blocks(m, (E4M3, E4M3)),
    "int8 blocks": lambda m: blocks(m, ("int8", "int8")),
    "int4 groups": int4_groups,
    "a8w4": lambda m: int4_groups(m, ("int8", "int4")),
}
WEIGHTS_ONLY = {
    "w8a16": lambda m: weight_only(m, "int8"),
    "w8a16, float16": lambda m: weight_only(m, "int8", "float16", transposed=True),
    "w4a16": lambda m: weight_only(m, "int4", group=128),
    "w4a16, transposed": lambda m: weight_only(m, "int4", "float16", 64, transposed=True),
    "fp8 weights": lambda m: weight_only(m, E4M3),
    "hifloat8 weights": lambda m: weight_only(m, "hifloat8"),
    "mxfp4 weights": lambda m: weight_only(m, FP4, group=32, e8m0=True),
}


def assert_close(result, expected, float16_sums=False):
    """To one rounding of the result, and a little of the largest value for the sums' roundings."""
    relative = torch.finfo(result.dtype).eps / 2
    absolute = (3e-3 if float16_sums else 1e-5) * np.abs(expected).max(initial=0)
    assert result.shape == expected.shape
    np.testing.assert_allclose(wide(to_numpy(result)), expected, rtol=relative, atol=absolute)


def with_gaps(arguments):
    """Each tensor with its strides doubled, but for the transposed views that strides identify."""

    def spaced(tensor):
        if tensor.dim() > 1 and tensor.stride(-2) == 1:
            return tensor
        strides = [2 * stride for stride in tensor.stride()]
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)

    return tree_map_only(torch.Tensor, spaced, arguments)


def assert_fake_agrees(call, arguments, results):
    def layouts(tensors):
        return tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype, t.device), tensors)

    mode = torch._subclasses.FakeTensorMode()
    fakes = tree_map_only(torch.Tensor, mode.from_tensor, arguments)
    with mode:
        assert layouts(call(**fakes)) == layouts(results)


def run(call, arguments):
    """The results for the arguments and for strided copies. A trace must foresee them."""
    results = call(**arguments)
    assert_fake_agrees(call, arguments, results)
    return results, call(**with_gaps(arguments))
