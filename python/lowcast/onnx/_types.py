"""What is known of a tensor in a graph."""

import math
from dataclasses import dataclass

from onnx import TensorProto, TypeProto

Extent = int | str | None


def type_name(element: int) -> str:
    names = {TensorProto.FLOAT: "float32", TensorProto.DOUBLE: "float64"}
    if element in TensorProto.DataType.values():
        return names.get(element, str(TensorProto.DataType.Name(element)).lower())
    return f"ONNX type {element}"


@dataclass(frozen=True)
class Value:
    """A tensor in a graph. Its element type is 0, and its shape None, where they are unknown."""

    name: str
    element: int = 0
    shape: tuple[Extent, ...] | None = None
    constant: TensorProto | None = None

    @classmethod
    def of_type(cls, name: str, described: TypeProto) -> "Value":
        tensor = described.tensor_type
        if not tensor.HasField("shape"):
            return cls(name, tensor.elem_type)
        shape = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or None
            for dim in tensor.shape.dim
        )
        return cls(name, tensor.elem_type, shape)

    @classmethod
    def of_tensor(cls, name: str, tensor: TensorProto) -> "Value":
        is_here = tensor.data_location != TensorProto.EXTERNAL
        return cls(name, tensor.data_type, tuple(tensor.dims), tensor if is_here else None)

    def extent(self, axis: int) -> int | None:
        known = self.shape and -len(self.shape) <= axis < len(self.shape) and self.shape[axis]
        return known if type(known) is int else None

    @property
    def size(self) -> int | None:
        if self.shape is None:
            return None
        known = [extent for extent in self.shape if isinstance(extent, int)]
        return math.prod(known) if len(known) == len(self.shape) else None
