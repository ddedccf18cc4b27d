"""Inlines a model's local functions. ONNX's inliner needs help with defaults and with opsets."""

from collections.abc import Callable

import onnx.inliner
from onnx import FunctionProto, ModelProto, NodeProto

from ._graphs import nodes_in, remove_where

_Key = tuple[str, str]


def inline(model: ModelProto, wanted: Callable[[NodeProto], bool]) -> ModelProto:
    """Inlines each function that holds a wanted node, or that calls such a function."""
    chosen: set[_Key] = set()
    while more := {
        _key(function)
        for function in model.functions
        if any(wanted(node) or (node.domain, node.op_type) in chosen for node in nodes_in(function))
    }.difference(chosen):
        chosen |= more

    # Callers go first, so that each call has its final attributes when it gets its defaults.
    while chosen:
        called = {(n.domain, n.op_type) for function in model.functions for n in nodes_in(function)}
        outermost = chosen - called
        if not outermost:
            raise ValueError(f"the function '{min(chosen)[1]}' is recursive")
        model = _inline_chosen(model, outermost)
        chosen -= outermost
    return model


def _key(function: FunctionProto) -> _Key:
    return function.domain, function.name


def _inline_chosen(model: ModelProto, chosen: set[_Key]) -> ModelProto:
    for function in model.functions:
        _adopt_opsets(function, model)
    _pass_defaults(model, chosen)
    model = onnx.inliner.inline_selected_functions(model, sorted(chosen))
    remove_where(model.functions, lambda function: _key(function) in chosen)
    return model


def _pass_defaults(model: ModelProto, chosen: set[_Key]) -> None:
    functions = {(*_key(f), f.overload): f for f in model.functions if _key(f) in chosen}
    for node in nodes_in(model.graph):
        if function := functions.get((node.domain, node.op_type, node.overload)):
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(a for a in function.attribute_proto if a.name not in given)


def _adopt_opsets(function: FunctionProto, model: ModelProto) -> None:
    """A function may import another version than its model, if its operators are the same."""
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for entry in function.opset_import:
        if entry.domain not in versions:
            model.opset_import.append(entry)
        version = versions.get(entry.domain, entry.version)
        for node in nodes_in(function):
            is_standard = node.domain == entry.domain and onnx.defs.has(node.op_type, node.domain)
            if is_standard and _since(node, entry.version) != _since(node, version):
                raise ValueError(
                    f"the function '{function.name}' imports opset {entry.version} and the model "
                    f"{version}, and {node.op_type} differs between them"
                )
        entry.version = version


def _since(node: NodeProto, version: int) -> int | None:
    if not onnx.defs.has(node.op_type, version, node.domain):
        return None
    return int(onnx.defs.get_schema(node.op_type, version, node.domain).since_version)
