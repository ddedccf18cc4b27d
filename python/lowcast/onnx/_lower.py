"""Rewrites a model's NPU nodes as standard operators."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from . import _quant_forms
from ._builder import Builder, Names
from ._checks import NpuNode, check_declared_outputs, read_node
from ._draft import Draft, is_pending
from ._graphs import all_graphs, all_names, all_nodes, remove_where, scopes
from ._ifmr_form import ifmr
from ._nodes import label_of
from ._types import Value, type_name

_FORMS: dict[str, Callable[[Builder, NpuNode], list[str]]] = {
    "NPUDynamicQuant": _quant_forms.dynamic_quant,
    "NPUDynamicQuantV2": _quant_forms.dynamic_quant,
    "NPUIfmr": ifmr,
    "NPUQuantize": _quant_forms.quantize,
    "NPUAntiQuant": _quant_forms.anti_quant,
    "NPUGroupQuant": _quant_forms.group_quant,
}
# The first opset with Round, and the first in which Cast takes each newer type.
_LEAST_OPSET = 11
_TYPE_OPSETS = {TensorProto.BFLOAT16: 13, TensorProto.FLOAT8E4M3FN: 19, TensorProto.FLOAT8E5M2: 19}


@dataclass(frozen=True)
class Lowered:
    model: ModelProto
    node_count: int
    opset_note: str | None


def needed_opset(node: NpuNode) -> tuple[int, str]:
    """The least opset for a node's standard form, and what needs it."""
    elements = [node.result.element, *(value.element for value in node.inputs.values())]
    needs = [(_TYPE_OPSETS[e], type_name(e)) for e in elements if e in _TYPE_OPSETS]
    return max(needs, default=(_LEAST_OPSET, "Round"))


def standard_form(proto: NodeProto, node: NpuNode, opset: int, names: Names) -> list[NodeProto]:
    builder = Builder(opset, _prefix(proto), names)
    results = _FORMS[node.op_type](builder, node)
    renamed = dict(zip(results, proto.output, strict=True))
    for made in builder.nodes:
        made.input[:] = [renamed.get(name, name) for name in made.input]
        made.output[:] = [renamed.get(name, name) for name in made.output]
    return builder.nodes


def lower_model(source: ModelProto) -> Lowered:
    draft = Draft(source)
    pending = list(filter(is_pending, all_nodes(draft.model)))
    if not pending:
        return Lowered(draft.finish(), 0, None)

    opset, note = _choose_opset(draft)
    names = Names(all_names(draft.model))
    # Innermost first, since rewriting a graph copies the graphs inside it.
    for graph, values in reversed(scopes(draft.model)):
        _describe_outputs(graph, values)
        _rewrite(graph, values, opset, names)
    _drop_placeholders(draft.model)
    return Lowered(draft.finish(), len(pending), note)


def _prefix(proto: NodeProto) -> str:
    return str(proto.name or "/".join([proto.op_type, *proto.output[:1]]))


def _read(proto: NodeProto, values: Mapping[str, Value]) -> NpuNode:
    try:
        return read_node(proto, values)
    except ValueError as error:
        raise ValueError(f"cannot lower {label_of(proto)}: {error}") from None


def _choose_opset(draft: Draft) -> tuple[int, str | None]:
    needs = [
        (*needed_opset(_read(proto, values)), label_of(proto))
        for graph, values in scopes(draft.model)
        for proto in filter(is_pending, graph.node)
    ]
    version, reason, label = max(needs, key=lambda need: need[0])
    before = draft.opset
    if before is not None and before >= version:
        return before, None
    why = f"{label} needs opset {version} for {reason}"
    try:
        draft.raise_opset(version)
    except ValueError as error:
        raise ValueError(f"{why}, and {error}") from None
    return version, None if before is None else f"raised the model's opset from {before}: {why}"


def _describe_outputs(graph: GraphProto, values: Mapping[str, Value]) -> None:
    """Exporters leave out the shapes that NPU nodes hide from them, and the checker wants those."""
    for output in graph.output:
        value = values[output.name]
        if value.element and not output.type.tensor_type.HasField("shape"):
            output.type.CopyFrom(helper.make_tensor_type_proto(value.element, value.shape))


def _rewrite(graph: GraphProto, values: Mapping[str, Value], opset: int, names: Names) -> None:
    if not any(map(is_pending, graph.node)):
        return
    nodes = []
    for proto in graph.node:
        if not is_pending(proto):
            nodes.append(proto)
            continue
        try:
            node = read_node(proto, values)
            check_declared_outputs(proto, node, values)
            nodes += standard_form(proto, node, opset, names)
        except ValueError as error:
            raise ValueError(f"cannot lower {label_of(proto)}: {error}") from None
    del graph.node[:]
    graph.node.extend(nodes)


def _drop_placeholders(model: ModelProto) -> None:
    """Removes the constants of shape [0] that stood for absent inputs."""
    used = {name for node in all_nodes(model) for name in node.input}
    used.update(info.name for graph in all_graphs(model) for info in (*graph.input, *graph.output))

    def is_placeholder(node: NodeProto) -> bool:
        is_unused_constant = node.op_type == "Constant" and used.isdisjoint(node.output)
        return is_unused_constant and any(a.t.dims == [0] for a in node.attribute)

    for graph in reversed(list(all_graphs(model))):
        remove_where(graph.node, is_placeholder)
        remove_where(graph.initializer, lambda t: t.dims == [0] and t.name not in used)
