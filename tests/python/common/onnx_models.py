"""Builds small ONNX models, and runs them on arrays of any type."""

import ctypes
import warnings

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import lowcast.onnx
from support import normal

ASCEND = {
    "float32": 0,
    "float16": 1,
    "int8": 2,
    "int32": 3,
    "uint8": 4,
    "bfloat16": 27,
    "int4": 29,
    "hifloat8": 34,
    "float8_e5m2": 35,
    "float8_e4m3fn": 36,
}
OUTPUTS = {
    "NPUDynamicQuant": ["y", "scale"],
    "NPUDynamicQuantV2": ["y", "scale", "offset"],
    "NPUIfmr": ["scale", "offset"],
}


def info(name, array, shape="same"):
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element, array.shape if shape == "same" else shape)


def untyped(names):
    return [onnx.ValueInfoProto(name=name) for name in names]


def constant(name, array):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def model_of(nodes, inputs, outputs, initializers=(), *, opset=21, npu=True, functions=()):
    imports = {"": opset} | ({"npu": 1} if npu else {}) | {f.domain: 1 for f in functions}
    return helper.make_model(
        helper.make_graph(nodes, "test", inputs, outputs, initializers),
        opset_imports=[helper.make_opsetid(*entry) for entry in imports.items()],
        functions=functions,
        ir_version=10,
    )


def one_node(op_type, arrays, *, domain="npu", opset=21, dynamic=False, **attributes):
    """A model of one node named "it", and its feeds. None stands for an input named ""."""
    names = ["" if array is None else f"in{index}" for index, array in enumerate(arrays)]
    feeds = {name: array for name, array in zip(names, arrays, strict=True) if name}
    outputs = OUTPUTS.get(op_type, ["y"])
    node = helper.make_node(op_type, names, outputs, "it", domain=domain, **attributes)
    inputs = [
        info(name, array, [None] * array.ndim if dynamic else "same")
        for name, array in feeds.items()
    ]
    return model_of([node], inputs, untyped(outputs), opset=opset), feeds


def quantizer(inputs, outputs=("y", "scale"), name="", **attributes):
    return helper.make_node("NPUDynamicQuant", inputs, outputs, name, domain="npu", **attributes)


def weighted_model(rows=512):
    """Quantizes x @ w, with a weight large enough to be stored outside the file."""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["v"]), quantizer(["v"])]
    weight = numpy_helper.from_array(normal((16, rows)), "w")
    return model_of(nodes, [info("x", normal((4, 16)))], untyped(["y", "scale"]), [weight])


def quiet_options(threads=2):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def run(session, feeds):
    """The runtime's own `run` knows no bfloat16 or FP8 arrays."""
    kept = {name: np.asarray(array, order="C") for name, array in feeds.items()}
    values = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
            array.view(f"u{array.itemsize}"), helper.np_dtype_to_tensor_dtype(array.dtype)
        )
        for name, array in kept.items()
    }
    return tuple(_as_array(value) for value in session.run_with_ort_values(None, values))


def _as_array(value):
    array = np.empty(value.shape(), helper.tensor_dtype_to_np_dtype(value.element_type()))
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def on_library(model, feeds):
    return run(lowcast.onnx.session(model, quiet_options()), feeds)


def on_stock(model, feeds):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return run(onnxruntime.InferenceSession(source, quiet_options()), feeds)


def checked_lower(model):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "raised the model's opset")
        lowered = lowcast.onnx.lower(model)
    onnx.checker.check_model(lowered, full_check=True)
    assert "npu" not in {entry.domain for entry in lowered.opset_import}
    return lowered


def when_lowered(model, feeds):
    return on_stock(checked_lower(model), feeds)
