"""Shows a watcher the keys and values that each attention would put in its cache.

The attention's own code hands them over, so the keys have their norm and their rotary positions.
"""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lowcast.checkpoint._forward import architecture
from lowcast.checkpoint._forward.layer import BlockLayer, Watcher
from lowcast.checkpoint._forward.weights import Weights
from lowcast.checkpoint._kv_cache import QUERY_WEIGHTS
from lowcast.checkpoint._streamed import Array

# What transformers calls an attention's cache, in one family or release or another.
_ARGUMENTS = ("cache", "past_key_values", "layer_past")
_TRIAL_TOKENS = 8


def watch_caches(model: Any, weights: Weights) -> dict[str, str]:
    """From now on, watchers see every cache. This reads no weight.

    Returns:
        For each attention, the one whose cache it reads, by their names in the checkpoint.
    """
    if model.config.is_encoder_decoder or not model.can_generate():
        raise ValueError(f"{type(model).__name__} is no decoder-only language model")
    attentions = {}
    for path, module, argument in _attentions(model):
        attentions[name := _stored_name(path, module, weights)] = module
        hook = partial(_give_cache, argument, _Cache(name, weights))
        module.register_forward_pre_hook(hook, with_kwargs=True)
    if not attentions:
        raise ValueError(f"{type(model).__name__} has no attention that keeps keys and values")
    trial = _Trial()
    with torch.no_grad(), weights.on_trial(), weights.watched_by(trial):
        model(**architecture.inputs_for(model, np.arange(_TRIAL_TOKENS)[None]))
    return dict(_owners(attentions, trial.writers))


def _attentions(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module, str]]:
    """The innermost modules of that kind which take a cache, each with that argument's name."""
    children = ((each, f"{path}.{name}".lstrip(".")) for name, each in module.named_children())
    if inner := [found for child in children for found in _attentions(*child)]:
        yield from inner
    elif "attention" in type(module).__name__.lower():
        parameters = inspect.signature(module.forward).parameters
        if argument := next((name for name in _ARGUMENTS if name in parameters), None):
            yield path, module, argument


def _stored_name(path: str, module: nn.Module, weights: Weights) -> str:
    kind = type(module).__name__
    if hasattr(module, "kv_lora_rank"):
        raise ValueError(f"{kind} is latent attention (MLA), which each loader caches its own way")
    keys = (path + ending for ending in QUERY_WEIGHTS)
    held = (key for key in keys if key in weights.inventory.entries)
    layer = next((layer for key in held for layer in weights.layers_in(key)), None)
    name = layer.name.rpartition(".")[0] if layer else ""
    # vLLM has an `attn` of its own within the attention, and takes that name for it.
    if not name or name.endswith(".attn"):
        raise ValueError(f"loaders find no scales for a cache in {kind}")
    return name


def _owners(attentions: dict[str, nn.Module], writers: set[str]) -> Iterator[tuple[str, str]]:
    """One that stores nothing reads the cache of the last before it that has its kind of window."""
    latest: dict[object, str] = {}
    for name, module in attentions.items():
        kind = getattr(module, "layer_type", None)
        if name in writers:
            latest[kind] = name
        elif not (getattr(module, "is_kv_shared_layer", False) and kind in latest):
            raise ValueError(f"text puts no keys in the cache of {name}")
        yield name, latest[kind]


class _Cache:
    """It keeps nothing, since each input is run in one piece."""

    def __init__(self, attention: str, weights: Weights) -> None:
        self._attention = attention
        self._weights = weights

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._weights.watcher.cache(self._attention, keys, values)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{self._attention} needs its cache's {name}, beside keys and values")


def _give_cache(argument: str, cache: _Cache, module: nn.Module, args: Any, kwargs: Any) -> Any:
    names = inspect.signature(module.forward).parameters
    return (), dict(zip(names, args, strict=False)) | kwargs | {argument: cache}


class CachePeaks(Watcher):
    """Keeps each attention's largest key and value in `peaks`, while `watcher` runs the model."""

    def __init__(self, watcher: Watcher, peaks: dict[str, Array]) -> None:
        self._watcher = watcher
        self._peaks = peaks

    def product(self, layer: BlockLayer, x: Tensor) -> Tensor:
        return self._watcher.product(layer, x)

    def cache(self, attention: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        found = [float(each.abs().max()) for each in (keys, values)]
        self._peaks[attention] = np.maximum(found, self._peaks.get(attention, 0))
        return keys, values


class _Trial(Watcher):
    def __init__(self) -> None:
        self.writers: set[str] = set()

    def product(self, layer: BlockLayer, x: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[:-1], layer.shape[0])

    def cache(self, attention: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.writers.add(attention)
        return keys, values
