"""Makes a module that multiplies by some rows of one of the checkpoint's matrices."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lowcast import QuantizedTensor
from lowcast._arrays import Array
from lowcast.checkpoint._activations import InputRounding
from lowcast.checkpoint._forward.matrices import Matrix
from lowcast.checkpoint._forward.reading import read_whole
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import StreamedTensor

from .._narrow_weight import frozen_parameter, keep_narrow_in_state
from .._packed.choice import AS_STATED, quantized_linear


class Rows(NamedTuple):
    """Some of a stored matrix's outputs, and their places among a product's."""

    part: StreamedTensor
    picked: Array
    places: Array


def rows_of(matrix: Matrix, outputs: slice = slice(None)) -> Iterator[Rows]:
    """Where these of its outputs come from."""
    ends = np.cumsum([part.rows for part in matrix.parts])
    wanted = (np.arange(ends[-1]) if matrix.outputs is None else matrix.outputs.numpy())[outputs]
    for part, end in zip(matrix.parts, ends, strict=True):
        start = end - part.rows
        if len(places := np.flatnonzero((start <= wanted) & (wanted < end))):
            yield Rows(part, wanted[places] - start, places)


def held_dtype(part: StreamedTensor, dtype: torch.dtype) -> torch.dtype:
    """That in which a float matrix is kept: the model's, or the file's if that is narrower."""
    is_narrower = part.dtype.itemsize < dtype.itemsize and "float" in part.dtype.name
    return getattr(torch, part.dtype.name) if is_narrower else dtype


class LayerMaker:
    def __init__(self, source: Source, activations: str | None) -> None:
        self.activations = activations
        self._roundings = _input_roundings(source, are_needed=activations == AS_STATED)

    def linear(self, rows: Rows, bias: Tensor | None, dtype: torch.dtype) -> nn.Module:
        part = rows.part
        if part.coding is None:
            return _float_linear(rows, bias, dtype)
        return quantized_linear(
            _codes(rows),
            bias,
            activations=self.activations,
            dtype=dtype,
            input_rounding=self._roundings.get(part.origin.name),
            smooth_scales=_as_tensor(part.smooth_scales()),
            column_order=_as_tensor(part.column_order()),
        )


def _input_roundings(source: Source, *, are_needed: bool) -> dict[str, InputRounding]:
    """By the name of the tensor that holds the codes."""
    if not (stored := source.stored):
        return {}
    try:
        stored.format.check_activations(stored)
        found = stored.format.input_roundings(stored)
    except ValueError:
        if are_needed:
            raise
        return {}  # The weights mean the same beside inputs that are not rounded.
    return {each.origin.name: found[each.name] for each in stored.weights if each.name in found}


def _codes(rows: Rows) -> QuantizedTensor:
    part, picked, _ = rows
    assert part.coding is not None
    first, (height, width) = int(picked.min()), part.coding.block
    codes = part.read_codes(first, int(picked.max()) + 1)
    if not np.array_equal(picked, np.arange(first, first + len(codes))):
        return codes[picked - first]
    if height == 1 or first % height or codes.zero_point is not None or width == part.columns:
        return codes
    # Rows are read with a scale each, though those of a block share one.
    scale = np.ascontiguousarray(codes.scale[::height])
    return QuantizedTensor(
        codes.codes, codes.format, scale, block=(height, width), global_scale=codes.global_scale
    )


def _float_linear(rows: Rows, bias: Tensor | None, dtype: torch.dtype) -> nn.Module:
    values = read_whole(rows.part, held_dtype(rows.part, dtype))[torch.from_numpy(rows.picked)]
    layer = nn.Linear(*values.shape[::-1], bias=False, device="meta")
    layer.weight = frozen_parameter(values, dtype)
    layer.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
    keep_narrow_in_state(layer)
    return layer


def _as_tensor(array: Any) -> Tensor | None:
    return None if array is None else torch.tensor(array)
