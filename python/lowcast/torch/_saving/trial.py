"""Loads what was written, and compares it with what was to be saved."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lowcast._models.roles import ROUTED_EXPERT

from .._from_pretrained import from_pretrained
from .._packed.expert_layouts import layout_of
from .contents import Contents
from .refusals import RefusalError, refusing

# Loaders decode in bfloat16 at worst, in a few steps. A misread scale is off by far more.
_DECODING_ERROR = 2.0**-5


def try_transformers(model_class: Any, folder: str, contents: Contents) -> None:
    with refusing("transformers cannot load it"), torch.random.fork_rng(devices=[]):
        _compare("transformers", model_class.from_pretrained(folder), contents)


def try_lowcast(model_class: Any, folder: str, contents: Contents) -> None:
    with refusing("lowcast cannot load it"), torch.random.fork_rng(devices=[]):
        loaded = from_pretrained(folder, model_class=model_class, embeddings="float")
        _compare("lowcast", loaded, contents)


@contextmanager
def quietly() -> Iterator[None]:
    """A trial's load report would read as if it were about the saved model."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


@torch.no_grad()  # type: ignore[untyped-decorator]
def _compare(loader: str, loaded: Any, contents: Contents) -> None:
    unsaved = set(loaded._keys_to_ignore_on_save or ())
    for name, expected in contents.floats.items():
        if name not in unsaved and not _is_same(_tensor(loaded, name), expected):
            raise RefusalError(f"{loader} does not load {name!r} as it was")
    for name, layer in contents.layers.items():
        if not _is_same(_tensor(loaded, f"{name}.weight"), layer.values(), _DECODING_ERROR):
            raise RefusalError(f"{loader} does not load {name!r} as it was")


def _tensor(loaded: nn.Module, name: str) -> Tensor | None:
    path, _, leaf = name.rpartition(".")
    if expert := ROUTED_EXPERT.match(path):
        fused = loaded.get_submodule(expert[1])
        if layout := layout_of(fused):
            return layout.part(fused, int(expert[2]), expert[3])[leaf == "bias"]
    module = loaded.get_submodule(path)
    if leaf == "weight" and getattr(module, "quantization_status", None) == "compressed":
        return _decoded(module)
    return getattr(module, leaf, None)


def _decoded(module: Any) -> Tensor:
    """It is not kept, so the float model is never in memory."""
    from compressed_tensors.compressors import BaseCompressor

    scheme = module.quantization_scheme
    parts = {name: tensor for name, tensor in module._parameters.items() if tensor is not None}
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]


def _is_same(found: Tensor | None, expected: Tensor, error: float = 0) -> bool:
    if found is None or found.shape != expected.shape:
        return False
    if not (found.is_floating_point() and expected.is_floating_point()):
        return found.dtype == expected.dtype and bool(found.cpu().equal(expected.cpu()))
    precision = torch.finfo(found.dtype)
    tolerance = {"rtol": max(precision.eps, error), "atol": precision.tiny, "equal_nan": True}
    return bool(found.cpu().float().allclose(expected.cpu().float(), **tolerance))
