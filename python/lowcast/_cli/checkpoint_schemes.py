"""The schemes of `lowcast quantize`, as `lowcast compare` measures them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lowcast
from lowcast._cli.schemes import Scheme
from lowcast._files.model_files import Model, Tensor
from lowcast.checkpoint import _schemes
from lowcast.checkpoint._options import Options
from lowcast.checkpoint._plan import plan_quantize
from lowcast.checkpoint._source import read_source
from lowcast.checkpoint._values import Values


@dataclass(frozen=True)
class Outlook:
    """What `lowcast quantize` would make of the model in one scheme."""

    layers: int = 0
    bytes: int | None = None
    refusal: str | None = None


class _DecodedTensor:
    def __init__(self, values: Values, dtype: np.dtype[Any]) -> None:
        self._values = values
        self.name = values.name
        self.dtype = dtype
        self.shape = values.shape
        self.nbytes = values.stored_bytes

    def read(self) -> NDArray[Any]:
        return self.read_rows(0, self.shape[0])

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        step = self._values.rows // self.shape[0]
        return self._values.read(start * step, stop * step, self.dtype).reshape(-1, *self.shape[1:])


def checkpoint_schemes(group_size: int | None) -> list[Scheme]:
    return [
        Scheme(scheme.name, scheme.format, _scales(scheme), partial(_quantize, scheme), True)
        for scheme in _with_distinct_weights(group_size)
    ]


def as_checkpoint(
    source: str, model: Model, group_size: int | None
) -> tuple[Sequence[Tensor], dict[str, Outlook]]:
    """The tensors, decoded if `lowcast quantize` would decode them, and each scheme's outlook."""
    schemes = _with_distinct_weights(group_size)
    try:
        checkpoint = read_source(source, model)
    except (OSError, ValueError) as error:
        return model.tensors, {scheme.name: _refused(source, error) for scheme in schemes}
    tensors: list[Tensor] = [
        _DecodedTensor(values, checkpoint.dtype) if values.is_decoded else values.origin
        for values in checkpoint.values
    ]
    tensors += [tensor for tensor in model.tensors if tensor.name in checkpoint.dropped_tensors]
    result = {}
    for scheme in schemes:
        try:
            plan = plan_quantize(checkpoint, "", Options(scheme)).report
            result[scheme.name] = Outlook(len(plan.layers), plan.output_bytes)
        except ValueError as error:
            result[scheme.name] = _refused(source, error)
    return tensors, result


def _refused(source: str, error: Exception) -> Outlook:
    return Outlook(refusal=str(error).removeprefix(f"{source}: "))


def _with_distinct_weights(group_size: int | None) -> list[_schemes.Scheme]:
    return [
        _schemes.find_scheme(name, group_size if name == "w4a16" else None)
        for name, scheme in _schemes.SCHEMES.items()
        if scheme.activations != "static"
    ]


def _scales(scheme: _schemes.Scheme) -> str:
    if scheme.block_columns is None:
        return "per channel"
    if scheme.block_rows > 1:
        return f"per {scheme.block_rows}x{scheme.block_columns}"
    return f"{'e8m0 ' if scheme.microscaling else ''}per {scheme.block_columns}"


def _quantize(scheme: _schemes.Scheme, matrix: NDArray[Any], _: str) -> lowcast.QuantizedTensor:
    return scheme.quantize(matrix, np.dtype(matrix.dtype))
