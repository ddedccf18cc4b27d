"""block_quant's zero points against compressed-tensors, and its search."""

import ml_dtypes
import numpy as np
import pytest
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams

import lowcast
from support import normal, to_torch

# Some rows lie wholly on one side of zero.
W = normal((64, 512)) + np.linspace(-6, 6, 64, dtype=np.float32)[:, None]


def block_errors(q, x):
    return np.square(q.dequantize().astype(np.float64) - x).reshape(-1, q.block[-1]).sum(axis=1)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group", [16, 128, 512])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_it_gives_the_scales_zero_points_and_codes_of_compressed_tensors(bits, group, dtype):
    args = QuantizationArgs(num_bits=bits, symmetric=False, strategy="group", group_size=group)
    w = to_torch(W.astype(dtype)).float()
    blocks = w.unflatten(1, (-1, group))
    scale, zero_point = calculate_qparams(blocks.amin(-1), blocks.amax(-1), args)
    codes = quantize(w, scale, zero_point, args)

    q = lowcast.block_quant(W.astype(dtype), f"int{bits}", group, symmetric=False)
    assert q.zero_point.dtype == np.int32
    np.testing.assert_array_equal(q.scale, scale)
    np.testing.assert_array_equal(q.zero_point, zero_point)
    np.testing.assert_array_equal(lowcast.decode(q.codes, q.format), codes)
    np.testing.assert_array_equal(q.dequantize(), dequantize(codes, scale, zero_point, args))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_codes_and_zero_points_come_from_the_rounded_scale(dtype):
    q = lowcast.block_quant(W, "int4", 32, scale_dtype=dtype, symmetric=False)
    assert np.array_equal(q.scale, q.scale.astype(dtype).astype(np.float32))
    lows = np.minimum(W.reshape(64, -1, 32).min(axis=2), 0)
    assert np.array_equal(q.zero_point, np.rint(-8 - lows / q.scale).clip(-8, 7))
    assert (np.abs(q.dequantize() - W) < 0.6 * q.scale.repeat(32, axis=1)).all()


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_search_never_loses_and_gains_on_int4(symmetric):
    x = normal((64, 512))
    plain, searched = (
        block_errors(lowcast.block_quant(x, "int4", symmetric=symmetric, search=search), x)
        for search in (False, True)
    )
    assert (searched <= plain * 1.00001).all()
    assert searched.sum() < 0.95 * plain.sum()


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("scale_dtype", ["float32", "bfloat16"])
def test_extreme_blocks_stay_finite_and_keep_their_signs(search, scale_dtype):
    x = np.float32([[0, 0], [-3e38, 3e38], [3.4e38, 3.4e38], [-1e-37, 1e-37]])
    q = lowcast.block_quant(x, "int4", scale_dtype=scale_dtype, symmetric=False, search=search)
    assert np.isfinite(q.dequantize()).all()
    assert np.array_equal(np.sign(q.dequantize()), np.sign(x))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_shows_in_its_scale(bad):
    q = lowcast.block_quant(np.float32([[1, bad, -2, 3]]), "int8", 2, symmetric=False)
    assert np.isfinite(q.scale).tolist() == [[False, True]]


def test_out_needs_zero_points_of_the_right_type():
    out = lowcast.block_quant(-W, "int8", symmetric=False)
    assert (
        np.abs(lowcast.block_quant(W, "int8", symmetric=False, out=out).dequantize() - W).max()
        < 0.1
    )
    with pytest.raises(ValueError, match="out has no zero_point"):
        lowcast.block_quant(W, "int8", symmetric=False, out=lowcast.block_quant(W, "int8"))
    with pytest.raises(ValueError, match="out has a zero_point"):
        lowcast.block_quant(W, "int8", out=out)


@pytest.mark.parametrize("option", [{"symmetric": False}, {"search": True}])
def test_a_float_format_is_refused(option):
    with pytest.raises(ValueError, match="int8 or int4, not float8_e4m3fn"):
        lowcast.block_quant(W, "float8_e4m3fn", **option)
