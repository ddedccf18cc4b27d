"""Exports a function with torch.onnx.export, and compares the file's results with its own."""

import ml_dtypes
import onnx
import torch

from onnx_models import on_library, when_lowered
from support import assert_same_bits


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def as_array(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    if not hasattr(ml_dtypes, name):
        return tensor.cpu().numpy()
    bits = {1: torch.int8, 2: torch.int16}[tensor.itemsize]
    return tensor.cpu().view(bits).numpy().view(getattr(ml_dtypes, name))


def export(function, tensors, path, **options):
    module = function if isinstance(function, torch.nn.Module) else Calling(function)
    torch.onnx.export(module.eval(), tuple(tensors), path, **options)
    return onnx.load(path)


def npu_nodes(model):
    return [node.op_type for node in model.graph.node if node.domain == "npu"]


def assert_same_results(model, function, tensors):
    feeds = {info.name: as_array(t) for info, t in zip(model.graph.input, tensors, strict=True)}
    expected = tuple(as_array(result) for result in function(*tensors))
    assert_same_bits(on_library(model, feeds), expected)
    assert_same_bits(when_lowered(model, feeds), expected)
