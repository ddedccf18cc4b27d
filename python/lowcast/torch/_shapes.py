"""A model in memory, in the terms in which the converter plans."""

from typing import Any, NoReturn

import torch
from torch import nn

from lowcast.checkpoint._source import nested_configs
from lowcast.checkpoint._streamed import FLOAT32, StreamedTensor


class ShapeOnly(StreamedTensor):
    """Planning reads no values."""

    __slots__ = ()

    def __init__(self, module: str, shape: tuple[int, ...]) -> None:
        origin: Any = None
        super().__init__(f"{module}.weight", tuple(shape), FLOAT32, origin, 0)

    def read(self, *_: object) -> NoReturn:
        raise TypeError(f"{self.name} is in no file")


def model_types(model: nn.Module) -> list[str]:
    """A transformers model's, and then those of its language model. Any other model has none."""
    config = getattr(model, "config", None)
    if not (getattr(config, "model_type", None) and hasattr(config, "to_dict")):
        return []
    return [str(part.get("model_type")) for part in nested_configs(model.config.to_dict())]


def stored_dtype(model: nn.Module, otherwise: torch.dtype) -> torch.dtype:
    """That of the model's checkpoint. ``from_pretrained`` runs a 16-bit one in float32."""
    dtype = getattr(model, "dtype", None)
    dtype = dtype if isinstance(dtype, torch.dtype) and dtype.is_floating_point else otherwise
    return dtype if dtype.itemsize == 2 else vars(model).get("_stored_dtype", torch.float32)
