"""adaptive_avg_pool2d, against PyTorch and exact arithmetic."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lowcast
from support import FLOAT_TYPES, assert_same_bits, channels_last, is_channels_last, normal

pytestmark = [
    pytest.mark.usefixtures("target"),
    pytest.mark.filterwarnings("ignore:.*quantized tensor.*deprecated"),
]

LAYOUTS = {"contiguous": np.ascontiguousarray, "channels-last": channels_last}
GEOMETRIES = [
    ((2, 67, 7, 7), (1, 1)),
    ((1, 3, 224, 224), (7, 7)),
    ((2, 35, 13, 13), (6, 6)),
    ((19, 24, 24), (12, 12)),
    ((5, 37, 41), (1, 40)),
    ((2, 17, 3, 5), (7, 11)),
    ((3, 9, 9), (9, 9)),
    ((2, 2, 9000), (1, 2)),
]
HALF_ULP = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def torch_pool(x, output_size):
    wide = torch.from_numpy(x.astype(np.float64, order="C"))
    return torch.nn.functional.adaptive_avg_pool2d(wide, output_size).numpy()


def check_floats(x, output_size):
    pooled = lowcast.adaptive_avg_pool2d(x, output_size)
    expected = torch_pool(x, output_size)
    assert (pooled.dtype, pooled.shape) == (x.dtype, expected.shape)
    assert pooled.flags.c_contiguous if x.flags.c_contiguous else is_channels_last(pooled)
    # The sum's error, the result's rounding, and float16's subnormal spacing.
    allowed = 1e-5 * torch_pool(abs(x), output_size) + HALF_ULP[x.dtype.name] * abs(expected)
    allowed += 2.0**-25 * (x.dtype == np.float16)
    assert (abs(pooled.astype(np.float64) - expected) <= allowed).all()


def windows(extent, count):
    """A 0/1 matrix with a row for each output and a column for each input."""
    i, position = np.ogrid[:count, :extent]
    return ((i * extent // count <= position) & (position < -(-(i + 1) * extent // count))) * 1


def check_codes(codes, output_size, per_channel):
    info = np.iinfo(codes.dtype)
    channels = codes.shape[-3] if per_channel else 1
    zero_point = np.random.default_rng(1).integers(info.min, info.max + 1, channels)
    axis = codes.ndim - 3 if per_channel else None
    scale = np.arange(1, channels + 1)
    q = lowcast.QuantizedTensor(codes, codes.dtype.name, scale, zero_point, axis=axis)
    pooled = lowcast.adaptive_avg_pool2d(q, output_size)

    rows, columns = map(windows, codes.shape[-2:], output_size)
    offsets = zero_point[:, None, None]
    means = rows @ (codes - offsets) @ columns.T / np.outer(rows.sum(1), columns.sum(1))
    expected = (np.rint(means) + offsets).astype(codes.dtype)
    assert_same_bits(pooled, (expected, q.scale, q.zero_point))
    assert (pooled.format, pooled.axis) == (q.format, axis)
    result = pooled.codes
    assert result.flags.c_contiguous if codes.flags.c_contiguous else is_channels_last(result)


def random_codes(shape, format):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8).view(format)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("shape", "output_size"), GEOMETRIES)
def test_floats_agree_with_torch(shape, output_size, layout):
    for dtype in FLOAT_TYPES:
        check_floats(LAYOUTS[layout](normal(shape, dtype)), output_size)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("shape", "output_size"), GEOMETRIES)
def test_codes_are_pooled_exactly(shape, output_size, layout):
    for format in ("int8", "uint8"):
        for per_channel in (False, True):
            check_codes(LAYOUTS[layout](random_codes(shape, format)), output_size, per_channel)


@given(
    st.lists(st.integers(1, 20), min_size=3, max_size=4),
    st.tuples(st.integers(1, 24), st.integers(1, 24)),
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from(FLOAT_TYPES),
)
def test_any_geometry(shape, output_size, layout, dtype):
    check_floats(LAYOUTS[layout](normal(shape, dtype)), output_size)
    check_codes(LAYOUTS[layout](random_codes(shape, "int8")), output_size, per_channel=True)


@pytest.mark.skipif(
    not hasattr(torch, "quantize_per_tensor"), reason="this PyTorch has no quantized tensors"
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("shape", "output_size"), GEOMETRIES[:4])
def test_codes_agree_with_torch_away_from_ties(shape, output_size, layout):
    codes = LAYOUTS[layout](random_codes(shape, "uint8"))
    theirs = torch._make_per_tensor_quantized_tensor(torch.from_numpy(codes), 0.1, 77)
    expected = torch.nn.functional.adaptive_avg_pool2d(theirs, output_size).int_repr().numpy()
    q = lowcast.QuantizedTensor(codes, "uint8", 0.1, 77)
    difference = lowcast.adaptive_avg_pool2d(q, output_size).codes.astype(int) - expected
    is_tie = np.isclose(torch_pool(codes, output_size) % 1, 0.5, rtol=0, atol=1e-9)
    assert (abs(difference) <= is_tie).all()


@pytest.mark.parametrize("output_size", [3, (None, 2), [2, None], np.int64(4), (0, 3), 0])
def test_spellings_of_output_size(output_size):
    x = normal((2, 3, 5, 6))
    expected = torch_pool(x, int(output_size) if np.isscalar(output_size) else output_size)
    pooled = lowcast.adaptive_avg_pool2d(x, output_size)
    np.testing.assert_allclose(pooled, expected.astype(np.float32), atol=1e-6, strict=True)


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 0, 4, 4), (0, 4, 4)])
def test_no_images(shape):
    assert lowcast.adaptive_avg_pool2d(normal(shape), 2).shape == (*shape[:-2], 2, 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_special_value_reaches_its_own_windows_alone(layout):
    x = normal((20, 9, 9))
    x[0, 0, 0], x[1, 4, 4], x[2, 3, 3], x[3, 8, 7:] = np.nan, np.inf, 1e30, (np.inf, -np.inf)
    pooled = lowcast.adaptive_avg_pool2d(LAYOUTS[layout](x), 4)
    np.testing.assert_allclose(pooled, torch_pool(x, 4), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("output_size", [(1, 1), (4, 4)])
def test_a_sum_beyond_float32_still_has_a_mean(output_size, layout):
    check_floats(LAYOUTS[layout](np.full((20, 8, 8), 3e38, np.float32)), output_size)


def test_window_bounds_are_computed_in_integers():
    # In float32, the last window would end one row past the image.
    rows = np.arange(5877, dtype=np.float32)
    x = np.broadcast_to(rows[:, None], (1, 5877, 3697))
    i = np.arange(2855)
    middles = (i * 5877 // 2855 + -(-(i + 1) * 5877 // 2855) - 1) / 2
    np.testing.assert_allclose(lowcast.adaptive_avg_pool2d(x, (2855, 1))[0, :, 0], middles, 1e-5)


def test_a_very_large_window():
    shape = (1, 2902, 2902)
    q = lowcast.QuantizedTensor(np.full(shape, 255, np.uint8), "uint8", 1)
    assert lowcast.adaptive_avg_pool2d(q, 1).codes.item() == 255
    assert lowcast.adaptive_avg_pool2d(np.ones(shape, np.float32), 1).item() == 1
    tenths = channels_last(np.full((2, 1500, 1500), 0.1, np.float32))
    np.testing.assert_allclose(lowcast.adaptive_avg_pool2d(tenths, 1), 0.1, rtol=1e-5)
