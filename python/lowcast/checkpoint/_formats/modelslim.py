"""The format of Ascend's ModelSlim, which vllm-ascend loads."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

import lowcast
from lowcast._files.activation_scales import InputScales
from lowcast._files.safetensors import DTYPES, Spec, Tensor
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint._activations import INT8, InputRounding
from lowcast.checkpoint._formats.format import (
    Outputs,
    Packing,
    StoredModel,
    WritableFormat,
    nonzero_scale,
)
from lowcast.checkpoint._layers import PlannedLayer, PlannedModel
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._streamed import FLOAT32, Array, DecodedTensor, DType

_DESCRIPTION_FILE = "quant_model_description.json"
_FLOAT, _DYNAMIC, _STATIC = "FLOAT", "W8A8_DYNAMIC", "W8A8"
# By the number format and the activations.
_LABELS: dict[tuple[str, str | None], str] = {
    ("int8", "token"): _DYNAMIC,
    ("int8", "static"): _STATIC,
}
# A layer's tensors besides its weight. The first is the one that holds the scales.
_PARTS = {
    _DYNAMIC: ("weight_scale", "weight_offset"),
    _STATIC: ("deq_scale", "input_scale", "input_offset", "quant_bias"),
}
# Settings that quantize the cache, the attention or the sums between devices, or rotate inputs.
_NOT_APPLIED = (
    "kv_cache_type",
    "kv_quant_type",
    "fa_quant_type",
    "indexer_quant_type",
    "reduce_quant_type",
    "optional",
)


class ModelSlim(WritableFormat):
    name = "ascend"
    title = "ModelSlim"
    settings_file = _DESCRIPTION_FILE
    shard_stem = "quant_model_weights"
    loaders = default_loaders = ("vllm-ascend",)
    splits_float_experts = True
    input_offset = True

    def holds(self, scheme: Scheme) -> bool:
        return (scheme.format, scheme.activations) in _LABELS

    def loaded_dtype(self, dtype: DType) -> DType:
        # The NPU's int8 products have no float32 output.
        return DTYPES["BF16"] if dtype == FLOAT32 else dtype

    def server_flags(self, dtype: DType) -> str:
        return f"--quantization ascend --dtype {self.loaded_dtype(dtype).name}"

    def packing(self, layer: PlannedLayer) -> Packing:
        scales = layer.input_scales
        return _DynamicLinear(layer) if scales is None else _StaticLinear(layer, scales)

    def describe(
        self, model: PlannedModel, outputs: Outputs, config: dict[str, Any]
    ) -> dict[str, Any]:
        labels = {name: _label(scheme) if scheme else _FLOAT for name, scheme in outputs}
        if not any(name.endswith("lm_head.weight") for name in labels):
            # A tied head is looked up too. In a model of several parts, it has a prefix.
            wrapped = any(name.startswith("language_model.") for name in labels)
            labels["lm_head.weight"] = _FLOAT
            if wrapped:
                labels["language_model.lm_head.weight"] = _FLOAT
        head = {"version": "1.0.0", "model_quant_type": _label(model.scheme), "group_size": 0}
        return {_DESCRIPTION_FILE: head | {"metadata": {}, "optional": {}} | labels}

    def take_weights(
        self, source: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> list[DecodedTensor]:
        weights = []
        for name in [name for name in tensors if name.endswith(WEIGHT)]:
            label, module = settings.get(name, _FLOAT), name.removesuffix(WEIGHT)
            if label == _FLOAT:
                continue
            if label not in _LABELS.values() or tensors[name].dtype != np.int8:
                raise ValueError(
                    f"{source}: tensor {name!r} is {tensors[name].dtype.name} labelled {label!r}; "
                    f"lowcast decodes int8 labelled {_DYNAMIC} or {_STATIC}"
                )
            if missing := [key for key in _PARTS[label] if f"{module}.{key}" not in tensors]:
                raise ValueError(f"{source}: tensor '{module}.{missing[0]}' is missing")
            keys = ("weight", *_PARTS[label], *_PARTS[_DYNAMIC])
            parts = {key: part for key in keys if (part := tensors.pop(f"{module}.{key}", None))}
            adjust = partial(_weight_scale, parts.get("weight_offset"), parts.get("input_scale"))
            weights.append(DecodedTensor(name, list(parts.values()), "int8", adjust=adjust))
        return weights

    def check_activations(self, model: StoredModel) -> None:
        for key in _NOT_APPLIED:
            if model.settings.get(key):
                raise model.not_applied(f"{key} in its {_DESCRIPTION_FILE}")

    def input_roundings(self, model: StoredModel) -> dict[str, InputRounding]:
        def rounding(name: str) -> InputRounding:
            if model.settings[name] == _DYNAMIC:
                return InputRounding(INT8)
            module = name.removesuffix(WEIGHT)
            return model.static_rounding(INT8, f"{module}.input_scale", f"{module}.input_offset")

        return {weight.name: rounding(weight.name) for weight in model.weights}


def _label(scheme: Scheme) -> str:
    return _LABELS[scheme.format, scheme.activations]


class _DynamicLinear(Packing):
    __slots__ = ()

    def specs(self) -> dict[str, Spec]:
        column = Spec(FLOAT32, (self.layer.weight.rows, 1))
        weight = Spec(DTYPES["I8"], self.layer.weight.shape)
        return {"weight": weight, "weight_scale": column, "weight_offset": column}

    def encode(self, quantized: lowcast.QuantizedTensor, start: int) -> dict[str, Array]:
        scale = nonzero_scale(quantized)
        offset = np.zeros_like(scale)
        return {"weight": quantized.codes, "weight_scale": scale, "weight_offset": offset}


class _StaticLinear(Packing):
    """The NPU computes `(input codes @ weight.T + quant_bias) * deq_scale`."""

    __slots__ = ("_input",)

    def __init__(self, layer: PlannedLayer, input_scales: InputScales) -> None:
        super().__init__(layer)
        weight, bias = layer.weight, layer.bias
        if bias is not None and bias.shape != (weight.rows,):
            raise weight.refusal(f"has {weight.rows} rows, but a bias of {list(bias.shape)}")
        self._input = input_scales

    def specs(self) -> dict[str, Spec]:
        rows = (self.layer.weight.rows,)
        return {
            "weight": Spec(DTYPES["I8"], self.layer.weight.shape),
            "deq_scale": Spec(DTYPES["I64"] if self.layer.dtype == np.float16 else FLOAT32, rows),
            "quant_bias": Spec(DTYPES["I32"], rows),
        }

    def encode(self, quantized: lowcast.QuantizedTensor, start: int) -> dict[str, Array]:
        layer, codes = self.layer, quantized.codes
        bias = np.zeros(len(codes))
        if layer.bias is not None:
            whole = layer.bias.read(0, layer.bias.rows, DTYPES["F64"])
            bias = whole.ravel()[start : start + len(codes)]
        with np.errstate(all="ignore"):  # What went wrong shows in the result.
            scale = np.float32(self._input.scale) * nonzero_scale(quantized).ravel()
            shift = np.rint(
                bias / scale - self._input.offset * codes.sum(1, np.int32).astype(float)
            )
        if not (np.isfinite(scale).all() and (np.abs(shift) < 2**31).all()):
            raise layer.weight.refusal(
                f"has a bias that int32 cannot hold at the input scale {self._input.scale:.3g}; "
                f"--ignore {layer.module} leaves the layer in float",
            )
        if layer.dtype == np.float16:
            scale = scale.view(np.uint32).astype(np.int64)
        return {"weight": codes, "deq_scale": scale, "quant_bias": shift.astype(np.int32)}

    def constants(self) -> dict[str, Array]:
        return {
            "input_scale": np.array([self._input.scale], FLOAT32),
            "input_offset": np.array([self._input.offset], FLOAT32),
        }


def _weight_scale(
    offset: Tensor | None, input_scale: Tensor | None, scale: Array, rows: slice
) -> Array:
    if offset and rows.start == 0 and offset.read().any():
        raise ValueError(f"{offset.path}: lowcast cannot decode the offsets in {offset.name!r}")
    if scale.dtype == np.int64:
        scale = scale.astype(np.uint32).view(FLOAT32)
    if input_scale is None:
        return scale
    with np.errstate(all="ignore"):  # The caller refuses a scale that is not finite.
        result: Array = scale / input_scale.read_elements(0, 1).astype(FLOAT32)
    return result
