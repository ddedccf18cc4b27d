"""Reads the checkpoints whose `quant_method` is fp8, such as DeepSeek-V3's."""

from collections.abc import Mapping
from typing import Any

from lowcast._files.safetensors import Tensor
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint._activations import FP8, InputRounding
from lowcast.checkpoint._formats.format import Format, StoredModel, block_of
from lowcast.checkpoint._streamed import DecodedTensor

# By the stored type. DeepSeek-V4's experts are pairs of FP4 in bytes.
_FORMATS = {"float8_e4m3fn": "float8_e4m3fn", "float8_e5m2": "float8_e5m2", "int8": "float4_e2m1fn"}
# The values that `input_roundings` describes. The first is the default.
_APPLIED_SETTINGS = {
    "activation_scheme": ("dynamic", "static"),
    "scale_fmt": ("float",),
    "kv_cache_scheme": ("none",),
}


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

    def check_activations(self, model: StoredModel) -> None:
        for key, known in _APPLIED_SETTINGS.items():
            if str(model.settings.get(key) or known[0]).lower() not in known:
                raise model.not_applied(f"the {key} {model.settings[key]!r}")

    def input_roundings(self, model: StoredModel) -> dict[str, InputRounding]:
        names = [weight.name for weight in model.weights]
        if str(model.settings.get("activation_scheme")).lower() == "static":
            scales = {name: _input_scale(name, model.tensors) for name in names}
            return {name: model.static_rounding(FP8, scale) for name, scale in scales.items()}
        block = block_of(model.name, "weight_block_size", model.settings.get("weight_block_size"))
        return dict.fromkeys(names, InputRounding(FP8, group_size=block[1] if block else None))


def _input_scale(weight: str, tensors: Mapping[str, Tensor]) -> str:
    module = weight.removesuffix(WEIGHT)
    ends = (".input_scale", ".activation_scale", "_activation_scale", ".qscale_act")
    return module + next((end for end in ends if module + end in tensors), ends[0])


def _are_mx_scales(scale: Tensor, codes: Tensor) -> bool:
    """One for each 16 bytes, which tells FP4 from int8."""
    return len(codes.shape) > 1 and scale.shape == (*codes.shape[:-1], codes.shape[-1] / 16)
