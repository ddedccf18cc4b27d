"""quantize, dequantize and squared_error, against ONNX and NumPy."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper
from onnx.reference import ReferenceEvaluator

import format_oracles
import lowcast
import operator_oracles as oracle
from support import (
    ENCODABLE_FORMATS,
    FLOAT_TYPES,
    assert_same_bits,
    channels_last,
    every_value,
    normal,
    uniform,
)

pytestmark = pytest.mark.usefixtures("target")

ONNX_FORMATS = ["int8", "uint8", "int4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
SHAPE = (5, 7, 70)
# Our arguments, ONNX's attributes, and the shape of the scales.
GRANULARITIES = {
    "tensor": ({}, {}, ()),
    "axis 0": ({"axis": 0}, {"axis": 0}, (5,)),
    "axis 1": ({"axis": 1}, {"axis": 1}, (7,)),
    "axis -1": ({"axis": -1}, {"axis": 2}, (70,)),
    "blocks in rows": ({"block": 32}, {"axis": 2, "block_size": 32}, (5, 7, 3)),
    "blocks across rows": ({"block": (3, 1)}, {"axis": 1, "block_size": 3}, (5, 3, 70)),
}


def run_onnx(operator, attributes, x, scale, zero_point):
    inputs = {"x": x, "scale": scale, "zero_point": zero_point}
    node = helper.make_node(operator, list(inputs), ["y"], **attributes)
    values = [helper.make_empty_tensor_value_info(name) for name in (*inputs, "y")]
    graph = helper.make_graph([node], operator, values[:-1], values[-1:])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)])
    return ReferenceEvaluator(model).run(None, inputs)[0]


def zero_points(format, shape):
    if format in format_oracles.FLOAT_TYPES:
        return np.zeros(shape, np.int32)
    least, greatest = format_oracles.LIMITS[format]
    return np.random.default_rng(1).integers(least, greatest, shape, np.int32, endpoint=True)


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("format", ONNX_FORMATS)
def test_quantize_and_dequantize_agree_with_onnx(format, granularity):
    arguments, attributes, scale_shape = GRANULARITIES[granularity]
    x = normal(SHAPE)
    scale = uniform(1, 3, scale_shape) / format_oracles.LIMITS[format][1]
    scale = np.asarray(scale, np.float32)
    # In ONNX, the zero point's type names the format.
    zero_point = zero_points(format, scale_shape).astype(format)

    q = lowcast.quantize(x, format, scale, zero_point, **arguments)
    codes = run_onnx("QuantizeLinear", attributes, x, scale, zero_point)
    np.testing.assert_array_equal(format_oracles.decode(q.codes, format), codes.astype(np.float32))
    values = run_onnx("DequantizeLinear", attributes, codes, scale, zero_point)
    np.testing.assert_array_equal(q.dequantize(), values, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("format", ENCODABLE_FORMATS)
def test_every_16_bit_value(format, dtype):
    x, scale, zero_point = every_value(dtype), np.float32(5 / 255), zero_points(format, ())
    q = lowcast.quantize(x, format, scale, zero_point)
    assert_same_bits(q.codes, oracle.quantize(x, format, scale, zero_point))


@pytest.mark.parametrize("scale", [5 / 255, 0.1, 1 / 3, 1.9999999, 1e-40, 1e-30, 2e36])
def test_quotients_near_every_tie_are_true_divisions(scale):
    scale = np.float32(scale)
    ties = (np.arange(-130, 130, dtype=np.float32) + np.float32(0.5)) * scale
    x = (ties.view(np.int32) + np.arange(-3, 4, dtype=np.int32)[:, None]).view(np.float32)
    assert_same_bits(lowcast.quantize(x, "int8", scale).codes, oracle.quantize(x, "int8", scale))


@st.composite
def blocked_shapes(draw):
    shape = [*draw(st.lists(st.integers(1, 5), max_size=4)), 2 * draw(st.integers(1, 40))]
    return tuple(shape), tuple(draw(st.integers(1, extent + 1)) for extent in shape)


@given(
    blocked_shapes(),
    st.sampled_from(ENCODABLE_FORMATS),
    st.sampled_from(FLOAT_TYPES),
    st.booleans(),
)
def test_any_block_shape(geometry, format, dtype, wants_channels_last):
    shape, block = geometry
    counts = tuple(-(-extent // size) for extent, size in zip(shape, block, strict=True))
    x, scale = normal(shape, dtype), uniform(0.01, 0.5, counts)
    zero_point = zero_points(format, counts)
    scales, offsets = (oracle.per_element(array, shape, block) for array in (scale, zero_point))
    if wants_channels_last and x.ndim >= 3:
        x = channels_last(x)

    q = lowcast.quantize(x, format, scale, zero_point, block=block)
    assert_same_bits(q.codes, oracle.quantize(x, format, scales, offsets))
    values = (format_oracles.decode(q.codes, format) - offsets.astype(np.float32)) * scales
    assert_same_bits(q.dequantize(dtype), values.astype(dtype))
    wide = x.astype(np.float64)
    sums = ((wide**2).sum(), ((wide - values) ** 2).sum())
    assert lowcast.squared_error(x, q) == pytest.approx(sums, rel=1e-6)


@pytest.mark.parametrize("length", [10, 65, 1000])
@pytest.mark.parametrize(
    ("value", "format", "scale", "zero_point", "code"),
    [
        (2.0**32, "uint8", 0.5, 1, 255),
        (np.inf, "uint8", 0.5, 1, 255),
        (-np.inf, "int8", 0.5, -1, -128),
        (np.nan, "uint8", 0.5, 9, 9),
        (2.5, "int8", 1, 0, 2),
        (2.5, "int8", 1, 1, 3),  # The zero point is added after rounding.
        (-2.5, "uint8", 5 / 255, 153, 26),  # A reciprocal gives 25.
        (2.0**31, "int32", 1, -5, 2**31 - 5),
        (2.0**32, "int32", 1, -(2**31), 2**31 - 1),
        (1, "int32", 1, 2**31 - 2, 2**31 - 1),
    ],
)
def test_known_codes_in_the_vector_body_and_the_tail(
    length, value, format, scale, zero_point, code
):
    q = lowcast.quantize(np.full(length, value, np.float32), format, scale, zero_point)
    assert q.codes.tolist() == [code] * length


def test_a_partial_edge_block_does_not_change_the_block_shape():
    scale = np.float32([[1], [2], [4], [8], [16]])
    x = np.full((576, 128), 16, np.float32)
    q = lowcast.quantize(x, "int8", scale, block=(128, 128))
    assert (q.scale.shape, q.block) == ((5, 1), (128, 128))
    assert q.codes[[120, 127, 128, 511, 512, 575], 0].tolist() == [16, 16, 8, 2, 1, 1]
    assert_same_bits(q.dequantize(), x)


def test_e8m0_scales_at_both_ends():
    scale = np.uint8([0, 127, 254, 255]).view(ml_dtypes.float8_e8m0fnu)
    codes = np.ones(4 * 32, ml_dtypes.float8_e4m3fn)
    q = lowcast.QuantizedTensor(codes, "float8_e4m3fn", scale, block=32)
    assert q.scale.dtype == scale.dtype
    assert_same_bits(q.dequantize(), np.float32([2.0**-127, 1, 2.0**127, np.nan]).repeat(32))


def test_quantize_with_e8m0_scales():
    scale = np.uint8([0, 120, 130]).view(ml_dtypes.float8_e8m0fnu)
    factors = scale.astype(np.float32).repeat(32)
    x = normal(96) * factors
    q = lowcast.quantize(x, "float4_e2m1fn", scale, block=32)
    assert_same_bits(q.codes, oracle.quantize(x, "float4_e2m1fn", factors))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_dequantize_gives_one_nan(dtype):
    q = lowcast.QuantizedTensor([0xFF, 0x7F] * 40, "float8_e4m3fn", 1)
    assert_same_bits(lowcast.dequantize(q, dtype), np.full(80, np.nan, dtype))


@pytest.mark.parametrize("magnitude", [1e-30, 1, 1e30])
def test_squared_error_is_summed_in_float64(magnitude):
    x = normal(300_000) * np.float32(magnitude)
    q = lowcast.quantize(x, "int8", magnitude / 30)
    wide = x.astype(np.float64)
    sums = ((wide**2).sum(), ((wide - q.dequantize()) ** 2).sum())
    assert lowcast.squared_error(x, q) == pytest.approx(sums, rel=1e-6, abs=0)
