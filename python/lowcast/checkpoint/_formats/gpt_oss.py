"""gpt-oss's own layout: its experts in MXFP4, a layer's all together, and the rest in float."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import lowcast
from lowcast._files.safetensors import DTYPES, Spec, Tensor
from lowcast._models.roles import ROUTED_EXPERT
from lowcast.checkpoint._activations import InputRounding
from lowcast.checkpoint._formats.format import (
    Outputs,
    Packing,
    Place,
    StoredModel,
    Substitute,
    WritableFormat,
    float_experts,
)
from lowcast.checkpoint._layers import PlannedLayer, PlannedModel
from lowcast.checkpoint._schemes import SCHEMES, Scheme
from lowcast.checkpoint._streamed import (
    Array,
    DType,
    RowMajorTensor,
    StreamedTensor,
    TransposedStack,
)
from lowcast.checkpoint._streamed.decoded import fault_in

_MXFP4 = SCHEMES["mxfp4"]
_BYTES_PER_BLOCK = 16
_STACK = re.compile(r"(.*\.experts\.(?:gate_up_proj|down_proj))_(blocks|scales)")
_ALWAYS_IN_FLOAT = (
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "model.embed_tokens",
    "lm_head",
)


class GptOss(WritableFormat):
    name = "gpt-oss"
    title = "gpt-oss MXFP4"
    quant_method = "mxfp4"
    loaders = default_loaders = ("transformers", "vllm")
    stacks_experts = True
    model_types = ("gpt_oss",)

    def holds(self, scheme: Scheme) -> bool:
        return scheme == _MXFP4

    def substitute(self, scheme: Scheme, place: Place) -> Substitute | None:
        if ROUTED_EXPERT.match(place.module):
            return None
        return Substitute(None, "gpt-oss's layout quantizes only the experts")

    def remedy(self, scheme: Scheme, module: str, shape: tuple[int, ...], option: str) -> None:
        """Its loaders take no other scheme."""

    def server_flags(self, dtype: DType) -> str:
        return "" if dtype == DTYPES["BF16"] else "--dtype bfloat16"

    def packing(self, layer: PlannedLayer) -> Packing:
        return _Expert(layer)

    def describe(
        self, model: PlannedModel, outputs: Outputs, config: dict[str, Any]
    ) -> dict[str, Any]:
        config["quantization_config"] = {
            "quant_method": self.quant_method,
            "modules_to_not_convert": [*_ALWAYS_IN_FLOAT, *float_experts(model)],
        }
        return {}

    def take_weights(
        self, source: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> list[StreamedTensor]:
        stacks = dict.fromkeys(match[1] for match in map(_STACK.fullmatch, tensors) if match)
        return [_take_stack(source, stack, tensors) for stack in stacks]

    def check_activations(self, model: StoredModel) -> None:
        """The layout has no setting for them."""

    def input_roundings(self, model: StoredModel) -> dict[str, InputRounding]:
        return {}


class _Expert(Packing):
    __slots__ = ()

    def specs(self) -> dict[str, Spec]:
        grid = self.layer.scheme.scale_shape(self.layer.weight.shape)
        return {
            "blocks": Spec(DTYPES["U8"], (*grid, _BYTES_PER_BLOCK)),
            "scales": Spec(DTYPES["U8"], grid),
        }

    def encode(self, quantized: lowcast.QuantizedTensor, start: int) -> dict[str, Array]:
        return {"blocks": quantized.codes.view(np.uint8), "scales": quantized.scale.view(np.uint8)}


def _take_stack(source: str, name: str, tensors: dict[str, Tensor]) -> StreamedTensor:
    """As the float model has it: experts, inputs, outputs."""
    names = (f"{name}_blocks", f"{name}_scales")
    if missing := [each for each in names if each not in tensors]:
        raise ValueError(f"{source}: tensor {missing[0]!r} is missing")
    blocks, scales = map(tensors.pop, names)
    if scales.dtype != np.uint8 or len(scales.shape) != 3:
        raise fault_in(scales, "must be uint8 [experts, rows, blocks]")
    if blocks.dtype != np.uint8 or blocks.shape != (*scales.shape, _BYTES_PER_BLOCK):
        raise fault_in(blocks, f"must be uint8 {[*scales.shape, _BYTES_PER_BLOCK]}")
    rows = replace(blocks, shape=(*scales.shape[:2], scales.shape[2] * _BYTES_PER_BLOCK))
    block = (1, 2 * _BYTES_PER_BLOCK)
    return TransposedStack(name, RowMajorTensor(name, (rows, scales), _MXFP4.format, block))
