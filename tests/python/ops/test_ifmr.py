"""ifmr, against a search by brute force in NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import lowcast
import operator_oracles as oracle
from support import FLOAT_TYPES, assert_same_bits, normal, uniform

pytestmark = pytest.mark.usefixtures("target")

N = 3001
BIG = np.finfo(np.float32).max
DATA = {
    "normal": normal(N),
    "heavy-tailed": np.random.default_rng(0).standard_t(2, N).astype(np.float32),
    "rectified": np.maximum(normal(N), 0),
    "positive": uniform(5, 6, N),
    "negative": -np.exp(normal(N)),
    "narrow": 1 + normal(N) * np.float32(1e-6),
    "few values": np.rint(normal(N) * 2),
    "constant": np.full(N, 2.7, np.float32),
    "zeros": np.zeros(N, np.float32),
    "one element": np.float32([-5]),
    "near epsilon": normal(N) * np.float32(5e-6),
    "tiny": normal(N) * np.float32(1e-30),
    "subnormal": normal(N) * np.float32(1e-41),
    "huge": normal(N) * np.float32(1e30),
    "widest": uniform(-1, 1, N) * BIG,
    "both limits": np.float32([-BIG, BIG]),
    "one outlier": np.append(normal(N), np.float32(1e20)),
}


def check(data, percentiles=(0.999999, 0.999999), bins=None, **search):
    values = data.astype(np.float32)
    histogram = ()
    if bins:
        least, greatest = values.min(), values.max()
        edges = np.linspace(float(least), float(greatest), bins + 1)[1:]
        histogram = (least, greatest, np.searchsorted(np.sort(values), edges, "right"))
        start = oracle.range_from_cumsum(data.size, *histogram, *percentiles)
    else:
        start = oracle.range_from_order(values, *percentiles)
    result = lowcast.ifmr(
        data, *histogram, min_percentile=percentiles[0], max_percentile=percentiles[1], **search
    )
    candidates = oracle.ifmr_candidates(*start, **search)
    oracle.assert_least_loss(result, candidates, values, search.get("bits", 8))


@pytest.mark.parametrize("with_offset", [True, False])
@pytest.mark.parametrize("kind", DATA)
def test_kinds_of_data(kind, with_offset):
    for bits in (2, 8, 16):
        check(DATA[kind], with_offset=with_offset, bits=bits)
    check(DATA[kind], (0.99, 0.999), with_offset=with_offset)
    check(DATA[kind], (0.99, 0.999), bins=512, with_offset=with_offset)


@pytest.mark.parametrize("bits", range(2, 17))
def test_every_width_and_dtype(bits):
    for dtype in FLOAT_TYPES:
        check(DATA["heavy-tailed"].astype(dtype), bits=bits)
        check(DATA["normal"].astype(dtype), bins=100, bits=bits, with_offset=False)


def test_data_that_is_split_between_threads():
    check(normal(300_001) ** 3, (0.9999, 0.9999), search_step=0.05)


@pytest.mark.parametrize("percentiles", [(1, 1), (0.9, 0.7), (0.51, 0.999), (0.75, 0.500001)])
def test_the_starting_range_is_exact(percentiles):
    one_candidate = {"search_start": 1, "search_end": 1.1, "search_step": 1, "bits": 16}
    # With a round count and a bin per value, the cdf meets the percentiles exactly.
    for data in (normal(1000), np.arange(-400, 600, dtype=np.float32), 1 + normal(1000) / 1e4):
        check(data, percentiles, **one_candidate)
        check(data, percentiles, bins=1000, **one_candidate)


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [(0.1, 2, 0.03), (0.25, 0.875, 0.25), (0.5, 0.5 + 4095 / 4096, 2**-12)],
)
def test_other_searches(start, end, step):
    check(normal(100), search_start=start, search_end=end, search_step=step)


@settings(max_examples=50)
@given(
    arrays(
        np.float32,
        st.integers(1, 200),
        elements=st.floats(allow_nan=False, allow_infinity=False, width=32),
    ),
    st.integers(2, 16),
    st.booleans(),
)
def test_any_finite_floats(data, bits, with_offset):
    check(data, bits=bits, with_offset=with_offset)


def test_the_first_of_equal_losses_wins():
    # The scales are 1, 2 and 3, and each holds the data exactly.
    search = {"search_start": 127 / 6, "search_end": 127 / 2, "search_step": 127 / 6}
    candidates = oracle.ifmr_candidates(-6, 6, with_offset=False, **search)
    data = np.float32([-6, 0, 6])
    assert [oracle.ifmr_loss(data, *candidate) for candidate in candidates] == [0, 0, 0]
    assert lowcast.ifmr(data, with_offset=False, **search)[0] == candidates[0][0]


def test_a_histogram_from_torch():
    data = torch.tensor(DATA["normal"])
    cumsum = torch.histc(data, 512).cumsum(0)
    expected = lowcast.ifmr(
        data.numpy(), data.min().item(), data.max().item(), cumsum.int().numpy()
    )
    assert_same_bits(lowcast.ifmr(data, data.min(), data.max().reshape(1), cumsum), expected)


def test_the_result_feeds_quantize():
    x = DATA["heavy-tailed"]
    scale, offset = lowcast.ifmr(x)
    _, noise = lowcast.squared_error(x, lowcast.quantize(x, "int8", scale, offset))
    assert noise == pytest.approx(oracle.ifmr_loss(x, scale[0], offset[0]), rel=1e-6)


@pytest.mark.parametrize("power", [-20, -70, -110])
@pytest.mark.parametrize(
    "choose",
    [
        lowcast.ifmr,
        *(
            lambda x, method=method: lowcast.Calibrator(method).update(x).result()
            for method in ("ifmr", "minmax", "percentile")
        ),
    ],
)
def test_tiny_data_gets_the_codes_that_ordinary_data_does(target, choose, power):
    x, factor = normal(1000), np.float32(2.0**power)
    scale, offset = choose(x)
    assert_same_bits(choose(x * factor), (scale * factor, offset))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("special", [np.nan, -np.nan, np.inf, -np.inf])
def test_non_finite_data_is_refused(special, dtype):
    data = normal(1001, dtype)
    data[-1] = special
    for histogram in ((), (-4, 4, [500, 1001])):
        with pytest.raises(ValueError, match=r"^ifmr: data must be finite"):
            lowcast.ifmr(data, *histogram)
