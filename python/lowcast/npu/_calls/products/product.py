"""One product's arguments, and the steps that its modes share."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import lowcast.torch as ops

from .. import dtypes, rules
from ..rules import FLOATS
from .operand import INTEGERS, Operand, is_traced

# A weight is widened about this many values at a time, in whole blocks of columns.
_PANEL_VALUES = 1 << 21
BLOCK = 128


@dataclass(frozen=True)
class Product:
    """``x @ weight``: a dense call, or one group of a grouped one."""

    names: Mapping[str, str]
    """What the call's own arguments are called, for the fields below."""
    x: Operand
    weight: Operand
    scale: Tensor | None = None
    offset: Tensor | None = None
    token_scale: Tensor | None = None
    bias: Tensor | None = None

    @property
    def extents(self) -> tuple[int, int, int]:
        """m, k and n."""
        return self.x.shape[-2], self.weight.shape[-2], self.weight.shape[-1]

    def name(self, field: str) -> str:
        return self.names.get(field, field)

    def check_operands(self) -> None:
        x, weight = self.x.shape, self.weight.shape
        batches = zip(reversed(x[:-2]), reversed(weight[:-2]), strict=False)
        if x[-1] != weight[-2] or any(a != b and 1 not in (a, b) for a, b in batches):
            is_packed = self.weight.format == "int4" or self.weight.format.startswith("float4")
            raise ValueError(
                f"{self.name('x')} and {self.name('weight')} must be [..., m, k] and [..., k, n] "
                f"with batches that broadcast, not {list(x)} and {list(weight)}"
                + (" once unpacked. Only a transposed view is packed along k" if is_packed else "")
            )

    def required(self, field: str, dtypes: Sequence[str], *shapes: Sequence[int]) -> Tensor:
        """The field's tensor, which must have one of these dtypes and one of these shapes."""
        tensor: Tensor | None = getattr(self, field)
        name, where = self.name(field), f"for {self.x.format} by {self.weight.format}"
        if tensor is None:
            raise ValueError(f"{name} is required {where}")
        rules.dtype(name, tensor, dtypes, where)
        if shapes and not any(has_shape(tensor, shape) for shape in shapes):
            choices = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
            raise ValueError(f"{name} must have shape {choices} {where}, not {list(tensor.shape)}")
        return tensor

    def optional(self, field: str, dtypes: Sequence[str], *shapes: Sequence[int]) -> Tensor | None:
        return None if getattr(self, field) is None else self.required(field, dtypes, *shapes)

    def refuse(self, *fields: str) -> None:
        for field in fields:
            if getattr(self, field) is not None:
                raise ValueError(
                    f"{self.name(field)} must be None for {self.x.format} by {self.weight.format} "
                    "with these scales"
                )

    def plus_bias(self, sums: Tensor) -> Tensor:
        n = self.extents[2]
        bias = self.optional("bias", FLOATS, [n], [1, n])
        return sums if bias is None else sums.add_(bias)

    def by_panels(self, compute: Callable[[slice], Tensor], dtype: torch.dtype) -> Tensor:
        """Fills the result a few columns at a time, so that no weight is widened whole."""
        m, k, n = self.extents
        batch = torch.broadcast_shapes(self.x.shape[:-2], self.weight.shape[:-2])
        result = self.x.stored.new_empty((*batch, m, n), dtype=dtype)
        if is_traced(result) or result.numel() == 0 or k == 0:
            return result.zero_()
        for columns in spans(n, max(_PANEL_VALUES // (k * BLOCK), 1) * BLOCK):
            result[..., columns] = compute(columns)
        return result

    def sums(self) -> Tensor:
        """The product of the codes' values: exact in int32 for integers, or else float32."""
        x = self.x.factors()
        if self.weight.format == "int8":
            return multiply(x, self.weight.factors())
        dtype = torch.int32 if self.weight.format in INTEGERS else torch.float32
        return self.by_panels(lambda part: multiply(x, self.weight.columns(part).factors()), dtype)


def has_shape(tensor: Tensor, shape: Sequence[int]) -> bool:
    return tensor.dim() == len(shape) and list(tensor.shape) == list(shape)


def spans(extent: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, extent)) for start in range(0, extent, size)]


def count_of(extent: int, size: int) -> int:
    """How many runs of ``size`` cover ``extent``."""
    return (extent + size - 1) // size


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_floating_point():
        return x @ weight
    if weight.dim() == 2:
        if x.dim() == 2:
            return ops.int_mm(x, weight)
        return ops.int_mm(x.flatten(end_dim=-2), weight).unflatten(0, x.shape[:-1])
    batch = torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
    sums = x.new_empty((*batch, x.shape[-2], weight.shape[-1]), dtype=torch.int32)
    if not is_traced(sums):
        x, weight = x.expand(*batch, -1, -1), weight.expand(*batch, -1, -1)
        for index in itertools.product(*map(range, batch)):
            sums[index] = ops.int_mm(x[index], weight[index])
    return sums


def typed_scale(name: str, scale: Tensor | None, code: int | None) -> Tensor | None:
    """The scale in the dtype that ``code``, the argument ``NAME_dtype``, says that it holds."""
    if scale is None:
        if code is not None:
            raise ValueError(f"{name}_dtype is given without {name}")
        return None
    scale = dtypes.typed(f"{name}_dtype", scale, code)[0]
    return scale.view(torch.int64) if scale.dtype == torch.uint64 else scale
