"""Finds the checkpoint's layers in a model's matrix, or in its stack of experts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowcast._models.families import family_of
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint import _experts
from lowcast.checkpoint._forward.origins import Origin
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import Array, StreamedTensor

_ROW_BITS = 32


class Matrix(NamedTuple):
    """The product with it is those with `parts` side by side, or these `outputs` of them."""

    parts: Sequence[StreamedTensor]
    outputs: Tensor | None = None


class Layout(NamedTuple):
    """One matrix, or one for each expert."""

    matrices: Sequence[Matrix]
    # The model holds them as [K, N].
    is_transposed: bool = False


def of_stored_matrices(
    model: Any, name: str, shape: Sequence[int], origin: Origin
) -> Layout | None:
    """Follows each stored row through transformers' conversion. None if rows do not stay whole."""
    if not all(len(part.shape) == 2 and part.name.endswith(WEIGHT) for part in origin.parts):
        return None
    if origin.converter is None:
        return Layout([Matrix(origin.parts)])
    numbers = {part.name: number << _ROW_BITS for number, part in enumerate(origin.parts)}

    def label(part: StreamedTensor) -> Tensor:
        return torch.from_numpy(np.arange(part.rows)[:, None] + numbers[part.name])

    try:
        labels = origin.make(model, label)[name]
    except (RuntimeError, ValueError, IndexError):
        return None
    if labels.dtype != torch.int64:  # The conversion works on values.
        return None
    *stack, height, width = shape
    is_transposed = labels.shape != (*stack, height, 1)
    if is_transposed and labels.shape != (*stack, 1, width):
        return None
    rows = labels.numpy().reshape(-1, width if is_transposed else height)
    return Layout([_traced(each, origin.parts) for each in rows], is_transposed)


def _traced(labels: Array, parts: Sequence[StreamedTensor]) -> Matrix:
    owners, outputs = labels >> _ROW_BITS, labels & ((1 << _ROW_BITS) - 1)
    numbers = dict.fromkeys(owners[np.diff(owners, prepend=-1) != 0].tolist())
    total = 0
    for number in numbers:
        outputs[owners == number] += total
        total += parts[number].rows
    is_in_order = np.array_equal(outputs, np.arange(total))
    picked = None if is_in_order else torch.from_numpy(outputs)
    return Matrix([parts[number] for number in numbers], picked)


class StoredStacks:
    """The tensors that hold all of a layer's experts, split as the converter splits them."""

    def __init__(self, source: Source, tensors: Sequence[StreamedTensor]) -> None:
        self._source = source
        self._layout = family_of(source.model_types).experts
        self._by_owner: dict[str, dict[str, StreamedTensor]] = {}
        for tensor in tensors:
            if _experts.holds_many_experts(source, tensor):
                self._by_owner.setdefault(_experts.owner(tensor.name), {})[tensor.name] = tensor
        # A quantized checkpoint has the experts one by one, and those are quicker to read.
        self._own = {tensor.name: tensor for tensor in source.tensors}

    def layout(self, stack: StreamedTensor, shapes: Mapping[str, Sequence[int]]) -> Layout | None:
        """`shapes` has those of the model's own stacks, by their stored names."""
        prefix = _experts.owner(stack.name)
        if self._layout is None or stack.name not in self._by_owner.get(prefix, ()):
            return None
        try:
            split = _experts.split(self._source, prefix, self._by_owner[prefix])
        except ValueError:
            return None  # The converter leaves them in float, or refuses them.
        parts = [self._own.get(part.name, part) for part in split if part.name.endswith(WEIGHT)]
        count, (hidden, inner) = len(parts) // 3, parts[2].shape
        # One of the two may be square, but never both.
        usual = {(count, 2 * inner, hidden), (count, hidden, inner)}
        held = [tuple(shapes.get(name, ())) for name in self._by_owner[prefix]]
        is_transposed = {shape for shape in held if len(shape) == 3} != usual
        if stack.name.endswith(self._layout.down):
            return Layout([Matrix([down]) for down in parts[2::3]], is_transposed)
        mixed = torch.arange(2 * inner).view(2, inner).T.flatten()
        outputs = mixed if self._layout.interleaved else None
        pairs = zip(parts[0::3], parts[1::3], strict=True)
        return Layout([Matrix(pair, outputs) for pair in pairs], is_transposed)
