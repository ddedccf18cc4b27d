"""cast and decode, against ml_dtypes, en_dtypes and the formats' definitions."""

import functools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import format_oracles as oracle
import lowcast
from support import ENCODABLE_FORMATS, FLOAT8_FORMATS, FLOAT_TYPES, assert_same_bits, every_value

pytestmark = pytest.mark.usefixtures("target")

FLOAT4_MAGNITUDES = {
    "float4_e2m1fn": [0, 0.5, 1, 1.5, 2, 3, 4, 6],
    "float4_e1m2fn": [0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75],
}

# float32 bits, then the unsaturated codes under round and under hybrid.
HIFLOAT8_CODES = [
    (0x80000000, 0x00, 0x00),
    (0x33FFFFFF, 0x00, 0x00),
    (0x34000000, 0x01, 0x01),
    (0x34003FFF, 0x01, 0x00),
    (0x34800000, 0x01, 0x02),
    (0x37800000, 0x07, 0x7E),
    (0x37C00000, 0x7E, 0x7E),
    (0x38000000, 0x7E, 0x7F),
    (0x3B800000, 0x70, 0x71),
    (0x3E99999A, 0x32, 0x32),
    (0xBF800000, 0x88, 0x88),
    (0x3F87FFFF, 0x08, 0x08),
    (0x3F880000, 0x09, 0x09),
    (0x41780000, 0x40, 0x40),
    (0x41800000, 0x40, 0x41),
    (0x41803FFF, 0x40, 0x40),
    (0x41903FFF, 0x41, 0x40),
    (0x42C80000, 0x4A, 0x4B),
    (0x43600000, 0x4F, 0x60),
    (0xC47A0000, 0xE4, 0xE4),
    (0x47000000, 0x6E, 0x6F),
    (0x471FFFFF, 0x6E, 0x6E),
    (0x47200000, 0x6F, 0x6F),
    (0x7FC00000, 0x80, 0x80),
]


@functools.cache
def inputs(dtype):
    """Every 16-bit value. As float32: each bfloat16 and its neighbours, and random patterns.

    Every tie of a format of up to 8 bits is a bfloat16, or for uint8 a float16.
    """
    if dtype != "float32":
        return every_value(dtype)
    ties = np.concatenate([every_value("bfloat16"), np.arange(-300, 300) + 0.5], dtype=np.float32)
    near = ties.view(np.int32) + np.int32([[-1], [0], [1]])
    random = np.random.default_rng(0).integers(-(2**31), 2**31, 2**16, np.int32)
    return np.concatenate([near.ravel(), random]).view(np.float32)


@functools.cache
def expected_codes(dtype, format, rounding, saturate):
    return oracle.cast(inputs(dtype), format, rounding, saturate)


def finite_values(format):
    """In ascending order. For int32, those that lie close to its ends and to 2^24."""
    if format == "int32":
        runs = [start + np.arange(8.0) for start in (-(2**31), 2**24, 2**31 - 8)]
        return np.concatenate(runs)
    values = oracle.decode(every_value("int8" if format == "int8" else "uint8"), format)
    return np.unique(values[np.isfinite(values)]).astype(np.float64)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("format", ENCODABLE_FORMATS)
def test_cast_agrees_with_outside_libraries(format, dtype):
    for saturate in (True, False):
        codes = lowcast.cast(inputs(dtype), format, saturate=saturate)
        assert_same_bits(codes, expected_codes(dtype, format, None, saturate))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_hybrid_rounding_follows_its_rule(dtype):
    for saturate in (True, False):
        codes = lowcast.cast(inputs(dtype), "hifloat8", rounding="hybrid", saturate=saturate)
        assert_same_bits(codes, expected_codes(dtype, "hifloat8", "hybrid", saturate))


def test_hifloat8_known_codes():
    bits, rounded, hybrid = np.array(HIFLOAT8_CODES, np.uint32).T
    x = bits.view(np.float32)
    for rounding, codes in (("round", rounded), ("hybrid", hybrid)):
        actual = lowcast.cast(x, "hifloat8", rounding=rounding, saturate=False)
        assert actual.tolist() == codes.tolist()


@pytest.mark.parametrize("rounding", ["rint", "round", "floor"])
@pytest.mark.parametrize("format", FLOAT4_MAGNITUDES)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_float4_roundings_from_first_principles(format, rounding, dtype):
    grid = np.array(FLOAT4_MAGNITUDES[format])
    with np.errstate(invalid="ignore"):
        x = inputs(dtype).astype(np.float64)
    x[np.isnan(x)] = 0
    magnitude = np.minimum(abs(x), grid[-1])
    below = np.searchsorted(grid, magnitude, "right") - 1
    above = np.searchsorted(grid, magnitude, "left")
    middle = (grid[below] + grid[above]) / 2
    up = {
        "rint": (magnitude > middle) | ((magnitude == middle) & (above % 2 == 0)),
        "round": magnitude >= middle,
        "floor": x < 0,
    }[rounding]
    nibbles = (np.where(up, above, below) + 8 * np.signbit(x)).astype(np.uint8)
    assert_same_bits(lowcast.cast(inputs(dtype), format, rounding=rounding), oracle.pack(nibbles))


@pytest.mark.parametrize("format", ENCODABLE_FORMATS)
def test_float64_is_rounded_once(format):
    values = finite_values(format)
    middles = (values[:-1] + values[1:]) / 2
    # Each of these becomes the tie itself on its way through float32.
    x = np.stack([np.nextafter(middles, -np.inf), np.nextafter(middles, np.inf)], axis=-1)
    codes = lowcast.cast(x, format)
    if format == "int32":
        np.testing.assert_array_equal(codes, np.rint(x))
    else:
        neighbours = np.stack([values[:-1], values[1:]], axis=-1)
        np.testing.assert_array_equal(oracle.decode(codes, format), neighbours)
    assert_same_bits(lowcast.cast(x.tolist(), format), codes)


@pytest.mark.parametrize("format", ENCODABLE_FORMATS)
def test_float64_beyond_the_range_of_float32(format):
    codes = lowcast.cast([1e300, -1e300, 1e-300, -1e-300], format)
    assert_same_bits(codes, oracle.cast(np.float32([np.inf, -np.inf, 0.0, -0.0]), format))


def test_floor_sees_a_float64_below_every_float32():
    codes = lowcast.cast([-1e-300, np.nextafter(1, 0)], "float4_e2m1fn", rounding="floor")
    assert lowcast.decode(codes, "float4_e2m1fn").tolist() == [-0.5, 0.5]


def test_e4m3_overflow():
    x = np.float32([1000, 448, 464, 465, -1000])
    assert lowcast.cast(x, "float8_e4m3fn").tobytes().hex() == "7e7e7e7efe"
    unsaturated = lowcast.cast(x, "float8_e4m3fn", saturate=False).astype(np.float32)
    np.testing.assert_array_equal(unsaturated, [np.nan, 448, 448, np.nan, np.nan])


def test_float32_does_not_pass_through_float16():
    assert lowcast.cast(np.float32(1 + 2**-4 + 2**-20), "float8_e4m3fn").tobytes() == b"\x39"


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("format", [name for name in lowcast.formats() if name != "int32"])
def test_decode_of_every_code(format, dtype):
    codes = every_value(lowcast.format_info(format).dtype)
    with np.errstate(all="ignore"):
        expected = oracle.decode(codes, format).astype(dtype)
    if format == "hifloat8":
        expected[0x80] = np.nan  # Its one NaN has no sign.
    assert_same_bits(lowcast.decode(codes, format, dtype), expected)


@pytest.mark.parametrize(("dtype", "precision"), [("float32", 24), ("bfloat16", 8)])
def test_int32_is_decoded_with_one_rounding(dtype, precision):
    step = 2 ** (31 - precision)
    ties = [sign * (2**30 + step * i + step // 2) for sign in (1, -1) for i in range(20)]
    codes = [tie + nudge for tie in ties for nudge in (-1, 0, 1)]
    expected = [round(Fraction(code, step)) * step for code in codes]
    assert lowcast.decode(codes, "int32", dtype).astype(np.float64).tolist() == expected


@pytest.mark.parametrize("format", FLOAT8_FORMATS)
def test_float8_codes_in_each_spelling(format):
    raw = every_value("uint8")
    typed = raw.view(oracle.FLOAT8_TYPES[format])
    expected = lowcast.decode(raw, format)
    assert_same_bits(lowcast.decode(typed, format), expected)
    assert_same_bits(lowcast.decode(raw.tolist(), format), expected)
    assert_same_bits(
        lowcast.decode(list(raw.view(lowcast.format_info(format).dtype)), format), expected
    )


def test_the_even_element_is_the_low_nibble():
    assert lowcast.cast([[1, -2], [-8, 7]], "int4").tolist() == [[0xE1], [0x78]]


def test_format_info_agrees_with_outside_libraries():
    e8m0 = ml_dtypes.finfo(ml_dtypes.float8_e8m0fnu)
    limits = oracle.LIMITS | {"float8_e8m0fnu": (float(e8m0.min), float(e8m0.max))}
    infos = [lowcast.format_info(name) for name in lowcast.formats()]
    assert {info.name: (info.min, info.max) for info in infos} == limits
    for name in ENCODABLE_FORMATS:
        info, codes = lowcast.format_info(name), oracle.cast(np.zeros(8), name)
        assert (info.dtype, info.bits) == (codes.dtype, codes.nbytes)
