"""dynamic_quant, against its formulas in NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import format_oracles
import lowcast
import operator_oracles as oracle
from support import DYNAMIC_FORMATS, FLOAT_TYPES, assert_same_bits, every_value, normal, uniform

pytestmark = pytest.mark.usefixtures("target")

MODES = ["pertoken", "perchannel", "pertensor"]
BIG = float(np.finfo(np.float32).max)
AWKWARD_PAIRS = [
    (0.0, 0.0),
    (-0.0, 0.0),
    (-0.0, -0.0),
    (3, 3),
    (-3, -3),
    (1000, 1000.0001),
    (1e-45, 0),
    (1e-41, -1e-42),
    (1e-37, -1e-37),
    (BIG, -BIG),
    (BIG, BIG),
    (np.inf, 1),
    (-np.inf, -1),
    (np.inf, -np.inf),
    (np.inf, np.inf),
    (np.nan, 1),
    (-np.nan, np.inf),
]


def check(x, format, mode="pertoken"):
    for symmetric in (True, False):
        q = lowcast.dynamic_quant(x, format, mode=mode, symmetric=symmetric)
        assert_same_bits(q, oracle.dynamic_quant(x, format, mode, symmetric))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("format", DYNAMIC_FORMATS)
def test_every_mode_format_and_dtype(format, mode):
    for dtype in FLOAT_TYPES:
        check((normal((3, 37, 138)) ** 3 + uniform(-2, 2, (37, 1))).astype(dtype), format, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "shape", [(1, 300_001), (70_001, 3), (301, 1369), (2, 1, 2, 1, 2, 1, 2, 3)]
)
def test_long_wide_and_deep_shapes(shape, mode):
    check(normal(shape), "int8", mode)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("format", DYNAMIC_FORMATS)
def test_every_16_bit_value(format, dtype):
    check(every_value(dtype).reshape(-1, 128), format)


@pytest.mark.parametrize("format", DYNAMIC_FORMATS)
def test_zero_constant_tiny_huge_and_non_finite_lines(format):
    rows = np.tile(np.float32(AWKWARD_PAIRS), 35)
    check(rows, format)
    check(rows.repeat(2, axis=0).T.copy(), format, "perchannel")
    for row in rows:
        check(row, format, "pertensor")


@given(
    arrays(np.float32, st.tuples(st.integers(1, 4), st.integers(1, 40).map(lambda n: 2 * n))),
    st.sampled_from(DYNAMIC_FORMATS),
    st.sampled_from(MODES),
)
def test_any_floats(x, format, mode):
    check(x, format, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("format", DYNAMIC_FORMATS)
def test_smoothing(format, mode):
    for dtype, symmetric in zip(FLOAT_TYPES, (True, False, True), strict=True):
        x = normal((2, 19, 70), dtype)
        factors = uniform(-2, 2, (19, 1) if mode == "perchannel" else 70).astype(dtype)
        q = lowcast.dynamic_quant(
            x, format, mode=mode, symmetric=symmetric, smooth_scales=factors.ravel()
        )
        assert_same_bits(q, oracle.dynamic_quant(x, format, mode, symmetric, factors))


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("sizes", [[0, 128, 0, 128, 0], [1, 254, 1], [256]])
def test_each_expert_uses_its_own_factors(sizes, symmetric):
    x, factors = normal((4, 64, 46)), uniform(0.1, 3, (len(sizes), 46))
    per_row = factors.repeat(sizes, axis=0).reshape(x.shape)
    expected = oracle.dynamic_quant(x, "int8", symmetric=symmetric, smooth=per_row)
    ends = np.cumsum(sizes)
    for group_index in (ends, ends.astype(np.int32), ends.tolist()):
        q = lowcast.dynamic_quant(
            x, symmetric=symmetric, smooth_scales=factors, group_index=group_index
        )
        assert_same_bits(q, expected)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("limit", [15, 56, 224, 32768])
def test_dst_type_max_acts_on_hifloat8_alone(limit, symmetric):
    x = normal((5, 70))
    for format in DYNAMIC_FORMATS:
        q = lowcast.dynamic_quant(x, format, symmetric=symmetric, dst_type_max=limit)
        acting = limit if format == "hifloat8" else 0
        assert_same_bits(q, oracle.dynamic_quant(x, format, symmetric=symmetric, limit=acting))


@pytest.mark.parametrize(
    ("shape", "mode", "qscheme", "axis", "block"),
    [
        ((6,), "pertoken", "per_tensor_affine", None, (6,)),
        ((4, 6), "pertoken", "per_channel_affine", 0, (1, 6)),
        ((4, 6), "perchannel", "per_channel_affine", 1, (4, 1)),
        ((4, 6), "pertensor", "per_tensor_affine", None, (4, 6)),
        ((2, 4, 6), "pertoken", "per_block_affine", None, (1, 1, 6)),
        ((2, 4, 6), "perchannel", "per_block_affine", None, (1, 4, 1)),
        ((4, 1, 4), "perchannel", "per_block_affine", None, (1, 1, 1)),
    ],
)
def test_the_result_describes_its_granularity(shape, mode, qscheme, axis, block):
    q = lowcast.dynamic_quant(normal(shape), "int4", mode=mode, symmetric=False)
    assert (q.shape, q.qscheme, q.axis, q.block) == (shape, qscheme, axis, block)
    scale, offset = (oracle.per_element(array, shape, block) for array in (q.scale, q.zero_point))
    assert_same_bits(q.dequantize(), (format_oracles.decode(q.codes, "int4") - offset) * scale)


def test_a_padding_row_stays_zero():
    q = lowcast.dynamic_quant([[0, 0, 0, 0], [1, -3, 0.5, 4]])
    assert q.codes.tolist() == [[0, 0, 0, 0], [32, -95, 16, 127]]
    assert q.dequantize()[0].tolist() == [0, 0, 0, 0]


def test_a_float16_scale_does_not_underflow():
    q = lowcast.dynamic_quant(np.float16([[0, 0, 0.1, 0.1]]), "float8_e5m2")
    assert q.codes.astype(np.float32).tolist() == [[0, 0, 57344, 57344]]


def test_a_subnormal_scale():
    assert lowcast.dynamic_quant(np.float32([[0, 1e-37, -1e-37]])).codes.tolist() == [
        [0, 127, -127]
    ]


def test_a_transposed_view():
    q = lowcast.dynamic_quant(np.float32([[1, 3, 4], [4, 1, -1]]).T)
    assert q.codes.tolist() == [[32, 127], [127, 42], [127, -32]]


@pytest.mark.parametrize("row", [[3, 3], [-3, -3], [3e38, -3e38]])
def test_constant_and_very_wide_rows_survive_asymmetric_quantization(row):
    values = lowcast.dynamic_quant([row], symmetric=False).dequantize()
    np.testing.assert_allclose(values, [row], rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "mode", "scale_shape"),
    [
        ((0, 8), "pertoken", (0,)),
        ((3, 0), "pertoken", (3,)),
        ((0, 8), "perchannel", (8,)),
        ((0, 2, 8), "perchannel", (0, 8)),
        ((0, 8), "pertensor", (1,)),
    ],
)
def test_a_line_with_no_elements_has_scale_0(shape, mode, scale_shape):
    q = lowcast.dynamic_quant(normal(shape), mode=mode, symmetric=False)
    zeros = np.zeros(scale_shape, np.float32)
    assert_same_bits(q, (np.zeros(shape, np.int8), zeros, zeros))
    assert q.dequantize().shape == shape
