"""The older exporter, ``dynamo=False``, which is the one that torch_npu itself extends."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from ..dtype_numbers import plain_name_of
from . import dispatch
from .writer import Value, Writer

MODULE = "torch.onnx"

_LEAST_OPSET = 11
_ATTRIBUTE_SUFFIXES = {int: "i", float: "f", str: "s", torch.Tensor: "t"}


def register(operators: Sequence[torch._ops.OpOverload]) -> None:
    from torch.onnx import register_custom_op_symbolic

    for operator in operators:
        translate = functools.partial(_translate, operator)
        register_custom_op_symbolic(operator.name(), translate, _LEAST_OPSET)


def _translate(operator: torch._ops.OpOverload, graph: Any, *inputs: Any) -> Any:
    given: dict[str, Any] = {}
    for parameter, value in zip(operator._schema.arguments, inputs, strict=True):
        if value.node().mustBeNone():
            given[parameter.name] = None
        elif "Tensor" in str(parameter.type):
            given[parameter.name] = value
        else:
            given[parameter.name] = _constant(value.node())
    return dispatch.translate(_TorchScriptWriter(graph), operator, given)


def _constant(node: Any) -> Any:
    if node.kind() == "prim::ListConstruct":
        return [_constant(item.node()) for item in node.inputs()]
    return node.s("value") if node.kindOf("value") == "s" else node.t("value").tolist()


class _TorchScriptWriter(Writer):
    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self.opset = graph.opset

    def node(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[Value],
        outputs: int,
        attributes: Mapping[str, Any],
    ) -> list[Value]:
        suffixed = {f"{name}_{_ATTRIBUTE_SUFFIXES[type(v)]}": v for name, v in attributes.items()}
        made = self._graph.op(
            f"{domain or 'onnx'}::{op_type}", *inputs, outputs=outputs, **suffixed
        )
        return list(made) if outputs > 1 else [made]

    def constant(self, array: NDArray[Any]) -> Value:
        return self("Constant", value=torch.from_numpy(array))

    def dtype(self, value: Value) -> str:
        return str(value.type().dtype()).removeprefix("torch.")

    def shape(self, value: Value) -> list[int | None]:
        return list(value.type().varyingSizes())

    def dtype_argument(self, argument: Any) -> str:
        return plain_name_of(argument)
