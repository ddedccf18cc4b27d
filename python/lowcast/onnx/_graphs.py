"""Walks a model's nested graphs, and finds the types and shapes of their values."""

import atexit
import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnx.defs import OpSchema

from lowcast._ascend.node_schemas import SCHEMAS

from ._nodes import describe_outputs, read_attributes, shaping_input
from ._types import Value

# ONNX's registry is the whole process's, so our schemas go in a domain that no model uses.
WORKING_DOMAIN = "lowcast.npu"


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nodes_in(body: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    for node in body.node:
        yield node
        for graph in subgraphs(node):
            yield from nodes_in(graph)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    for body in (model.graph, *model.functions):
        yield from nodes_in(body)


def all_graphs(model: ModelProto) -> Iterator[GraphProto]:
    yield model.graph
    for node in all_nodes(model):
        yield from subgraphs(node)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for graph in all_graphs(model):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for node in all_nodes(model):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors


def remove_where(field: Any, is_unwanted: Callable[[Any], bool]) -> None:
    """From a repeated field, in one pass. Its own `remove` searches and shifts for each item."""
    count = sum(map(is_unwanted, field))
    if count:
        field.sort(key=is_unwanted)
        del field[-count:]


def all_names(model: ModelProto) -> set[str]:
    names = {name for node in all_nodes(model) for name in (node.name, *node.output)}
    for graph in all_graphs(model):
        names.update(value.name for value in (*graph.input, *graph.initializer, *graph.value_info))
        names.update(sparse.values.name for sparse in graph.sparse_initializer)
    return names


def scopes(model: ModelProto) -> list[tuple[GraphProto, Mapping[str, Value]]]:
    """Each graph, outermost first, with the values that it can see. The model is left as it is."""
    register_schemas()
    try:
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ValueError(f"the model is not valid ONNX: {error}") from error
    return list(_scopes(model.graph, inferred.graph, ChainMap()))


def _scopes(
    graph: GraphProto, inferred: GraphProto, outer: ChainMap[str, Value]
) -> Iterator[tuple[GraphProto, Mapping[str, Value]]]:
    values = outer.new_child()
    described = (*inferred.output, *inferred.value_info, *inferred.input)
    values.update((info.name, Value.of_type(info.name, info.type)) for info in described)
    # An initializer that is also an input is only a default.
    inputs = {info.name for info in graph.input}
    for tensor in graph.initializer:
        if tensor.name not in inputs:
            values[tensor.name] = Value.of_tensor(tensor.name, tensor)
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            values.update(
                (name, Value.of_tensor(name, node.attribute[0].t)) for name in node.output
            )
    yield graph, values
    for node, twin in zip(graph.node, inferred.node, strict=True):
        for inner, inner_twin in zip(subgraphs(node), subgraphs(twin), strict=True):
            yield from _scopes(inner, inner_twin, values)


@functools.cache
def register_schemas() -> None:
    """Lets ONNX's shape inference see through the six nodes."""
    option = OpSchema.FormalParameterOption.Variadic
    tensors = [OpSchema.FormalParameter("tensors", "T", param_option=option, is_homogeneous=False)]
    for op_type in SCHEMAS:
        schema = OpSchema(
            op_type,
            WORKING_DOMAIN,
            1,
            inputs=tensors,
            outputs=tensors,
            type_constraints=[("T", ["tensor(float)"], "")],
        )
        schema.set_type_and_shape_inference_function(functools.partial(_infer, op_type))
        onnx.defs.register_schema(schema)
        # Otherwise the registry frees our function after Python has gone, and hangs or crashes.
        atexit.register(onnx.defs.deregister_schema, op_type, 1, WORKING_DOMAIN)


def _infer(op_type: str, context: Any) -> None:
    try:
        attributes = read_attributes(op_type, context.get_attribute)
    except ValueError:
        return  # It is reported where the node's name is at hand.
    index = shaping_input(op_type)
    described = context.get_input_type(index) if context.has_input(index) else None
    x = Value("") if described is None else Value.of_type("", described)
    outputs = describe_outputs(op_type, attributes, x)
    for output, (element, shape) in enumerate(outputs[: context.get_num_outputs()]):
        context.set_output_type(output, helper.make_tensor_type_proto(element, shape))
