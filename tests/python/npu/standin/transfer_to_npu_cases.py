"""Code written for CUDA. The import below changes torch, so this file gets a process to itself."""

import io

import pytest
import torch
from torch import nn
from torch_npu.contrib import transfer_to_npu  # noqa: F401


def test_a_cnn_trains():
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d((2, 2)),
        nn.Flatten(),
        nn.LazyLinear(2),
    ).to(device)
    labels = torch.arange(32) % 2
    images = torch.randn(32, 1, 9, 9)
    images[labels == 1, :, :4] += 2
    batches = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(images, labels), 16, shuffle=True, pin_memory=True
    )
    model(images.cuda())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    scaler = torch.amp.GradScaler()
    for _ in range(10):
        for x, y in batches:
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                logits = model(x.cuda(non_blocking=True))
                loss = nn.functional.cross_entropy(logits, y.to(device))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    torch.cuda.synchronize()
    assert (logits.device.type, logits.dtype, scaler.is_enabled()) == ("npu", torch.float16, True)
    assert loss.item() < 0.1
    assert torch.equal(model.eval()(images.cuda()).argmax(1).cpu(), labels)


@pytest.mark.parametrize("device", ["cuda", "cuda:0", 0, torch.device("cuda", 0)], ids=repr)
def test_every_spelling_of_the_device(device):
    x = torch.ones(2)
    with torch.cuda.device(device):
        torch.cuda.set_device(device)
    with torch.device(device):
        by_default = torch.ones(1)
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for made in (
        by_default,
        x.to(device),
        x.to(device=device, dtype=torch.half),
        x.cuda(device),
        x.new_zeros(2, device=device),
        x.new_tensor([1], device=device),
        torch.tensor([1], device=device),
        torch.as_tensor([1], device=device),
        torch.zeros_like(x, device=device),
        torch.fft.fftfreq(4, device=device),
        torch.rand(2, device=device, generator=torch.Generator(device)),
        torch.load(file, map_location=torch.device(device)),
        nn.Linear(1, 1, device=device).weight,
        nn.Linear(1, 1).to(device).weight,
        nn.Linear(1, 1).cuda(device).weight,
    ):
        assert made.is_npu
        assert made.is_cuda
    assert not x.is_cuda
    assert isinstance(torch.default_generator, torch.Generator)


def test_the_cuda_module():
    assert (torch.cuda.device_count(), torch.cuda.current_device()) == (1, 0)
    assert torch.cuda.get_device_name(0) == torch.npu.get_device_name()
    assert torch.cuda.get_device_capability() == (0, 0)
    torch.cuda.manual_seed_all(5)
    assert torch.npu.initial_seed() == 5
    x = torch.ones(2, 2).cuda()
    assert torch.cuda.memory_allocated() == torch.npu.memory_allocated() > 0
    with torch.cuda.stream(torch.cuda.Stream("cuda")):
        torch.cuda.Event().record()
        assert torch.npu.current_stream().stream_id != 0
    with pytest.warns(FutureWarning), torch.cuda.amp.autocast():
        assert (x @ x).dtype == torch.float16
        assert torch.is_autocast_enabled()
    with pytest.warns(FutureWarning):
        assert torch.cuda.amp.GradScaler().scale(x).tolist() == [[65536] * 2] * 2


def test_the_old_tensor_types():
    x = torch.ones(2)
    kind = torch.cuda.LongTensor
    for made in (kind([1, 1]), x.type(kind), x.type("torch.cuda.LongTensor")):
        assert (made.device.type, made.dtype, made.tolist()) == ("npu", torch.int64, [1, 1])
        assert isinstance(made, torch.npu.LongTensor)
    assert not isinstance(x.long(), kind)


def test_compiled_code():
    def function(x):
        return x.cuda() + torch.ones(2, device="cuda")

    result = torch.compile(function, backend="aot_eager")(torch.ones(2))
    assert (result.device.type, result.tolist()) == ("npu", [2, 2])


def test_hccl_and_the_profiler_are_refused():
    with pytest.raises(NotImplementedError, match="HCCL"):
        torch.distributed.init_process_group(backend="nccl")
    with pytest.raises(NotImplementedError, match="profiler"):
        torch.profiler.profile()
