"""Static int8 and its inverse, beside ONNX Runtime. Both sides reuse their outputs."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import lowcast
from data import MEMORY_SHAPE, Array, activations, check_same_bytes, label
from limit import Limits
from timing import THREADS, Contender, Result, race

_SCALE = np.float32(0.03)
_ZERO_POINT = np.int8(3)


def static(_: Limits) -> Iterator[Result]:
    x = activations(MEMORY_SHAPE, "float32")
    # ONNX Runtime's CPU kernels take no bfloat16, so its float32 ones are the peer for both types.
    for source in (x, x.astype("bfloat16")):
        yield from _races(source, source.astype(np.float32))


def _races(x: Array, as_float32: Array) -> Iterator[Result]:
    q = lowcast.quantize(x, "int8", _SCALE, _ZERO_POINT)
    values = q.dequantize(x.dtype)
    their_codes, their_values = np.empty_like(q.codes), np.empty_like(as_float32)
    their_quantize = onnx_node("QuantizeLinear", as_float32, their_codes)
    their_dequantize = onnx_node("DequantizeLinear", their_codes, their_values)
    their_quantize()
    their_dequantize()
    check_same_bytes(q.codes, their_codes)
    check_same_bytes(values, their_values.astype(x.dtype))

    work = f"static int8, {label(x)}"
    quantize = functools.partial(lowcast.quantize, x, "int8", _SCALE, _ZERO_POINT, out=q)
    yield race(work, quantize, "ONNX Runtime, float32", their_quantize)

    work = f"dequantize int8, {label(x)}"
    dequantize = functools.partial(q.dequantize, x.dtype, out=values)
    yield race(work, dequantize, "ONNX Runtime, float32", their_dequantize)


def onnx_node(op_type: str, source: Array, output: Array) -> Contender:
    parameters = [
        numpy_helper.from_array(np.array(_SCALE), "scale"),
        numpy_helper.from_array(np.array(_ZERO_POINT), "zero_point"),
    ]
    node = helper.make_node(op_type, ["x", "scale", "zero_point"], ["y"])
    graph = helper.make_graph(
        [node], op_type, [_info("x", source)], [_info("y", output)], parameters
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    binding.bind_cpu_input("x", source)
    binding.bind_output("y", "cpu", 0, output.dtype, output.shape, output.ctypes.data)
    return functools.partial(session.run_with_iobinding, binding)


def _info(name: str, array: Array) -> Any:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
    )
