"""The calls that take their scales from the data, against NumPy and torchao."""

import numpy as np
import pytest
import torch
import torch_npu

import format_oracles
import operator_oracles
from npu_arrays import FLOAT8_CODES, call, stored, to_npu, to_numpy
from support import assert_same_bits, normal, output_of, to_torch, uniform

F = np.float32
DST_TYPES = {"int8": torch.int8, "int4": torch.quint4x2, **FLOAT8_CODES}
SYMMETRIC = {"npu_dynamic_quant": True, "npu_dynamic_quant_asymmetric": False}


@pytest.mark.parametrize("name", SYMMETRIC)
@pytest.mark.parametrize("format", DST_TYPES)
@pytest.mark.parametrize("mode", ["pertoken", "perchannel", "pertensor"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_dynamic_quant(name, format, mode, dtype):
    x = normal((2, 5, 72), dtype)
    smooth = uniform(0.5, 2, (5, 1) if mode == "perchannel" else 72).astype(dtype)
    result = call(
        name, x, smooth_scales=smooth.ravel(), dst_type=DST_TYPES[format], quant_mode=mode
    )
    codes, *parameters = operator_oracles.dynamic_quant(x, format, mode, SYMMETRIC[name], smooth)
    assert_same_bits(result, (stored(codes, format), *parameters))


@pytest.mark.parametrize("name", SYMMETRIC)
@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
def test_each_expert_has_its_own_smoothing(name, index_dtype):
    sizes = [0, 128, 0, 128, 0]
    x, smooth = normal((256, 16), "float16"), uniform(0.5, 2, (5, 16)).astype("float16")
    result = call(name, x, smooth_scales=smooth, group_index=np.cumsum(sizes, dtype=index_dtype))
    rows = np.repeat(smooth, sizes, axis=0)
    assert_same_bits(
        result, operator_oracles.dynamic_quant(x, "int8", "pertoken", SYMMETRIC[name], rows)
    )


@pytest.mark.parametrize("name", SYMMETRIC)
def test_dst_type_max_is_hifloat8s_limit(name):
    x = normal((4, 32), "bfloat16")
    assert_same_bits(
        call(name, x, dst_type=torch_npu.hifloat8, dst_type_max=15.0),
        operator_oracles.dynamic_quant(x, "hifloat8", symmetric=SYMMETRIC[name], limit=15),
    )


@pytest.mark.parametrize("name", ["int8", "float8_e5m2", "float8_e4m3fn", "int4"])
def test_torchs_dtype_and_torch_npus_code_mean_the_same(name):
    x = normal((4, 32), "float16")
    assert_same_bits(
        call("npu_dynamic_quant", x, dst_type=getattr(torch_npu, name)),
        call("npu_dynamic_quant", x, dst_type=getattr(torch, name.replace("int4", "quint4x2"))),
    )


def test_int4_fills_an_int32_from_the_low_nibble():
    x = np.float16([[1, 2, 3, 4, 5, 6, 7, -1]])
    codes, _ = call("npu_dynamic_quant", x, dst_type=torch.quint4x2)
    assert codes.view(np.uint32).tolist() == [[0xF7654321]]


def test_a_padding_row_stays_zero():
    codes, scale = call("npu_dynamic_quant", np.float16([[0, 0, 0, 0], [1, -3, 0.5, 4]]))
    assert codes.tolist() == [[0, 0, 0, 0], [32, -95, 16, 127]]
    assert scale[0] == 0


def test_a_rows_largest_value_does_not_overflow_e5m2():
    codes, _ = call("npu_dynamic_quant", np.float16([[0, 0, 0.1, 0.1]]), dst_type=torch.float8_e5m2)
    assert codes.astype(F).tolist() == [[0, 0, 57344, 57344]]


@pytest.mark.parametrize("flush", [False, True])
def test_a_denormal_scale_survives(flush):
    x = to_npu(np.array([[0, 1e-37, -1e-37]], "bfloat16"))
    torch.set_flush_denormal(flush)
    try:
        codes, _ = torch_npu.npu_dynamic_quant(x)
    finally:
        torch.set_flush_denormal(False)
    assert codes.tolist() == [[0, 127, -127]]


def test_a_transposed_view():
    x = torch.tensor([[1, 3, 4], [4, 1, -1]], dtype=torch.float16).npu()
    assert torch_npu.npu_dynamic_quant(x.T)[0].tolist() == [[32, 127], [127, 42], [127, -32]]


@pytest.mark.parametrize("width", [1, 46, 1368])
def test_awkward_widths_off_alignment(width):
    flat = normal(3 * width + 1, "float16")
    result = torch_npu.npu_dynamic_quant(to_npu(flat)[1:].view(3, width))
    expected = operator_oracles.dynamic_quant(flat[1:].reshape(3, width), "int8")
    assert_same_bits(tuple(map(to_numpy, result)), expected)


def test_a_forked_child_gets_the_same_codes():
    source = """
        import os, signal
        import lowcast.npu
        lowcast.npu.install()
        import torch, torch_npu

        torch.set_num_threads(2)
        x = torch.randn(1024, 4096, dtype=torch.float16).npu()
        expected = torch_npu.npu_dynamic_quant(x)[0].cpu().numpy().tobytes()
        if os.fork() == 0:
            signal.alarm(20)
            codes, _ = torch_npu.npu_dynamic_quant(x)
            torch.set_num_threads(1)  # torch's own copy would wait for threads that are gone.
            os._exit(codes.cpu().numpy().tobytes() != expected)
        print(os.wait()[1])
    """
    assert output_of(source) == "0"


@pytest.mark.large
def test_more_than_two_billion_elements():
    x = torch.zeros(524289, 4096, dtype=torch.bfloat16, device="npu")
    x[-1] = 1
    codes, _ = torch_npu.npu_dynamic_quant(x)
    assert (codes[-1] == 127).all() and not codes[-2].any()


@np.errstate(all="ignore")
def block_quant(x, format, block, limit=None, cap=np.inf):
    x = x.astype(F)
    amax = abs(x)
    for axis, size in zip((-2, -1), block, strict=True):
        amax = np.maximum.reduceat(amax, np.arange(0, x.shape[axis], size), axis)
    scale = np.minimum(amax / F(limit or format_oracles.LIMITS[format][1]), F(cap))
    each = operator_oracles.per_element(scale, x.shape, (*[1] * (x.ndim - 2), *block))
    return format_oracles.sat(np.where(each == 0, 0, x / each), format), scale


@pytest.mark.parametrize("format", ["int8", *FLOAT8_CODES])
@pytest.mark.parametrize("block", [(1, 128), (64, 192), (128, 128), (256, 64), (512, 256)])
@pytest.mark.parametrize(("shape", "dtype"), [((130, 300), "float16"), ((2, 70, 129), "bfloat16")])
def test_block_quant(format, block, shape, dtype):
    x = normal(shape, dtype)
    x[..., 0, :] = 0
    result = call(
        "npu_dynamic_block_quant",
        x,
        round_mode="round" if format == "hifloat8" else "rint",
        dst_type=DST_TYPES[format],
        row_block_size=block[0],
        col_block_size=block[1],
    )
    assert_same_bits(result, block_quant(x, format, block))


def test_block_quant_defaults_to_int8_in_rows_of_128():
    x = normal((3, 200), "float16")
    assert_same_bits(call("npu_dynamic_block_quant", x), block_quant(x, "int8", (1, 128)))


def test_min_scale_caps_the_scale_at_its_reciprocal():
    x = (normal((2, 128)) * F([[1], [1000]])).astype("float16")
    codes, scale = call("npu_dynamic_block_quant", x, min_scale=0.3)
    assert scale[0, 0] < scale[1, 0] == 1 / F(0.3)
    assert_same_bits((codes, scale), block_quant(x, "int8", (1, 128), cap=1 / F(0.3)))


def test_block_quants_dst_type_max():
    x = normal((2, 128), "float16")
    assert_same_bits(
        call("npu_dynamic_block_quant", x, round_mode="round", dst_type=290, dst_type_max=224.0),
        block_quant(x, "hifloat8", (1, 128), limit=224),
    )


def test_a_partial_block_does_not_change_the_others():
    x = np.ones((576, 128), "float16")
    x[128:] = 4
    codes, scale = call("npu_dynamic_block_quant", x, row_block_size=128)
    assert_same_bits(scale, F([[1], [4], [4], [4], [4]]) / F(127))
    assert (codes[120] == 127).all()


@pytest.mark.parametrize("rows", [1, 128])
def test_block_quant_matches_torchao(rows):
    from torchao.quantization import quant_primitives

    x = to_torch(normal((256, 384), "float16"))
    scale = quant_primitives._choose_scale_float8(x.float(), [rows, 128])
    codes = quant_primitives._quantize_affine_float8(x.float(), scale)
    ours = torch_npu.npu_dynamic_block_quant(x.npu(), dst_type=292, row_block_size=rows)
    assert torch.equal(ours[1].cpu(), scale)
    assert torch.equal(ours[0].cpu().view(torch.uint8), codes.view(torch.uint8))


ROUNDINGS = [
    ("float8_e5m2", "rint"),
    ("float8_e4m3fn", "rint"),
    ("hifloat8", "round"),
    ("hifloat8", "hybrid"),
]


@pytest.mark.parametrize(("format", "rounding"), ROUNDINGS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("sizes", [None, [0, 128, 0, 128, 0]])
def test_quant_max(format, rounding, dtype, sizes):
    x, ends = normal((256, 3, 5), dtype), np.cumsum(sizes or [256])
    scale = uniform(50, 300, len(ends))
    options = {"round_mode": rounding, "dst_dtype": FLOAT8_CODES[format]}
    assert_same_bits(
        call("npu_quant_max", x, scale, group_list=ends if sizes else None, **options),
        operator_oracles.grouped_quant_max(x, scale, ends, format, rounding),
    )


def test_quant_max_defaults_to_e5m2():
    codes, amax = call("npu_quant_max", np.float16([1, -3]), F([2]))
    assert_same_bits((codes, amax), (np.array([2, -6], "float8_e5m2"), np.float16([3])))


@pytest.mark.parametrize(
    ("values", "expected"),
    [([1000, 448, 464, 465, -1000], [0x7E] * 4 + [0xFE]), ([1 + 2**-4 + 2**-20], [0x39])],
)
def test_quant_max_saturates_and_rounds_once(values, expected):
    codes, _ = call("npu_quant_max", F(values), F([1]), dst_dtype=torch.float8_e4m3fn)
    assert codes.view(np.uint8).tolist() == expected


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("with_offset", [False, True])
def test_ifmr(dtype, with_offset):
    data = (normal((8, 500)) + F(0.5)).astype(dtype)
    low, high = data.min().reshape(1), data.max().reshape(1)
    cumsum = np.cumsum(np.histogram(data.astype(F), 128)[0], dtype=np.int32)
    result = call("npu_ifmr", data, low, high, cumsum, 0.99, 0.999, 0.6, 1.2, 0.02, with_offset)
    start = operator_oracles.range_from_cumsum(data.size, low[0], high[0], cumsum, 0.99, 0.999)
    candidates = operator_oracles.ifmr_candidates(*start, with_offset, 8, 0.6, 1.2, 0.02)
    operator_oracles.assert_least_loss(result, candidates, data)


def test_ifmr_keeps_ascends_scale_of_1_for_tiny_data():
    data = F([-1e-6, 0, 2e-6])
    given = (data, data[:1], data[2:], np.int32([2, 3]))
    result = call("npu_ifmr", *given, 1.0, 1.0, 0.7, 1.3, 0.01, True)
    assert_same_bits(result, (F([1]), F([-128])))
