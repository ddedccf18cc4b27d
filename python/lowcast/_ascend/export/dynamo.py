"""The default exporter, which is built on ``torch.export``.

Its only public way to add an operator is an argument of each export, so this uses its own table.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from . import dispatch
from .writer import Value, Writer

MODULE = "torch.onnx._internal.exporter._torchlib.ops"


def register(operators: Sequence[torch._ops.OpOverload]) -> None:
    from onnxscript import ir
    from torch.onnx._internal.exporter import _core
    from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl

    # The exporter looks up every dtype argument, and these are what npu_group_quant takes.
    _core._TORCH_DTYPE_TO_ONNX.setdefault(torch.qint8, ir.DataType.INT8)
    _core._TORCH_DTYPE_TO_ONNX.setdefault(torch.quint4x2, ir.DataType.INT4)
    for operator in operators:
        onnx_impl(operator, no_compile=True)(functools.partial(_translate, operator))


def _translate(operator: torch._ops.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    from torch.onnx._internal.exporter import _core

    names = (parameter.name for parameter in operator._schema.arguments)
    given = dict(zip(names, args, strict=False), **kwargs)
    return dispatch.translate(_DynamoWriter(_core.current_tracer), operator, given)


class _DynamoWriter(Writer):
    def __init__(self, tracer: Any) -> None:
        self._tracer = tracer
        self.opset = tracer.opset.version

    def node(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[Value],
        outputs: int,
        attributes: Mapping[str, Any],
    ) -> list[Value]:
        from onnxscript import ir

        version = 1 if domain else self.opset
        node = ir.node(
            op_type, inputs, attributes, domain=domain, num_outputs=outputs, version=version
        )
        self._tracer.nodes.append(node)
        return list(node.outputs)

    def constant(self, array: NDArray[Any]) -> Value:
        from onnxscript import ir

        return self("Constant", value=ir.tensor(array))

    def dtype(self, value: Value) -> str:
        return self.dtype_argument(value.dtype)

    def shape(self, value: Value) -> list[int | None]:
        return [extent if isinstance(extent, int) else None for extent in value.shape]

    def dtype_argument(self, argument: Any) -> str:
        return str(argument.numpy().name)
