"""How a checkpoint is to be held in memory."""

from dataclasses import dataclass

import torch

from lowcast.checkpoint._arguments import choice
from lowcast.checkpoint._streamed import MODEL_DTYPES

from .._packed.choice import AUTO, read_activations

FLOAT, INT8 = "float", "int8"


@dataclass(frozen=True)
class LoadOptions:
    # None stands for the checkpoint's own.
    dtype: torch.dtype | None
    # As `quantized_linear` takes it.
    activations: str | None
    # None leaves them as the checkpoint has them.
    embeddings: str | None
    is_strict: bool


def read_options(
    dtype: torch.dtype | str | None, activations: str, embeddings: str | None, *, strict: bool
) -> LoadOptions:
    name = choice("dtype", str(dtype or "float32").removeprefix("torch."), (*MODEL_DTYPES, AUTO))
    return LoadOptions(
        dtype=None if name == AUTO else getattr(torch, name),
        activations=read_activations(activations),
        embeddings=embeddings and choice("format of embeddings", embeddings, (FLOAT, INT8)),
        is_strict=strict,
    )
