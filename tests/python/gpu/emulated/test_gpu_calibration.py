"""Calibration and W8A8 layers on GPU tensors, against the same on the CPU."""

import copy
import pickle

import pytest
import torch
from torch import nn

import lowcast
import lowcast.torch as lt
from emulated_cuda import Stream, capturing, core_log
from torch_calls import randn


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_batch_is_copied_on_its_stream_and_then_counted(dtype):
    x, stream = randn(6, 10, dtype=dtype), Stream(device_index=1)
    for view in (lambda x: x, lambda x: x.T[::2]):
        core_log()
        counted = lowcast.Calibrator().update(view(x.to("cuda:1")), stream=stream)
        assert pickle.dumps(counted) == pickle.dumps(lowcast.Calibrator().update(view(x)))
        assert ("synchronize", 1, stream.cuda_stream) in core_log()
    codes = lowcast.cast(x.cuda(), "int8")
    assert lowcast.Calibrator().update(lowcast.decode(codes, "int8")).count == 60
    assert lowcast.Calibrator().update(x.cuda()[:0]).count == 0


def test_a_graph_cannot_capture_an_update():
    x, stream = randn(4).cuda(), Stream()
    with (
        capturing(stream.cuda_stream),
        pytest.raises(RuntimeError, match=r"^Calibrator.update: cannot copy x to the CPU"),
    ):
        lowcast.Calibrator().update(x, stream=stream)


@pytest.mark.parametrize("method", ["pertoken", "ifmr"])
def test_a_model_is_quantized_where_it_is_and_can_be_moved(method):
    model, x = nn.Sequential(nn.Linear(24, 5)), randn(7, 24)
    on_cpu = lt.quantize_model(model, [x], method=method, smooth=True)
    on_gpu = lt.quantize_model(copy.deepcopy(model).cuda(), [x.cuda()], method=method, smooth=True)
    expected = on_cpu(x)
    for quantized in (on_gpu, on_cpu.cuda()):
        assert all(buffer.is_cuda for buffer in quantized.buffers())
        assert quantized(x.cuda()).cpu().equal(expected)
    assert on_gpu.cpu()(x).equal(expected)
