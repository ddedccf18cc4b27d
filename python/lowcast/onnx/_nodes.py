"""Reads the attributes of the six nodes, and finds the types and shapes of their outputs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, helper

import lowcast
from lowcast._ascend.dtype_numbers import CODES_PER_WORD, AscendType
from lowcast._ascend.node_schemas import DOMAIN, FLOAT8_TYPES, SCHEMAS, Attribute

from ._types import Extent, Value, type_name

MAX_RANK = 8
DEFAULT_DOMAINS = ("", "ai.onnx")

Attributes = dict[str, Any]
Shape = tuple[Extent, ...] | None


def is_npu_node(node: NodeProto) -> bool:
    """Includes Ascend's other nodes, which we can name but not run."""
    return bool(
        node.domain == DOMAIN or (node.domain in DEFAULT_DOMAINS and node.op_type.startswith("NPU"))
    )


def label_of(node: NodeProto) -> str:
    if node.name or not node.output:
        return f"{node.op_type} node '{node.name}'"
    return f"{node.op_type} node with output '{node.output[0]}'"


def read_attributes(op_type: str, find: Callable[[str], AttributeProto | None]) -> Attributes:
    """Every attribute of a node, as written or by default. Raises ValueError for a bad one."""
    values: Attributes = {
        name: _read(name, attribute, find(name))
        for name, attribute in SCHEMAS[op_type].attributes.items()
    }
    # The core knows the ranges.
    if op_type == "NPUDynamicQuantV2":
        lowcast.dynamic_quant(
            [[0.0]], mode=values["quant_mode"], dst_type_max=values["dst_type_max"]
        )
    if op_type == "NPUIfmr":
        lowcast.ifmr([1.0], **values)
    if op_type == "NPUQuantize":
        least = -MAX_RANK if values["div_mode"] else -2
        if values["axis"] < least or (values["div_mode"] and values["axis"] >= MAX_RANK):
            raise ValueError(f"the attribute axis is out of range: {values['axis']}")
    return values


def _read(name: str, attribute: Attribute, written: AttributeProto | None) -> object:
    if written is None:
        if attribute.default is None:
            raise ValueError(f"the attribute {name} is missing")
        return attribute.default
    expected, noun = {
        float: (AttributeProto.FLOAT, "a float"),
        str: (AttributeProto.STRING, "a string"),
    }.get(attribute.kind, (AttributeProto.INT, "an integer"))
    if written.type != expected:
        raise ValueError(f"the attribute {name} must be {noun}")
    value = helper.get_attribute_value(written)
    if attribute.choices:
        if value not in attribute.choices:
            choices = ", ".join(f"{choice:d} ({choice.name})" for choice in attribute.choices)
            raise ValueError(
                f"the attribute {name} must be one of Ascend's type numbers {choices}, not {value}"
            )
        return AscendType(value)
    if attribute.kind is bool and value not in (0, 1):
        raise ValueError(f"the attribute {name} must be 0 or 1, not {value}")
    if attribute.kind is str:
        return value.decode(errors="backslashreplace")
    # A float is the decimal that was written, as in the library: 0.9, not 0.899999976.
    return float(str(np.float32(value))) if attribute.kind is float else attribute.kind(value)


def result_type(op_type: str, attributes: Attributes) -> AscendType:
    """The type of the first output. Most nodes name packed int4 by the int32 that holds it, too."""
    if op_type == "NPUIfmr":
        return AscendType.float32
    name = {"NPUQuantize": "dtype", "NPUAntiQuant": "dst_dtype"}.get(op_type, "dst_type")
    result: AscendType = attributes[name]
    return (
        AscendType.int4 if result == AscendType.int32 and not attributes.get("div_mode") else result
    )


def source_type(x: Value, attributes: Attributes) -> AscendType:
    """The format of NPUAntiQuant's x: its type says it, and a src_dtype but int8 has to agree."""
    by_element = {kind.element: kind for kind in (AscendType.int8, AscendType.int4, *FLOAT8_TYPES)}
    if x.element not in by_element:
        raise ValueError(
            "x must be int8, int32 (packed int4), uint8 (hifloat8) or FP8, "
            f"not {type_name(x.element)}"
        )
    declared = by_element[attributes["src_dtype"].element]
    if declared not in (AscendType.int8, by_element[x.element]):
        raise ValueError(f"src_dtype means {declared.name}, but x is {type_name(x.element)}")
    return by_element[x.element]


def shaping_input(op_type: str) -> int:
    return 1 if op_type == "NPUIfmr" else 0


def describe_outputs(op_type: str, attributes: Attributes, x: Value) -> list[tuple[int, Shape]]:
    """Each output's element type and shape, given the input that `shaping_input` names."""
    result = result_type(op_type, attributes)
    first = rest = x.shape
    if x.shape:
        width = x.extent(-1)
        if result == AscendType.int4:
            first = (*x.shape[:-1], width and width // CODES_PER_WORD)
        elif op_type == "NPUAntiQuant" and x.element in (0, TensorProto.INT32):
            first = (*x.shape[:-1], width and width * CODES_PER_WORD if x.element else None)
    if op_type.startswith("NPUDynamicQuant"):
        mode = attributes.get("quant_mode", "pertoken")
        if mode == "pertensor":
            rest = (1,)
        elif x.shape:
            rest = x.shape[:-1] if mode == "pertoken" else (*x.shape[:-2], x.shape[-1])
    return [(result.element, first)] + [(TensorProto.FLOAT, rest)] * (SCHEMAS[op_type].outputs - 1)
