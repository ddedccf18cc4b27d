"""lowcast.torch's streams, devices and memory, by what it asks of CUDA."""

import pytest
import torch

import lowcast.torch as lt
from emulated_cuda import Stream, core_log, on_stream
from torch_calls import CALLS, assert_same_tensors, randn, tensors_of


@pytest.mark.parametrize("name", CALLS)
def test_work_is_on_torchs_stream_and_in_torchs_memory(name):
    x, stream = randn(2, 6, 4, 8).to("cuda:1").transpose(1, 2), Stream()
    with on_stream(stream):
        results = CALLS[name](x)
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
