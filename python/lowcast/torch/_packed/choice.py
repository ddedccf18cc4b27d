"""Which module runs a quantized weight. Loading and ``quantize_model`` must agree on it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

import lowcast
from lowcast import QuantizedTensor

from .._w8a8_linear import MAX_IN_FEATURES, W8A8Linear
from .embedding import PackedEmbedding
from .inputs import default_activations
from .linear import PackedLinear
from .matrix import PackedMatrix
from .state import as_tensor

if TYPE_CHECKING:
    from lowcast._arrays import Array
    from lowcast.checkpoint._activations import InputRounding

AUTO = "auto"
# Rounds the input as the checkpoint says, even where that makes the layer slower and less exact.
AS_STATED = "checkpoint"
_FLOAT = "float"


def read_activations(given: str | None) -> str | None:
    """From the user's word to what ``quantized_linear`` takes."""
    from lowcast.checkpoint._arguments import choice  # It imports the converter.

    modes = (AUTO, _FLOAT, "int8-blocks", "int8", AS_STATED)
    mode = choice("mode of activations", _FLOAT if given is None else given, modes)
    return None if mode == _FLOAT else mode


def quantized_linear(
    weight: QuantizedTensor,
    bias: Tensor | None = None,
    *,
    activations: str | None = AUTO,
    dtype: torch.dtype = torch.float32,
    input_rounding: "InputRounding | None" = None,
    smooth_scales: Tensor | None = None,
    column_order: Tensor | None = None,
) -> nn.Module:
    """A ``PackedLinear``, or for static int8 a ``W8A8Linear``, which multiplies that exactly."""
    rounding = input_rounding
    is_static = rounding is not None and rounding.format == "int8" and rounding.scale is not None
    is_ours_to_choose = activations in (AUTO, AS_STATED)
    if is_ours_to_choose and is_static and column_order is None and _is_int8_by_row(weight):
        assert rounding is not None
        return W8A8Linear(
            as_tensor(weight.codes),
            as_tensor(weight.scale).flatten().expand(len(weight)).contiguous(),
            bias,
            smooth_scales=smooth_scales,
            input_scale=torch.tensor([rounding.scale], device="cpu"),
            input_offset=torch.tensor([rounding.offset], device="cpu") if rounding.offset else None,
            dtype=dtype,
        )
    imitates = activations == AS_STATED
    if is_ours_to_choose:
        activations = default_activations(weight.format, rounding)
    if imitates and activations != "int8":
        activations = None
    return PackedLinear(
        weight,
        bias,
        activations=activations,
        dtype=dtype,
        input_rounding=rounding,
        rounds_input=imitates,
        smooth_scales=smooth_scales,
        column_order=column_order,
    )


def _is_int8_by_row(weight: QuantizedTensor) -> bool:
    is_plain = weight.format == "int8" and weight.zero_point is None
    return is_plain and weight.shape[1] <= min(weight.block[1], MAX_IN_FEATURES)


def int8_rows(rows: "Array") -> QuantizedTensor:
    """An embedding's rows. The result's values, in the type of ``rows``, give the result again."""
    return lowcast.block_quant(rows, "int8", (1, rows.shape[1]))


def sharing(
    modules: Sequence[nn.Module],
    weight: QuantizedTensor | PackedMatrix,
    activations: str | None = AUTO,
) -> list[nn.Module]:
    """What takes the place of embeddings and of the heads that are tied to them, in their order."""
    dtype = modules[0].weight.dtype
    matrix = weight if isinstance(weight, PackedMatrix) else PackedMatrix(weight, dtype)
    mode = default_activations(weight.format, None) if activations == AUTO else activations
    mode = None if mode == AS_STATED else mode
    return [
        PackedEmbedding.replacing(module, matrix)
        if isinstance(module, nn.Embedding)
        else PackedLinear(matrix, module.bias, activations=mode).train(module.training)
        for module in modules
    ]
