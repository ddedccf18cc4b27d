"""Inputs of more than 2^31 elements, and others too slow for every run. They need about 10 GiB."""

import ml_dtypes
import numpy as np
import pytest

import lowcast
import operator_oracles as oracle
from support import assert_same_bits, normal

pytestmark = pytest.mark.large

ROWS, COLUMNS = 524_289, 4096


@pytest.fixture(scope="module")
def x():
    """Zeros, but for a last row of ones that starts at element 2^31."""
    array = np.zeros((ROWS, COLUMNS), ml_dtypes.bfloat16)
    array[-1] = 1
    return array


def assert_only_the_last_row_is(array, value):
    assert (array[-1].astype(np.float32) == value).all()
    assert np.count_nonzero(array[:-1].view(np.uint8)) == 0


@pytest.mark.parametrize("mode", ["pertoken", "perchannel", "pertensor"])
def test_dynamic_quant(x, mode):
    assert_only_the_last_row_is(lowcast.dynamic_quant(x, mode=mode).codes, 127)


def test_cast_and_decode_of_packed_codes(x):
    codes = lowcast.cast(x, "int4")
    assert_only_the_last_row_is(codes, 0x11)
    assert_only_the_last_row_is(lowcast.decode(codes, "int4", "bfloat16"), 1)


def test_quantize_dequantize_and_squared_error(x):
    scale = np.ones(ROWS, np.float32)
    scale[-1] = 0.75
    q = lowcast.quantize(x, "int8", scale, axis=0)
    assert_only_the_last_row_is(q.codes, 1)
    assert lowcast.squared_error(x, q) == (COLUMNS, COLUMNS * 0.25**2)
    assert_only_the_last_row_is(q.dequantize("float16"), 0.75)


def test_grouped_quant_max(x):
    codes, amax = lowcast.grouped_quant_max(x, [2, 8], [ROWS - 1, ROWS], "float8_e4m3fn")
    assert_only_the_last_row_is(codes, 8)
    assert amax.astype(np.float32).tolist() == [0, 1]


def test_a_strided_input(x):
    assert_only_the_last_row_is(lowcast.cast(x[:, ::-1], "int8"), 1)


def test_pooling(x):
    assert_only_the_last_row_is(lowcast.adaptive_avg_pool2d(x[None], (None, 2))[0], 1)
    mean = lowcast.adaptive_avg_pool2d(x[None], 1).astype(np.float32).item()
    assert mean == pytest.approx(1 / ROWS, rel=2**-8)


def test_pooling_codes_whose_sum_needs_more_than_32_bits():
    q = lowcast.QuantizedTensor(np.full((1, ROWS, COLUMNS), 255, np.uint8), "uint8", 1, 3)
    assert lowcast.adaptive_avg_pool2d(q, 1).codes.item() == 255


def test_ifmr_counts_past_2_to_the_31(x):
    # The 2,148th largest value is among the ones.
    candidates = oracle.ifmr_candidates(0, 1)
    oracle.assert_least_loss(lowcast.ifmr(x), candidates, x[-1])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_ifmr_merges_the_rounds_of_its_histogram(dtype, restored_settings):
    # The last part holds values that earlier rounds have not seen, at both ends and in between.
    common, rare, repeats = normal(2**16, dtype), normal(2**16, dtype, seed=1) * 3, 2100
    data = np.concatenate([np.tile(common, repeats), rare])
    rank = data.size - int(0.999999 * data.size)
    tails = np.sort(rare).astype(np.float64)
    assert tails[rank - 1] < common.min() < common.max() < tails[-rank]
    candidates = oracle.ifmr_candidates(tails[rank - 1], tails[-rank])

    lowcast.set_num_threads(1)
    result = lowcast.ifmr(data)
    counts = np.repeat([repeats, 1], 2**16)
    oracle.assert_least_loss(result, candidates, np.concatenate([common, rare]), counts=counts)
    for threads in (2, 3):
        lowcast.set_num_threads(threads)
        assert_same_bits(lowcast.ifmr(data), result)
