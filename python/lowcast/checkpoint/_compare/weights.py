"""Tells a model's weights from its other tensors, and reads them as matrices."""

import enum
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowcast._files.model_files import ReadableTensor
from lowcast._models import conv1d
from lowcast._models.roles import natural_order

_FLOAT_DTYPES = ("float64", "float32", "float16", "bfloat16")
_BIAS_OR_MASK = re.compile(r"(^|[._])(bias|mask)$")
_SCALE_OR_OFFSET = re.compile(r"[._](scales?|scale_inv|zero_point|offset)$")
_EXPERTS = re.compile(r"expert|moe", re.IGNORECASE)
_FUSED_EXPERTS = re.compile(r"experts\.(gate_up_proj|down_proj)$")


class Layout(enum.Enum):
    """Where a weight's output channels are. The values say so to the user."""

    ROWS = "each row"
    COLUMNS = "each column (stored as [in, out])"
    FILTERS = "each index of axis 0 (convolutions)"
    STACKED_ROWS = "each row of each matrix in the stack"
    STACKED_COLUMNS = "each column of each matrix in the stack"


@dataclass(frozen=True)
class Weight:
    tensor: ReadableTensor
    layout: Layout

    def matrices(self) -> Iterator[NDArray[Any]]:
        """Read the weight as matrices with a row per output channel, one at a time."""
        if self.layout in (Layout.STACKED_ROWS, Layout.STACKED_COLUMNS):
            for index in range(self.tensor.shape[0]):
                yield self._as_matrix(self.tensor.read_rows(index, index + 1)[0])
        else:
            yield self._as_matrix(self.tensor.read())

    def _as_matrix(self, array: NDArray[Any]) -> NDArray[Any]:
        if self.layout in (Layout.COLUMNS, Layout.STACKED_COLUMNS):
            array = array.T
        dtype = np.float32 if array.dtype == np.float64 else array.dtype
        with np.errstate(over="ignore"):  # The caller reports infinities.
            return np.ascontiguousarray(array, dtype).reshape(len(array), -1)


@dataclass(frozen=True)
class LeftOut:
    tensor: ReadableTensor
    reason: str


def find_weights(tensors: Sequence[ReadableTensor]) -> tuple[list[Weight], list[LeftOut]]:
    """Put every tensor in one of the two lists, in the order of the model's layers."""
    transposed = _transposed_names({tensor.name: tensor.shape for tensor in tensors})
    weights, left_out = [], []
    for tensor in sorted(tensors, key=lambda tensor: natural_order(tensor.name)):
        if reason := _reason_to_leave_out(tensor):
            left_out.append(LeftOut(tensor, reason))
        else:
            weights.append(Weight(tensor, _layout(tensor, tensor.name in transposed)))
    return weights, left_out


def _reason_to_leave_out(tensor: ReadableTensor) -> str | None:
    if tensor.dtype.name not in _FLOAT_DTYPES:
        return f"stored as {tensor.dtype.name}"
    if math.prod(tensor.shape) == 0:
        return "empty"
    # A matrix may have a single row, but [1, 1, C] and [C, 1, 1] are vectors made to broadcast.
    rank = len(tensor.shape)
    if rank < 2 or (rank > 2 and max(tensor.shape) == math.prod(tensor.shape)):
        return "vector or scalar"
    if _BIAS_OR_MASK.search(tensor.name):
        return "bias or attention mask"
    if _SCALE_OR_OFFSET.search(tensor.name):
        return "quantization scale or offset"
    return None


def _layout(tensor: ReadableTensor, transposed: bool) -> Layout:
    if len(tensor.shape) == 2:
        return Layout.COLUMNS if transposed else Layout.ROWS
    # A stack of one is a table of position embeddings, [1, positions, width].
    if len(tensor.shape) == 3 and (tensor.shape[0] == 1 or _EXPERTS.search(tensor.name)):
        return Layout.STACKED_COLUMNS if transposed else Layout.STACKED_ROWS
    return Layout.FILTERS


def _transposed_names(shapes: dict[str, tuple[int, ...]]) -> set[str]:
    """Find the weights stored as [in, out].

    Names do not tell, as other models reuse them for [out, in]. Nor does a square shape. So one
    telling shape decides for all the weights of its family.
    """
    families = set()
    for name, shape in shapes.items():
        if conv1d.reveals_conv1d(name, shape):
            families.add(conv1d.WEIGHT_NAMES)
        # Llama 4 and gpt-oss pair a gate_up_proj of [E, H, 2I] with a down_proj of [E, I, H].
        if name.endswith("experts.down_proj") and len(shape) == 3:
            experts, inner, hidden = shape
            partner = name.removesuffix("down_proj") + "gate_up_proj"
            if shapes.get(partner) == (experts, hidden, 2 * inner):
                families.add(_FUSED_EXPERTS)
    return {name for name in shapes for family in families if family.search(name)}
