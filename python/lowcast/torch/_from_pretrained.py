"""Loads a checkpoint as a transformers model whose weights stay packed."""

import os
from typing import Any

import torch


def from_pretrained(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    model_class: type | None = None,
    dtype: torch.dtype | str | None = None,
    activations: str = "auto",
    embeddings: str | None = None,
    trust_remote_code: bool = False,
    strict: bool = True,
    **settings: Any,
) -> Any:
    """Returns a transformers model, on the CPU and in eval mode, that multiplies packed weights.

    It reads every checkpoint that the converter reads, a layer at a time, so the float model is
    never in memory. A tensor that the files lack is an error.

    Args:
        model: A folder, or the id of a model on the hub.
        revision: For a hub id, its branch, tag or commit.
        model_class: A class of transformers, or an ``Auto`` class. The default is the one that
            the config names.
        dtype: The type of the activations: float32, the default, or bfloat16, float16, or
            ``"auto"`` for the checkpoint's own. Matrices that the files hold in 16 bits stay so.
        activations: What becomes of a packed layer's input: ``"float"``, ``"int8-blocks"`` or
            ``"int8"``, as for ``linear``; or ``"checkpoint"``, to round it just as the checkpoint
            says. ``"auto"`` takes the fastest that keeps each layer's quality.
        embeddings: ``"int8"`` rounds the token embeddings, and a head that is tied to them.
        trust_remote_code: Run the model's own code, if it comes with any.
        strict: Refuse a checkpoint with a tensor for which the model has no place, or an adapter.
        **settings: Changes to the config, such as ``attn_implementation="eager"``.
    """
    from ..checkpoint._explain import needing_the_extra

    with needing_the_extra("from_pretrained", "transformers"):
        from ._loading import load, open_model, read_options

    options = read_options(dtype, activations, embeddings, strict=strict)
    opened = open_model(
        model, revision, model_class, settings, trust_code=trust_remote_code, strict=strict
    )
    return load(opened, options)
