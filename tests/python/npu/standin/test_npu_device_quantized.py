"""PyTorch's own quantized tensors on the device."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F  # noqa: N812

pytestmark = [
    pytest.mark.skipif(
        not hasattr(torch, "quantize_per_tensor"), reason="this torch has no quantized tensors"
    ),
    pytest.mark.filterwarnings("ignore:.*deprecated"),
]

X = torch.randn(2, 3, 6, 5, generator=torch.Generator().manual_seed(0))
SCALES, ZERO_POINTS = torch.tensor([0.1, 0.02, 0.3], dtype=torch.float64), torch.tensor([0, 9, 4])


def quantized(scheme, device, dtype="qint8"):
    x, dtype = X.to(device), getattr(torch, dtype)
    if scheme == "tensor":
        return torch.quantize_per_tensor(x, 0.05, 3, dtype)
    return torch.quantize_per_channel(x, SCALES.to(device), ZERO_POINTS.to(device), 1, dtype)


def assert_same(actual, expected):
    assert actual.is_npu
    assert (actual.dtype, actual.qscheme()) == (expected.dtype, expected.qscheme())
    accessors = ["int_repr", "dequantize"]
    if expected.qscheme() == torch.per_tensor_affine:
        assert actual.q_scale() == expected.q_scale()
        assert actual.q_zero_point() == expected.q_zero_point()
    else:
        assert actual.q_per_channel_axis() == expected.q_per_channel_axis()
        accessors += ["q_per_channel_scales", "q_per_channel_zero_points"]
    for name in accessors:
        part = getattr(actual, name)()
        assert part.is_npu
        torch.testing.assert_close(part.cpu(), getattr(expected, name)(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["qint8", "quint8", "qint32"])
@pytest.mark.parametrize("scheme", ["tensor", "channel"])
def test_accessors_and_moves(scheme, dtype):
    ours, theirs = quantized(scheme, "npu", dtype), quantized(scheme, "cpu", dtype)
    assert_same(ours, theirs)
    assert_same(theirs.npu(), theirs)
    assert ours.cpu().is_cpu
    assert_same(ours, ours.cpu())


@pytest.mark.parametrize("scheme", ["tensor", "channel"])
def test_views_copies_and_files(scheme):
    ours, theirs = quantized(scheme, "npu"), quantized(scheme, "cpu")
    assert_same(ours[1], theirs[1])
    assert_same(ours[:, 1:, ::2].cpu().npu(), theirs[:, 1:, ::2])
    assert_same(ours.clone(), theirs)
    assert_same(copy.deepcopy(ours), theirs)
    file = io.BytesIO()
    torch.save(ours, file)
    assert_same(torch.load(io.BytesIO(file.getvalue())), theirs)


@pytest.mark.parametrize("dtype", ["qint8", "quint8", "qint32"])
def test_negative_scales_give_the_cpus_tensors(dtype):
    def both(device):
        x, scales = X.to(device), (SCALES * torch.tensor([-1, 1, -1])).to(device)
        return (
            torch.quantize_per_channel(x, scales, ZERO_POINTS.to(device), 1, getattr(torch, dtype)),
            torch.quantize_per_tensor(x, -0.05, 3, getattr(torch, dtype)),
        )

    for ours, theirs in zip(both("npu"), both("cpu"), strict=True):
        assert_same(ours, theirs)


def test_a_channel_of_zeros_may_have_a_scale_of_0():
    weight = X[0, 0] * torch.tensor([[1], [0], [1], [1], [0], [1]])
    arguments = (weight, weight.abs().amax(1) / 127, torch.zeros(6, dtype=torch.int64))
    ours = torch.quantize_per_channel(*(tensor.npu() for tensor in arguments), 0, torch.qint8)
    theirs = torch.quantize_per_channel(*arguments, 0, torch.qint8)
    assert ours.dequantize().cpu().equal(theirs.dequantize())


def test_other_ways_to_give_parameters():
    x, scale, zero_point = X.npu(), torch.tensor(0.5).npu(), torch.tensor(3).npu()
    expected = torch.quantize_per_tensor(X, 0.5, 3, torch.qint8)
    assert_same(torch.quantize_per_tensor(x, scale, zero_point, torch.qint8), expected)
    (listed,) = torch.quantize_per_tensor([x], scale[None], zero_point[None], torch.qint8)
    assert_same(listed, expected)
    assert_same(*(torch.quantize_per_tensor_dynamic(t, torch.quint8, False) for t in (x, X)))


def test_empty():
    q = torch._empty_affine_quantized(
        (2, 3, 4, 5),
        scale=0.5,
        zero_point=2,
        dtype=torch.quint8,
        device="npu",
        memory_format=torch.channels_last,
    )
    assert (q.is_npu, q.q_scale(), q.q_zero_point(), q.stride()) == (True, 0.5, 2, (60, 1, 15, 3))


def test_the_wrong_schemes_accessor_is_an_error():
    with pytest.raises(RuntimeError):
        quantized("channel", "npu").q_scale()
    with pytest.raises(RuntimeError):
        quantized("tensor", "npu").q_per_channel_scales()


@pytest.mark.parametrize(
    ("values", "scale", "zero_point", "code"),
    [
        ([2.0**32] * 10, 0.5, 1, 255),
        ([float("inf")] * 10, 0.5, 1, 255),
        ([2.5] * 65, 1.0, 0, 2),
        ([-2.5] * 65, 5 / 255, 153, 26),
        ([float("nan")] * 10, 0.5, 7, 7),
    ],
)
def test_quantizing_is_exact(values, scale, zero_point, code):
    x, count = torch.tensor(values).npu(), len(values)
    scales, zero_points = torch.tensor([scale]).npu(), torch.tensor([zero_point]).npu()
    for q in (
        torch.quantize_per_tensor(x, scale, zero_point, torch.quint8),
        torch.quantize_per_tensor([x], scales, zero_points, torch.quint8)[0],
        torch.quantize_per_channel(x[None], scales, zero_points, 0, torch.quint8)[0],
    ):
        assert q.int_repr().tolist() == [code] * count


@pytest.mark.parametrize("scheme", ["tensor", "channel"])
@pytest.mark.parametrize("size", [(1, 1), (3, 5), (4, 2)])
def test_pooling_rounds_the_mean_of_the_codes(scheme, size):
    q = quantized(scheme, "npu")
    zero_point = 3 if scheme == "tensor" else ZERO_POINTS[:, None, None]
    means = F.adaptive_avg_pool2d(q.int_repr().cpu().double() - zero_point, size)
    pooled = F.adaptive_avg_pool2d(q, size)
    assert (pooled.is_npu, pooled.qscheme()) == (True, q.qscheme())
    assert torch.equal(pooled.int_repr().cpu(), (means.round() + zero_point).char())
    scale = 0.05 if scheme == "tensor" else SCALES[:, None, None]
    torch.testing.assert_close(pooled.dequantize().cpu(), (means.round() * scale).float())


def test_pooling_does_not_overflow():
    q = torch.quantize_per_tensor(torch.full((1, 2902, 2902), 255.0).npu(), 1, 0, torch.quint8)
    assert F.adaptive_avg_pool2d(q, 1).int_repr().item() == 255


def test_errors():
    x = X.npu()
    for scale, zero_point, message in [(0, 0, "scale"), (1, 128, "zero_point")]:
        with pytest.raises(RuntimeError, match=message):
            torch.quantize_per_tensor(x, scale, zero_point, torch.qint8)
    with pytest.raises(RuntimeError, match="scale"):
        torch.quantize_per_channel(x, SCALES.npu(), ZERO_POINTS.npu(), 0, torch.qint8)
    with pytest.raises(RuntimeError, match="same device"):
        torch.quantize_per_channel(x, SCALES, ZERO_POINTS, 1, torch.qint8)
    with pytest.raises(NotImplementedError, match="quint4x2"):
        torch.quantize_per_tensor(x, 1, 0, torch.quint4x2)
    with pytest.raises(NotImplementedError, match="floating-point zero_points"):
        torch.quantize_per_channel(x, SCALES.npu(), ZERO_POINTS.float().npu(), 1, torch.qint8)
    with pytest.raises(NotImplementedError, match="qint32"):
        F.adaptive_avg_pool2d(quantized("tensor", "npu", "qint32"), 2)
    with pytest.raises(NotImplementedError, match=r"aten::\w+.* for quantized tensors"):
        quantized("tensor", "npu").nonzero()
