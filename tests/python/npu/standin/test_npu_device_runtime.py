"""torch.npu: the device, random numbers, memory, streams and mixed precision."""

import gc
import multiprocessing
import os

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
import torch_npu

import lowcast.npu
import lowcast.torch
from support import output_of


def test_the_device_module():
    assert torch.npu is torch_npu.npu is torch.get_device_module("npu")
    assert torch.accelerator.current_accelerator().type == "npu"
    assert torch.npu.is_available()
    assert (torch.npu.device_count(), torch.npu.current_device()) == (1, 0)
    torch.npu.set_compile_mode(jit_compile=False)
    torch.npu.config.allow_internal_format = False
    assert torch.npu.is_jit_compile_false()


@pytest.mark.parametrize("name", ["set_device", "synchronize", "device", "mem_get_info"])
def test_devices_are_checked(name):
    function = getattr(torch.npu, name)
    for device in (0, "npu", "npu:0", torch.device("npu", 0)):
        function(device)
    with pytest.raises(RuntimeError, match="npu:1"):
        function(1)
    with pytest.raises(ValueError, match="cpu"):
        function("cpu")


def test_the_name_can_be_chosen(monkeypatch):
    monkeypatch.setattr(lowcast.npu._opt_in, "_chosen_name", None)
    monkeypatch.delenv("LOWCAST_NPU_NAME")
    assert torch.npu.get_device_name().startswith("Ascend950")
    monkeypatch.setenv("LOWCAST_NPU_NAME", "Ascend910B3")
    assert torch.npu.get_device_name(0) == "Ascend910B3"
    lowcast.npu.install("Ascend910B4")
    assert torch.npu.get_device_properties(0).name == "Ascend910B4"


def test_what_is_lacking_is_named():
    from torch_npu import npu_ffn

    with pytest.raises(NotImplementedError, match="npu_ffn"):
        npu_ffn(torch.ones(1))
    with pytest.raises(NotImplementedError, match=r"stand-in lacks torch\.ops\.npu\.npu_ffn"):
        torch.ops.npu.npu_ffn(torch.ones(1))
    assert not hasattr(torch.ops.npu, "npu_ffn")
    with pytest.raises(NotImplementedError, match="NPUGraph"):
        torch.npu.NPUGraph()
    assert not hasattr(torch.npu, "NPUGraph")
    with pytest.raises(NotImplementedError, match="profiler"):
        torch_npu.profiler.profile()
    with pytest.raises(NotImplementedError, match="HCCL"):
        torch.distributed.init_process_group("hccl")


DRAWS = {
    "randn": lambda **options: torch.randn(40, **options),
    "randint": lambda **options: torch.randint(9, (40,), **options),
    "randperm": lambda **options: torch.randperm(40, **options),
    "multinomial": lambda device, **options: torch.ones(9, device=device).multinomial(5, **options),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_are_the_cpus_from_a_state_of_their_own(name):
    draw = DRAWS[name]
    torch.manual_seed(3)
    first, expected = draw(device="npu"), draw(device="cpu")
    assert torch.equal(first.cpu(), expected)
    assert not torch.equal(draw(device="npu"), first)
    assert torch.equal(draw(device="npu", generator=torch.Generator("npu").manual_seed(3)), first)
    torch.npu.manual_seed(3)
    assert torch.equal(draw(device="npu"), first)


def test_generators_do_not_mix():
    with pytest.raises(RuntimeError, match="generator but found 'cpu'"):
        torch.randn(2, device="npu", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="device"):
        torch.randn(2, generator=torch.Generator("npu"))


@pytest.mark.parametrize("module", [torch.npu, torch.npu.random])
@pytest.mark.parametrize("form", ["rng_state", "rng_state_all"])
def test_random_state_is_restored(module, form):
    state = getattr(module, f"get_{form}")()
    first = torch.rand(5, device="npu")
    getattr(module, f"set_{form}")(state)
    assert torch.equal(torch.rand(5, device="npu"), first)


def test_checkpointing_replays_dropout():
    from torch.utils.checkpoint import checkpoint

    x = torch.ones(100, device="npu", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_memory_is_counted():
    gc.collect()
    torch.npu.reset_peak_memory_stats()
    start, (free, total) = torch.npu.memory_allocated(), torch.npu.mem_get_info()
    x = torch.ones(1000, device="npu")
    view, grown = x[:10], torch.add(x, x, out=x.new_empty(0))
    assert torch.npu.memory_allocated() - start == 8000
    assert torch.npu.mem_get_info() == (free - 8000, total)
    del x, grown
    assert torch.npu.memory_allocated() - start == 4000
    del view
    assert torch.npu.memory_allocated() == start
    assert torch.npu.max_memory_allocated() - start == 8000
    torch.npu.reset_peak_memory_stats()
    assert torch.npu.max_memory_allocated() == start


def test_an_impossible_size_is_an_error():
    with pytest.raises(RuntimeError, match="allocate"):
        torch.empty(2**60, dtype=torch.uint8, device="npu")


def test_pinned_memory():
    x = torch.arange(4)
    pinned = x.pin_memory()
    assert (x.is_pinned(), pinned.is_pinned(), pinned[2:].is_pinned()) == (False, True, True)
    assert torch.empty(3, pin_memory=True).is_pinned()
    assert torch.equal(pinned.npu(non_blocking=True).to("cpu", non_blocking=True), x)
    assert all(batch.is_pinned() for batch in torch.utils.data.DataLoader(x, pin_memory=True))
    with pytest.raises(RuntimeError, match="pinned"):
        torch.empty(3, device="npu", pin_memory=True)


def test_streams_and_events():
    side = torch.npu.Stream()
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    start.record()
    with torch.npu.stream(side):
        assert torch.npu.current_stream().stream_id == side.stream_id != 0
        x = torch.ones(3, device="npu") * 2
        x.record_stream(side)
    torch.npu.current_stream().wait_stream(side)
    end.record()
    end.synchronize()
    assert torch.npu.current_stream() == torch.npu.default_stream()
    assert start.elapsed_time(end) > 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype):
    x = torch.randn(4, 4, device="npu", requires_grad=True)
    with torch.autocast("npu", dtype):
        product = x @ x
        assert torch.equal(product.cpu(), x.cpu().to(dtype) @ x.cpu().to(dtype))
        assert F.conv1d(x, x[None]).dtype == torch.nn.LSTM(4, 2).npu()(product)[0].dtype == dtype
        for result in (product.softmax(0), product.sum(), F.layer_norm(product, (4,))):
            assert result.dtype == torch.float32
        assert product.sum(dtype=torch.float64).dtype == torch.float64
        assert torch.dot(product[0], x[0]).dtype == torch.float32
        assert (x.cpu() @ x.cpu()).dtype == torch.float32
    product.sum().backward()
    assert x.grad.dtype == torch.float32


def test_the_cpus_autocast_leaves_the_device_alone():
    x = torch.ones(2, 2, 2, device="npu")
    with torch.autocast("cpu"):
        assert (x @ x).dtype == F.conv1d(x, x).dtype == torch.float32


@pytest.mark.parametrize(("dynamic", "final_scale"), [(True, 2), (False, 4)])
def test_the_scaler_skips_a_step_that_overflows(dynamic, final_scale):
    weight = torch.ones(1, device="npu", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.25)
    scaler = torch.npu.amp.GradScaler(init_scale=4.0, dynamic=dynamic)
    for factor in (1, float("inf")):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.item(), scaler.get_scale()) == (0.75, final_scale)


def test_children_of_pytest_have_the_device():
    assert output_of("import torch; print(torch.ones(1).npu().device)") == "npu:0"


def test_a_child_with_a_real_torch_npu_keeps_it(tmp_path):
    (tmp_path / "torch_npu.py").write_text("REAL = True")
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(tmp_path)])
    assert output_of("import torch_npu; print(torch_npu.REAL)", PYTHONPATH=path) == "True"


def test_a_forked_child_has_the_device():
    def work():
        codes, _ = lowcast.torch.dynamic_quant(torch.ones(4, 4, device="npu"))
        assert codes.tolist() == [[127] * 4] * 4

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 0
