"""Finds an operator's translation, for either exporter."""

from collections.abc import Mapping
from typing import Any

import torch

from .writer import Writer


def translate(writer: Writer, operator: torch._ops.OpOverload, given: Mapping[str, Any]) -> Any:
    """Writes one call. Tensors are given as values of the graph, and the rest as Python's."""
    from . import translations  # It imports onnx, which only an export needs.

    arguments = {}
    for parameter in operator._schema.arguments:
        argument = given.get(parameter.name, parameter.default_value)
        if argument is not None and "ScalarType" in str(parameter.real_type):
            argument = writer.dtype_argument(argument)
        arguments[parameter.name] = argument
    try:
        return getattr(translations, operator._opname)(writer, **arguments)
    except translations.NoNodeError as error:
        name = f"{operator.namespace}.{operator._opname}"
        raise NotImplementedError(f"{name} has no ONNX node {error}") from None
