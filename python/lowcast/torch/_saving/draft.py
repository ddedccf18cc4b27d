"""A model's checkpoint before it is written: its tensors and its config, in the file's names."""

import copy
import itertools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from lowcast._models.families import family_of

from .._packed.expert_layouts import layout_of
from .._packed.experts import PackedExperts
from .._shapes import model_types, stored_dtype
from . import config, encoding, file_names
from .contents import read_contents
from .refusals import RefusalError, refusing

# What `save_pretrained` reads from the model, and a new one would lack.
_SAVED_ATTRIBUTES = ("generation_config", "model_tags", "_weight_conversions", "_auto_class")


class Draft:
    """
    Attributes:
        skeleton: The float model as its config builds it, with no values. It is what is told to
            save, so the user's model and its config never change.
    """

    def __init__(
        self, model: Any, modules: Mapping[str, nn.Module], state: Mapping[str, Tensor]
    ) -> None:
        dtype = stored_dtype(model, torch.float32)
        self.skeleton = _skeleton(model, dtype)
        self._built = dict(self.skeleton.named_modules(remove_duplicate=False))
        apart = self._replaced_experts(model)
        self.contents = read_contents(modules, state, dtype)
        layers, stacks = self.contents.layers, family_of(model_types(model)).experts
        if layers and stacks and stacks.split_when_quantized:
            whole = {n: m for n, m in self._built.items() if layout_of(m) and n not in apart}
            _split_experts(self.contents.floats, whole)
            apart |= whole
        self._experts = file_names.expert_layers(self.skeleton, apart)
        self._refuse_strangers()
        groups = encoding.groups_in(layers.values())
        self._planned = {
            name: encoding.plan_layer(name, layer, groups, dtype) for name, layer in layers.items()
        }
        with_offset = config.has_offsets(self._planned.values())
        self._encoded = {
            name: encoding.encode(self._planned[name], layer, with_offset=with_offset)
            for name, layer in layers.items()
        }

    def what_only_lowcast_runs(self) -> str | None:
        for name, layer in self.contents.layers.items():
            if layer.smooth_scales is not None:
                return f"{name!r} is smoothed"
            if layer.column_order is not None:
                return f"the columns of {name!r} are reordered"
        return None

    def files(self, *, in_original_format: bool) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
        """The tensors, and the ``quantization_config`` if any layer needs one."""
        in_file = file_names.renamed_modules(self.skeleton) if in_original_format else {}
        in_file |= self._experts
        parts = {name: dict(tensors) for name, tensors in self._encoded.items()}
        others = {}
        for name, tensor in self.contents.floats.items():
            module, _, leaf = name.rpartition(".")
            if module in parts or module in self._experts:
                parts.setdefault(module, {})[leaf] = tensor.clone()  # Layers may share a bias.
            elif name not in (self.skeleton._keys_to_ignore_on_save or ()):
                others[name] = tensor
        others = remove_tied_weights_from_state_dict(others, self.skeleton)
        tensors = revert_weight_conversion(self.skeleton, others) if in_original_format else others
        for module, own in parts.items():
            tensors |= {f"{in_file.get(module, module)}.{leaf}": own[leaf] for leaf in own}
        if not self._planned:
            return tensors, None
        settings = config.quantization_config(
            self.skeleton, self._planned, self._in_float(), in_file
        )
        if self.contents.has_int8_embeddings:
            settings["lowcast"] = {"embeddings": "int8"}
        return tensors, settings

    def _replaced_experts(self, model: nn.Module) -> dict[str, nn.Module]:
        modules = model.named_modules(remove_duplicate=False)
        names = [name for name, module in modules if isinstance(module, PackedExperts)]
        for name in names:
            if name not in self._built or layout_of(self._built[name]) is None:
                raise RefusalError(f"no loader takes experts such as {name!r} quantized")
        return {name: self._built[name] for name in names}

    def _refuse_strangers(self) -> None:
        for name in self.contents.layers:
            built = self._built.get(name)
            if not isinstance(built, nn.Linear) and name not in self._experts:
                kind = "absent" if built is None else f"a {type(built).__name__}"
                raise RefusalError(
                    f"transformers quantizes only Linear layers, and {name!r} is {kind}"
                )

    def _in_float(self) -> list[str]:
        """The modules that a pattern must not take in."""
        apart = {name.rsplit(".", 2)[0] for name in self._experts}
        names = [
            name
            for name, module in self._built.items()
            if isinstance(module, nn.Linear) or (layout_of(module) and name not in apart)
        ]
        return [name for name in (*names, *self._experts) if name not in self._planned]


def _split_experts(floats: dict[str, Tensor], fused: Mapping[str, nn.Module]) -> None:
    """Beside any quantized layer, some families' loaders build a module for each float expert."""
    for name, module in fused.items():
        stacks = SimpleNamespace(**{key: floats.pop(f"{name}.{key}") for key in module._parameters})
        layout = layout_of(module)
        assert layout is not None
        for number, member in itertools.product(range(layout.count), layout.members):
            floats[f"{name}.{number}.{member}.weight"] = layout.part(stacks, number, member)[0]


def _skeleton(model: Any, dtype: torch.dtype) -> Any:
    for name, module in model.named_modules():
        if reason := getattr(type(module), "cannot_be_saved", None):
            raise RefusalError(f"{reason} ({name!r})")
    with refusing("transformers cannot build it from its config"), torch.device("meta"):
        skeleton = type(model)(copy.deepcopy(model.config)).to(dtype)
    vars(skeleton).update(
        {key: vars(model)[key] for key in _SAVED_ATTRIBUTES if key in vars(model)}
    )
    # The parts of a model may each name a dtype of their own.
    for key in skeleton.config.sub_configs:
        part: Any = getattr(skeleton.config, key, None)
        if getattr(part, "dtype", None) is not None:
            part.dtype = dtype
    return skeleton
