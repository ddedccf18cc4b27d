"""lowcast.torch's results, against the NumPy interface and against torch's own arithmetic."""

import math

import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import lowcast
import lowcast.torch as lt
from support import DYNAMIC_FORMATS, ENCODABLE_FORMATS, arrays_of, to_torch
from torch_calls import CALLS, E4M3, assert_same_tensors, ramp, randn, tensors_of

X = randn(2, 3, 5, 46)
ROWS = X.flatten(0, 2)
CODES = (X * 40).clamp(-128, 127).char()
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def assert_as_numpy(name, *arguments, **options):
    expected = arrays_of(getattr(lowcast, name)(*arguments, **options))
    assert_same_tensors(getattr(lt, name)(*arguments, **options), [*map(to_torch, expected)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("format", ENCODABLE_FORMATS)
def test_cast_and_decode(format, dtype):
    x = (X * 300).to(dtype)
    for rounding in lowcast.format_info(format).roundings:
        assert_as_numpy("cast", x, format, rounding=rounding, saturate=False)
    assert_as_numpy("decode", lt.cast(x, format), format, torch.bfloat16)


@pytest.mark.parametrize(
    ("scale", "zero_point", "granularity"),
    [
        (0.02, None, {}),
        (torch.tensor([[0.02]], dtype=torch.float64), torch.tensor(3.0), {}),
        (0.5, [1, 2, 3], {"axis": 1}),
        (ramp(5, X).bfloat16(), -2, {"axis": -2}),
        (ramp(3, X).reshape(1, 3, 1, 1), torch.arange(3, dtype=torch.uint8), {"axis": 1}),
        (ramp(36, X).reshape(2, 3, 3, 2), 1, {"block": (2, 32)}),
        (0.25, 1, {"axis": -1}),
    ],
)
@pytest.mark.parametrize("format", ["int8", "int4", "int32"])
def test_quantize_dequantize_and_squared_error(format, scale, zero_point, granularity):
    arguments = (format, scale, zero_point)
    q = lowcast.quantize(X, *arguments, **granularity)
    codes = lt.quantize(X, *arguments, **granularity)
    assert_same_tensors(codes, to_torch(q.codes))
    assert_same_tensors(lt.dequantize(codes, *arguments, **granularity), to_torch(q.dequantize()))
    sums = lt.squared_error(X, codes, *arguments, **granularity)
    assert tuple(map(float, sums)) == lowcast.squared_error(X, q)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("mode", ["pertoken", "perchannel", "pertensor"])
@pytest.mark.parametrize("format", DYNAMIC_FORMATS)
def test_dynamic_quant(format, mode, symmetric):
    smooth = ramp(30 if mode == "perchannel" else 46, X)
    options = {"mode": mode, "symmetric": symmetric, "smooth_scales": smooth, "dst_type_max": 15}
    assert_as_numpy("dynamic_quant", ROWS, format, **options)
    q = lowcast.dynamic_quant(ROWS, format, **options)
    codes, *parts = lt.dynamic_quant(ROWS, format, **options)
    assert_same_tensors(lt.dequantize(codes, format, *parts, axis=q.axis), to_torch(q.dequantize()))


def test_the_other_operators_that_numpy_has():
    ends, scales = [0, 12, 12, 30, 30], [1, 2, 3, 4, 5]
    assert_as_numpy("dynamic_quant", ROWS, smooth_scales=ROWS[:5], group_index=ends)
    assert_as_numpy("quant_max", X.half(), 0.1, "hifloat8", rounding="hybrid")
    assert_as_numpy("grouped_quant_max", ROWS, scales, ends, E4M3)
    assert_as_numpy("block_quant", X, E4M3)
    assert_as_numpy("block_quant", X, "int4", (2, 8), scale_dtype=torch.bfloat16)
    assert_as_numpy("mx_quant", X, E4M3)
    options = {"axis": 2, "block_size": 2, "scale_rule": "even", "rounding": "floor"}
    assert_as_numpy("mx_quant", X, "float4_e2m1fn", **options)
    assert_as_numpy("adaptive_avg_pool2d", X.bfloat16(), (None, 7))
    assert_as_numpy("ifmr", X)
    options = {"min_percentile": 0.9, "max_percentile": 0.95, "search_start": 0.5, "bits": 4}
    assert_as_numpy("ifmr", X, search_end=2, search_step=0.3, with_offset=False, **options)
    assert_as_numpy("ifmr", X, X.min(), X.max(), X.histc(64).cumsum(0), **options)


def test_the_operators_have_the_defaults_of_the_functions():
    for name, arguments in {
        "cast": (X * 300, E4M3),
        "dynamic_quant": (X,),
        "block_quant": (X.reshape(2, -1), E4M3),
        "mx_quant": (X, E4M3),
        "scale_cast": (X, "int8", ramp(46, X) * 64),
        "decode": (CODES, "int8"),
        "ifmr": (X,),
    }.items():
        result = tensors_of(getattr(torch.ops.lowcast, name)(*arguments))[:2]
        assert_same_tensors(result, getattr(lt, name)(*arguments))


def test_ascends_limits_on_scales():
    ones = torch.ones(1, 32)
    assert lt.block_quant(ones, "hifloat8", dst_type_max=16)[1].item() == 1 / 16
    assert lt.block_quant(ones * 448, E4M3, max_scale=0.5)[1].item() == 0.5

    def mx_scale(x, **options):
        return lt.mx_quant(x, E4M3, scale_rule="ceil", **options)[1].float().item()

    assert mx_scale(ones, dst_type_max=4) == 1 / 4
    assert mx_scale(ones, dst_type_max=4, min_amax=8) == 2
    assert mx_scale(ones * 1.001, dst_type_max=4) == 1 / 2
    assert mx_scale(ones * 1.001, dst_type_max=4, bfloat16_amax=True) == 1 / 4


def saturated(values):
    return values.round().clamp(-128, 127).char()


def test_casts_with_a_scale_and_a_shift():
    scale, offset = ramp(46, X) * 99, torch.arange(46)
    assert lt.scale_cast(X, "int8", scale, offset).equal(saturated(X * scale + offset))
    divisor = ramp(3, X).reshape(1, 3, 1, 1)
    codes = lt.scale_cast(X, "int8", divisor, 0.5, axis=1, divide=True)
    assert codes.equal(saturated(X / divisor + 0.5))
    scales = torch.stack([scale, -scale, 2 * scale])
    by_row = scales.repeat_interleave(torch.tensor([10, 0, 20]), 0)
    codes = lt.grouped_scale_cast(ROWS, "int8", scales, [10, 10, 30], 3)
    assert codes.equal(saturated(ROWS * by_row + 3))
    values = lt.scale_decode(CODES, "int8", scale, offset, dtype=torch.float16)
    assert values.equal(((CODES.float() + offset) * scale).half())


def test_matmul_epilogue():
    product, scale, rows, bias = (ROWS * 9000).int(), ramp(46, X), ramp(30, X), ROWS[0]
    result = lt.matmul_epilogue(product, scale, pertoken_scale=rows, bias=bias, dtype=torch.half)
    assert result.equal((product * scale * rows[:, None] + bias).half())
    codes = lt.matmul_epilogue(product, 0.001, bias=product[1], offset=5, dtype=torch.int8)
    assert codes.equal(saturated(((product + product[1]) * 0.001).round() + 5))


def test_a_bias_may_carry_an_int32_sum_past_its_limit():
    product, bias = torch.randint(-(2**31), 2**31, (2, 999), dtype=torch.int32)
    product[:2], bias[:2] = torch.tensor([2**31 - 1, -(2**31)]), torch.tensor([1, -1])
    assert lt.matmul_epilogue(product, 1, bias=bias).equal((product.long() + bias).float())
    with pytest.raises(ValueError, match="is 2147483648, which does not fit int32"):
        lt.matmul_epilogue(product, 1, bias=bias, dtype=torch.int32)


@pytest.mark.parametrize("zero_point", [None, 3, [1, -2, 5]])
def test_pooling_of_codes(zero_point):
    zeros = torch.tensor(zero_point or 0).reshape(-1, 1, 1)
    # Windows of 4, whose float means are exact and often ties.
    expected = F.adaptive_avg_pool2d((CODES[:, :, :4] - zeros).float(), (2, 23)).round() + zeros
    pooled = lt.quantized_adaptive_avg_pool2d(CODES[:, :, :4], (2, 23), zero_point)
    assert_same_tensors(pooled, expected.char())


def test_codes_in_other_dtypes():
    fp8, fp4 = lt.cast(X, E4M3), lt.cast(X, "float4_e2m1fn")
    assert lt.decode(fp8.view(torch.uint8), E4M3).equal(fp8.float())
    as_torchs = fp4.view(torch.float4_e2m1fn_x2)
    assert lt.decode(as_torchs, "float4_e2m1fn").equal(lt.decode(fp4, "float4_e2m1fn"))


VIEWS = {
    "channels-last": X.contiguous(memory_format=torch.channels_last),
    "transposed": X.mT.contiguous().mT,
    "sliced": X[:, 1:, ::2, 1:-1],
    "expanded": X[:1, :, :1].expand(2, 3, 4, 46),
    "negated lazily": torch.complex(X, X).conj().imag,
    "a parameter": torch.nn.Parameter(X),
}


@each_call
@pytest.mark.parametrize("x", VIEWS.values(), ids=VIEWS)
def test_a_view_gives_what_its_copy_does(call, x):
    copy = torch.empty(x.shape).copy_(x.detach())
    for got, wanted in zip(tensors_of(call(x)), tensors_of(call(copy)), strict=True):
        if got.element_size() == 1:
            assert_same_tensors(got, wanted)
        else:  # Sums may be taken in another order.
            torch.testing.assert_close(got, wanted)


@each_call
def test_torchs_global_settings_change_nothing(call):
    expected = call(X)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
            assert_same_tensors(call(X), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_inputs_that_trip_other_libraries():
    def codes(*arguments):
        return lt.dynamic_quant(*arguments)[0].float().tolist()

    padded = torch.tensor([[0, 0, 0, 0], [1, -3, 0.5, 4]])
    assert codes(padded) == [[0, 0, 0, 0], [32, -95, 16, 127]]
    assert codes(torch.tensor([[0, 0.1]]).half(), "float8_e5m2") == [[0, 57344]]
    assert codes(torch.tensor([[1.0, 3, 4], [4, 1, -1]]).T) == [[32, 127], [127, 42], [127, -32]]
    near_the_limit = torch.tensor([1000, 448, 464, 465, -1000, 1 + 2**-4 + 2**-20])
    assert lt.cast(near_the_limit, E4M3).view(torch.uint8).tolist() == [
        *b"\x7e\x7e\x7e\x7e\xfe\x39"
    ]
    assert lt.quantize(torch.tensor([2**32, math.inf] * 5), "uint8", 0.5, 1).tolist() == [255] * 10
    assert lt.quantize(torch.full([65], 2.5), "int8", 1).tolist() == [2] * 65
    assert lt.quantize(torch.tensor(-2.5), "uint8", 5 / 255, 153).item() == 26
    scale = torch.tensor([0, 255], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    least, nan = lt.dequantize(lt.cast(torch.ones(2), E4M3), E4M3, scale, block=1).tolist()
    assert least == 2**-127
    assert math.isnan(nan)
    assert lt.block_quant(torch.ones(576, 128), E4M3, (128, 128))[1].shape == (5, 1)


def test_windows_that_trip_other_libraries():
    ones = torch.ones(1, 5877, 3697, dtype=torch.bfloat16)
    assert lt.adaptive_avg_pool2d(ones, (2855, 1)).unique().tolist() == [1]
    assert lt.adaptive_avg_pool2d(torch.ones(1, 2902, 2902), 1).item() == 1
    full = torch.full((1, 2902, 2902), 255, dtype=torch.uint8)
    assert lt.quantized_adaptive_avg_pool2d(full, 1).item() == 255


def test_flush_to_zero_changes_nothing():
    x = torch.tensor([[0, 1e-37, -1e-37]])
    if not torch.set_flush_denormal(True):
        pytest.skip("PyTorch cannot turn on flush-to-zero on this CPU")
    try:
        assert lt.dynamic_quant(x)[0].tolist() == [[0, 127, -127]]
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lt.cast(X, "int7"), ValueError, "cast: .*int7"),
        (lambda: lt.cast(X, "int8", rounding="up"), ValueError, "cast: .*up"),
        (lambda: lt.cast(CODES, "int8"), TypeError, "cast: x .* not int8"),
        (lambda: lt.cast(X > 0, "int8"), TypeError, "cast: x .*bool"),
        (lambda: lt.cast(torch.ones([1] * 9), "int8"), ValueError, "cast: x has rank 9"),
        (
            lambda: lt.decode(lt.cast(X, E4M3), "float8_e5m2"),
            TypeError,
            "decode: .*not float8_e4m3",
        ),
        (lambda: lt.decode(CODES, "int8", torch.int32), TypeError, "decode: dtype .* not int32"),
        (lambda: lt.decode(CODES, "int8", 99), TypeError, "decode: dtype .* not 99"),
        (lambda: lt.quantize(X, "int8", None), TypeError, "quantize: scale .* not None"),
        (lambda: lt.adaptive_avg_pool2d(X, 2**22), torch.OutOfMemoryError, "out of memory"),
        (lambda: lt.quantize(X, "int8", 0), ValueError, "quantize: scale must be finite"),
        (lambda: lt.quantize(X, "int8", X[0, 0, 0] > 0), TypeError, "quantize: scale .*bool"),
        (lambda: lt.quantize(X, "int8", 1, 0.5), ValueError, r"quantize: zero_point .* 0\.5"),
        (lambda: lt.quantize(X, "int8", 1, 2**32), ValueError, "quantize: zero_point .*4294967296"),
        (lambda: lt.quantize(X, "int8", 1, axis=2**32), ValueError, "quantize: axis is out of"),
        (lambda: lt.quantize(X, "int8", 1, axis=4), ValueError, "quantize: axis 4 is out of"),
        (lambda: lt.quantize(X, "int8", 1, axis=0, block=2), ValueError, "axis or block, not both"),
        (lambda: lt.dynamic_quant(X, mode="row"), ValueError, "dynamic_quant: .*row"),
        (lambda: lt.grouped_quant_max(X, [1], [1.5], E4M3), ValueError, r"group_list .* 1\.5"),
        (lambda: lt.block_quant(X, E4M3, (1, 2, 3)), ValueError, r"block_quant: block must be"),
        (lambda: lt.ifmr(X, 0, 1), ValueError, "ifmr: give data_min, data_max and cumsum"),
        (lambda: lt.ifmr(X, X, 1, [1]), ValueError, "ifmr: data_min must be one value"),
        (lambda: lt.adaptive_avg_pool2d(X, []), ValueError, "output_size must be one integer or"),
        (lambda: torch.ops.lowcast.adaptive_avg_pool2d(X, []), ValueError, "output_size must be"),
        (lambda: lt.adaptive_avg_pool2d(X, 1136033460), ValueError, "over the limit"),
        (lambda: lt.adaptive_avg_pool2d(X[0, 0, 0], (None, 1)), ValueError, "must have rank 3"),
        (lambda: lt.quantized_adaptive_avg_pool2d(X, 1), TypeError, "not float32"),
        (lambda: lt.quantized_adaptive_avg_pool2d(CODES, 1, [1, 2]), ValueError, "per channel"),
        (lambda: lt.quantized_adaptive_avg_pool2d(CODES[0, 0], 1, [1, 2]), ValueError, "channel"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(524_289, 4096, dtype=torch.bfloat16)
    x[-1] = 1
    codes, _ = lt.dynamic_quant(x)
    assert codes[-1].unique().tolist() == [127]
    assert not codes[:-1].any()
