"""Makes a lowered node refuse what the library would, where that shows only when the model runs.

`_checks` has seen every shape that is known beforehand, so those get no nodes here.
"""

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from lowcast._ascend.dtype_numbers import CODES_PER_WORD, AscendType

from ._builder import END, Builder
from ._checks import NpuNode
from ._nodes import MAX_RANK
from ._types import Value

Fault = tuple[str, str]
"""A cause in words, and a boolean tensor that holds a True where it applies."""
Extent = tuple[Value, int] | None
"""That of a tensor's axis, or any."""


def checked(b: Builder, node: NpuNode, value: str) -> str:
    """A float32 value, unchanged, that cannot be computed if the node's inputs have a fault.

    ONNX has no assertion, so a fault sends a Gather, named for the cause, out of range.
    """
    for cause, flags in _faults(b, node):
        some = b.concat([[0], b.reshape(b.cast(flags, TensorProto.INT64), [-1])])
        index = b.reduce("ReduceSum", some, None)
        value = b("Mul", value, b.named(cause, "Gather", np.ones(1, np.float32), index))
    return value


def _faults(b: Builder, node: NpuNode) -> Iterator[Fault]:
    for name, value in node.inputs.items():
        if value.shape is None:
            yield f"{name} has over {MAX_RANK} axes", b("Greater", _rank(b, value), [MAX_RANK])
    if node.op_type == "NPUIfmr":
        yield from _histogram_faults(b, node)
        return

    x = node.inputs["x"]
    yield from _axis_faults(b, node, x)
    if node.op_type == "NPUGroupQuant":
        yield from _shape_faults(b, node, "x", None, None)
        yield from _group_faults(b, node, "scale")
    elif "group_index" in node.inputs:
        yield from _group_faults(b, node, "smooth_scales")
    elif "smooth_scales" in node.inputs:
        yield from _shape_faults(b, node, "smooth_scales", (x, node.reduced_axis))
    elif not node.op_type.startswith("NPUDynamicQuant"):
        for name in list(node.inputs)[1:]:
            yield from _vector_faults(b, node, name)


def _axis_faults(b: Builder, node: NpuNode, x: Value) -> Iterator[Fault]:
    if x.shape is None and node.least_rank:
        yield "x has too few axes", b("Less", _rank(b, x), [node.least_rank])
    if node.result == AscendType.int4 and x.extent(-1) is None:
        spare = b("Mod", b.extents(x.name, -1), [CODES_PER_WORD])
        yield "the last axis of x is no multiple of 8", b("Greater", spare, [0])


def _histogram_faults(b: Builder, node: NpuNode) -> Iterator[Fault]:
    yield from _shape_faults(b, node, "cumsum", None)
    yield from _running_total_faults(b, node, "cumsum")
    least, greatest = (b.float32(node.inputs[name]) for name in ("data_min", "data_max"))
    yield "data_min is above data_max", b("Greater", least, greatest)


def _group_faults(b: Builder, node: NpuNode, factors: str) -> Iterator[Fault]:
    x, index = node.inputs["x"], node.inputs["group_index"]
    yield from _shape_faults(b, node, "group_index", None)
    yield from _shape_faults(b, node, factors, (index, 0), (x, -1))
    yield from _running_total_faults(b, node, "group_index")
    last = b("Slice", b.cast(index.name, TensorProto.INT64), [-1], [END])
    yield "group_index does not end at the row count", b("Not", b("Equal", last, b.rows(x.name)))


def _running_total_faults(b: Builder, node: NpuNode, name: str) -> Iterator[Fault]:
    totals = b.reshape(b.cast(node.inputs[name].name, TensorProto.INT64), [-1])
    if not node.inputs[name].size:
        yield f"{name} is empty", b("Equal", b("Shape", totals), [0])
    before = b("Slice", b.concat([[0], totals]), [0], [-1])
    yield f"{name} is negative or decreases", b("Less", totals, before)


def _vector_faults(b: Builder, node: NpuNode, name: str) -> Iterator[Fault]:
    """One value, a vector, or x's rank with one long axis. The form's Reshape checks the length."""
    x, value = node.inputs["x"], node.inputs[name]
    if value.size == 1 or len(value.shape or ()) == 1:
        return
    size, rank = b.reshape(b("Size", value.name), [1]), _rank(b, value)
    along = b("Slice", b.concat([b.extents(value.name, node.axis), [-1]]), [0], [1])
    is_kept = b("And", b("Equal", rank, _rank(b, x)), b("Equal", along, size))
    is_right = b("Or", b("Or", b("Equal", size, [1]), b("Equal", rank, [1])), is_kept)
    yield f"{name} has the wrong shape", b("Not", is_right)


def _shape_faults(b: Builder, node: NpuNode, name: str, *extents: Extent) -> Iterator[Fault]:
    value, cause = node.inputs[name], f"{name} has the wrong shape"
    if value.shape is None:
        yield cause, b("Not", b("Equal", _rank(b, value), [len(extents)]))
    for axis, extent in enumerate(extents):
        if extent is not None and None in (value.extent(axis), extent[0].extent(extent[1])):
            actual, wanted = b.extent(value.name, axis), b.extent(extent[0].name, extent[1])
            yield cause, b("Not", b("Equal", actual, wanted))


def _rank(b: Builder, value: Value) -> str:
    return b("Shape", b("Shape", value.name))
