"""npu_dynamic_mx_quant and its inverse, against NumPy and torchao."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch_npu

import format_oracles
from npu_arrays import call, integers
from support import FLOAT_TYPES, assert_same_bits, normal, to_torch

F = np.float32
CODES = {"float8_e5m2": 291, "float8_e4m3fn": 292, "float4_e2m1fn": 296, "float4_e1m2fn": 297}


def wide_ranging(shape, dtype):
    return (normal(shape) * np.exp2(integers((*shape[:-1], 1), F, low=-12, high=12))).astype(dtype)


def mx_quant(x, format, axis=-1, size=32, ceil_at=None, amax_of=lambda amax: amax):
    """Returns the codes, and the scale codes with one for each block. x is finite."""
    x = x.astype(F)
    amax = amax_of(np.maximum.reduceat(abs(x), np.arange(0, x.shape[axis], size), axis))
    if ceil_at:
        fraction, exponent = np.frexp(amax * (1 / F(ceil_at)))
        exponent -= fraction == 0.5
    else:
        exponent = np.frexp(amax)[1] - np.frexp(format_oracles.LIMITS[format][1])[1]
    exponent = np.where(amax == 0, -127, np.maximum(exponent, -127))
    each = exponent.take(np.arange(x.shape[axis]) // size, axis)
    return format_oracles.sat(np.ldexp(x, -each), format), (exponent + 127).astype(np.uint8)


def paired(scale, axis=-1):
    shape = list(scale.shape)
    shape[axis] = -(-shape[axis] // 2)
    result = np.zeros((*shape, 2), np.uint8)
    for index in np.ndindex(scale.shape):
        place = list(index)
        place[axis], half = divmod(index[axis], 2)
        result[(*place, half)] = scale[index]
    return result


@pytest.mark.parametrize("format", CODES)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("axis", "size"), [(-1, 32), (2, 64), (1, 32), (-3, 96)])
def test_floor_rule(format, dtype, axis, size):
    x = wide_ranging((3, 70, 160), dtype)
    x[0, 0] = 0
    result = call("npu_dynamic_mx_quant", x, axis=axis, dst_type=CODES[format], block_size=size)
    codes, scale = mx_quant(x, format, axis, size)
    assert_same_bits(result, (codes, paired(scale, axis)))


def test_the_default_is_e2m1_and_an_odd_block_count_is_padded_with_0():
    codes, scale = call("npu_dynamic_mx_quant", np.full((1, 2), 4, "float16"), scale_alg=None)
    assert (codes.tolist(), scale.tolist()) == ([[0x66]], [[[127, 0]]])
    _, scale = call("npu_dynamic_mx_quant", np.ones((70, 5), "float16"), axis=0, dst_type=292)
    assert scale.tolist() == [[[119, 119]] * 5, [[119, 0]] * 5]


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("bound", [0.0, 0.75])
def test_scale_alg_1_is_the_ceil_rule_above_a_bound(format, bound):
    x = wide_ranging((64, 96), "bfloat16")
    options = {"dst_type": CODES[format], "scale_alg": 1, "max_low_bound": bound}
    limit = format_oracles.LIMITS[format][1]
    codes, scale = mx_quant(x, format, ceil_at=limit, amax_of=lambda a: np.maximum(a, F(bound)))
    assert_same_bits(call("npu_dynamic_mx_quant", x, **options), (codes, paired(scale)))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("dst_type_max", [0.0, 6.0, 7.0, 7.25, 12.0])
def test_scale_alg_2(dtype, dst_type_max):
    limit = dst_type_max or 6
    x = wide_ranging((64, 64), F)
    # Just above the limit: by less than half of bfloat16's step there, and by more.
    x[:2] = F([[limit + 2**-7], [limit + 3 * 2**-7]])
    x = x.astype(dtype)

    def as_the_device_sees(amax):
        if limit not in (6, 7):
            return amax
        if dtype == "float16":
            return amax.astype(ml_dtypes.bfloat16).astype(F)
        return (amax.view(np.uint32) & 0xFFFF0000).view(F)

    codes, scale = mx_quant(x, "float4_e2m1fn", ceil_at=limit, amax_of=as_the_device_sees)
    result = call("npu_dynamic_mx_quant", x, scale_alg=2, dst_type_max=dst_type_max)
    assert_same_bits(result, (codes, paired(scale)))


@pytest.mark.parametrize(
    ("round_mode", "expected"),
    [("rint", [6, 2, -2, 0]), ("round", [6, 3, -3, 0.5]), ("floor", [6, 2, -3, 0])],
)
def test_fp4_round_modes(round_mode, expected):
    codes, _ = call("npu_dynamic_mx_quant", np.float16([6, 2.5, -2.5, 0.25]), round_mode=round_mode)
    assert format_oracles.decode(codes, "float4_e2m1fn").tolist() == expected


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_block_that_is_not_finite_comes_back_as_nan(bad):
    x = np.ones(64, "float16")
    x[3] = bad
    codes, scale = call("npu_dynamic_mx_quant", x, dst_type=292)
    assert scale.tolist() == [[255, 119]]
    values = call("npu_anti_mx_quant", codes, scale).astype(F)
    np.testing.assert_array_equal(values, [np.nan] * 32 + [1] * 32)


@pytest.mark.parametrize(
    ("name", "scale_alg", "rule"),
    [
        ("float8_e4m3fn", 0, "FLOOR"),
        ("float8_e5m2", 0, "FLOOR"),
        ("float4_e2m1fn_x2", 0, "FLOOR"),
        ("float8_e4m3fn", 1, "RCEIL"),
    ],
)
def test_both_ways_match_torchao(name, scale_alg, rule):
    from torchao.prototype.mx_formats import mx_tensor

    x, dtype = to_torch(wide_ranging((64, 256), "bfloat16")), getattr(torch, name)
    scale, codes = mx_tensor.to_mx(x, dtype, 32, mx_tensor.ScaleCalculationMode[rule])
    y, mxscale = torch_npu.npu_dynamic_mx_quant(x.npu(), dst_type=dtype, scale_alg=scale_alg)
    assert torch.equal(mxscale.cpu().flatten(1), scale.view(torch.uint8))
    assert torch.equal(y.cpu().view(torch.uint8), codes.view(torch.uint8))

    values = torch_npu.npu_anti_mx_quant(y, mxscale, src_type=dtype)
    assert torch.equal(values.cpu(), mx_tensor.to_dtype(codes, scale, dtype, 32, torch.bfloat16))


@pytest.mark.parametrize("format", CODES)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("scale_dtype", ["uint8", "float8_e8m0fnu"])
@np.errstate(all="ignore")
def test_anti_mx_quant(format, dtype, scale_dtype):
    codes = integers((2, 3, 70)).view(format if format.startswith("float8") else "uint8")
    values = format_oracles.decode(codes, format)
    width = values.shape[-1]
    scale = integers((2, 3, -(-width // 32)), "uint8", low=110, high=135)
    result = call(
        "npu_anti_mx_quant",
        codes,
        paired(scale).view(scale_dtype),
        axis=2,
        dst_type=getattr(torch, dtype),
        src_type=CODES[format],
    )
    each = np.repeat(scale.view("float8_e8m0fnu").astype(F), 32, -1)[..., :width]
    assert result.dtype == dtype
    np.testing.assert_array_equal(result.astype(F), (values * each).astype(dtype).astype(F))


def test_the_least_and_the_greatest_scale_code():
    ones, scale = np.ones((2, 1), "float8_e4m3fn"), np.uint8([[[0, 0]], [[255, 0]]])
    values = call("npu_anti_mx_quant", ones, scale, dst_type=torch.float32)
    np.testing.assert_array_equal(values, [[2.0**-127], [np.nan]])


def test_an_explicit_none_means_e2m1_and_bfloat16():
    options = {"axis": None, "dst_type": None, "src_type": None}
    values = call("npu_anti_mx_quant", np.uint8([0xF1]), np.uint8([[128, 0]]), **options)
    assert_same_bits(values, np.array([1, -12], "bfloat16"))
