"""block_quant and mx_quant, against their formulas in NumPy and against torchao."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.quantization.quant_primitives import _choose_scale_float8, _quantize_affine_float8

import format_oracles
import lowcast
from support import DYNAMIC_FORMATS, FLOAT_TYPES, assert_same_bits, every_value, normal, to_torch

MX_EXPONENTS = {"float8_e4m3fn": 8, "float8_e5m2": 15, "float4_e2m1fn": 2, "float4_e1m2fn": 0}


def block_amax(x, block):
    amax = np.abs(x.astype(np.float32))
    for axis, extent in enumerate(block):
        amax = np.maximum.reduceat(amax, np.arange(0, x.shape[axis], extent), axis)
    return amax


def spread(scales, block, shape):
    return scales[np.ix_(*(np.arange(n) // extent for n, extent in zip(shape, block, strict=True)))]


def wide_ranging(shape, dtype):
    """Rows of very different sizes, one of them zero."""
    x = normal(shape) * np.exp2(np.arange(shape[-2], dtype=np.float32) % 21 - 12)[:, None]
    x[..., 1, :] = 0
    return x.astype(dtype)


def raw(tensor):
    return tensor.contiguous().view(torch.uint8).numpy()


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("format", DYNAMIC_FORMATS)
@pytest.mark.parametrize(
    ("block", "scale_dtype"), [((1, 128), "float32"), ((16, 32), "bfloat16"), ((1, 7), "float16")]
)
def test_block_quant_follows_its_formula(target, dtype, format, block, scale_dtype):
    x = wide_ranging((2, 37, 300), dtype)
    block = (1, *block)
    scale = block_amax(x, block) / np.float32(format_oracles.LIMITS[format][1])
    least = np.float32(ml_dtypes.finfo(scale_dtype).smallest_subnormal)
    scale = np.where(scale > 0, np.maximum(scale.astype(scale_dtype).astype(np.float32), least), 0)
    each = spread(scale, block, x.shape)
    with np.errstate(all="ignore"):
        codes = format_oracles.sat(np.where(each == 0, 0, x.astype(np.float32) / each), format)

    q = lowcast.block_quant(x, format, block[1:], scale_dtype=scale_dtype)
    assert_same_bits(q, (codes, scale))
    assert (q.block, q.qscheme, q.axis) == (block, "per_block_affine", None)
    assert_same_bits(q.dequantize(), format_oracles.decode(codes, format) * each)


def test_a_tiny_float16_row_gets_the_least_float16_scale(target):
    x = np.float16([np.linspace(-1e-5, 1e-5, 128), np.zeros(128)])
    q = lowcast.block_quant(x, "float8_e4m3fn", scale_dtype="float16")
    assert q.scale.ravel().tolist() == [2.0**-24, 0]
    np.testing.assert_allclose(q.dequantize(), x, rtol=2.0**-4)


@pytest.mark.parametrize("format", DYNAMIC_FORMATS)
@pytest.mark.parametrize("scale_dtype", ["float32", "bfloat16"])
def test_block_quant_keeps_the_greatest_floats_finite(target, format, scale_dtype):
    x = np.float32([[1, -1]]) * np.finfo(np.float32).max
    q = lowcast.block_quant(x, format, scale_dtype=scale_dtype)
    np.testing.assert_allclose(q.dequantize(), x, rtol=0.01)


def test_a_partial_block_has_a_scale_of_its_own():
    x = np.ones((576, 128), np.float32)
    x[128:] = 2
    x[512:] = 4
    q = lowcast.block_quant(x, "float8_e4m3fn", (128, 128))
    assert_same_bits(q.scale, np.float32([[1], [2], [2], [2], [4]]) / np.float32(448))
    np.testing.assert_allclose(q.dequantize(), x, rtol=1e-6)


@pytest.mark.parametrize("block", [(1, 128), (128, 128)])
def test_block_quant_matches_torchao(target, block):
    x = normal((256, 384), "bfloat16")
    tensor = to_torch(x).float()
    scale = _choose_scale_float8(tensor, block, torch.float8_e4m3fn)
    q = lowcast.block_quant(x, "float8_e4m3fn", block)
    assert_same_bits(q.scale, scale.numpy())
    assert_same_bits(q.codes.view(np.uint8), raw(_quantize_affine_float8(tensor, scale)))


def mx_scale_codes(amax, format, rule):
    if rule == "ceil":
        bits = (amax * np.float32(1 / format_oracles.LIMITS[format][1])).view(np.uint32)
        is_power_of_two = np.isin(np.frexp(bits.view(np.float32))[0], (0, 0.5))
        code = (bits >> 23) + ~is_power_of_two
    else:
        bits = amax.view(np.uint32).astype(np.int64)
        rounds_up = (rule == "even") & (bits & 0x7FFFFF >= 0x600000)
        code = np.maximum((bits >> 23) + rounds_up - MX_EXPONENTS[format], 0)
    code = np.minimum(code, 254).astype(np.int32)
    top = format_oracles.sat(np.stack([amax * np.ldexp(np.float32(1), 127 - code)] * 2, -1), format)
    overflows = np.isinf(np.ldexp(format_oracles.decode(top, format)[..., 0], code - 127))
    code = np.where(overflows, 254 - MX_EXPONENTS[format], code)
    return np.where(np.isfinite(amax), code, 255).astype(np.uint8)


def check_mx(x, format, axis, size, rule):
    block = [size if other == axis % x.ndim else 1 for other in range(x.ndim)]
    with np.errstate(all="ignore"):
        scale = mx_scale_codes(block_amax(x, block), format, rule)
        each = spread(scale, block, x.shape).astype(np.int32)
        scaled = x.astype(np.float32) * np.ldexp(np.float32(1), 127 - each)
    codes = format_oracles.sat(np.where(each == 255, 0, scaled), format)
    q = lowcast.mx_quant(x, format, axis=axis, block_size=size, scale_rule=rule)
    assert_same_bits(q, (codes, scale.view(ml_dtypes.float8_e8m0fnu)))
    assert q.block == tuple(block)


@pytest.mark.parametrize("format", MX_EXPONENTS)
@pytest.mark.parametrize("rule", ["floor", "ceil", "even"])
def test_mx_quant_follows_its_formula(target, format, rule):
    for dtype in ("float16", "bfloat16"):
        check_mx(every_value(dtype), format, 0, 2, rule)
    for axis in (0, 1, -1):
        check_mx(wide_ranging((3, 70, 100), "float32"), format, axis, 32, rule)


@pytest.mark.parametrize(
    ("format", "element"),
    [
        ("float8_e4m3fn", torch.float8_e4m3fn),
        ("float8_e5m2", torch.float8_e5m2),
        ("float4_e2m1fn", torch.float4_e2m1fn_x2),
    ],
)
@pytest.mark.parametrize(("rule", "mode"), [("floor", "FLOOR"), ("ceil", "RCEIL")])
def test_mx_quant_matches_torchao(target, format, element, rule, mode):
    x = normal((64, 256), "bfloat16")
    scale, codes = to_mx(to_torch(x), element, 32, ScaleCalculationMode[mode])
    q = lowcast.mx_quant(x, format, scale_rule=rule)
    assert_same_bits((q.codes.view(np.uint8), q.scale.view(np.uint8)), (raw(codes), raw(scale)))
    assert_same_bits(q.dequantize(), to_dtype(codes, scale, element, 32, torch.float32).numpy())


def test_mx_blocks_of_zeros_and_with_a_nan_or_an_inf(target):
    x = np.float32([[0, 0], [1, np.nan], [-np.inf, 1], [2.0**-127, 0]])
    q = lowcast.mx_quant(x, "float8_e4m3fn")
    assert q.scale.view(np.uint8).ravel().tolist() == [0, 255, 255, 0]
    assert not q.codes[:3].view(np.uint8).any()
    np.testing.assert_array_equal(q.dequantize(), [[0, 0], [np.nan] * 2, [np.nan] * 2, x[3]])


@pytest.mark.parametrize("format", MX_EXPONENTS)
@pytest.mark.parametrize("rule", ["floor", "ceil", "even"])
def test_mx_quant_keeps_the_greatest_floats_finite(target, format, rule):
    top_binade = np.linspace(2.0**127, np.finfo(np.float32).max, 1025).astype(np.float32)
    x = np.append(top_binade, np.float32(3.4e38))[:, None] * np.float32([1, -1])
    for rounding in lowcast.format_info(format).roundings:
        q = lowcast.mx_quant(x, format, scale_rule=rule, rounding=rounding)
        np.testing.assert_allclose(q.dequantize(), x, rtol=0.5 if rounding == "floor" else 0.25)


def test_mx_rounding_applies_to_the_elements():
    codes = {
        rounding: lowcast.mx_quant([4, 2.5, -0.1, 0], "float4_e2m1fn", rounding=rounding)
        for rounding in ("rint", "round", "floor")
    }
    assert codes["rint"].dequantize().tolist() == [4, 2, 0, 0]
    assert codes["round"].dequantize().tolist() == [4, 3, 0, 0]
    assert codes["floor"].dequantize().tolist() == [4, 2, -0.5, 0]


def test_mx_results_save_and_load(tmp_path):
    q = lowcast.mx_quant(normal((70, 6)), "float4_e2m1fn", axis=0)
    q.save(tmp_path / "q.safetensors")
    loaded = lowcast.QuantizedTensor.load(tmp_path / "q.safetensors")
    assert_same_bits(loaded, q)
    assert loaded.block == (32, 1)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: lowcast.block_quant(x[0], "int8"), r"block_quant: x must have rank 2.*\[4\]"),
        (lambda x: lowcast.block_quant(x, "int8", (1, 2, 3)), r"block_quant: block.*\(1, 2, 3\)"),
        (lambda x: lowcast.block_quant(x, "int8", (0, 2)), r"block_quant: block.*\[0, 2\]"),
        (lambda x: lowcast.block_quant(x, "int8", scale_dtype="int8"), "scale_dtype.*int8"),
        (lambda x: lowcast.mx_quant(x, "int8"), "mx_quant: format.*not int8"),
        (lambda x: lowcast.mx_quant(x, "float8_e5m2", scale_rule="up"), "scale_rule.*'up'"),
        (lambda x: lowcast.mx_quant(x, "float8_e5m2", axis=2), "mx_quant: axis 2"),
        (lambda x: lowcast.mx_quant(x[:, :3], "float4_e2m1fn"), "mx_quant: .*must be even"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(normal((2, 4)))
