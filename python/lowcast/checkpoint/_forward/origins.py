"""Which of a checkpoint's tensors each of a model's is made of, by transformers' own rules."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from lowcast.checkpoint._streamed import StreamedTensor


@dataclass(eq=False)
class Origin:
    """A stored tensor that is only renamed, or those that a converter joins or splits."""

    # The first of the model's tensors that it makes.
    target: str
    converter: Any = None
    parts: list[StreamedTensor] = field(default_factory=list)
    # For each part, the converter's pattern that it matched.
    patterns: list[str | None] = field(default_factory=list)

    def make(self, model: Any, read: Callable[[StreamedTensor], Tensor]) -> dict[str, Tensor]:
        """The model's tensors, by name, from whatever `read` gives for each part."""
        if self.converter is None:
            return {self.target: read(self.parts[0])}
        self.converter.collected_tensors.clear()
        for pattern, part in zip(self.patterns, self.parts, strict=True):
            self.converter.collected_tensors[pattern].append(read(part))
        made = self.converter.convert(self.target, model=model, config=model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}


def find_origins(
    model: Any, tensors: Iterable[StreamedTensor]
) -> dict[str, tuple[Origin, torch.Size]]:
    """For each of the model's tensors that the files hold, its origin and its shape there."""
    return {
        name: (origin, made.shape)
        for origin in _origins(model, tensors)
        for name, made in _shapes(model, origin).items()
    }


def _origins(model: Any, tensors: Iterable[StreamedTensor]) -> Iterator[Origin]:
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    prefix, expected = model.base_model_prefix, model.state_dict()

    origins: dict[str, Origin] = {}
    for tensor in sorted(tensors, key=lambda tensor: dot_natural_key(tensor.name)):
        target, pattern = rename_source_key(tensor.name, renamings, converters, prefix, expected)
        if target not in expected and tensor.name in expected:
            target, pattern = tensor.name, None
        if target in expected:
            origin = origins.setdefault(target, Origin(target, by_pattern.get(pattern)))
            origin.parts.append(tensor)
            origin.patterns.append(pattern)
    yield from origins.values()


def _shapes(model: Any, origin: Origin) -> dict[str, Tensor]:
    try:
        return origin.make(model, lambda part: torch.empty(part.shape, device="meta"))
    except (RuntimeError, ValueError, KeyError, IndexError):
        return {}  # A part is missing or misshapen, which matters only if the text needs it.
