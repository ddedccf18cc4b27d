"""The compressed-tensors format, which transformers, vLLM and vllm-ascend load."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import lowcast
from lowcast._files.safetensors import Tensor
from lowcast._models import roles
from lowcast.checkpoint._activations import InputRounding
from lowcast.checkpoint._formats import compressed_inputs, compressed_weights
from lowcast.checkpoint._formats.compressed_packing import CompressedLinear, layout_of
from lowcast.checkpoint._formats.format import (
    Outputs,
    Packing,
    Place,
    StoredModel,
    Substitute,
    WritableFormat,
)
from lowcast.checkpoint._formats.targets import name_modules
from lowcast.checkpoint._layers import PlannedLayer, PlannedModel
from lowcast.checkpoint._schemes import SCHEMES, Scheme
from lowcast.checkpoint._streamed import DecodedTensor

NAME = "compressed-tensors"


class CompressedTensors(WritableFormat):
    name = title = quant_method = NAME
    loaders = ("transformers", "vllm", "vllm-ascend")
    default_loaders = ("transformers", "vllm")
    unpacks_on_request = True
    holds_kv_cache = True

    def holds(self, scheme: Scheme) -> bool:
        return True

    def packing(self, layer: PlannedLayer) -> Packing:
        return CompressedLinear(layer)

    def substitute(self, scheme: Scheme, place: Place) -> Substitute | None:
        # vLLM takes such experts only on an Arm CPU, and at a byte for each code.
        is_w4a8 = scheme.bits == 4 and scheme.input_format == "int8"
        if is_w4a8 and roles.ROUTED_EXPERT.match(place.module):
            reason = "Routed experts keep their inputs in float: packed, no loader rounds them."
            return Substitute(scheme.weights_only(), reason)
        return None

    def describe(
        self, model: PlannedModel, outputs: Outputs, config: dict[str, Any]
    ) -> dict[str, Any]:
        config["quantization_config"] = _quantization_config(model)
        return {}

    def take_weights(
        self, source: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> list[DecodedTensor]:
        return compressed_weights.take_weights(source, settings, tensors)

    def check_activations(self, model: StoredModel) -> None:
        compressed_inputs.read_inputs(model)

    def input_roundings(self, model: StoredModel) -> dict[str, InputRounding]:
        return compressed_inputs.input_roundings(model)


def _quantization_config(model: PlannedModel) -> dict[str, Any]:
    schemes: dict[str, Scheme | None] = dict.fromkeys(model.float_modules)
    schemes |= {layer.module: layer.scheme for layer in model.layers}
    patterns = name_modules(schemes, model.renames)
    # Told to unpack, transformers decodes all dense layers by the first group. With the widest
    # codes there, it raises on the others, where it would cut their rows short in silence.
    used = [(scheme, are_experts) for scheme, are_experts in patterns if scheme is not None]
    used.sort(key=lambda key: (key[1], -key[0].bits))
    groups = [config_group(key[0], patterns[key]) for key in used]
    experts = {scheme for scheme, are_experts in patterns if are_experts}
    are_plain = all(
        not scheme or (scheme.is_integer and not scheme.is_packed) for scheme in experts
    )
    if are_plain and (experts or model.converts_floats):
        # transformers decodes all that it fuses by the first group with "experts" in a pattern,
        # and loses it unless it is packed or that group is FP8. For FP8, it takes codes times
        # scales, or a weight with no scale as it is, which is right for these too.
        position = sum(not are_experts for _, are_experts in used)
        groups.insert(position, config_group(SCHEMES["fp8"], ["re:(?!)experts"]))
    ignore = ["lm_head", *(f"re:{rule.pattern.pattern}" for rule in model.float_parts)]
    ignore += [*patterns.get((None, False), ()), *patterns.get((None, True), ())]
    config = config_of(used[0][0], groups, ignore)
    if len({layout_of(scheme) for scheme, _ in used}) > 1:
        config["format"] = "mixed-precision"
    if len(sizes := {each.group_size for each in experts if each and each.group_size}) == 1:
        config["group_size"] = sizes.pop()  # vllm-ascend looks here, or assumes 32.
    if model.has_kv_cache:
        static = {"symmetric": True, "strategy": "tensor", "dynamic": False}
        config["kv_cache_scheme"] = {"num_bits": 8, "type": "float"} | static
    if model.unpack_at_load:
        config["dequantize"] = True
    return config


def config_of(scheme: Scheme, groups: Iterable[Any], ignore: Iterable[str] = ()) -> dict[str, Any]:
    """A `quantization_config`. Its groups may have other schemes than the one that it names."""
    return {
        "quant_method": NAME,
        "format": layout_of(scheme),
        "quantization_status": "compressed",
        "ignore": list(ignore),
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
    }


def config_group(
    scheme: Scheme, targets: list[str], *, input_offset: bool = False
) -> dict[str, Any]:
    def arguments(format: str, strategy: str, dynamic: object = False, **extra: object) -> object:
        kind = "int" if format.startswith("int") else "float"
        common = {"num_bits": lowcast.format_info(format).bits, "type": kind, "symmetric": True}
        return common | {"strategy": strategy, "dynamic": dynamic} | extra

    columns = scheme.block_columns
    of_weights = partial(arguments, scheme.format, symmetric=scheme.symmetric)
    of_inputs = partial(arguments, scheme.input_format or scheme.format)
    two_levels = {"group_size": columns, "scale_dtype": "torch.float8_e4m3fn"}
    if scheme.has_global_scale:
        weights = of_weights("tensor_group", **two_levels)
    elif scheme.microscaling:
        weights = of_weights("group", group_size=columns, scale_dtype="torch.uint8")
    elif scheme.block_rows > 1:
        weights = of_weights("block", block_structure=[scheme.block_rows, columns])
    else:
        weights = of_weights("group", group_size=columns) if columns else of_weights("channel")
    activations = {
        None: None,
        "static": of_inputs("tensor", symmetric=not input_offset),
        "token": of_inputs("token", True),
        "group": of_inputs("group", True, group_size=columns),
        "local": of_inputs("tensor_group", "local", **two_levels),
    }
    return {
        "targets": targets,
        "format": layout_of(scheme),
        "weights": weights,
        "input_activations": activations[scheme.activations],
    }
