"""QuantizedTensor to and from PyTorch's own quantized tensors."""

import numpy as np
import pytest
import torch

import lowcast
from lowcast.torch import from_torch, to_torch
from support import assert_same_bits, is_channels_last
from torch_calls import randn

pytestmark = [
    pytest.mark.skipif(
        not hasattr(torch, "quantize_per_tensor"), reason="this torch has no quantized tensors"
    ),
    pytest.mark.filterwarnings("ignore:.*deprecated"),
]

X = randn(2, 3, 4, 6)
SCALES = torch.tensor([0.1, 0.02, 0.3], dtype=torch.float64)


@pytest.mark.parametrize("dtype", ["qint8", "quint8", "qint32"])
@pytest.mark.parametrize("axis", [None, 1])
def test_there_and_back(dtype, axis):
    if axis is None:
        theirs = torch.quantize_per_tensor(X, 0.1, 7, getattr(torch, dtype))
    else:
        theirs = torch.quantize_per_channel(X, SCALES, torch.arange(3), 1, getattr(torch, dtype))
    ours = from_torch(theirs)
    assert (ours.format, ours.axis, f"torch.{ours.qscheme}") == (
        dtype[1:],
        axis,
        str(theirs.qscheme()),
    )
    assert ours.scale[0] == np.float32(0.1)
    np.testing.assert_allclose(ours.dequantize(), theirs.dequantize(), rtol=1e-6)

    back = to_torch(ours)
    assert (back.dtype, back.qscheme()) == (theirs.dtype, theirs.qscheme())
    assert back.int_repr().equal(theirs.int_repr())
    assert_same_bits(from_torch(back), ours)


@pytest.mark.parametrize("symmetric", [True, False])
def test_dynamic_scales_and_float_offsets(symmetric):
    ours = lowcast.dynamic_quant(X[0, 0], symmetric=symmetric)
    theirs = to_torch(ours)
    np.testing.assert_allclose(theirs.dequantize(), ours.dequantize(), rtol=1e-6, atol=1e-6)
    assert_same_bits(from_torch(theirs).dequantize(), ours.dequantize())


@pytest.mark.parametrize("axis", [None, 1])
def test_channels_last_is_kept(axis):
    x = X.contiguous(memory_format=torch.channels_last)
    theirs = to_torch(lowcast.quantize(x, "int8", 0.1, axis=axis))
    assert theirs.is_contiguous(memory_format=torch.channels_last)
    assert theirs.int_repr().equal(torch.from_numpy(lowcast.quantize(X, "int8", 0.1).codes))
    assert is_channels_last(from_torch(theirs).codes)


@pytest.mark.parametrize("axis", [None, 1])
def test_transposed_codes(axis):
    codes = X.char().numpy().T
    assert to_torch(lowcast.QuantizedTensor(codes, "int8", 1, axis=axis)).int_repr().tolist() == (
        codes.tolist()
    )


def test_reversed_and_empty_codes():
    codes = np.arange(6, dtype=np.int8)[::-1]
    assert to_torch(lowcast.QuantizedTensor(codes, "int8", 2)).dequantize().tolist() == [
        *range(10, -1, -2)
    ]
    assert from_torch(to_torch(lowcast.QuantizedTensor(codes[:0], "int8", 2))).shape == (0,)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: X, TypeError, "not torch.float32"),
        (lambda: X.numpy(), TypeError, "not ndarray"),
        (lambda: torch.quantize_per_tensor(X, 1, 0, torch.quint4x2), TypeError, "quint4x2"),
        (lambda: torch.quantize_per_tensor(X, 1e-60, 0, torch.qint8), ValueError, "1e-60"),
        (lambda: torch.quantize_per_tensor(X, 1e60, 0, torch.qint8), ValueError, r"1e\+60"),
        (lambda: torch.quantize_per_tensor(X, -1, 0, torch.qint8), ValueError, "negative"),
        (lambda: torch._make_per_tensor_quantized_tensor(X.char(), 1, 300), ValueError, "300"),
    ],
)
def test_from_torch_refuses_by_name(make, error, message):
    with pytest.raises(error, match=f"from_torch: .*{message}"):
        from_torch(make())


@pytest.mark.parametrize(
    ("q", "error", "message"),
    [
        (X, TypeError, "not Tensor"),
        (lowcast.quantize(X, "int4", 1), ValueError, "int4"),
        (lowcast.quantize(X, "float8_e5m2", 1), ValueError, "float8_e5m2"),
        (lowcast.dynamic_quant(X), ValueError, "per_block_affine"),
        (lowcast.QuantizedTensor([1], "int8", 1, 0.5), ValueError, r"whole zero points.*0\.5"),
    ],
)
def test_to_torch_refuses_by_name(q, error, message):
    with pytest.raises(error, match=f"to_torch: .*{message}"):
        to_torch(q)
