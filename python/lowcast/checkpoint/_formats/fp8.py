"""The layout of DeepSeek's and Qwen's own FP8 releases, whose `quant_method` is fp8."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import lowcast
from lowcast._files.safetensors import DTYPES, Spec, Tensor
from lowcast._models import roles
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint._activations import FP4, FP8, InputRounding
from lowcast.checkpoint._formats.format import (
    Outputs,
    Packing,
    Place,
    StoredModel,
    Substitute,
    WritableFormat,
    block_of,
    float_experts,
    nonzero_scale,
)
from lowcast.checkpoint._formats.targets import within_block
from lowcast.checkpoint._layers import PlannedLayer, PlannedModel
from lowcast.checkpoint._schemes import SCHEMES, Scheme
from lowcast.checkpoint._streamed import FLOAT32, Array, DecodedTensor, DType, RowMajorTensor

# By the stored type. DeepSeek-V4's experts are pairs of FP4 in bytes.
_FORMATS = {FP8: FP8, "float8_e5m2": "float8_e5m2", "int8": FP4, "uint8": FP4}
# The values that `input_roundings` describes. The first is the default.
_APPLIED_SETTINGS = {
    "activation_scheme": ("dynamic", "static"),
    "scale_fmt": ("float", "ue8m0"),
}
_SCHEME = SCHEMES["fp8-block"]
_SCALE = "weight_scale_inv"
# transformers keeps these of T5 and its kin in float32, and on a GPU would drop their scales.
_IN_FLOAT32 = ("DenseReluDense.wo",)
# vLLM neither divides the rows of these nor puts another layer's after them.
_MAY_END_IN_A_PARTIAL_BLOCK = roles.SPLIT_BY_COLUMNS | {"kv_a_proj_with_mqa", "wkv_a_with_mqa"}


class Fp8(WritableFormat):
    name = quant_method = "fp8"
    title = "FP8"
    loaders = ("transformers", "vllm", "vllm-ascend")
    default_loaders = ("transformers", "vllm")

    def holds(self, scheme: Scheme) -> bool:
        return scheme == _SCHEME

    def loaded_dtype(self, dtype: DType, schemes: Collection[Scheme]) -> DType:
        return FLOAT32

    def substitute(self, scheme: Scheme, place: Place) -> Substitute | None:
        if roles.ends_with(place.module, _IN_FLOAT32):
            return Substitute(None, roles.NEEDED_IN_FLOAT.reason)
        return None

    def misfit(
        self, scheme: Scheme, module: str, shape: tuple[int, ...], loaders: Collection[str]
    ) -> str | None:
        rows, columns = shape
        may_be_partial = roles.last_part(module) in _MAY_END_IN_A_PARTIAL_BLOCK
        is_misread = "transformers" in loaders and _has_unequal_blocks(rows)
        if may_be_partial and not is_misread and not roles.ROUTED_EXPERT.match(module):
            rows = scheme.block_rows
        return scheme.misfit((rows, columns))

    def remedy(self, scheme: Scheme, module: str, shape: tuple[int, ...], option: str) -> str:
        if self.misfit(scheme, module, shape, ["vllm"]) is None:
            return "--for vllm"
        return f"{scheme.remedy(shape, option)} without --format"

    def objection(self, loader: str, model: PlannedModel) -> str | None:
        partial = (layer.module for layer in model.layers if _has_unequal_blocks(layer.weight.rows))
        if loader == "transformers" and (module := next(partial, None)):
            return f"without a GPU for FP8, it misreads the partial blocks of {module}"
        return None

    def packing(self, layer: PlannedLayer) -> Packing:
        return _Blocks(layer)

    def describe(
        self, model: PlannedModel, outputs: Outputs, config: dict[str, Any]
    ) -> dict[str, Any]:
        in_float = list(dict.fromkeys(_float_modules(model, outputs)))
        config["quantization_config"] = {
            "quant_method": self.quant_method,
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [_SCHEME.block_rows, _SCHEME.block_columns],
            # transformers reads this list, and takes patterns. A tied head is in no file.
            "modules_to_not_convert": [*in_float, roles.HEAD.pattern.pattern],
            # vLLM reads this one, and takes only its own names for the modules.
            "ignored_layers": _with_other_names(model, in_float),
        }
        return {}

    def take_weights(
        self, source: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> list[DecodedTensor]:
        block = block_of(source, "weight_block_size", settings.get("weight_block_size"))
        weights: list[DecodedTensor] = []
        # Scales that are powers of two may be in bytes too.
        stored = (name for name, tensor in tensors.items() if tensor.dtype.name in _FORMATS)
        for name in [name for name in stored if "scale" not in roles.last_part(name)]:
            format, module = _FORMATS[tensors[name].dtype.name], name.removesuffix(WEIGHT)
            # All of them multiply, whatever the first one's name suggests.
            scales = (
                f"{name}_scale_inv",
                f"{name}_scale",
                f"{module}.scale",
                f"{module}.qscale_weight",
            )
            scale = next((each for each in scales if each in tensors), None)
            if scale and (format != FP4 or _are_mx_scales(tensors[scale], tensors[name])):
                weights.append(
                    RowMajorTensor(name, (tensors.pop(name), tensors.pop(scale)), format, block)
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
        rounding = InputRounding(FP8, group_size=block[1] if block else None)
        if str(model.settings.get("scale_fmt")).lower() == "ue8m0":
            rounding = replace(rounding, scale_rule="ceil")
        return dict.fromkeys(names, rounding)


class _Blocks(Packing):
    __slots__ = ()

    def specs(self) -> dict[str, Spec]:
        shape = self.layer.weight.shape
        return {
            "weight": Spec(DTYPES["F8_E4M3"], shape),
            _SCALE: Spec(FLOAT32, self.layer.scheme.scale_shape(shape)),
        }

    def encode(self, quantized: lowcast.QuantizedTensor, start: int) -> dict[str, Array]:
        return {"weight": quantized.codes, _SCALE: nonzero_scale(quantized)}

    def position(self, key: str, start: int) -> int:
        row = start // self.layer.scheme.block_rows if key == _SCALE else start
        return row * self.specs()[key].shape[1]


def _has_unequal_blocks(rows: int) -> bool:
    """When transformers decodes a weight, it divides the rows evenly among the scales."""
    return rows > _SCHEME.block_rows and rows % _SCHEME.block_rows != 0


def _float_modules(model: PlannedModel, outputs: Outputs) -> Iterator[str]:
    yield "lm_head"
    yield from (name for name in model.float_modules if not roles.ROUTED_EXPERT.match(name))
    yield from float_experts(model)
    modules = (name.removesuffix(WEIGHT) for name, _ in outputs if name.endswith(WEIGHT))
    yield from (module for module in modules if roles.rule_for(module, model.float_parts))


def _with_other_names(model: PlannedModel, modules: list[str]) -> list[str]:
    """A name that is also a quantized layer's would turn that layer to float."""

    def names(module: str) -> list[str]:
        end = within_block(module)
        own = [module, *(module.removesuffix(end) + other for other in model.renames.get(end, ()))]
        return [*own, *(fused for name in own for fused in roles.fused_names(name))]

    taken = {layer.module for layer in model.layers}
    return list(dict.fromkeys(n for module in modules for n in names(module) if n not in taken))


def _input_scale(weight: str, tensors: Mapping[str, Tensor]) -> str:
    module = weight.removesuffix(WEIGHT)
    ends = (".input_scale", ".activation_scale", "_activation_scale", ".qscale_act")
    return module + next((end for end in ends if module + end in tensors), ends[0])


def _are_mx_scales(scale: Tensor, codes: Tensor) -> bool:
    """One for each 16 bytes, which tells FP4 from int8."""
    return len(codes.shape) > 1 and scale.shape == (*codes.shape[:-1], codes.shape[-1] / 16)
