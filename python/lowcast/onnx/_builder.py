"""Writes standard nodes, in the forms that an opset asks for."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ._types import Value

Operand = str | float | list[int] | np.generic | NDArray[Any]
"""A value's name, or a constant: a float is float32, and a list is int64."""

END = 2**63 - 1


class Names:
    """Makes names that a model does not have yet."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        # Many nodes may have one name, and none should try all that the others took.
        self._counts: dict[str, Iterator[int]] = defaultdict(itertools.count)

    def new(self, prefix: str, stem: str) -> str:
        names = (f"{prefix}/{stem}_{number}" for number in self._counts[prefix])
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name


class Builder:
    def __init__(self, opset: int, prefix: str, names: Names) -> None:
        self.opset = opset
        self.prefix = prefix
        self.nodes: list[NodeProto] = []
        self._names = names

    def __call__(self, op_type: str, *inputs: Operand, **attributes: object) -> str:
        """Adds a node with one output, and returns that output's name."""
        return self.named(op_type, op_type, *inputs, **attributes)

    def named(self, stem: str, op_type: str, *inputs: Operand, **attributes: object) -> str:
        sources = [self._name_of(operand) for operand in inputs]
        name = self.new_name(stem.replace(" ", "_"))
        self.nodes.append(helper.make_node(op_type, sources, [name], name, **attributes))
        return name

    def new_name(self, stem: str) -> str:
        return self._names.new(self.prefix, stem)

    def inner(self, stem: str) -> "Builder":
        """A builder for a subgraph."""
        return Builder(self.opset, self.new_name(stem), self._names)

    def cast(self, value: Operand, to: int) -> str:
        return self("Cast", value, to=to)

    def float32(self, value: Value) -> str:
        is_float32 = value.element == TensorProto.FLOAT
        return value.name if is_float32 else self.cast(value.name, TensorProto.FLOAT)

    def reduce(
        self, op_type: str, value: str, axes: list[int] | None, *, keep: bool = False
    ) -> str:
        """With no axes, over all of them."""
        if axes is None:
            return self(op_type, value, keepdims=int(keep))
        if self.opset >= (13 if op_type == "ReduceSum" else 18):
            return self(op_type, value, axes, keepdims=int(keep))
        return self(op_type, value, axes=axes, keepdims=int(keep))

    def unsqueeze(self, value: str, axis: int) -> str:
        if self.opset >= 13:
            return self("Unsqueeze", value, [axis])
        return self("Unsqueeze", value, axes=[axis])

    def reshape(self, value: str, *parts: Operand) -> str:
        """To the shape that the parts make when joined."""
        shape = parts[0] if len(parts) == 1 else self.concat(parts)
        return self("Reshape", value, shape)

    def scalar(self, value: str) -> str:
        return self.reshape(value, [])

    def concat(self, parts: Sequence[Operand]) -> str:
        return self("Concat", *parts, axis=0)

    def extents(self, value: str, start: int, stop: int = END) -> str:
        return self("Slice", self("Shape", value), [start], [stop])

    def extent(self, value: str, axis: int) -> str:
        return self.extents(value, axis, axis + 1 or END)

    def rows(self, value: str) -> str:
        """The product of all extents but the last, of shape [1]."""
        leading = self.concat([[1], self.extents(value, 0, -1)])
        return self.reduce("ReduceProd", leading, None, keep=True)

    def _name_of(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        dtype = {float: np.float32, list: np.int64}.get(type(operand))
        return self("Constant", value=numpy_helper.from_array(np.array(operand, dtype)))
