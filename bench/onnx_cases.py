"""NPUDynamicQuant beside the same arithmetic as a standard graph. Both reuse their outputs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import lowcast.onnx
from data import MEMORY_SHAPE, Array, activations, check_same_bytes, label
from limit import Limits
from timing import THREADS, Contender, Result, race


def onnx_node(_: Limits) -> Iterator[Result]:
    x = activations(MEMORY_SHAPE, "float32")
    node = _model([helper.make_node("NPUDynamicQuant", ["x"], ["y", "scale"], domain="npu")], x)
    ours, our_outputs = _bound(lowcast.onnx.session, node, x)
    peers = [
        ("ONNX Runtime, standard graph", _model(_with_round(), x)),
        ("ONNX Runtime, with QuantizeLinear", _model(_with_quantize_linear(), x)),
        ("ONNX Runtime, lowered", lowcast.onnx.lower(node)),
    ]
    for name, model in peers:
        theirs, their_outputs = _bound(onnxruntime.InferenceSession, model, x)
        for our_part, their_part in zip(our_outputs, their_outputs, strict=True):
            check_same_bytes(our_part, their_part)
        yield race(f"NPUDynamicQuant, {label(x)}", ours, name, theirs)


def _scale() -> list[Any]:
    return [
        _constant("last", np.array([-1])),
        _constant("inverse", np.array(1 / 127, np.float32)),
        helper.make_node("Abs", ["x"], ["magnitude"]),
        helper.make_node("ReduceMax", ["magnitude", "last"], ["amax"], keepdims=0),
        helper.make_node("Mul", ["amax", "inverse"], ["scale"]),
    ]


def _with_round() -> list[Any]:
    """The plain formula. Unlike the lowered graph, it spends nothing on NaNs and zero rows."""
    return [
        *_scale(),
        _constant("low", np.array(-128, np.float32)),
        _constant("high", np.array(127, np.float32)),
        helper.make_node("Unsqueeze", ["scale", "last"], ["column"]),
        helper.make_node("Div", ["x", "column"], ["scaled"]),
        helper.make_node("Round", ["scaled"], ["rounded"]),
        helper.make_node("Clip", ["rounded", "low", "high"], ["clipped"]),
        helper.make_node("Cast", ["clipped"], ["y"], to=TensorProto.INT8),
    ]


def _with_quantize_linear() -> list[Any]:
    """Fewer passes, for a matrix alone."""
    attributes: dict[str, Any] = {"axis": 0, "output_dtype": TensorProto.INT8}
    return [*_scale(), helper.make_node("QuantizeLinear", ["x", "scale"], ["y"], **attributes)]


def _constant(name: str, array: Array) -> Any:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def _model(nodes: list[Any], x: Array) -> Any:
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)]
    outputs = [
        helper.make_tensor_value_info("y", TensorProto.INT8, x.shape),
        helper.make_tensor_value_info("scale", TensorProto.FLOAT, x.shape[:-1]),
    ]
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("npu", 1)]
    graph = helper.make_graph(nodes, "per_token", inputs, outputs)
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def _bound(make_session: Callable[..., Any], model: Any, x: Array) -> tuple[Contender, list[Array]]:
    """A call that has been made once, and the outputs that it writes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = make_session(model.SerializeToString(), options)
    outputs: list[Array] = [np.empty(x.shape, np.int8), np.empty(x.shape[:-1], np.float32)]
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    for name, output in zip(("y", "scale"), outputs, strict=True):
        binding.bind_output(name, "cpu", 0, output.dtype, output.shape, output.ctypes.data)
    session.run_with_iobinding(binding)
    return functools.partial(session.run_with_iobinding, binding), outputs
