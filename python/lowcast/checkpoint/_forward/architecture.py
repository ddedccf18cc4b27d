"""Builds a model from its configuration, with no weights."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import meta_device_safe_creation_ops

from lowcast._arrays import Array
from lowcast._models.roles import last_part
from lowcast.checkpoint._explain import explained

_ROUTER = re.compile(r"(\w+_)?router(_\w+)?|gate|gating")


def read_config(name: str, folder: Path) -> Any:
    """That of the float model, which must take text, and keeps nothing from call to call."""
    with explained(f"{name}: cannot read its configuration"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        kind = model_class_of(config)
    if "input_ids" not in inspect.signature(kind.forward).parameters:
        raise ValueError(
            f"{name}: {kind.__name__} takes {kind.main_input_name}, not text, so it cannot be run "
            "on text; the scheme w8a8 needs no calibration"
        )
    for part in config_parts(config):
        vars(part).pop("quantization_config", None)
        if hasattr(part, "use_cache"):
            part.use_cache = False
    return config


def model_class_of(config: Any) -> Any:
    """The class that saved the checkpoint has all of its layers."""
    names = config.architectures or ()
    if named := getattr(transformers, names[0], None) if names else None:
        return named
    base = transformers.MODEL_MAPPING[type(config)]
    return base[0] if isinstance(base, tuple | list) else base


def build(config: Any, dtype: torch.dtype) -> Any:
    """All of its tensors are on the meta device."""
    kind = model_class_of(config)
    with torch.device("meta"), meta_device_safe_creation_ops():
        # The other implementations multiply by all experts at once.
        model = kind._from_config(config, dtype=dtype, experts_implementation="eager")
    text = model.config.get_text_config()
    if kind.__name__.endswith("SequenceClassification") and text.pad_token_id is None:
        text.pad_token_id = -1  # It takes no batch without one, though none is padded.
    return model.eval()


def work_out_tables(model: Any, absent: list[str], device: torch.device) -> None:
    """Fills the tensors that no file holds, such as rotary frequencies, as loading does."""
    names = [name for name, _ in model.named_non_persistent_buffers(remove_duplicate=False)]
    owners = set()
    for name in [*names, *absent]:
        put(model, name, torch.zeros_like(model.get_parameter_or_buffer(name), device=device))
        owners.add(name.rpartition(".")[0])
    # A module may be filled by one that holds it.
    for name, module in model.named_modules():
        is_due = not name or any(f"{owner}.".startswith(f"{name}.") for owner in owners)
        module._is_hf_initialized = not is_due
    model.initialize_weights()


def put(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Sets a parameter or a buffer, to a tensor of any class."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    (module._buffers if leaf in module._buffers else module._parameters)[leaf] = tensor


def inputs_for(model: Any, batch: Array) -> dict[str, Any]:
    """A decoder that follows an encoder is to repeat the text."""
    tokens = torch.tensor(batch, dtype=torch.long, device=model.device)
    inputs: dict[str, Any] = {"input_ids": tokens}
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    if not model.config.is_encoder_decoder:
        return inputs
    if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        return inputs | {"decoder_input_ids": shift(labels=tokens)}
    shifted = tokens.roll(1, dims=1)
    shifted[:, 0] = getattr(model.config, "decoder_start_token_id", None) or 0
    return inputs | {"decoder_input_ids": shifted}


def possible_blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost members of lists of modules that have parts of their own."""
    for name, child in module._modules.items():
        if child is None:
            continue
        is_whole = not isinstance(child, nn.ModuleList) and any(True for _ in child.children())
        if isinstance(module, nn.ModuleList) and is_whole:
            yield prefix + name, child
        else:
            yield from possible_blocks(child, f"{prefix}{name}.")


def routers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that choose among the experts beside them."""
    for path, parent in model.named_modules():
        children = dict(parent.named_children())
        has_experts = "experts" in children or any(
            parameter.ndim == 3 and min(parameter.shape) > 1
            for child in children.values()
            for parameter in child.parameters(recurse=False)
        )
        for name, child in children.items() if has_experts else ():
            if _ROUTER.fullmatch(name) and not _ROUTER.fullmatch(last_part(path)):
                yield f"{path}.{name}", child


def config_parts(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if isinstance(part := getattr(config, key, None), transformers.PreTrainedConfig):
            yield from config_parts(part)
