"""quant_max and grouped_quant_max, against their formulas in NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lowcast
import operator_oracles as oracle
from support import FLOAT_TYPES, assert_same_bits, channels_last, every_value, normal, uniform

pytestmark = pytest.mark.usefixtures("target")

ENCODINGS = [
    ("float8_e4m3fn", None),
    ("float8_e5m2", "rint"),
    ("hifloat8", None),
    ("hifloat8", "hybrid"),
]


def check(x, scales, ends, format="float8_e4m3fn", rounding=None):
    result = lowcast.grouped_quant_max(x, scales, ends, format, rounding=rounding)
    assert_same_bits(result, oracle.grouped_quant_max(x, scales, ends, format, rounding))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("format", "rounding"), ENCODINGS)
def test_one_group(format, rounding, dtype):
    x = (normal((67, 1369)) ** 3).astype(dtype)
    result = lowcast.quant_max(x, 700.3, format, rounding=rounding)
    assert_same_bits(result, oracle.grouped_quant_max(x, [700.3], [67], format, rounding))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("format", "rounding"), ENCODINGS)
def test_every_16_bit_value(format, rounding, dtype):
    x = every_value(dtype).reshape(512, 128)
    check(x, uniform(0.5, 2, 512), np.arange(1, 513), format, rounding)


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=6),
    st.lists(st.integers(0, 12), max_size=3),
    st.sampled_from(ENCODINGS),
    st.sampled_from(FLOAT_TYPES),
    st.booleans(),
)
def test_any_groups(sizes, trailing, encoding, dtype, wants_channels_last):
    x = normal((sum(sizes), *trailing), dtype)
    if wants_channels_last and x.ndim >= 3:
        x = channels_last(x)
    check(x, uniform(1, 500, len(sizes)), np.cumsum(sizes), *encoding)


def test_empty_groups_between_large_ones():
    check(normal((256, 1369)), [1, 10, 100, 1000, 5], [0, 128, 128, 256, 256])


def test_an_empty_group_may_have_any_scale():
    codes, amax = lowcast.grouped_quant_max([[3]], [np.inf, 2, 0], [0, 1, 1], "float8_e4m3fn")
    assert (codes.astype(np.float32).tolist(), amax.tolist()) == ([[6]], [0, 3, 0])


@pytest.mark.parametrize("position", [0, 63, 64, 99])
@pytest.mark.parametrize("special", [np.nan, -np.nan, -np.inf])
def test_a_special_value_shows_in_its_own_group_alone(special, position):
    for dtype in FLOAT_TYPES:
        x = normal((3, 100), dtype)
        x[1, position] = special
        check(x, [1, 2, 3], [1, 2, 3])


def test_the_scale_multiplies_and_amax_is_unscaled():
    codes, amax = lowcast.quant_max(np.float16([1, -300, 0.25]), 4, "float8_e4m3fn")
    assert codes.astype(np.float32).tolist() == [4, -448, 1]
    assert_same_bits(amax, np.float16([300]))


def test_no_rows():
    x = normal((0, 8), "bfloat16")
    check(x, [1, 2], [0, 0])
    assert_same_bits(
        lowcast.quant_max(x, 1, "hifloat8"), (np.zeros((0, 8), np.uint8), np.zeros(1, x.dtype))
    )
