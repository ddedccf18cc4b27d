"""What the translations need of an exporter."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Value = Any
"""A tensor in the exporter's graph."""


class Writer(abc.ABC):
    opset: int

    @abc.abstractmethod
    def node(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[Value],
        outputs: int,
        attributes: Mapping[str, Any],
    ) -> list[Value]: ...

    @abc.abstractmethod
    def constant(self, array: NDArray[Any]) -> Value: ...

    @abc.abstractmethod
    def dtype(self, value: Value) -> str:
        """NumPy's name for the element type."""

    @abc.abstractmethod
    def shape(self, value: Value) -> list[int | None]: ...

    @abc.abstractmethod
    def dtype_argument(self, argument: Any) -> str:
        """The name of the format that a ScalarType argument stands for."""

    def __call__(self, op_type: str, *inputs: Value | list[int], **attributes: Any) -> Value:
        """A standard node. A list is an int64 constant."""
        values = [
            self.constant(np.array(v, np.int64)) if isinstance(v, list) else v for v in inputs
        ]
        return self.node("", op_type, values, 1, attributes)[0]
