"""Sorts a model's state into quantized layers and float tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from lowcast import QuantizedTensor
from lowcast.checkpoint._activations import INT8, InputRounding

from .._packed import state as packed_state
from .._packed.choice import int8_rows
from .._packed.embedding import PackedEmbedding
from .._packed.state import as_array
from .._w8a8_linear import W8A8Linear
from .refusals import RefusalError


@dataclass(frozen=True)
class QuantizedLayer:
    codes: QuantizedTensor
    rounding: InputRounding | None
    smooth_scales: Tensor | None
    column_order: Tensor | None

    def values(self) -> Tensor:
        weight = torch.from_numpy(self.codes.dequantize())
        if self.column_order is not None:
            weight = weight[:, self.column_order.argsort()]
        return weight if self.smooth_scales is None else weight * self.smooth_scales.cpu()


@dataclass(frozen=True)
class Contents:
    """The names are the model's, with each of a ``PackedExperts``' layers on its own."""

    layers: dict[str, QuantizedLayer]
    # With the layers' biases, and the values of packed embeddings.
    floats: dict[str, Tensor]
    has_int8_embeddings: bool


def read_contents(
    modules: Mapping[str, nn.Module], state: Mapping[str, Tensor], dtype: torch.dtype
) -> Contents:
    """Floats are given ``dtype`` where it holds them exactly."""
    rest, layers = dict(state), {}
    tables = {each.quantized for each in modules.values() if isinstance(each, PackedEmbedding)}
    values: dict[nn.Module, tuple[Tensor, bool]] = {}
    for name, module in modules.items():
        if isinstance(module, W8A8Linear):
            layers[name] = _take_w8a8(name, rest)
            continue
        layer = _take_packed(name, module, rest)
        if (matrix := module.quantized) not in tables:
            layers[name] = layer
            continue
        # No loader takes a tied head in codes, and any takes its values.
        if matrix not in values:
            values[matrix] = _embedding_values(layer, dtype)
        rest[f"{name}.weight"] = values[matrix][0]
    are_int8 = bool(values) and all(is_int8 for _, is_int8 in values.values())
    return Contents(layers, _narrowed(rest, dtype), are_int8)


def _take_w8a8(name: str, state: dict[str, Tensor]) -> QuantizedLayer:
    keys = ("weight_codes", "weight_scale", "smooth_scales", "input_scale", "input_offset")
    codes, scale, smooth, step, offset = (state.pop(f"{name}.{key}", None) for key in keys)
    if codes is None or scale is None or codes.is_meta:
        raise RefusalError(f"the state has no codes for {name!r}")
    shift = 0.0 if offset is None else offset.item()
    if not (shift.is_integer() and -128 <= shift <= 127):
        raise RefusalError(f"the offset of {name!r}, {shift:g}, is not an int8")
    rounding = InputRounding(INT8, None if step is None else step.item(), int(shift))
    matrix = QuantizedTensor(as_array(codes), INT8, as_array(scale), axis=0)
    return QuantizedLayer(matrix, rounding, smooth, None)


def _take_packed(name: str, module: nn.Module, state: dict[str, Tensor]) -> QuantizedLayer:
    keys = (*packed_state.REQUIRED_PARTS, *packed_state.OPTIONAL_PARTS)
    found = {key: state.pop(f"{name}.quantized.{key}", None) for key in keys}
    if any(found[key] is None for key in packed_state.REQUIRED_PARTS):
        raise RefusalError(f"the state has no codes for {name!r}")
    state.pop(f"{name}.inputs", None)
    return QuantizedLayer(
        packed_state.read_matrix({key: part for key, part in found.items() if part is not None}),
        getattr(module, "input_rounding", None),
        state.pop(f"{name}.smooth_scales", None),
        state.pop(f"{name}.column_order", None),
    )


def _embedding_values(layer: QuantizedLayer, dtype: torch.dtype) -> tuple[Tensor, bool]:
    """And whether rounding them to int8 gives the codes back."""
    exact = layer.values()
    for values in (exact.to(dtype), exact):
        if np.array_equal(int8_rows(as_array(values)).dequantize(), exact.numpy()):
            return values, True
    return exact, False


def _narrowed(state: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Tensors that were tied stay so."""
    made: dict[object, Tensor] = {}

    def narrowed(tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.float32 or dtype.itemsize >= 4 or tensor.is_meta:
            return tensor
        key = (tensor.data_ptr(), tensor.shape, tensor.stride())
        if key not in made:
            narrow = tensor.to(dtype)
            made[key] = narrow if narrow.float().equal(tensor) else tensor
        return made[key]

    return {name: narrowed(tensor) for name, tensor in state.items()}
