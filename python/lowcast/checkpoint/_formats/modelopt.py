"""Reads the checkpoints of NVIDIA's Model Optimizer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from lowcast._files.safetensors import DTYPES, Tensor
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint._activations import FP4, FP8, INT8, InputRounding
from lowcast.checkpoint._formats.format import Format, StoredModel
from lowcast.checkpoint._streamed import Coding, RowMajorTensor, StreamedTensor, TransposedStack
from lowcast.checkpoint._streamed.column_major import ColumnMajorTensor
from lowcast.checkpoint._streamed.decoded import Extras, factor, fault_in

_MIXED = "MIXED_PRECISION"
_SCALE = "weight_scale"
_NV_GROUP, _MX_GROUP, _FP8_BLOCK = 16, 32, 128
_STORED = {FP8: DTYPES["F8_E4M3"], INT8: DTYPES["I8"], FP4: DTYPES["U8"]}


class _Algorithm(NamedTuple):
    format: str
    inputs: InputRounding | None = None
    # The input's scale, or its global scale, is in `input_scale`.
    is_static: bool = False
    has_global_scale: bool = False


_NVFP4 = _Algorithm(FP4, InputRounding(FP4, group_size=_NV_GROUP), True, True)
_ALGORITHMS = {
    "FP8": _Algorithm(FP8, InputRounding(FP8), is_static=True),
    "W8A16_FP8": _Algorithm(FP8),
    "FP8_PER_CHANNEL_PER_TOKEN": _Algorithm(FP8, InputRounding(FP8)),
    # Its name says "weights only", but vLLM rounds its inputs.
    "FP8_PB_WO": _Algorithm(FP8, InputRounding(FP8, group_size=_FP8_BLOCK)),
    "NVFP4": _NVFP4,
    "NVFP4_AWQ": _NVFP4,
    "W4A16_NVFP4": _Algorithm(FP4, has_global_scale=True),
    "MXFP8": _Algorithm(FP8, InputRounding(FP8, group_size=_MX_GROUP, scale_rule="ceil")),
    "MXFP4": _Algorithm(FP4, InputRounding(FP4, group_size=_MX_GROUP, scale_rule="ceil")),
    "W4A16_MXFP4": _Algorithm(FP4),
    "W8A16": _Algorithm(INT8),
    "W8A8_SQ_PER_CHANNEL": _Algorithm(INT8, InputRounding(INT8), is_static=True),
}


class ModelOpt(Format):
    title = "ModelOpt"
    quant_method = "modelopt"
    side_file = "hf_quant_config.json"

    def take_weights(
        self, source: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> list[StreamedTensor]:
        stated = self._stated(source, settings)
        weights = []
        for prefix in [name.removesuffix(_SCALE) for name in tensors if name.endswith(_SCALE)]:
            # Stacked experts are no modules, and their scales' names go on from theirs.
            name = prefix[:-1] + (WEIGHT if prefix.endswith(".") else "")
            if name not in tensors:
                raise fault_in(tensors[prefix + _SCALE], "has no quantized weight")
            algorithm = _algorithm_of(source, stated, name)
            weights.append(_take_weight(name, prefix, algorithm, settings, tensors))
        return weights

    def check_activations(self, model: StoredModel) -> None:
        """Each algorithm that can be read has its rounding."""

    def input_roundings(self, model: StoredModel) -> dict[str, InputRounding]:
        stated, roundings = self._stated(model.name, model.settings), {}
        for name in (weight.name for weight in model.weights):
            _, inputs, is_static, has_global_scale = _ALGORITHMS[
                _algorithm_of(model.name, stated, name)
            ]
            if inputs and is_static:
                prefix = name.removesuffix("weight") if name.endswith(WEIGHT) else f"{name}_"
                static = model.static_rounding(inputs.format, f"{prefix}input_scale")
                inputs = replace(inputs, global_scale=static.scale) if has_global_scale else static
            if inputs:
                roundings[name] = inputs
        return roundings

    def _stated(self, source: str, settings: Mapping[str, Any]) -> dict[str, str]:
        """The algorithm of each module that is named. That of the whole model has no name."""
        layers = {"": settings}
        if str(settings.get("quant_algo")).upper() == _MIXED:
            layers = settings.get("quantized_layers")  # type: ignore[assignment]
            if not isinstance(layers, dict) or not all(
                isinstance(v, dict) for v in layers.values()
            ):
                raise self.refusal(source, f"{_MIXED} but no table of quantized_layers")
        stated = {
            module: str(algorithm).upper()
            for module, layer in layers.items()
            if (algorithm := layer.get("quant_algo"))
        }
        for algorithm in stated.values():
            if algorithm not in _ALGORITHMS:
                raise self.refusal(source, f"the quant_algo {algorithm!r}")
        return stated


def _algorithm_of(source: str, stated: Mapping[str, str], weight: str) -> str:
    """A module's entry holds for all that is within it, such as its experts."""
    name = weight
    while name and name not in stated:
        name = name.rpartition(".")[0]
    if name not in stated:
        raise ValueError(f"{source}: tensor {weight!r} has scales, but the settings no quant_algo")
    return stated[name]


def _take_weight(
    name: str, prefix: str, label: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
) -> StreamedTensor:
    algorithm = _ALGORITHMS[label]
    codes, scale = tensors.pop(name), tensors.pop(prefix + _SCALE)
    overall = tensors.pop(f"{prefix}{_SCALE}_2", None)
    smoothing = tensors.pop(f"{prefix}pre_quant_scale", None)
    if codes.dtype != _STORED[algorithm.format]:
        raise fault_in(codes, f"is {codes.dtype.name}, which the quant_algo {label} does not store")
    if algorithm.has_global_scale != bool(overall):
        lack = "no use for" if overall else "need of"
        raise fault_in(codes, f"is {label}, which has {lack} '{prefix}{_SCALE}_2'")
    if overall and scale.dtype == DTYPES["U8"]:
        scale = replace(scale, dtype=DTYPES["F8_E4M3"])
    if len(scale.shape) == len(codes.shape) + 2 and scale.shape[-3::2] == (1, 1):
        scale = replace(scale, shape=scale.shape[:-3] + scale.shape[-2:-1])
    parts = [part for part in (codes, scale, overall, smoothing) if part]
    extras = Extras(factor(overall), factor(smoothing))
    if overall and _is_transposed(codes, scale):
        count, pairs, rows = codes.shape
        coding = Coding(FP4, (1, _NV_GROUP), scale.dtype)
        stored = ColumnMajorTensor(name, (count, rows, 2 * pairs), parts, coding, extras)
        return TransposedStack(name, stored)
    size = settings.get("group_size") if label == "FP8_PB_WO" else None
    side = size if type(size) is int and size > 0 else _FP8_BLOCK
    block = (side, side) if label == "FP8_PB_WO" else None
    return RowMajorTensor(name, parts, algorithm.format, block, extras=extras)


def _is_transposed(codes: Tensor, scale: Tensor) -> bool:
    """Experts that the float model holds as [in, out] stay so, with their groups down the rows."""
    if len(codes.shape) != 3 or 0 in codes.shape:
        return False
    count, pairs, rows = codes.shape
    return scale.shape == (count, 2 * pairs / _NV_GROUP, rows)
