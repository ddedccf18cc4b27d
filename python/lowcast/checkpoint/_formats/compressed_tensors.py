"""The compressed-tensors format, which transformers, vLLM and vllm-ascend load."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

import lowcast
from lowcast._files.safetensors import DTYPES, Spec, Tensor
from lowcast._models import roles
from lowcast.checkpoint._jobs import Quantize, nonzero_scale
from lowcast.checkpoint._schemes import SCHEMES, Scheme
from lowcast.checkpoint._values import (
    Array,
    Decoded,
    DType,
    Values,
    block_of,
    flip_nibble_signs,
)

NAME = "compressed-tensors"

_FORMAT_NAMES = {
    "w8a8": "int-quantized",
    "w8a8-static": "int-quantized",
    "fp8": "float-quantized",
    "fp8-block": "float-quantized",
    "w4a16": "pack-quantized",
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
}
# For each number format, the tensor that holds its codes.
_CODES = {
    "int8": ("weight", DTYPES["I8"]),
    "float8_e4m3fn": ("weight", DTYPES["F8_E4M3"]),
    "int4": ("weight_packed", DTYPES["I32"]),
    "float4_e2m1fn": ("weight_packed", DTYPES["U8"]),
}


class Linear(Quantize):
    __slots__ = ("_input_scale",)

    def __init__(
        self, values: Values, scheme: Scheme, dtype: DType, input_scale: float | None
    ) -> None:
        super().__init__(values, scheme, dtype)
        self._input_scale = input_scale

    def specs(self) -> dict[str, Spec]:
        (rows, columns), (key, dtype) = self.values.shape, _CODES[self.scheme.format]
        scale_dtype = DTYPES["U8"] if self.scheme.microscaling else self.dtype
        return {
            key: Spec(dtype, (rows, columns * self.scheme.bits // (8 * dtype.itemsize))),
            "weight_scale": Spec(scale_dtype, self.scheme.scale_shape(self.values.shape)),
        }

    def encode(self, quantized: lowcast.QuantizedTensor, start: int) -> dict[str, Array]:
        key, dtype = _CODES[self.scheme.format]
        codes = quantized.codes
        if self.scheme.format == "int4":
            codes = flip_nibble_signs(codes)
        if self.scheme.microscaling:
            scale = quantized.scale.view(np.uint8)
        else:
            scale = nonzero_scale(quantized).astype(self.dtype)
        return {key: codes.view(dtype), "weight_scale": scale}

    def constants(self) -> dict[str, Array]:
        if self.scheme.format == "int4":
            return {"weight_shape": np.array(self.values.shape, np.int64)}
        if self._input_scale is not None:
            return {"input_scale": np.array([self._input_scale], self.dtype)}
        return {}


def quantization_config(
    scheme: Scheme, quantized: Sequence[str], in_float: Iterable[str]
) -> dict[str, Any]:
    """The entry for config.json, given the modules that are and are not quantized."""
    groups = {"group_0": _group(scheme, "Linear")}
    if scheme.activations == "static" and any(map(roles.ROUTED_EXPERT.match, quantized)):
        # Loaders prefer a match by name to one by class.
        groups["group_1"] = _group(SCHEMES["w8a8"], r"re:.*\.experts\.\d+\.\w+$")
    return {
        "quant_method": NAME,
        "format": _FORMAT_NAMES[scheme.name],
        "quantization_status": "compressed",
        "ignore": list(dict.fromkeys(_ignore_patterns(quantized, in_float))),
        "config_groups": groups,
    }


def _group(scheme: Scheme, target: str) -> dict[str, Any]:
    def arguments(strategy: str, dynamic: bool = False, **extra: object) -> dict[str, object]:
        kind = "int" if scheme.format.startswith("int") else "float"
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
        "static": arguments("tensor"),
        "token": arguments("token", dynamic=True),
        "group": arguments("group", dynamic=True, group_size=columns),
    }
    return {
        "targets": [target],
        "format": _FORMAT_NAMES[scheme.name],
        "weights": weights,
        "input_activations": activations[scheme.activations],
    }


def _ignore_patterns(quantized: Sequence[str], in_float: Iterable[str]) -> Iterator[str]:
    """Patterns for all the float modules and no other, under any prefix that a loader gives them.

    A Linear that they missed would load without an error, and compute nonsense.
    """
    yield "lm_head"
    yield f"re:{roles.HEAD.pattern.pattern}"
    in_float = list(in_float)
    wanted = {ending for module in in_float for ending in _endings(module)}
    taken = {ending for module in quantized for ending in _endings(module) if ending in wanted}
    quantized_experts = set(map(roles.fusion_key, quantized))
    taken_by_experts = {ending for key in quantized_experts for ending in _endings(key)}
    for module in in_float:
        if rule := roles.rule_for(module):
            yield f"re:{rule.pattern.pattern}"
            continue
        name, others, children = module, taken, ""
        if expert := roles.ROUTED_EXPERT.match(module):
            name, others, children = expert[1], taken_by_experts, r"(\..*)?"
        ending = next((ending for ending in _endings(name) if ending not in others), None)
        start, end = (r"(.*\.)?", ending) if ending else ("", name)
        # Mixtral's block_sparse_moe is loaded as mlp.
        escaped = re.escape(end).replace("block_sparse_moe", "(block_sparse_moe|mlp)")
        yield f"re:{start}{escaped}{children}$"


def _endings(module: str) -> Iterator[str]:
    """`c`, `b.c` and `a.b.c` for `a.b.c`, but for those that begin with a number."""
    parts = module.split(".")
    return (".".join(parts[i:]) for i in reversed(range(len(parts))) if not parts[i].isdigit())


def take_weights(
    source: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
) -> list[Decoded]:
    """Take the parts of each quantized weight out of `tensors`."""
    block = _check_settings(source, settings)
    weights = []
    suffix = ".weight_scale"
    for module in [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]:
        scale = tensors.pop(module + suffix)
        for key in ("weight_g_idx", "weight_global_scale"):
            if extra := tensors.get(f"{module}.{key}"):
                raise ValueError(f"{extra.path}: lowcast cannot decode weights with {extra.name!r}")
        for format, (key, dtype) in _CODES.items():
            if (codes := tensors.get(f"{module}.{key}")) and codes.dtype == dtype:
                keys = (key, "weight_shape", "weight_zero_point", "input_zero_point")
                parts = {
                    k: tensors.pop(f"{module}.{k}") for k in keys if f"{module}.{k}" in tensors
                }
                shape = parts.get("weight_shape") if format == "int4" else None
                check = partial(_check_shape, codes, shape) if shape else None
                ordered = [parts.pop(key), scale, *parts.values()]
                weights.append(Decoded(module + roles.WEIGHT, ordered, format, block, check))
                break
        else:
            raise ValueError(f"{scale.path}: tensor {scale.name!r} has no quantized weight")
    return weights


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
