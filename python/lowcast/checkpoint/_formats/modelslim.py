"""The format of Ascend's ModelSlim, which vllm-ascend loads."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

import lowcast
from lowcast._files.safetensors import DTYPES, Spec, Tensor
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint._jobs import Job, Quantize, nonzero_scale
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._values import FLOAT32, Array, Decoded, DType, Values

NAME = "ascend"
DESCRIPTION_FILE = "quant_model_description.json"
SHARD_STEM = "quant_model_weights"

_FLOAT, _DYNAMIC, _STATIC = "FLOAT", "W8A8_DYNAMIC", "W8A8"
LABELS = {"w8a8": _DYNAMIC, "w8a8-static": _STATIC}
# A layer's tensors besides its weight. The first is the one that holds the scales.
_PARTS = {
    _DYNAMIC: ("weight_scale", "weight_offset"),
    _STATIC: ("deq_scale", "input_scale", "input_offset", "quant_bias"),
}


def loaded_dtype(dtype: DType) -> DType:
    """The NPU's int8 products have no float32 output, so such a model runs in bfloat16."""
    return DTYPES["BF16"] if dtype == FLOAT32 else dtype


class DynamicLinear(Quantize):
    __slots__ = ()

    def specs(self) -> dict[str, Spec]:
        column = Spec(FLOAT32, (self.values.rows, 1))
        weight = Spec(DTYPES["I8"], self.values.shape)
        return {"weight": weight, "weight_scale": column, "weight_offset": column}

    def encode(self, quantized: lowcast.QuantizedTensor, start: int) -> dict[str, Array]:
        scale = nonzero_scale(quantized)
        offset = np.zeros_like(scale)
        return {"weight": quantized.codes, "weight_scale": scale, "weight_offset": offset}

    def constants(self) -> dict[str, Array]:
        return {}


class StaticLinear(Quantize):
    """The NPU computes `(input codes @ weight.T + quant_bias) * deq_scale`."""

    __slots__ = ("_bias", "_input_offset", "_input_scale")

    def __init__(
        self,
        values: Values,
        scheme: Scheme,
        dtype: DType,
        input_scale: float,
        input_offset: int,
        bias: Values | None,
    ) -> None:
        super().__init__(values, scheme, dtype)
        if bias is not None and bias.shape != (values.rows,):
            raise self.refusal(f"has {values.rows} rows, but a bias of {list(bias.shape)}")
        self._input_scale = input_scale
        self._input_offset = input_offset
        self._bias = bias

    def specs(self) -> dict[str, Spec]:
        rows = (self.values.rows,)
        return {
            "weight": Spec(DTYPES["I8"], self.values.shape),
            "deq_scale": Spec(DTYPES["I64"] if self.dtype == np.float16 else FLOAT32, rows),
            "quant_bias": Spec(DTYPES["I32"], rows),
        }

    def encode(self, quantized: lowcast.QuantizedTensor, start: int) -> dict[str, Array]:
        codes = quantized.codes
        bias = np.zeros(len(codes))
        if self._bias is not None:
            whole = self._bias.read(0, self._bias.rows, DTYPES["F64"])
            bias = whole.ravel()[start : start + len(codes)]
        with np.errstate(all="ignore"):  # What went wrong shows in the result.
            scale = np.float32(self._input_scale) * nonzero_scale(quantized).ravel()
            shift = np.rint(
                bias / scale - self._input_offset * codes.sum(1, np.int32).astype(float)
            )
        if not (np.isfinite(scale).all() and (np.abs(shift) < 2**31).all()):
            raise self.refusal(
                f"has a bias that int32 cannot hold at the input scale {self._input_scale:.3g}; "
                f"--ignore {self.module} leaves the layer in float"
            )
        if self.dtype == np.float16:
            scale = scale.view(np.uint32).astype(np.int64)
        return {"weight": codes, "deq_scale": scale, "quant_bias": shift.astype(np.int32)}

    def constants(self) -> dict[str, Array]:
        return {
            "input_scale": np.array([self._input_scale], FLOAT32),
            "input_offset": np.array([self._input_offset], FLOAT32),
        }


def description(scheme: Scheme, jobs: Iterable[Job]) -> dict[str, Any]:
    labels = {
        name: LABELS[job.scheme.name] if isinstance(job, Quantize) else _FLOAT
        for job in jobs
        for name in job.outputs()
    }
    if not any(name.endswith("lm_head.weight") for name in labels):
        # A tied head is looked up too. In a model of several parts, it has its decoder's prefix.
        wrapped = any(name.startswith("language_model.") for name in labels)
        labels["lm_head.weight"] = _FLOAT
        if wrapped:
            labels["language_model.lm_head.weight"] = _FLOAT
    head = {"version": "1.0.0", "model_quant_type": LABELS[scheme.name], "group_size": 0}
    return head | {"metadata": {}, "optional": {}} | labels


def take_weights(
    source: str, labels: Mapping[str, Any], tensors: dict[str, Tensor]
) -> list[Decoded]:
    """Take the parts of each quantized weight out of `tensors`."""
    weights = []
    for name in [name for name in tensors if name.endswith(WEIGHT)]:
        label, module = labels.get(name, _FLOAT), name.removesuffix(WEIGHT)
        if label == _FLOAT:
            continue
        if label not in LABELS.values() or tensors[name].dtype != np.int8:
            raise ValueError(
                f"{source}: tensor {name!r} is {tensors[name].dtype.name} labelled {label!r}; "
                f"lowcast decodes int8 labelled {_DYNAMIC} or {_STATIC}"
            )
        if missing := [key for key in _PARTS[label] if f"{module}.{key}" not in tensors]:
            raise ValueError(f"{source}: tensor '{module}.{missing[0]}' is missing")
        keys = ("weight", *_PARTS[label], *_PARTS[_DYNAMIC])
        parts = {key: part for key in keys if (part := tensors.pop(f"{module}.{key}", None))}
        adjust = partial(_weight_scale, parts.get("weight_offset"), parts.get("input_scale"))
        weights.append(Decoded(name, list(parts.values()), "int8", adjust=adjust))
    return weights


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
