"""Reads an NPU node, and finds those of its faults that show without running it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto, numpy_helper

from lowcast._ascend.dtype_numbers import CODES_PER_WORD, AscendType
from lowcast._ascend.node_schemas import SCHEMAS

from ._nodes import (
    MAX_RANK,
    Attributes,
    describe_outputs,
    read_attributes,
    result_type,
    shaping_input,
    source_type,
)
from ._types import Extent, Value, type_name

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_INDICES = (TensorProto.INT32, TensorProto.INT64)
_NUMBERS = (*_FLOATS, *_INDICES, TensorProto.INT8, TensorProto.UINT8)
_INPUT_TYPES = {
    **dict.fromkeys(("x", "data", "smooth_scales"), _FLOATS),
    **dict.fromkeys(("group_index", "cumsum"), _INDICES),
}


@dataclass(frozen=True)
class NpuNode:
    op_type: str
    inputs: Mapping[str, Value]
    """By the schema's names, without those that are absent."""
    attributes: Attributes

    @property
    def result(self) -> AscendType:
        return result_type(self.op_type, self.attributes)

    @property
    def axis(self) -> int:
        """The axis of x along which the scale of a static node runs."""
        axis: int = self.attributes.get("axis", -1)
        return axis if self.attributes.get("div_mode") else min(axis, -1)

    @property
    def reduced_axis(self) -> int:
        """The axis of x that a dynamic node measures along, and that its smooth_scales follow."""
        return -2 if self.attributes.get("quant_mode") == "perchannel" else -1

    @property
    def least_rank(self) -> int:
        """Of x. Packed int4 needs an axis to run along."""
        if self.op_type.startswith("NPUDynamicQuant"):
            return -self.reduced_axis
        return int(self.result == AscendType.int4 or self.inputs["x"].element == TensorProto.INT32)


def read_node(proto: NodeProto, values: Mapping[str, Value]) -> NpuNode:
    """Raises ValueError for a node that is not one of the six, or that the library would refuse."""
    if proto.op_type not in SCHEMAS:
        raise ValueError(f"lowcast does not have this node; it has {', '.join(SCHEMAS)}")
    schema = SCHEMAS[proto.op_type]
    names = schema.required + schema.optional
    if not len(schema.required) <= len(proto.input) <= len(names):
        counts = f"{len(schema.required)} to {len(names)}" if schema.optional else len(names)
        raise ValueError(f"it takes {counts} inputs ({', '.join(names)}), not {len(proto.input)}")
    if len(proto.output) != schema.outputs or not all(proto.output):
        raise ValueError(f"it needs {schema.outputs} named outputs, not {list(proto.output)}")

    inputs = {}
    for name, source in zip(names, proto.input, strict=False):
        value = values.get(source, Value(source))
        if name in schema.required and not source:
            raise ValueError(f"the input {name} is missing")
        if name in schema.required or (source and value.shape != (0,)):
            inputs[name] = value
    written = {attribute.name: attribute for attribute in proto.attribute}
    node = NpuNode(proto.op_type, inputs, read_attributes(proto.op_type, written.get))
    _check_types(node)
    _check_shapes(node)
    return node


def check_declared_outputs(proto: NodeProto, node: NpuNode, values: Mapping[str, Value]) -> None:
    """Raises ValueError where the model declares another type or shape than the node gives."""
    x = list(node.inputs.values())[shaping_input(node.op_type)]
    outputs = describe_outputs(node.op_type, node.attributes, x)
    for name, (element, shape) in zip(proto.output, outputs, strict=True):
        declared = values.get(name, Value(name))
        if declared.element not in (0, element):
            raise ValueError(
                f"'{name}' is {type_name(element)}, which differs from its declared type, "
                f"{type_name(declared.element)}"
            )
        if shape is not None and not _may_have_shape(declared, shape):
            raise ValueError(
                f"'{name}' has the shape {list(shape)}, which differs from its declared one, "
                f"{list(declared.shape or ())}"
            )


def _check_types(node: NpuNode) -> None:
    for name, value in node.inputs.items():
        others = _FLOATS if (node.op_type, name) == ("NPUGroupQuant", "scale") else _NUMBERS
        if not value.element:
            continue
        if (node.op_type, name) == ("NPUAntiQuant", "x"):
            source_type(value, node.attributes)
        elif value.element not in _INPUT_TYPES.get(name, others):
            raise ValueError(f"{name} cannot be of type {type_name(value.element)}")


def _check_shapes(node: NpuNode) -> None:
    inputs = node.inputs
    for name, value in inputs.items():
        if len(value.shape or ()) > MAX_RANK:
            raise ValueError(f"{name} may have at most {MAX_RANK} axes")
    if node.op_type == "NPUIfmr":
        _expect_single(inputs, "data_min")
        _expect_single(inputs, "data_max")
        _expect_shape(inputs, "cumsum", None)
        return

    x = inputs["x"]
    if x.shape is not None and len(x.shape) < node.least_rank:
        raise ValueError(f"it needs x of rank {node.least_rank} or more, not {list(x.shape)}")
    if node.result == AscendType.int4 and (x.extent(-1) or 0) % CODES_PER_WORD:
        raise ValueError(
            "int4 is packed eight to an int32, so x's last axis must be a multiple of 8, "
            f"not {x.extent(-1)}"
        )
    if node.op_type == "NPUGroupQuant":
        _expect_shape(inputs, "x", None, None)
        _expect_single(inputs, "offset")
        _check_groups(inputs, "scale")
    elif node.op_type.startswith("NPUDynamicQuant"):
        _check_dynamic(node)
    else:
        extent = x.extent(node.axis)
        if extent and node.op_type == "NPUAntiQuant" and x.element in (0, TensorProto.INT32):
            extent = extent * CODES_PER_WORD if x.element else None
        for name in list(inputs)[1:]:
            _check_along_axis(name, inputs[name], x, node.axis, extent)


def _check_dynamic(node: NpuNode) -> None:
    inputs, mode = node.inputs, node.attributes.get("quant_mode", "pertoken")
    if "group_index" not in inputs:
        _expect_shape(inputs, "smooth_scales", inputs["x"].extent(node.reduced_axis))
    elif mode != "pertoken" or "smooth_scales" not in inputs:
        raise ValueError("group_index needs smooth_scales, and the mode pertoken")
    else:
        _check_groups(inputs, "smooth_scales")


def _check_groups(inputs: Mapping[str, Value], factors: str) -> None:
    x, index = inputs["x"], inputs["group_index"]
    _expect_shape(inputs, "group_index", None)
    _expect_shape(inputs, factors, index.extent(0), x.extent(-1))
    if index.constant is None:
        return
    ends = numpy_helper.to_array(index.constant)
    rows = Value(x.name, shape=x.shape and x.shape[:-1]).size
    if not ends.size or (np.diff(ends, prepend=0) < 0).any() or rows not in (None, ends[-1]):
        end = "the row count" if rows is None else f"the row count, {rows}"
        shown = np.array2string(ends, threshold=16)
        raise ValueError(f"group_index must rise from 0 or more to {end}, but it is {shown}")


def _check_along_axis(name: str, value: Value, x: Value, axis: int, extent: int | None) -> None:
    if value.size is None or value.size == 1 or value.shape is None:
        return
    if x.shape is not None and not -len(x.shape) <= axis < len(x.shape):
        raise ValueError(f"axis {axis} is out of range for x of shape {list(x.shape)}")
    has_rank_of_x = x.shape is None or len(x.shape) == len(value.shape)
    is_vector = len(value.shape) == 1 or (has_rank_of_x and value.extent(axis) == value.size)
    if not is_vector or extent not in (None, value.size):
        raise ValueError(
            f"{name} must hold one value, or one for each index of x's axis {axis}, "
            f"but its shape is {list(value.shape)}"
        )


def _expect_single(inputs: Mapping[str, Value], name: str) -> None:
    if name in inputs and inputs[name].size not in (None, 1):
        raise ValueError(f"{name} must hold one value, not {inputs[name].size}")


def _expect_shape(inputs: Mapping[str, Value], name: str, *extents: int | None) -> None:
    if name in inputs and not _may_have_shape(inputs[name], extents):
        wanted = ", ".join("?" if extent is None else str(extent) for extent in extents)
        raise ValueError(f"{name} must have shape [{wanted}], not {list(inputs[name].shape or ())}")


def _may_have_shape(value: Value, shape: tuple[Extent, ...]) -> bool:
    if value.shape is None:
        return True
    return len(value.shape) == len(shape) and all(
        one == other or not (isinstance(one, int) and isinstance(other, int))
        for one, other in zip(value.shape, shape, strict=True)
    )
