"""Rounds a model's embeddings, and the heads that are tied to them, to int8."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lowcast import QuantizedTensor
from lowcast._models.patterns import compile_pattern

from .._linear_layers import not_finite, put_in_place
from .._packed.choice import int8_rows, sharing
from .._packed.matrix import PackedMatrix
from .._packed.state import as_array
from .._packed.token_embeddings import forget_packed_ties, token_embeddings


@dataclass(frozen=True)
class TiedModules:
    """They go by their names, which a copy of the model has too."""

    names: list[str]
    weight: Tensor

    def rounded(self) -> QuantizedTensor | PackedMatrix:
        weight = self.weight.detach()
        if weight.is_meta:
            return PackedMatrix.on_meta(weight.shape, "int8", weight.dtype)
        if not torch.stack(weight.aminmax()).isfinite().all():
            raise not_finite(self.names[0])
        return int8_rows(as_array(weight.float() if weight.dtype == torch.float64 else weight))

    def replace(
        self, model: nn.Module, rounded: QuantizedTensor | PackedMatrix, activations: str | None
    ) -> nn.Module:
        old = [model.get_submodule(name) for name in self.names]
        new = dict(zip(old, sharing(old, rounded, activations), strict=True))
        put_in_place(model, new)
        forget_packed_ties(model)
        return new.get(model, model)


def read_embeddings(embeddings: object) -> bool:
    """Whether they are to be rounded."""
    name = "float" if embeddings is None else str(embeddings).lower()
    if name not in ("int8", "float"):
        raise ValueError(f"embeddings must be 'int8' or 'float', not {embeddings!r}")
    return name == "int8"


def find_embeddings(model: nn.Module, exclude: Iterable[str]) -> list[TiedModules]:
    tests = [compile_pattern("exclude", pattern) for pattern in exclude]
    names = {module: name for name, module in model.named_modules()}
    return [
        TiedModules([names[module] for module in modules], modules[0].weight)
        for modules in token_embeddings(model)
        if not any(test(names[module]) for module in modules for test in tests)
    ]
