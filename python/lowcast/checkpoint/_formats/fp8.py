"""Reads the checkpoints whose `quant_method` is fp8, such as DeepSeek-V3's."""

from collections.abc import Mapping
from typing import Any

from lowcast._files.safetensors import Tensor
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint._formats.format import Format, block_of
from lowcast.checkpoint._streamed import DecodedTensor

# By the stored type. DeepSeek-V4's experts are pairs of FP4 in bytes.
_FORMATS = {"float8_e4m3fn": "float8_e4m3fn", "float8_e5m2": "float8_e5m2", "int8": "float4_e2m1fn"}


class Fp8(Format):
    title = "FP8"
    quant_method = "fp8"

    def take_weights(
        self, source: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> list[DecodedTensor]:
        block = block_of(source, "weight_block_size", settings.get("weight_block_size"))
        weights = []
        for name in [name for name, tensor in tensors.items() if tensor.dtype.name in _FORMATS]:
            format, module = _FORMATS[tensors[name].dtype.name], name.removesuffix(WEIGHT)
            # All of them multiply, whatever the first one's name suggests.
            scales = (
                f"{name}_scale_inv",
                f"{name}_scale",
                f"{module}.scale",
                f"{module}.qscale_weight",
            )
            scale = next((each for each in scales if each in tensors), None)
            if scale and (
                format != "float4_e2m1fn" or _are_mx_scales(tensors[scale], tensors[name])
            ):
                weights.append(
                    DecodedTensor(name, (tensors.pop(name), tensors.pop(scale)), format, block)
                )
        return weights


def _are_mx_scales(scale: Tensor, codes: Tensor) -> bool:
    """One for each 16 bytes, which tells FP4 from int8."""
    return len(codes.shape) > 1 and scale.shape == (*codes.shape[:-1], codes.shape[-1] / 16)
