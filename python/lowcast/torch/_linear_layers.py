"""Which layers of a model can be quantized, and putting new layers in their place."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from lowcast._models.patterns import compile_pattern
from lowcast._torch_base.linear import has_own_forward, is_linear, is_plain_product, weight_of

from ._narrow_weight import NarrowWeight
from ._packed.matrix import PackedLayer
from ._w8a8_linear import MAX_IN_FEATURES, W8A8Linear

_NAMES_IN_A_WARNING = 3
_QUANTIZED = (W8A8Linear, PackedLayer)


@dataclass(frozen=True)
class LinearLayers:
    groups: list[dict[str, nn.Module]]
    """The layers by name. Those of one group share their weight."""
    refused: dict[str, list[str]]
    """By reason, the layers that stay in float though a user would not expect it."""

    @property
    def layers(self) -> dict[str, nn.Module]:
        return {name: layer for group in self.groups for name, layer in group.items()}

    def only(self, names: Collection[str]) -> "LinearLayers":
        groups = ({name: each[name] for name in each if name in names} for each in self.groups)
        return LinearLayers(list(filter(None, groups)), self.refused)


def select(model: nn.Module, exclude: Iterable[str], *, for_scheme: bool = False) -> LinearLayers:
    _check_is_in_float(model)
    excluded = _excluded(model, exclude)
    # Attention multiplies by its out_proj's weight itself, so int8 would gain nothing.
    excluded |= {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    excluded |= {module for module in model.modules() if isinstance(module, _QUANTIZED)}
    chosen: dict[nn.Module, str] = {}
    refused = defaultdict(list)
    for name, module in model.named_modules():
        if is_linear(module) and module not in excluded:
            is_usual = is_plain_product(module) if for_scheme else not has_own_forward(module)
            if reason := _obstacle(module) if is_usual else "they have a forward of their own":
                refused[reason].append(name)
            else:
                chosen[module] = name
        elif module not in excluded and _holds_fused_experts(name, module):
            refused["they hold fused experts, of which a scheme takes the known kinds"].append(name)

    # A weight that a float module also holds stays one float tensor, as an embedding's does.
    held_in_float = {
        _identity(parameter)
        for module in model.modules()
        if module not in chosen
        for parameter in module.parameters(recurse=False)
        if not nn.parameter.is_lazy(parameter)
    }
    groups: dict[object, dict[str, nn.Module]] = defaultdict(dict)
    for module, name in chosen.items():
        if parametrize.is_parametrized(module):
            groups[module][name] = module
        elif _identity(module.weight) not in held_in_float:
            groups[_identity(module.weight), weight_of(module).stride()][name] = module
    return LinearLayers(list(groups.values()), dict(refused))


def replace(
    model: nn.Module, layers: Mapping[nn.Module, nn.Module], copies: dict[int, Any] | None
) -> nn.Module:
    """Changes the model itself, or with a memo of ``copies`` a deep copy of it."""
    if model in layers:
        return layers[model]
    if copies is None:
        put_in_place(model, layers)
    else:
        # The float layers count as copied already, so their weights are never duplicated.
        model = copy.deepcopy(model, copies | {id(old): new for old, new in layers.items()})
    _avoid_float_fast_paths(model)
    return model


def put_in_place(model: nn.Module, modules: Mapping[nn.Module, nn.Module]) -> None:
    for parent in list(model.modules()) if modules else ():
        for name, child in parent._modules.items():
            if child in modules:
                parent._modules[name] = modules[child]


def patterns_in(exclude: Iterable[str]) -> list[str]:
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"exclude must hold names, not a {type(pattern).__name__}")
    return patterns


def listed(names: list[str]) -> str:
    more = len(names) - _NAMES_IN_A_WARNING
    shown = ", ".join(map(repr, names[:_NAMES_IN_A_WARNING]))
    return f"{shown} and {more} more" if more > 0 else shown


def not_finite(name: str) -> ValueError:
    return ValueError(f"quantize_model: the weight of {name!r} holds a NaN or an Inf")


def _check_is_in_float(model: nn.Module) -> None:
    for module in model.modules():
        # transformers marks a model that it loads quantized, and compressed-tensors each layer.
        if any(vars(module).get(mark) for mark in ("hf_quantizer", "quantization_scheme")):
            raise ValueError(
                "the model was loaded from a quantized checkpoint; load the original, or a float "
                "copy from `lowcast dequantize`"
            )


def _excluded(model: nn.Module, patterns: Iterable[str]) -> set[nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    excluded: set[nn.Module] = set()
    for pattern in patterns:
        names_it = compile_pattern("exclude", pattern)
        matches = [module for name, module in modules.items() if names_it(name)]
        if not matches:
            raise ValueError(f"exclude has {pattern!r}, which matches no module of the model")
        excluded.update(inner for match in matches for inner in match.modules())
    return excluded


def _obstacle(layer: nn.Module) -> str | None:
    if not isinstance(getattr(layer, "weight", None), Tensor):
        return "their weights are not plain floats"
    if nn.parameter.is_lazy(layer.weight):
        return "they have no weights yet"
    if layer._forward_hooks or layer._forward_pre_hooks:
        return "they have hooks"
    is_plain = type(layer.weight) in (nn.Parameter, Tensor, NarrowWeight)
    if not is_plain or not layer.weight.is_floating_point():
        return "their weights are not plain floats"
    if layer.weight.numel() == 0:
        return "they are empty"
    if weight_of(layer).shape[1] > MAX_IN_FEATURES:
        return f"int32 sums allow {MAX_IN_FEATURES:,} input features at most"
    return None


def _holds_fused_experts(name: str, module: nn.Module) -> bool:
    """They are most of such a model's weights."""
    return "expert" in name.rpartition(".")[2] and any(
        parameter.ndim == 3 for parameter in module.parameters(recurse=False)
    )


def _identity(tensor: Tensor) -> object:
    """Two parameters are also tied if one was made from the other's data, or its transpose."""
    if tensor.is_meta or type(tensor) not in (nn.Parameter, Tensor) or tensor.is_sparse:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.numel()


def _avoid_float_fast_paths(model: nn.Module) -> None:
    """torch's own encoder has a fused path that reads its layers' weights and never calls them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) and any(
            isinstance(inner, _QUANTIZED) for inner in module.modules()
        ):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0
