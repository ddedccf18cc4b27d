"""Ordinary operators on the device give the CPU's results, and refuse what a device refuses."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.utils._pytree import tree_leaves

import lowcast.torch


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_as_on_cpu(run):
    """`run(device)` returns tensors, which must have the same bits and strides on both devices."""
    results = []
    for device in ("npu", "cpu"):
        torch.manual_seed(7)
        results.append(tree_leaves(run(device)))
    for actual, expected in zip(*results, strict=True):
        assert actual.is_npu
        assert actual.stride() == expected.stride()
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_a_tensor_goes_there_and_back():
    x = torch.arange(6.0)
    for moved in (x.npu(), x.to("npu"), x.to("npu:0"), x.to(0), torch.tensor(x.tolist(), device=0)):
        assert (moved.device, moved.is_npu, moved.is_cpu) == (torch.device("npu:0"), True, False)
        assert moved.data_ptr() != x.data_ptr()
        assert torch.equal(moved.cpu(), x)
    assert repr(x[:2].npu()) == "tensor([0., 1.], device='npu:0')"
    assert x.npu()[3].item() == 3


FUNCTIONS = {
    "arithmetic": lambda x: (x * 2 + x.exp() / 3 - x.abs().sqrt(), 2**x),
    "products": lambda x: (x @ x.mT, torch.einsum("abij,abkj->ik", x, x)),
    "reductions": lambda x: (x.sum(), x.mean((1, 3)), x.var(-1), x.logsumexp(0), x.norm()),
    "sorting": lambda x: (*x.sort(), *x.topk(3), *x.max(1), x.cumsum(2)),
    "indexing": lambda x: (x[x > 0], x[:, [2, 0]], x[torch.tensor([1, 1])], x.nonzero()),
    "joining": lambda x: (torch.cat([x, x], 1), torch.stack([x, -x]), x.repeat(1, 2, 1, 1)),
    "views": lambda x: (x.permute(3, 0, 2, 1), x.unfold(2, 3, 2), x[1, ::2, 1:].reshape(-1)),
    "complex": lambda x: torch.view_as_real(torch.fft.fft(x).conj() * torch.fft.ifft(x)),
    "algebra": lambda x: (torch.linalg.inv(x), torch.linalg.svdvals(x)),
    "dropout": lambda x: (F.dropout(x, 0.3), F.dropout2d(x), torch.native_dropout(x, 0.4, True)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "learned mask": lambda x: F.scaled_dot_product_attention(x, x, x, x[0, 0]),
    "attention dropout": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.2),
    "resampling": lambda x: (F.interpolate(x, 5, mode="bilinear"), F.max_pool2d(x, 2)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_and_their_gradients(name):
    def run(device):
        x = normal(2, 4, 8, 8).to(device).requires_grad_()
        results = tree_leaves(FUNCTIONS[name](x))
        sum(result.square().sum() for result in results if result.requires_grad).backward()
        return results, x.grad

    assert_as_on_cpu(run)


MODULES = {
    "linear": (lambda: nn.Linear(8, 5), (3, 7, 8)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, groups=2), (2, 4, 9)),
    "conv2d": (lambda: nn.Conv2d(4, 6, 3, padding=1), (2, 4, 9, 9)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), (2, 2, 4, 4, 4)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 2, 3, stride=2), (2, 4, 5, 5)),
    "batch norm": (lambda: nn.BatchNorm2d(4), (3, 4, 5, 5)),
    "layer norm": (lambda: nn.LayerNorm(33), (5, 33)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (3, 4, 5)),
    "rms norm": (lambda: nn.RMSNorm(33), (5, 33)),
    "lstm": (lambda: nn.LSTM(8, 6, 2, dropout=0.3), (5, 2, 8)),
    "gru": (lambda: nn.GRU(8, 6, bidirectional=True), (5, 2, 8)),
    "rnn": (lambda: nn.RNN(8, 6), (5, 2, 8)),
    "lstm cell": (lambda: nn.LSTMCell(8, 6), (2, 8)),
    "gru cell": (lambda: nn.GRUCell(8, 6), (2, 8)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16), (5, 2, 8)),
}


@pytest.mark.parametrize("name", MODULES)
def test_modules_and_their_gradients(name):
    make, shape = MODULES[name]

    def run(device):
        module = make().to(device)
        torch.manual_seed(1)
        results = tree_leaves(module(normal(*shape).to(device)))
        results[0].square().sum().backward()
        return results, [p.grad for p in module.parameters()], list(module.buffers())

    assert_as_on_cpu(run)


def test_a_packed_sequence_keeps_its_lengths_on_the_cpu():
    def run(device):
        packed = nn.utils.rnn.pack_padded_sequence(normal(4, 2, 3).to(device), [4, 2])
        return nn.utils.rnn.pad_packed_sequence(nn.LSTM(3, 5).to(device)(packed)[0])[0]

    assert_as_on_cpu(run)


@torch.no_grad()
def test_an_encoder_takes_a_padding_mask():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 2).eval()
    x, padding = normal(2, 4, 8), torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool()
    actual = copy.deepcopy(encoder).npu()(x.npu(), src_key_padding_mask=padding.npu()).cpu()
    expected = encoder(x, src_key_padding_mask=padding)
    torch.testing.assert_close(actual[~padding], expected[~padding])


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_optimizers(optimizer, options):
    def run(device):
        layer = nn.Linear(9, 4).to(device)
        steps = optimizer(layer.parameters(), lr=0.1, weight_decay=0.1, **options)
        for seed in range(3):
            steps.zero_grad()
            layer(normal(5, 9, seed=seed).to(device)).square().sum().backward()
            nn.utils.clip_grad_norm_(layer.parameters(), 1)
            steps.step()
        return list(layer.parameters())

    assert_as_on_cpu(run)


def test_moving_a_module_keeps_its_parameters():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    weight = model[1].weight = model[0].weight
    assert model.npu()[0].weight is model[1].weight is weight
    assert weight.is_npu
    assert model.cpu()[1].weight is weight
    assert weight.is_cpu


def test_writes_reach_every_view():
    x = torch.zeros(3, 4, device="npu")
    address = x.data_ptr()
    x.t()[1].add_(1)
    x[torch.tensor([0])] = 5
    torch.mul(x[0], 2, out=x[2])
    assert x.add_(x) is x
    assert x.tolist() == [[10] * 4, [0, 2, 0, 0], [20] * 4]
    assert x.data_ptr() == address


def test_resizing_keeps_the_storage_and_its_values():
    x = torch.arange(2.0, device="npu")
    view = x[:1]
    assert x.resize_(1000)[:2].tolist() == [0, 1]
    torch.arange(7.0, 5007.0, out=x.resize_(0))
    assert (x.shape, view.item(), view.data_ptr()) == ((5000,), 7, x.data_ptr())
    x.untyped_storage().resize_(40000)
    assert (x.untyped_storage().nbytes(), x[-1].item()) == (40000, 5006)
    assert x.set_().untyped_storage().device == torch.device("npu:0")


def test_overlap_is_refused_as_on_the_cpu():
    x = torch.arange(6.0, device="npu")
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])


def test_autograd_sees_writes():
    x = torch.ones(2, device="npu", requires_grad=True)
    y = x.exp()
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_inference_mode():
    layer = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.AdaptiveAvgPool2d(2)).npu().eval()
    x = normal(3, 4, 4).npu()
    with torch.inference_mode():
        y = layer(x)
        assert y.is_inference()
        assert not x.view(-1).is_inference()
    assert torch.equal(y, layer(x))


def test_compile_and_export():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(2), nn.Dropout()).npu().eval()
    x = normal(2, 3, 8, 8).npu()
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
    assert torch.equal(torch.compile(model, fullgraph=True)(x), model(x))
    assert torch.compile(lambda: torch.ones(3, device="npu") * 2)().tolist() == [2, 2, 2]
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


def test_threads_share_the_device():
    def gradient(seed):
        x = normal(50, seed=seed).npu().requires_grad_()
        x.square().sum().backward()
        return x.grad.cpu()

    with ThreadPoolExecutor(4) as pool:
        for seed, result in enumerate(pool.map(gradient, range(16))):
            assert torch.equal(result, 2 * normal(50, seed=seed))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.bool])
def test_saving_and_copying(dtype):
    x = (10 * normal(4, 6)).npu().to(dtype)
    file = io.BytesIO()
    torch.save([x, x.t()], file)
    saved = file.getvalue()
    for whole, view in (torch.load(io.BytesIO(saved)), copy.deepcopy([x, x.t()])):
        assert view.is_npu
        assert whole.data_ptr() == view.data_ptr() != x.data_ptr()
        assert torch.equal(view.float(), x.t().float())
    assert torch.load(io.BytesIO(saved), map_location="cpu")[0].is_cpu
    assert torch.equal(pickle.loads(pickle.dumps(x.float())), x.float())


def test_lowcast_operators_take_device_tensors():
    def run(device):
        x = normal(5, 64).to(device)
        codes, scale = lowcast.torch.dynamic_quant(x.t())
        return codes, scale, lowcast.torch.quantize(x, "int8", 0.1), lowcast.torch.ifmr(x)

    assert_as_on_cpu(run)


MIXED = {
    "add": lambda npu, cpu: npu + cpu,
    "add, reversed": lambda npu, cpu: cpu + npu,
    "product": lambda npu, cpu: npu @ cpu,
    "cat": lambda npu, cpu: torch.cat([npu, cpu]),
    "out": lambda npu, cpu: torch.add(npu, npu, out=cpu),
    "into a scalar": lambda npu, cpu: cpu.sum().add_(npu.sum()),
    "embedding": lambda npu, cpu: F.embedding(cpu.long(), npu),
    "convolution": lambda npu, cpu: F.conv1d(npu, cpu[None]),
    "layer": lambda npu, cpu: nn.LayerNorm(2)(npu),
    "recurrent": lambda npu, cpu: nn.LSTM(2, 2)(npu),
    "device indices": lambda npu, cpu: cpu[npu.long()],
    "lowcast": lambda npu, cpu: torch.ops.lowcast.quantize(npu, "int8", cpu[0], axis=0),
}


@pytest.mark.parametrize("name", MIXED)
def test_devices_do_not_mix(name):
    with pytest.raises(RuntimeError, match="same device"):
        MIXED[name](torch.ones(2, 2, device="npu"), torch.ones(2, 2))


def test_cpu_scalars_indices_and_copies_are_allowed():
    x = torch.arange(3, device="npu")
    assert (torch.tensor(2) * x).tolist() == [0, 2, 4]
    assert x[torch.tensor([True, False, True])].tolist() == [0, 2]
    assert torch.empty(3).copy_(x).tolist() == [0, 1, 2]
    assert x.copy_(torch.ones(3)).tolist() == [1, 1, 1]


def test_numpy_needs_a_copy_to_the_cpu():
    with pytest.raises(TypeError, match=r"Tensor\.cpu\(\)"):
        torch.ones(1, device="npu").numpy()


def test_there_is_one_device():
    for use in (lambda: torch.ones(1, device="npu:1"), lambda: torch.ones(1).npu(1)):
        with pytest.raises(RuntimeError, match="npu:1"):
            use()


def test_what_is_lacking_is_named():
    x = torch.ones(2, 2, device="npu")
    with pytest.raises(NotImplementedError, match="batch_norm_stats"):
        torch.batch_norm_stats(x, 1e-5)
    with pytest.raises(NotImplementedError, match="to_sparse"):
        x.to_sparse()
