"""npu_quant_matmul and npu_trans_quant_param against NumPy, and vllm-ascend's W8A8 layers."""

import numpy as np
import pytest
import torch
import torch_npu

import format_oracles
from npu_arrays import FLOAT8_CODES, call, integers
from support import assert_same_bits, normal, to_torch, uniform

F = np.float32
M, K, N = 5, 70, 24
X1, X2 = integers((M, K), seed=1), integers((K, N), seed=2)
PRODUCT = X1.astype(np.int32) @ X2.astype(np.int32)
SCALE = uniform(-0.01, 0.01, N)
OFFSET = uniform(-300, 300, N, seed=3)
INT_BIAS = integers(N, "int32", low=-9999, high=9999)


def truncated(scale):
    return (scale.view(np.uint32) & 0xFFFFE000).view(F)


def s9(values):
    return np.clip(np.rint(values), -256, 255)


def as_int8(sums, scale, offset):
    return np.clip(s9(sums.astype(F) * scale) + s9(offset), -128, 127).astype(np.int8)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("scale_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("bias_dtype", [None, "int32", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("pertoken", [False, True])
def test_float_results(dtype, scale_dtype, bias_dtype, pertoken):
    scale = SCALE.astype(scale_dtype)
    rows = uniform(0.5, 2, M) if pertoken else None
    bias = INT_BIAS if bias_dtype == "int32" else bias_dtype and normal(N, bias_dtype)
    options = {"pertoken_scale": rows, "bias": bias, "output_dtype": getattr(torch, dtype)}

    factor = truncated(scale.astype(F)) if dtype == "float16" and not pertoken else scale.astype(F)
    expected = (PRODUCT + (bias if bias_dtype == "int32" else 0)).astype(F) * factor
    if pertoken:
        expected *= rows[:, None]
    if bias_dtype not in (None, "int32"):
        expected += bias.astype(F)
    assert_same_bits(call("npu_quant_matmul", X1, X2, scale, **options), expected.astype(dtype))


@pytest.mark.parametrize("scale", [SCALE, SCALE[:1]], ids=["n scales", "one scale"])
@pytest.mark.parametrize("offset", [None, OFFSET, F([2.5])], ids=["none", "n offsets", "a tie"])
def test_int8_is_the_default_result(scale, offset):
    expected = as_int8(PRODUCT + INT_BIAS, truncated(scale), 0 if offset is None else offset)
    assert_same_bits(
        call("npu_quant_matmul", X1, X2, scale, offset=offset, bias=INT_BIAS), expected
    )
    words = call("npu_trans_quant_param", scale, offset)
    assert_same_bits(call("npu_quant_matmul", X1, X2, words, bias=INT_BIAS), expected)
    # Ascend's own example passes the offset both ways.
    result = call("npu_quant_matmul", X1, X2, words, offset=offset, bias=INT_BIAS)
    assert_same_bits(result, expected)


def test_the_scale_loses_its_low_13_bits_before_an_int8_result():
    x1, x2, scale = np.int8([[1]]), np.int8([[1]]), F([2.5 + 2**-12])
    assert call("npu_quant_matmul", x1, x2, scale).tolist() == [[2]]


def test_int32_results_are_the_unscaled_sums():
    result = call("npu_quant_matmul", X1, X2, SCALE, bias=INT_BIAS, output_dtype=torch.int32)
    assert_same_bits(result, PRODUCT + INT_BIAS)


@pytest.mark.parametrize("depth", [64, 2049])
def test_the_largest_products_are_exact(depth):
    x1, x2 = np.full((33, depth), 127, "int8"), np.full((depth, 32), 127, "int8")
    result = call("npu_quant_matmul", x1, x2, F([1]), output_dtype=torch_npu.int32)
    assert (result == 127 * 127 * depth).all()


@pytest.mark.parametrize("bits", [np.uint32, np.int32])
def test_a_checkpoints_int64_holds_a_whole_float32(bits):
    words = SCALE.view(bits).astype(np.int64)
    result = call("npu_quant_matmul", X1, X2, words, output_dtype=torch.float16)
    assert_same_bits(result, (PRODUCT.astype(F) * SCALE).astype(np.float16))
    assert_same_bits(call("npu_quant_matmul", X1, X2, words), as_int8(PRODUCT, SCALE, 0))


@pytest.mark.parametrize(
    ("batch1", "batch2"), [((3,), ()), ((), (3,)), ((2, 1), (3,)), ((1,), (1,)), ((0,), (1,))]
)
def test_batches_broadcast(batch1, batch2):
    x1, x2 = integers((*batch1, M, K)), integers((*batch2, K, N), seed=1)
    rows, bias = uniform(0.5, 2, M), INT_BIAS.reshape(1, 1, N)
    options = {"pertoken_scale": rows, "bias": bias, "output_dtype": torch.bfloat16}
    expected = (x1.astype(np.int32) @ x2.astype(np.int32) + INT_BIAS).astype(F) * SCALE
    result = call("npu_quant_matmul", x1, x2, SCALE, **options)
    assert_same_bits(result, (expected * rows[:, None]).astype("bfloat16"))


@pytest.mark.parametrize(
    "formats",
    [("float8_e4m3fn", "float8_e4m3fn"), ("float8_e5m2", "float8_e4m3fn"), ("hifloat8",) * 2],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("autocast", [False, True])
def test_8_bit_float_operands(formats, dtype, autocast):
    # Whole numbers, whose sums are exact in float32 in any order, but not in 16 bits.
    x1, x2 = (format_oracles.cast(x, format) for x, format in zip((X1, X2), formats, strict=True))
    product = format_oracles.decode(x1, formats[0]) @ format_oracles.decode(x2, formats[1])
    options = {"output_dtype": getattr(torch, dtype)}
    if formats[0] == "hifloat8":
        options |= dict.fromkeys(["x1_dtype", "x2_dtype"], FLOAT8_CODES["hifloat8"])
    with torch.autocast("npu", enabled=autocast):
        result = call("npu_quant_matmul", x1, x2, SCALE, **options)
    assert_same_bits(result, (product * SCALE).astype(dtype))


def test_dtype_arguments_that_repeat_the_tensors_own_change_nothing():
    options = {"pertoken_scale": uniform(1, 2, M), "output_dtype": torch.float16}
    own = {"x1_dtype": torch.int8, "x2_dtype": 258, "scale_dtype": 256, "pertoken_scale_dtype": 6}
    assert_same_bits(
        call("npu_quant_matmul", X1, X2, SCALE, **options, **own, group_sizes=[0, 0, 0]),
        call("npu_quant_matmul", X1, X2, SCALE, **options),
    )


@pytest.mark.parametrize("scale", [SCALE, SCALE[:1]], ids=["n scales", "one scale"])
@pytest.mark.parametrize("offset", [None, OFFSET, F([-2.5])], ids=["none", "n offsets", "a tie"])
def test_trans_quant_param(scale, offset):
    expected = [
        int(truncated(s).view(np.uint32)) + int(s9(o)) % 512 * 2**37 + 2**46
        for s, o in np.broadcast(scale, 0 if offset is None else offset)
    ]
    assert_same_bits(call("npu_trans_quant_param", scale, offset), np.int64(expected))


class Layer:
    """A float layer, and its weight as vllm-ascend holds it: int8 [k, n], a scale per column."""

    def __init__(self, dtype):
        self.x = to_torch(normal((32, 256)) + F(0.5)).to(dtype).npu()
        weight = to_torch(normal((64, 256), seed=1) / 16).to(dtype).npu()
        self.bias = to_torch(normal(64, seed=2)).to(dtype).npu()
        self.expected = torch.nn.functional.linear(
            self.x.float(), weight.float(), self.bias.float()
        )
        codes, self.weight_scale = torch_npu.npu_dynamic_quant(weight)
        self.w = torch_npu.npu_format_cast(codes.transpose(0, 1).contiguous(), 29)

    def check(self, output):
        assert (output.dtype, output.shape) == (self.x.dtype, self.expected.shape)
        # Each side's rounding noise is about 0.7% of its values.
        assert 0.003 < (output - self.expected).norm() / self.expected.norm() < 0.012


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_vllm_ascends_dynamic_w8a8_layer(dtype):
    layer = Layer(dtype)
    x, w, bias = layer.x, layer.w, layer.bias
    weight_scale = layer.weight_scale.to(dtype if dtype == torch.bfloat16 else torch.float32)

    q, s = torch_npu.npu_dynamic_quant(x, dst_type=torch.int8)
    output = torch_npu.npu_quant_matmul(
        q, w, weight_scale, pertoken_scale=s, bias=bias, output_dtype=x.dtype
    )
    layer.check(output)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_vllm_ascends_static_w8a8_layer(dtype):
    layer = Layer(dtype)
    x, w = layer.x, layer.w
    input_scale = torch.full((256,), 2**-5, dtype=dtype, device="npu")
    input_offset = torch.full((256,), -16, dtype=dtype, device="npu")
    deq_scale = 2**-5 * layer.weight_scale
    quant_bias = ((layer.bias / deq_scale).round() + 16 * w.sum(0)).int()
    if dtype == torch.float16:  # Such checkpoints store the scale's bits.
        deq_scale = deq_scale.view(torch.int32).long()

    q = torch_npu.npu_quantize(x, 1 / input_scale, input_offset, torch.qint8, -1, False)
    output = torch_npu.npu_quant_matmul(q, w, deq_scale, bias=quant_bias, output_dtype=dtype)
    layer.check(output)


@pytest.mark.parametrize("batch", [(), (2,)], ids=["matrices", "batches"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.bfloat16], ids=str)
def test_a_sum_past_int32_is_refused(batch, dtype):
    x1 = np.full((*batch, 1, 140_000), 127, np.int8)
    with pytest.raises(RuntimeError, match=r"npu_quant_matmul: .* 2258060000, which int32 cannot"):
        call("npu_quant_matmul", x1, x1.swapaxes(-1, -2), F([1]), output_dtype=dtype)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_bias_may_carry_a_sum_past_int32(sign):
    arguments = (np.int8([[127]]), np.int8([[127 * sign]]), F([2**-25]))
    bias = np.int32([(2**31 - 1) * sign])
    for dtype in (torch.int8, torch.bfloat16):
        result = call("npu_quant_matmul", *arguments, bias=bias, output_dtype=dtype)
        assert result.tolist() == [[64 * sign]]
    with pytest.raises(RuntimeError, match=r"npu_quant_matmul: .*int32"):
        call("npu_quant_matmul", *arguments, bias=bias, output_dtype=torch.int32)
