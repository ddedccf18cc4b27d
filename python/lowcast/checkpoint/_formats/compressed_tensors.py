"""The compressed-tensors format, which transformers, vLLM and vllm-ascend load."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

import lowcast
from lowcast._files.safetensors import DTYPES, Spec, Tensor
from lowcast._models import roles
from lowcast.checkpoint._activations import InputRounding
from lowcast.checkpoint._formats import config_groups
from lowcast.checkpoint._formats.format import (
    Outputs,
    Packing,
    StoredModel,
    WritableFormat,
    block_of,
    nonzero_scale,
)
from lowcast.checkpoint._formats.targets import name_modules
from lowcast.checkpoint._layers import PlannedLayer, PlannedModel
from lowcast.checkpoint._schemes import SCHEMES, Scheme
from lowcast.checkpoint._streamed import Array, DecodedTensor

NAME = "compressed-tensors"

# By the number format, and whether its scales are powers of two.
_FORMAT_NAMES = {
    ("int8", False): "int-quantized",
    ("float8_e4m3fn", False): "float-quantized",
    ("int4", False): "pack-quantized",
    ("float8_e4m3fn", True): "mxfp8-quantized",
    ("float4_e2m1fn", True): "mxfp4-pack-quantized",
}
# For each number format, the tensor that holds its codes.
_CODES = {
    "int8": ("weight", DTYPES["I8"]),
    "float8_e4m3fn": ("weight", DTYPES["F8_E4M3"]),
    "int4": ("weight_packed", DTYPES["I32"]),
    "float4_e2m1fn": ("weight_packed", DTYPES["U8"]),
}


class CompressedTensors(WritableFormat):
    name = title = quant_method = NAME
    loaders = ("transformers", "vllm", "vllm-ascend")
    default_loaders = ("transformers", "vllm")

    def holds(self, scheme: Scheme) -> bool:
        return (scheme.format, scheme.microscaling) in _FORMAT_NAMES

    def packing(self, layer: PlannedLayer) -> Packing:
        return _Linear(layer)

    def describe(
        self, model: PlannedModel, outputs: Outputs, config: dict[str, Any]
    ) -> dict[str, Any]:
        config["quantization_config"] = _quantization_config(model)
        return {}

    def take_weights(
        self, source: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> list[DecodedTensor]:
        block = _check_settings(source, settings)
        weights = []
        suffix = ".weight_scale"
        for module in [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]:
            scale = tensors.pop(module + suffix)
            for key in ("weight_g_idx", "weight_global_scale"):
                if extra := tensors.get(f"{module}.{key}"):
                    raise ValueError(
                        f"{extra.path}: lowcast cannot decode weights with {extra.name!r}"
                    )
            for format, (key, dtype) in _CODES.items():
                if (codes := tensors.get(f"{module}.{key}")) and codes.dtype == dtype:
                    keys = (key, "weight_shape", "weight_zero_point", "input_zero_point")
                    parts = {
                        k: tensors.pop(f"{module}.{k}") for k in keys if f"{module}.{k}" in tensors
                    }
                    shape = parts.get("weight_shape") if format == "int4" else None
                    check = partial(_check_shape, codes, shape) if shape else None
                    ordered = [parts.pop(key), scale, *parts.values()]
                    unpack = _flip_nibble_signs if format == "int4" else None
                    name = module + roles.WEIGHT
                    weights.append(DecodedTensor(name, ordered, format, block, check, unpack))
                    break
            else:
                raise ValueError(f"{scale.path}: tensor {scale.name!r} has no quantized weight")
        return weights

    def check_activations(self, model: StoredModel) -> None:
        config_groups.read_groups(model)

    def input_roundings(self, model: StoredModel) -> dict[str, InputRounding]:
        return config_groups.input_roundings(model)


class _Linear(Packing):
    __slots__ = ()

    def specs(self) -> dict[str, Spec]:
        scheme, shape = self.layer.scheme, self.layer.weight.shape
        (rows, columns), (key, dtype) = shape, _CODES[scheme.format]
        scale_dtype = DTYPES["U8"] if scheme.microscaling else self.layer.dtype
        return {
            key: Spec(dtype, (rows, columns * scheme.bits // (8 * dtype.itemsize))),
            "weight_scale": Spec(scale_dtype, scheme.scale_shape(shape)),
        }

    def encode(self, quantized: lowcast.QuantizedTensor, start: int) -> dict[str, Array]:
        scheme, codes = self.layer.scheme, quantized.codes
        key, dtype = _CODES[scheme.format]
        if scheme.format == "int4":
            codes = _flip_nibble_signs(codes)
        if scheme.microscaling:
            scale = quantized.scale.view(np.uint8)
        else:
            scale = nonzero_scale(quantized).astype(self.layer.dtype)
        return {key: codes.view(dtype), "weight_scale": scale}

    def constants(self) -> dict[str, Array]:
        if self.layer.scheme.format == "int4":
            return {"weight_shape": np.array(self.layer.weight.shape, np.int64)}
        if scales := self.layer.input_scales:
            return {"input_scale": np.array([scales.symmetric_scale], self.layer.dtype)}
        return {}


def _quantization_config(model: PlannedModel) -> dict[str, Any]:
    schemes: dict[str, Scheme | None] = dict.fromkeys(model.float_modules)
    schemes |= {layer.module: layer.scheme for layer in model.layers}
    patterns = name_modules(schemes, model.renames)
    groups = [
        config_group(scheme, targets)
        for (scheme, _), targets in sorted(patterns.items(), key=lambda item: item[0][1])
        if scheme is not None
    ]
    experts = {scheme for scheme, are_experts in patterns if are_experts}
    are_plain = all(scheme is None or scheme.format == "int8" for scheme in experts)
    if are_plain and (experts or model.converts_floats):
        # transformers decodes all that it fuses by the first group with "experts" in a pattern,
        # and loses it unless it is packed or that group is FP8. For FP8, it takes codes times
        # scales, or a weight with no scale as it is, which is right for these too.
        position = sum(scheme is not None and not are_experts for scheme, are_experts in patterns)
        groups.insert(position, config_group(SCHEMES["fp8"], ["re:(?!)experts"]))
    ignore = ["lm_head", *(f"re:{rule.pattern.pattern}" for rule in model.float_parts)]
    ignore += [*patterns.get((None, False), ()), *patterns.get((None, True), ())]
    config = config_of(model.scheme, groups, ignore)
    if model.scheme in experts and model.scheme.group_size:
        config["group_size"] = model.scheme.group_size  # vllm-ascend looks here, or assumes 32.
    if model.unpack_at_load:
        config["dequantize"] = True
    return config


def config_of(scheme: Scheme, groups: Iterable[Any], ignore: Iterable[str] = ()) -> dict[str, Any]:
    """A `quantization_config`. Its groups may have other schemes than the one that it names."""
    return {
        "quant_method": NAME,
        "format": _FORMAT_NAMES[scheme.format, scheme.microscaling],
        "quantization_status": "compressed",
        "ignore": list(ignore),
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
    }


def config_group(
    scheme: Scheme, targets: list[str], *, input_offset: bool = False
) -> dict[str, Any]:
    def arguments(strategy: str, dynamic: bool = False, **extra: object) -> dict[str, object]:
        kind = "int" if scheme.is_integer else "float"
        common = {"num_bits": scheme.bits, "type": kind, "symmetric": True}
        return common | {"strategy": strategy, "dynamic": dynamic} | extra

    columns = scheme.block_columns
    if scheme.microscaling:
        weights = arguments("group", group_size=columns, scale_dtype="torch.uint8")
    elif scheme.block_rows > 1:
        weights = arguments("block", block_structure=[scheme.block_rows, columns])
    else:
        weights = arguments("group", group_size=columns) if columns else arguments("channel")
    activations = {
        None: None,
        "static": arguments("tensor", symmetric=not input_offset),
        "token": arguments("token", dynamic=True),
        "group": arguments("group", dynamic=True, group_size=columns),
    }
    return {
        "targets": targets,
        "format": _FORMAT_NAMES[scheme.format, scheme.microscaling],
        "weights": weights,
        "input_activations": activations[scheme.activations],
    }


def _flip_nibble_signs(packed: Array) -> Array:
    """Turn pairs of int4 from two's complement to `q + 8`, or back, in place."""
    return np.bitwise_xor(packed, np.uint8(0x88), out=packed)


def _check_settings(source: str, settings: Mapping[str, Any]) -> tuple[int, int] | None:
    """Refuse what would be decoded wrongly, and return the block, if there is one."""

    def refusal(what: str) -> ValueError:
        return ValueError(f"{source}: lowcast cannot decode compressed-tensors with {what}")

    if settings.get("transform_config"):
        raise refusal("a transform_config")
    sparsity = settings.get("sparsity_config")
    if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        raise refusal("a sparsity_config")
    groups = settings.get("config_groups")
    blocks = set()
    for group in groups.values() if isinstance(groups, dict) else [groups]:
        match group:
            case {"weights": None}:
                pass
            case {"weights": {"symmetric": False}}:
                raise refusal("asymmetric weights")
            case {"weights": {"num_bits": bits} as weights, **others}:
                format = others.get("format") or settings.get("format")
                if format not in (*_FORMAT_NAMES.values(), "naive-quantized"):
                    raise refusal(f"the format {format!r}")
                if bits != (4 if "pack" in format else 8):
                    raise refusal(f"{bits!r} bits in the format {format!r}")
                blocks.add(block_of(source, "block_structure", weights.get("block_structure")))
            case _:
                raise refusal(f"the config group {group!r}")
    blocks.discard(None)
    if len(blocks) > 1:
        raise refusal("blocks of several sizes")
    return blocks.pop() if blocks else None


def _check_shape(codes: Tensor, shape: Tensor, scale: Array, rows: slice) -> Array:
    """Rows that were padded to whole words would otherwise come out too long."""
    expected = [*codes.shape[:-1], 8 * codes.shape[-1]]
    if rows.start == 0 and (shape.shape != (len(expected),) or shape.read().tolist() != expected):
        raise ValueError(f"{shape.path}: tensor {shape.name!r} should hold {expected}")
    return scale
