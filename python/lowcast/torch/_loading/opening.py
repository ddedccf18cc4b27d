"""Finds a checkpoint and builds its model, with no weights: most faults show before a download."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import meta_device_safe_creation_ops

from lowcast._files.bounded_json import read_object
from lowcast._files.model_files import locate, read_folder
from lowcast._files.model_folder import CONFIG_FILE, ModelFolder
from lowcast.checkpoint._explain import explained
from lowcast.checkpoint._formats import SHARD_STEMS
from lowcast.checkpoint._forward import architecture
from lowcast.checkpoint._forward.pickled import is_pickled, read_pickled
from lowcast.checkpoint._source import Source, read_source

_GENERATION_FILE = "generation_config.json"
_ADAPTER_FILE = "adapter_config.json"
_ATTENTION = "attn_implementation"


@dataclass(frozen=True)
class OpenedModel:
    folder: ModelFolder
    # That of the float model.
    config: Any
    # The class that the files were saved from, and the one that is wanted. Either may be `Auto`.
    saved_class: Any
    wanted_class: Any
    trusts_code: bool

    def read_source(self) -> Source:
        """This downloads the weights."""
        folder = self.folder
        if is_pickled(folder):
            with explained(f"{folder.name}: cannot load its weights"):
                files = read_pickled(folder)
            return read_source(folder.name, files)
        if folder.remote:  # A layout that cannot be read shows in the headers.
            read_source(folder.name, read_folder(folder, download=False, stems=SHARD_STEMS))
        return read_source(folder.name, read_folder(folder, stems=SHARD_STEMS))

    def build(self, kind: Any, dtype: torch.dtype) -> Any:
        """All of its tensors are on the meta device."""
        # The other implementations multiply by all experts at once.
        options: dict[str, Any] = {"dtype": dtype, "experts_implementation": "eager"}
        with (
            explained(f"{self.folder.name}: cannot build it as {kind.__name__}"),
            torch.device("meta"),
            meta_device_safe_creation_ops(),
        ):
            if issubclass(kind, transformers.PreTrainedModel):
                return kind._from_config(self.config, **options).eval()
            if self.trusts_code and kind.__name__ in _own_code(self.config):
                options["code_revision"] = self.folder.commit
            model = kind.from_config(self.config, trust_remote_code=self.trusts_code, **options)
        return model.eval()

    def generation_config(self, kind: Any) -> Any:
        """Older checkpoints have these settings in their config."""
        folder = self.folder
        file = _GENERATION_FILE if _GENERATION_FILE in folder.files else CONFIG_FILE
        settings = read_object(folder.fetch(file))
        with explained(f"{folder.name}: cannot use its {file}"):
            return (kind.from_model_config if file == CONFIG_FILE else kind.from_dict)(settings)


def open_model(
    model: str | os.PathLike[str],
    revision: str | None = None,
    model_class: type | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    trust_code: bool = False,
    strict: bool = True,
) -> OpenedModel:
    if model_class is not None and not hasattr(model_class, "from_pretrained"):
        raise TypeError(f"model_class must be a model class of transformers, not {model_class!r}")
    folder = locate(os.fspath(model), revision)
    if isinstance(folder, Path):
        raise ValueError(f"{model}: give the model's folder or its hub id, not a file")
    if strict and _ADAPTER_FILE in folder.files:
        raise ValueError(
            f"{folder.name}: holds an adapter, which lowcast does not apply. Load its base model "
            "(with strict=False or --no-strict, if that is this folder), and give that to "
            "peft.PeftModel.from_pretrained"
        )
    config = _read_config(folder, trust_code=trust_code)
    _change(config, settings or {})
    saved_class = _saved_class(folder.name, config, trust_code=trust_code)
    wanted = model_class or saved_class
    takes = getattr(wanted, "config_class", None)
    if takes and wanted is not saved_class and not isinstance(config, takes):
        raise ValueError(
            f"{folder.name}: {wanted.__name__} cannot hold the model type {config.model_type!r}"
        )
    return OpenedModel(folder, config, saved_class, wanted, bool(trust_code))


def _read_config(folder: ModelFolder, *, trust_code: bool) -> Any:
    if CONFIG_FILE not in folder.files:
        raise folder.lack_of(CONFIG_FILE)
    stored = read_object(folder.fetch(CONFIG_FILE))
    is_known = str(stored.get("model_type")) in transformers.CONFIG_MAPPING
    if stored.get("auto_map") and not (is_known or trust_code):
        raise ValueError(
            f"{folder.name}: it needs code of its own, which is run only if you trust it; add "
            "trust_remote_code=True, or --trust-remote-code"
        )
    with explained(f"{folder.name}: cannot read its configuration"):
        config = transformers.AutoConfig.from_pretrained(
            folder.name, revision=folder.commit, trust_remote_code=bool(trust_code)
        )
    for part in architecture.config_parts(config):
        vars(part).pop("quantization_config", None)
    return config


def _change(config: Any, settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if name != _ATTENTION and (name == "torch_dtype" or not hasattr(config, name)):
            raise TypeError(
                f"from_pretrained: {name} is neither an argument nor a setting of "
                f"{type(config).__name__}"
            )
        setattr(config, f"_{name}" if name == _ATTENTION else name, value)


def _saved_class(name: str, config: Any, *, trust_code: bool) -> Any:
    own = _own_code(config) if trust_code else {}
    if autos := [key for key in own if key.startswith("AutoModel") and hasattr(transformers, key)]:
        ends = tuple(f".{each}" for each in config.architectures or ())
        named = [key for key in autos if str(own[key]).endswith(ends)]
        return getattr(transformers, max(named, key=len) if named else min(autos, key=len))
    with explained(f"{name}: transformers has no class for it"):
        kind = architecture.model_class_of(config)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise ValueError(f"{name}: the architectures in its {CONFIG_FILE} name no model")
    return kind


def _own_code(config: Any) -> Mapping[str, Any]:
    return getattr(config, "auto_map", None) or {}
