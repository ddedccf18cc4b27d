"""Lists a model's NPU nodes, with what stands in the way of running or lowering each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from onnx import ModelProto, NodeProto

from lowcast._ascend.dtype_numbers import AscendType
from lowcast._ascend.node_schemas import SCHEMAS, ascend_warning

from ._builder import Names
from ._checks import check_declared_outputs, read_node
from ._draft import Draft, is_pending
from ._graphs import scopes
from ._lower import needed_opset, standard_form
from ._types import Value


@dataclass
class NodeSupport:
    op_type: str
    name: str
    runs: bool = False
    lowers: bool = False
    notes: list[str] = field(default_factory=list)


def inspect_model(model: ModelProto) -> Iterator[NodeSupport]:
    """A node in a local function is listed once for each call."""
    draft = Draft(model)
    for graph, values in scopes(draft.model):
        for proto in filter(is_pending, graph.node):
            yield _inspect(proto, values, draft.opset)


def _inspect(proto: NodeProto, values: Mapping[str, Value], opset: int | None) -> NodeSupport:
    support = NodeSupport(proto.op_type, proto.name or "".join(proto.output[:1]))
    try:
        node = read_node(proto, values)
    except ValueError as error:
        support.notes.append(str(error))
        return support

    schema = SCHEMAS[node.op_type]
    if warning := ascend_warning(node.op_type, node.attributes):
        support.notes.append(warning)
    support.notes += [
        f"the attribute {attribute.name} is unknown, and is ignored"
        for attribute in proto.attribute
        if attribute.name not in schema.attributes
    ]

    usual = AscendType.float16 if node.op_type == "NPUAntiQuant" else AscendType.int8
    support.runs = "x" not in node.inputs or bool(node.inputs["x"].shape) or node.result == usual
    if not support.runs:
        support.notes.append(
            f"to give {node.result.name}, the library needs a rank of 1 or more for x in value_info"
        )

    version, reason = needed_opset(node)
    try:
        check_declared_outputs(proto, node, values)
        standard_form(proto, node, max(version, opset or 0), Names())
    except ValueError as error:
        support.notes.append(str(error))
        return support
    support.lowers = True
    if opset is not None and opset < version:
        support.notes.append(f"lowering raises the opset from {opset} to {version}, for {reason}")
    return support
