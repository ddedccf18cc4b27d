"""The format of Ascend's ModelSlim, which vllm-ascend loads."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from lowcast._files.safetensors import DTYPES, Tensor
from lowcast._models.roles import ROUTED_EXPERT, WEIGHT
from lowcast.checkpoint._activations import INT8, InputRounding, rounding_of
from lowcast.checkpoint._formats.format import (
    Outputs,
    Packing,
    Place,
    StoredModel,
    Substitute,
    WritableFormat,
    listed,
)
from lowcast.checkpoint._formats.modelslim_packing import MOST_DEVICES, column_runs, packing_of
from lowcast.checkpoint._formats.modelslim_reading import take_layer
from lowcast.checkpoint._layers import PlannedLayer, PlannedModel
from lowcast.checkpoint._schemes import SCHEMES, Scheme
from lowcast.checkpoint._streamed import FLOAT32, DecodedTensor, DType

_DESCRIPTION_FILE = "quant_model_description.json"
_FLOAT = "FLOAT"
# The scheme of each label. The NPU has one int4 scale for a row, and rounds an MX layer's input.
_TYPES = {
    "W8A8_DYNAMIC": SCHEMES["w8a8"],
    "W8A8": SCHEMES["w8a8-static"],
    "W8A16": SCHEMES["w8a16"],
    "W4A8_DYNAMIC": replace(SCHEMES["w4a8"], block_columns=None, group_sizes=()),
    "W8A8_MXFP8": replace(SCHEMES["mxfp8"], activations="group"),
    "W4A4_MXFP4": replace(SCHEMES["mxfp4"], activations="group"),
}
_LABELS = {scheme: label for label, scheme in _TYPES.items()}
_AS_STORED = {SCHEMES[scheme.name]: scheme for scheme in _TYPES.values()}
# It fits every layer.
_INT8 = _TYPES["W8A8_DYNAMIC"]
# The NPU takes the int4 codes of this many rows as one word.
_INT4_ROWS = 8
# The products of experts take MX blocks only in whole pairs.
_EXPERT_MX_COLUMNS = 64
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
        return self.as_stored(scheme) in _LABELS

    def as_stored(self, scheme: Scheme) -> Scheme:
        return _AS_STORED.get(scheme, scheme)

    def substitute(self, scheme: Scheme, place: Place) -> Substitute | None:
        is_expert = ROUTED_EXPERT.match(place.module)
        if is_expert and scheme.activations is None:
            return Substitute(
                _INT8,
                f"vllm-ascend takes no routed experts in {scheme.name}, so those are in "
                f"{_INT8.name}: the same weights, with inputs rounded to int8.",
            )
        if _is_int4(scheme) and place.among_experts and not (is_expert or place.is_named):
            return Substitute(
                _INT8,
                f"Only the routed experts get {scheme.name}. The other layers, which every token "
                f"passes, are in {_INT8.name} unless --layers PATTERN={scheme.name} names them.",
            )
        return None

    def misfit(
        self, scheme: Scheme, module: str, shape: tuple[int, ...], loaders: Collection[str]
    ) -> str | None:
        if _is_int4(scheme):
            scheme = replace(
                scheme, block_rows=_INT4_ROWS, block_columns=max(column_runs(module), 2)
            )
        if scheme.microscaling and ROUTED_EXPERT.match(module):
            scheme = replace(scheme, block_columns=_EXPERT_MX_COLUMNS)
        return scheme.misfit(shape)

    def remedy(self, scheme: Scheme, module: str, shape: tuple[int, ...], option: str) -> str:
        return option + _INT8.name

    def divides(self, model: PlannedModel, devices: int) -> bool:
        return MOST_DEVICES % devices == 0 or not any(map(_is_int4, model.schemes))

    def notes(self, model: PlannedModel) -> Iterator[str]:
        for scheme in model.schemes:
            start = f"As {_LABELS[scheme]}, {scheme.name}"
            if scheme.microscaling:
                yield f"{start} rounds the activations to the same format."
            elif _is_int4(scheme):
                yield f"{start} has a scale for each row, and no groups."

    def loaded_dtype(self, dtype: DType, schemes: Collection[Scheme]) -> DType:
        # The NPU's int8 products have no float32 output. Nor do they take float16 scales, and
        # vllm-ascend gives them those of a W8A8_DYNAMIC layer in the model's type.
        return DTYPES["BF16"] if dtype == FLOAT32 or _INT8 in schemes else dtype

    def server_flags(self, dtype: DType) -> str:
        return f"--quantization ascend --dtype {dtype.name}"

    def packing(self, layer: PlannedLayer) -> Packing:
        return packing_of(layer)

    def describe(
        self, model: PlannedModel, outputs: Outputs, config: dict[str, Any]
    ) -> dict[str, Any]:
        labels = {name: _LABELS[scheme] if scheme else _FLOAT for name, scheme in outputs}
        if not any(name.endswith("lm_head.weight") for name in labels):
            # A tied head is looked up too. In a model of several parts, it has a prefix.
            wrapped = any(name.startswith("language_model.") for name in labels)
            labels["lm_head.weight"] = _FLOAT
            if wrapped:
                labels["language_model.lm_head.weight"] = _FLOAT
        head = {"version": "1.0.0", "model_quant_type": _LABELS[model.scheme]} | _group_size(model)
        return {_DESCRIPTION_FILE: head | {"metadata": {}, "optional": {}} | labels}

    def take_weights(
        self, source: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> list[DecodedTensor]:
        weights = []
        for name in [name for name in tensors if name.endswith(WEIGHT)]:
            label = settings.get(name, _FLOAT)
            if label == _FLOAT:
                continue
            if not (isinstance(label, str) and label in _TYPES):
                raise ValueError(
                    f"{source}: tensor {name!r} is labelled {label!r}; "
                    f"lowcast decodes {listed(list(_TYPES))}"
                )
            weights.append(take_layer(source, name, _TYPES[label], tensors))
        return weights

    def check_activations(self, model: StoredModel) -> None:
        for key in _NOT_APPLIED:
            if model.settings.get(key):
                raise model.not_applied(f"{key} in its {_DESCRIPTION_FILE}")

    def input_roundings(self, model: StoredModel) -> dict[str, InputRounding]:
        def rounding(name: str) -> InputRounding | None:
            scheme, module = _TYPES[model.settings[name]], name.removesuffix(WEIGHT)
            if scheme.activations != "static":
                return rounding_of(scheme, with_offset=True, module=module)
            return model.static_rounding(INT8, f"{module}.input_scale", f"{module}.input_offset")

        return {weight.name: each for weight in model.weights if (each := rounding(weight.name))}


def _is_int4(scheme: Scheme) -> bool:
    return scheme.format == "int4"


def _group_size(model: PlannedModel) -> dict[str, int]:
    """MX layers need 32 and int4 layers need 0. Where it is missing, each assumes its own."""
    sized = (each for each in model.schemes if each.microscaling or _is_int4(each))
    sizes = {scheme.block_columns or 0 for scheme in sized}
    return {} if len(sizes) > 1 else {"group_size": max(sizes, default=0)}
