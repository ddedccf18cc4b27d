"""The calls with given scales, and the plain casts, against NumPy, ml_dtypes and en_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch_npu

import format_oracles
from npu_arrays import FLOAT8_CODES, call, integers, stored, to_npu, to_numpy
from support import FLOAT_TYPES, assert_same_bits, every_value, normal, uniform

F = np.float32
INT8 = [(torch.int8, "int8"), (torch.qint8, "int8"), (torch_npu.int8, "int8")]
FLOAT8 = [(code, format) for format, code in FLOAT8_CODES.items()]
DIVIDED = [
    *INT8,
    *FLOAT8,
    (torch.uint8, "uint8"),
    (torch.quint8, "uint8"),
    (torch.int32, "int32"),
    (torch.qint32, "int32"),
]
MULTIPLIED = [*INT8, *FLOAT8, (torch.quint4x2, "int4"), (torch.int32, "int4")]


@pytest.mark.parametrize(("dtype", "format"), DIVIDED)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_quantize_by_division(dtype, format, axis):
    x = normal((3, 5, 24), "float16")
    scale = uniform(-0.1, 0.1, x.shape[axis])
    zero_point = integers(x.shape[axis], "int32", low=-9, high=9)
    shape = [-1 if other == axis % 3 else 1 for other in range(3)]
    expected = x.astype(F) / scale.reshape(shape) + zero_point.astype(F).reshape(shape)
    result = call("npu_quantize", x, scale, zero_point, dtype, axis)
    assert_same_bits(result, format_oracles.sat(expected, format))


@pytest.mark.parametrize(("dtype", "format"), MULTIPLIED)
@pytest.mark.parametrize(
    ("axis", "given", "broadcast"),
    [
        (-1, (24,), (24,)),
        (0, (24,), (24,)),  # Any axis from -1 up is the last.
        (1, (1, 1, 24), (24,)),
        (-2, (5,), (5, 1)),
        (-2, (1, 5, 1), (5, 1)),
        (-1, (1,), (1,)),
    ],
)
def test_quantize_by_multiplication(dtype, format, axis, given, broadcast):
    x = normal((3, 5, 24), "bfloat16")
    scale, zero_point = (uniform(-9, 9, given, seed).astype("bfloat16") for seed in (1, 2))
    expected = x.astype(F) * scale.astype(F).reshape(broadcast)
    expected += zero_point.astype(F).reshape(broadcast)
    result = call("npu_quantize", x, scale, zero_point, dtype, axis, False)
    assert_same_bits(result, stored(format_oracles.sat(expected, format), format))


def test_quantize_divides_along_axis_1_by_default():
    codes = call("npu_quantize", np.full((1, 2, 2), 8, F), F([2, 4]), None, torch.int8)
    assert codes.tolist() == [[[4, 4], [2, 2]]]


@pytest.mark.parametrize(
    ("x", "scale", "zero_point", "dtype", "expected"),
    [
        ([2.0**32] * 10, 0.5, 1, torch.quint8, [255] * 10),
        ([np.inf] * 10, 0.5, 1, torch.quint8, [255] * 10),
        ([2.5] * 65, 1, 0, torch.qint8, [2] * 65),
        ([-2.5], 5 / 255, 153, torch.quint8, [26]),
        ([2.5, np.nan], 1, 1, torch.qint8, [4, 0]),  # The zero point is added before rounding.
    ],
)
def test_quantize_at_ties_and_limits(x, scale, zero_point, dtype, expected):
    codes = call("npu_quantize", F(x), F([scale]), np.int32([zero_point]), dtype)
    assert codes.tolist() == expected


@pytest.mark.parametrize(
    ("dst_dtype", "format"),
    [(None, "int8"), (torch.int8, "int8"), (torch.qint8, "int8"), (torch.quint4x2, "int4")],
)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("offset", [None, 2.5])
def test_group_quant(dst_dtype, format, dtype, offset):
    sizes = [0, 128, 0, 128, 0]
    x, scale = normal((256, 24), dtype), uniform(-9, 9, (5, 24)).astype(dtype)
    result = call(
        "npu_group_quant",
        x,
        scale,
        np.cumsum(sizes, dtype=np.int32),
        offset=offset and np.array([offset], dtype),
        dst_dtype=dst_dtype,
    )
    expected = x.astype(F) * np.repeat(scale.astype(F), sizes, axis=0) + F(offset or 0)
    assert_same_bits(result, stored(format_oracles.sat(expected, format), format))


def assert_same_values(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual.astype(F), expected.astype(F))


@pytest.mark.parametrize(
    ("format", "storage", "src_dtype"),
    [
        ("int8", "int8", torch.int8),
        ("int4", "uint8", torch.quint4x2),
        ("hifloat8", "uint8", torch_npu.hifloat8),
        ("float8_e4m3fn", "float8_e4m3fn", torch.float8_e4m3fn),
        ("float8_e5m2", "float8_e5m2", torch_npu.float8_e5m2),
    ],
)
@pytest.mark.parametrize("dst_dtype", [None, "float16", "bfloat16"])
@pytest.mark.parametrize("per_column", [False, True])
@np.errstate(all="ignore")
def test_anti_quant_of_every_code(format, storage, src_dtype, dst_dtype, per_column):
    codes = every_value(storage).reshape(8, 32)
    values = format_oracles.decode(codes, format)
    scale, offset = (uniform(-2, 2, values.shape[1] if per_column else 1, seed) for seed in (1, 2))
    options = {"dst_dtype": getattr(torch, dst_dtype), "src_dtype": src_dtype} if dst_dtype else {}
    result = call("npu_anti_quant", stored(codes, format), scale, offset=offset, **options)
    assert_same_values(result, ((values + offset) * scale).astype(dst_dtype or "float16"))


def test_anti_quant_without_an_offset_unpacks_from_the_low_nibble():
    words = np.uint32([0xF7654321]).view(np.int32)
    assert call("npu_anti_quant", words, F([2])).tolist() == [2, 4, 6, 8, 10, 12, 14, -2]


CAST_CODES = FLOAT8_CODES | {"float4_e2m1fn": 296, "float4_e1m2fn": 297, "int4": 285}


@pytest.mark.parametrize("format", CAST_CODES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@np.errstate(all="ignore")
def test_dtype_cast_encodes_every_value(format, dtype):
    x = every_value(dtype)
    x = np.where(np.isnan(x.astype(F)), np.zeros_like(x), x)
    result = call("npu_dtype_cast", x, CAST_CODES[format])
    assert_same_bits(result, format_oracles.cast(x, format, saturate=False))


@pytest.mark.parametrize("format", CAST_CODES)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_dtype_cast_decodes_every_code(format, dtype):
    codes = every_value("uint8")
    result = call("npu_dtype_cast", codes, getattr(torch_npu, dtype), CAST_CODES[format])
    assert_same_values(result, format_oracles.decode(codes, format).astype(dtype))


def test_dtype_cast_decodes_e8m0():
    codes = every_value(ml_dtypes.float8_e8m0fnu)
    for arguments in [(codes, torch.float32), (codes.view(np.uint8), torch.float32, 293)]:
        assert_same_values(call("npu_dtype_cast", *arguments), codes.astype(F))


def test_dtype_cast_known_values():
    assert call("npu_dtype_cast", np.int32([1, 2, 3, 4]), torch_npu.int4).tolist() == [33, 67]
    assert call("npu_dtype_cast", np.uint8([33, 67]), torch.int32, 285).tolist() == [1, 2, 3, 4]
    # A tie, the greatest value that does not overflow, and Inf.
    assert call("npu_dtype_cast", F([1.0625, 40959, 40960]), 290).tolist() == [0x09, 0x6E, 0x6F]
    e4m3 = call("npu_dtype_cast", F([1000, 448, 464, 465, -1000, 1 + 2**-4 + 2**-20]), 292)
    np.testing.assert_array_equal(e4m3.astype(F), [np.nan, 448, 448, np.nan, np.nan, 1.125])


@pytest.mark.parametrize(
    "name",
    [
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    ],
)
def test_dtype_cast_to_ordinary_types_is_numpys(name):
    x = F([0, 0.7, 1.5, 2.5, 100.123])
    assert_same_bits(call("npu_dtype_cast", x, getattr(torch, name)), x.astype(name))


@pytest.mark.parametrize(
    ("source", "target"),
    [(torch.float32, torch.float16), (torch.bfloat16, torch.float32), (torch.half, torch.half)],
)
def test_dtype_cast_is_differentiable(source, target):
    x = torch.tensor([1.0, -2.5], dtype=source, device="npu", requires_grad=True)
    y = torch_npu.npu_dtype_cast(x, target)
    (gradient,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    assert (gradient.dtype, gradient.tolist()) == (source, [2, -5])
    assert torch.autograd.grad(gradient.sum(), x)[0].tolist() == [2, 2]


def test_a_gradient_passes_through_fp8_but_not_through_integers():
    x = torch.tensor([1.0, -2.5], device="npu", requires_grad=True)
    narrow = torch_npu.npu_dtype_cast(x, torch.float8_e4m3fn)
    torch_npu.npu_dtype_cast(narrow, torch.float32).sum().backward()
    assert x.grad.tolist() == [1, 1]
    assert not torch_npu.npu_dtype_cast(x, torch_npu.hifloat8).requires_grad


@pytest.mark.parametrize("layout", [0, 2, 29, torch_npu.Format.FRACTAL_NZ])
def test_format_cast_copies_the_values(layout):
    weight = to_npu(integers((5, 7)))
    cast = torch_npu.npu_format_cast(weight.T, layout)
    weight.zero_()
    assert_same_bits(to_numpy(cast), integers((5, 7)).T)


def test_format_cast_is_differentiable():
    x = torch.tensor([1.0, -2.5], device="npu", requires_grad=True)
    torch_npu.npu_format_cast(x, 29).square().sum().backward()
    assert x.grad.tolist() == [2, -5]
