"""The result of an evaluation."""

from dataclasses import dataclass
from typing import Any

import lowcast
from lowcast.checkpoint._evaluation.quality import Quality


@dataclass(frozen=True)
class ModelSize:
    """A checkpoint, and the room that its tensors take."""

    name: str
    """The folder or the hub id, as it was given."""
    revision: str | None
    """The commit of a model from the hub."""
    format: str
    """``float``, ``compressed-tensors``, ``ModelSlim`` or ``FP8``."""
    bytes: int
    bits_per_weight: float
    """Over the whole model, with its scales and all that stays in float."""
    bits_per_quantized_weight: float | None
    """Over the quantized layers alone, with their scales."""


@dataclass(frozen=True)
class EvaluatedModel:
    """One checkpoint's size, and how close its outputs are to the source's."""

    size: ModelSize
    quality: Quality
    rounded_inputs: int
    """The number of layers whose inputs were quantized too."""
    rounded_caches: int = 0
    """The number of attentions whose keys and values were quantized."""

    def to_dict(self) -> dict[str, Any]:
        counts = {"rounded_inputs": self.rounded_inputs, "rounded_caches": self.rounded_caches}
        return vars(self.size) | counts | self.quality.to_dict()


@dataclass(frozen=True)
class Evaluation:
    """Each checkpoint against the source. ``to_dict`` gives all of it as plain data."""

    source: ModelSize
    checkpoints: tuple[EvaluatedModel, ...]
    """In the order in which they were given."""
    tokens: int
    inputs: int
    length: int
    """The tokens in the longest input."""
    has_more_text: bool

    def to_dict(self) -> dict[str, Any]:
        """Ready for strict JSON. The entries of a sole checkpoint are at the top level too."""
        checkpoints = [checkpoint.to_dict() for checkpoint in self.checkpoints]
        return (checkpoints[0] if len(checkpoints) == 1 else {}) | {
            "version": lowcast.__version__,
            "source": dict(vars(self.source)),
            "source_perplexity": checkpoints[0]["source_perplexity"],
            "tokens": self.tokens,
            "inputs": self.inputs,
            "length": self.length,
            "has_more_text": self.has_more_text,
            "checkpoints": checkpoints,
        }
