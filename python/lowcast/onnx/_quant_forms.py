"""The quantizing nodes as standard operators: the core's float32 steps, in the core's order."""

import math

import numpy as np
from onnx import TensorProto

import lowcast
from lowcast._ascend.dtype_numbers import AscendType

from ._builder import Builder
from ._checks import NpuNode
from ._codecs import decode, encode
from ._nodes import source_type
from ._run_time_checks import checked
from ._types import Value

_NAN = math.nan


def dynamic_quant(b: Builder, node: NpuNode) -> list[str]:
    mode = node.attributes.get("quant_mode", "pertoken")
    axis = node.reduced_axis
    # Some runtimes misread a negative axis of an empty tensor.
    axes = None if mode == "pertensor" else [axis + len(node.inputs["x"].shape or ())]
    v = _smoothed(b, node, axis)

    def spread(per_line: str) -> str:
        return per_line if axes is None else b.unsqueeze(per_line, axis)

    info = lowcast.format_info(node.result.name)
    limit, span = float(info.max), float(info.max - info.min)
    if node.result == AscendType.hifloat8 and node.attributes.get("dst_type_max"):
        limit = node.attributes["dst_type_max"]
        span = 2 * limit
    symmetric = node.attributes.get("is_symmetrical", True)
    if symmetric:
        # Over no elements, ReduceMax gives -Inf.
        amax = b("Max", b.reduce("ReduceMax", b("Abs", v), axes), 0.0)
        scale = b("Mul", amax, _inverse(limit))
    else:
        scale, top = _asymmetric_scale(b, v, axes, _inverse(span))
    # ReduceMax may drop a NaN.
    nans = b.reduce("ReduceMax", b.cast(b("IsNaN", v), TensorProto.FLOAT), axes)
    scale = b("Where", b("Or", b("Greater", nans, 0.0), b("IsNaN", scale)), _NAN, scale)
    scale = checked(b, node, scale)

    # Dividing by NaN makes every code 0, which is what a scale of 0 asks for.
    is_zero = b("Equal", scale, 0.0)
    scaled = b("Div", v, spread(b("Where", is_zero, _NAN, scale)))
    results = [scale]
    if not symmetric:
        offset = b("Where", is_zero, 0.0, b("Sub", limit, b("Div", top, scale)))
        results.append(b("Where", b("IsNaN", offset), _NAN, offset))
        scaled = b("Add", scaled, spread(offset))
    elif node.op_type == "NPUDynamicQuantV2":
        results.append(b("Expand", 0.0, b("Shape", scale)))
    if axes is None:
        results = [b.reshape(result, [1]) for result in results]
    return [encode(b, scaled, node.result), *results]


def quantize(b: Builder, node: NpuNode) -> list[str]:
    x = b.float32(node.inputs["x"])
    scales = checked(b, node, _along_axis(b, node.inputs["scales"], x, node.axis))
    scaled = b("Div" if node.attributes["div_mode"] else "Mul", x, scales)
    if "zero_points" in node.inputs:
        scaled = b("Add", scaled, _along_axis(b, node.inputs["zero_points"], x, node.axis))
    return [encode(b, scaled, node.result)]


def anti_quant(b: Builder, node: NpuNode) -> list[str]:
    x = node.inputs["x"]
    if not x.element:
        raise ValueError("the type of x, which gives its format, is unknown: add it to value_info")
    values = decode(b, x.name, source_type(x, node.attributes))
    if "offset" in node.inputs:
        values = b("Add", values, _along_axis(b, node.inputs["offset"], values, -1))
    scale = checked(b, node, _along_axis(b, node.inputs["scale"], values, -1))
    return [b.cast(b("Mul", values, scale), node.result.element)]


def group_quant(b: Builder, node: NpuNode) -> list[str]:
    x = b.float32(node.inputs["x"])
    table = checked(b, node, b.float32(node.inputs["scale"]))
    scaled = b("Mul", x, _group_factors(b, table, node.inputs["group_index"], x))
    if "offset" in node.inputs:
        scaled = b("Add", scaled, b.scalar(b.float32(node.inputs["offset"])))
    return [encode(b, scaled, node.result)]


def _inverse(value: float) -> float:
    return float(np.float32(1) / np.float32(value))


def _smoothed(b: Builder, node: NpuNode, axis: int) -> str:
    x = b.float32(node.inputs["x"])
    smooth = node.inputs.get("smooth_scales")
    if smooth is None:
        return x
    if "group_index" in node.inputs:
        return b("Mul", x, _group_factors(b, b.float32(smooth), node.inputs["group_index"], x))
    shape = [b.extents(x, -1)] if axis == -1 else [b.extents(x, -2, -1), [1]]
    return b("Mul", x, b.reshape(b.float32(smooth), *shape))


def _asymmetric_scale(
    b: Builder, v: str, axes: list[int] | None, inverse: float
) -> tuple[str, str]:
    """The scale, and the greatest value."""
    low, high = b.reduce("ReduceMin", v, axes), b.reduce("ReduceMax", v, axes)
    is_flat = b("Equal", b("Sub", high, low), 0.0)
    low = b("Where", is_flat, b("Min", low, 0.0), low)
    high = b("Where", is_flat, b("Max", high, 0.0), high)
    width = b("Where", b("Less", high, low), 0.0, b("Sub", high, low))
    in_parts = b("Sub", b("Mul", high, inverse), b("Mul", low, inverse))
    return b("Where", b("IsInf", width), in_parts, b("Mul", width, inverse)), high


def _along_axis(b: Builder, factors: Value, x: str, axis: int) -> str:
    """One value, or one per index of x's axis, shaped to broadcast against x."""
    values = b.float32(factors)
    if factors.size == 1:
        return b.scalar(values)
    extent = b.extent(x, axis)
    if factors.size is None:
        # It may yet be one value, for which the axis need not exist.
        size = b.reshape(b("Size", values), [1])
        extent = b("Where", b("Equal", size, [1]), size, extent)
    if axis == -1:
        return b.reshape(values, extent)
    ones = b("Add", b("Mul", b.extents(x, axis + 1), [0]), [1])
    return b.reshape(values, extent, ones)


def _group_factors(b: Builder, table: str, group_index: Value, x: str) -> str:
    """Each row's group's factors, in x's shape."""
    ends = b.cast(group_index.name, TensorProto.INT64)
    row = b("Range", np.int64(0), b.scalar(b.rows(x)), np.int64(1))
    is_past = b("Not", b("Less", b.unsqueeze(row, 1), ends))
    gathered = b("Gather", table, b.reduce("ReduceSum", b.cast(is_past, TensorProto.INT32), [1]))
    return b("Reshape", gathered, b("Shape", x), **({"allowzero": 1} if b.opset >= 14 else {}))
