"""lowcast.torch's streams, devices and memory, by what it asks of CUDA."""

import pytest
import torch

import lowcast
import lowcast.torch as lt
from emulated_cuda import Stream, core_log, on_stream
from torch_calls import ON_GPU, assert_same_tensors, randn, tensors_of


@pytest.mark.parametrize("name", ON_GPU)
def test_work_is_on_torchs_stream_and_in_torchs_memory(name):
    x, stream = randn(2, 6, 4, 8).to("cuda:1").transpose(1, 2), Stream()
    with on_stream(stream):
        results = ON_GPU[name](x)
    assert {result.device for result in tensors_of(results)} == {x.device}
    log = core_log()
    assert {(entry.device, entry.stream) for entry in log} == {(1, stream.cuda_stream)}
    kinds = {entry.what for entry in log}
    assert "launch" in kinds and not kinds & {"allocate", "free"}
    assert ("synchronize" in kinds) == (name == "ifmr")


def test_parameters_on_the_gpu_in_any_type():
    x, steps = randn(4, 6), torch.arange(1, 5)
    for call in (
        lambda x, steps: lt.quantize(x, "int8", steps.bfloat16()[:, None], steps, axis=0),
        lambda x, steps: lt.quantize(x, "int8", steps[1], steps[2].double(), axis=1),
        lambda x, steps: lt.grouped_quant_max(x, steps, steps.float(), "hifloat8"),
        lambda x, steps: lt.ifmr(x, x.min(), x.max(), steps * 6),
    ):
        actual = [result.cpu() for result in tensors_of(call(x.cuda(), steps.cuda()))]
        assert_same_tensors(actual, call(x, steps))


def test_python_numbers_are_checked():
    x = torch.ones(4, 2, device="cuda")
    with pytest.raises(ValueError, match=r"^quantize: scale must be finite and positive"):
        lt.quantize(x, "int8", 0.0)
    with pytest.raises(ValueError, match=r"^quantize: zero_point must hold whole numbers"):
        lt.quantize(x, "int8", 1.0, 0.5)
    with pytest.raises(ValueError, match=r"^grouped_quant_max: group_list"):
        lt.grouped_quant_max(x, [1, 1], [3, 2], "hifloat8")


def test_mixed_devices():
    cpu, first, second = (torch.ones(1, 1, device=name) for name in ("cpu", "cuda:0", "cuda:1"))
    for call, message in (
        (
            lambda: lt.quantize(first, "int8", second),
            "scale is on cuda:1, but this call runs on cu",
        ),
        (lambda: lt.quantize(cpu, "int8", first), "scale is on cuda:0, but this call runs on cpu"),
        (lambda: lt.squared_error(first, cpu.char(), "int8", 1), "squared_error: codes"),
        (lambda: lt.int_mm(first.char(), cpu.char()), "one device, not cuda:0 and cpu"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert core_log() == []


def test_nvfp4_is_made_on_the_cpu_and_read_anywhere():
    x = randn(4, 48)
    q = lowcast.nvfp4_quant(x, global_scale=0.003)
    moved = q.to("cuda")
    assert moved[1:].dequantize().numpy().tobytes() == q[1:].dequantize().tobytes()
    assert moved.to("cpu").global_scale == q.global_scale
    codes, scale, global_scale = (part.cuda() for part in lt.nvfp4_quant(x, global_scale=0.003))
    values = lt.dequantize(codes, q.format, scale, block=16, global_scale=global_scale)
    assert values.cpu().numpy().tobytes() == q.dequantize().tobytes()
    for module in (lowcast, lt):
        with pytest.raises(ValueError, match=r"^nvfp4_quant: .*GPU"):
            module.nvfp4_quant(x.cuda())
        with pytest.raises(ValueError, match=r"^block_quant: zero points .*GPU"):
            module.block_quant(x.cuda(), "int8", symmetric=False)


def test_packed_weights_say_that_they_run_only_on_the_cpu():
    x = torch.ones(2, 32)
    codes, scale = lt.dynamic_quant(x)
    weight = lt.pack(codes, "int8", scale, axis=0)
    for call, message in (
        (lambda: lt.pack(codes.cuda(), "int8", scale, axis=0), "pack: q"),
        (lambda: lt.linear(x.cuda(), weight), "linear: x"),
        (lambda: lt.grouped_linear(x.cuda(), [weight], [2]), "grouped_linear: x"),
        (lambda: torch.ops.lowcast.linear(x, weight.data.cuda(), 2), "linear: the weight"),
    ):
        with pytest.raises(ValueError, match=f"^{message} is on cuda:0, but .* only on the CPU"):
            call()
