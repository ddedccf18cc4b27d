"""QuantizedTensor's accessors, against PyTorch's, and how it is built, copied and pickled."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import lowcast
from support import assert_same_bits, channels_last, is_channels_last, normal, uniform

pytestmark = pytest.mark.filterwarnings("ignore:.*quantized tensor.*deprecated")
needs_torch_quantization = pytest.mark.skipif(
    not hasattr(torch, "quantize_per_tensor"), reason="this PyTorch has no quantized tensors"
)

TORCH_TYPES = {"int8": "qint8", "uint8": "quint8", "int32": "qint32"}
X = normal((2, 3, 4, 6))


def assert_same_as_torch(q, theirs):
    assert q.shape == tuple(theirs.shape)
    assert f"torch.{q.qscheme}" == str(theirs.qscheme())
    assert_same_bits(q.codes, theirs.int_repr().numpy())
    np.testing.assert_array_equal(q.dequantize(), theirs.dequantize().numpy(), strict=True)


@needs_torch_quantization
@pytest.mark.parametrize("format", TORCH_TYPES)
def test_per_tensor_agrees_with_torch(format, target):
    # PyTorch multiplies by the reciprocal, which only for a power of two is exact.
    x, scale = normal((9, 130)), 2.0**-6
    theirs = torch.quantize_per_tensor(
        torch.tensor(x), scale, 7, getattr(torch, TORCH_TYPES[format])
    )
    q = lowcast.quantize(x, format, scale, 7)
    assert_same_as_torch(q, theirs)
    assert (q.scale.tolist(), q.zero_point.tolist()) == (
        [theirs.q_scale()],
        [theirs.q_zero_point()],
    )
    assert (q.axis, q.block) == (None, x.shape)


@needs_torch_quantization
@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("format", TORCH_TYPES)
def test_per_channel_agrees_with_torch(format, axis, target):
    zero_points = torch.arange(X.shape[axis])
    scales = 2.0 ** (-3.0 - zero_points.double())
    dtype = getattr(torch, TORCH_TYPES[format])
    theirs = torch.quantize_per_channel(torch.tensor(X), scales, zero_points, axis, dtype)
    q = lowcast.quantize(X, format, scales, zero_points, axis=axis - 4)
    assert_same_as_torch(q, theirs)
    assert q.axis == theirs.q_per_channel_axis()
    assert_same_bits(q.scale, theirs.q_per_channel_scales().float().numpy())
    assert_same_bits(q.zero_point, theirs.q_per_channel_zero_points().int().numpy())


@needs_torch_quantization
def test_built_from_the_parts_of_a_torch_tensor(target):
    scales = torch.tensor(uniform(0.01, 0.05, 3))
    theirs = torch.quantize_per_channel(
        torch.tensor(X), scales, torch.tensor([0, 99, 255]), 1, torch.quint8
    )
    q = lowcast.QuantizedTensor(
        theirs.int_repr(),
        "uint8",
        theirs.q_per_channel_scales(),
        theirs.q_per_channel_zero_points(),
        axis=theirs.q_per_channel_axis(),
    )
    assert_same_as_torch(q, theirs)


@needs_torch_quantization
def test_a_quantized_torch_tensor_is_refused_with_the_reason():
    theirs = torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8)
    with pytest.raises(TypeError, match=r"^QuantizedTensor: cannot read codes.*(?i:qint)"):
        lowcast.QuantizedTensor(theirs, "int8", 1)


@needs_torch_quantization
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_empty_quantized_agrees_with_torch(layout):
    theirs = torch._empty_affine_quantized(
        X.shape, scale=0.25, zero_point=3, dtype=torch.quint8, memory_format=layout
    )
    q = lowcast.empty_quantized(
        theirs.shape, "uint8", 0.25, 3, channels_last=layout == torch.channels_last
    )
    assert (q.shape, q.codes.strides, q.codes.dtype) == (X.shape, theirs.stride(), np.uint8)
    assert (q.scale.item(), q.zero_point.item()) == (theirs.q_scale(), theirs.q_zero_point())


def test_accessors_of_a_blocked_4_bit_tensor():
    q = lowcast.quantize(X, "int4", np.ones((2, 3, 2, 2)), block=(3, 4))
    assert (q.format, q.qscheme, q.axis) == ("int4", "per_block_affine", None)
    assert (q.shape, q.codes.shape, q.block) == (X.shape, (2, 3, 4, 3), (1, 1, 3, 4))
    assert q.zero_point is None
    assert q.nbytes == X.size // 2 + 4 * 24
    assert "(2, 3, 4, 6)" in repr(q)
    assert "block=(1, 1, 3, 4)" in repr(q)


@pytest.mark.parametrize(
    "spelling",
    [2, 2.0, [2], [[2.0]], np.int64(2), np.float16(2), np.longdouble(2), torch.tensor(2.0)]
    + [np.array(2, dtype) for dtype in (">f4", ">i4", "uint64", "bfloat16", "float8_e4m3fn")],
    ids=repr,
)
def test_one_number_in_any_spelling(spelling):
    expected = lowcast.quantize(X, "int8", np.float32([2]), np.int32([2]))
    assert_same_bits(lowcast.quantize(X, "int8", spelling, spelling), expected)
    if np.ndim(spelling) < 2:
        expected = lowcast.quant_max(X, np.float32([2]), "hifloat8")
        assert_same_bits(lowcast.quant_max(X, spelling, "hifloat8"), expected)


def test_per_channel_numbers_may_be_single_or_keep_their_axes():
    expected = lowcast.quantize(X, "int8", [0.5] * 3, [4] * 3, axis=1)
    assert_same_bits(lowcast.quantize(X, "int8", 0.5, 4, axis=1), expected)
    kept = np.ones((1, 3, 1, 1))
    assert_same_bits(lowcast.quantize(X, "int8", 0.5 * kept, 4 * kept, axis=1), expected)


def test_the_constructor_keeps_its_arrays():
    codes, scale = np.zeros((2, 4), np.uint8), np.ones(2, np.float32)
    q = lowcast.QuantizedTensor(codes, "float8_e5m2", scale, axis=0)
    assert q.codes.dtype == ml_dtypes.float8_e5m2
    assert np.shares_memory(q.codes, codes)
    assert np.shares_memory(q.scale, scale)


def test_results_do_not_share_their_scales_with_arguments():
    scale, zero_point = np.ones(1, np.float32), np.ones(1, np.int32)
    q = lowcast.quantize(X, "int8", scale, zero_point)
    results = [q, lowcast.empty_quantized(3, "int8", scale, zero_point)]
    scale[0] = zero_point[0] = 5
    lowcast.adaptive_avg_pool2d(q, 1).scale[0] = 5
    assert [(r.scale.item(), r.zero_point.item()) for r in results] == [(1, 1)] * 2


TENSORS = {
    "per tensor": lambda: lowcast.quantize(X, "uint8", 0.1, 128),
    "per channel": lambda: lowcast.quantize(X, "float8_e4m3fn", [1, 2, 3], axis=1),
    "e8m0 blocks": lambda: lowcast.quantize(
        X, "float4_e2m1fn", np.ones((2, 3, 4, 2), ml_dtypes.float8_e8m0fnu), block=4
    ),
    "channels-last": lambda: lowcast.quantize(channels_last(X), "int32", 0.1),
    "float offsets": lambda: lowcast.dynamic_quant(X, "hifloat8", symmetric=False),
    "vector": lambda: lowcast.dynamic_quant(X.ravel(), symmetric=False),
    "odd scales": lambda: lowcast.dynamic_quant([[0, 0], [1, np.inf], [np.nan, 1]]),
    "no axes": lambda: lowcast.quantize(1.5, "int8", 0.5),
    "no columns": lambda: lowcast.dynamic_quant(np.ones((2, 3, 0))),
}


def saved_and_loaded(q, folder):
    q.save(folder / "q.safetensors")
    return lowcast.QuantizedTensor.load(folder / "q.safetensors")


def pickler(protocol):
    return lambda q, folder: pickle.loads(pickle.dumps(q, protocol))


COPIERS = {
    "copy": lambda q, folder: copy.copy(q),
    "deepcopy": lambda q, folder: copy.deepcopy(q),
    "file": saved_and_loaded,
} | {f"pickle {protocol}": pickler(protocol) for protocol in (0, 2, 4, 5)}


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("tensor", TENSORS)
def test_a_copy_is_the_same_tensor(tensor, copier, tmp_path):
    q = TENSORS[tensor]()
    twin = COPIERS[copier](q, tmp_path)
    assert_same_bits(twin, q)
    assert_same_bits(twin.dequantize(), q.dequantize())
    for name in ("format", "shape", "block", "qscheme", "axis"):
        assert getattr(twin, name) == getattr(q, name)
    assert (
        is_channels_last(twin.codes) if tensor == "channels-last" else twin.codes.flags.contiguous
    )
    assert np.shares_memory(twin.codes, q.codes) == (copier == "copy" and q.codes.size > 0)


def test_a_pickle_names_no_private_module():
    assert b"lowcast._" not in pickle.dumps(TENSORS["per tensor"]())
