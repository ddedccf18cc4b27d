"""What a conversion will do, or did."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Layer:
    """A weight matrix that is quantized, or decoded."""

    name: str
    shape: tuple[int, ...]
    sqnr_db: float | None = None
    """10 log10(sum of w² / sum of error²): infinite if exact, and None if not measured."""
    scheme: str | None = None
    """None for a layer that is decoded."""


@dataclass(frozen=True, slots=True)
class Kept:
    """A tensor that is not quantized."""

    name: str
    shape: tuple[int, ...]
    bytes: int
    reason: str
    remedy: str | None = None
    """What would get it quantized, if its shape is the obstacle."""


@dataclass(frozen=True)
class Loader:
    """Whether a program takes this output."""

    name: str
    loads: bool | None
    """True if a plain load gives the right model, False if it does not, and None if untried."""
    tried: bool
    """True if the answer comes from running it on small models of this family."""
    note: str = ""
    usage: str = ""
    """Python lines or a shell command that load it rightly, with MODEL for its folder or id."""


@dataclass(frozen=True)
class Report:
    """A conversion. Until `written`, it is a plan, with no errors and no time."""

    source: str
    destination: str
    scheme: str | None
    """None for a plain float model."""
    format: str
    group_size: int | None
    dtype: str
    source_bytes: int
    output_bytes: int
    shards: tuple[str, ...]
    layers: tuple[Layer, ...]
    kept: tuple[Kept, ...]
    loaders: tuple[Loader, ...]
    tensor_parallel_sizes: tuple[int, ...]
    copied_files: tuple[str, ...]
    skipped_files: tuple[str, ...]
    notes: tuple[str, ...]
    written: bool = False
    resumed_shards: int = 0
    sqnr_db: float | None = None
    seconds: float | None = None
    quantized_share: float | None = None
    """Of the linear layers' weights, less the output head. Below 0.9, the first note says why."""
    revision: str | None = None
    """The commit of a model from the hub."""

    def worst_layers(self, count: int = 5) -> list[Layer]:
        """The layers with the lowest SQNR, lowest first."""
        measured = (layer for layer in self.layers if layer.sqnr_db is not None)
        return sorted(measured, key=lambda layer: layer.sqnr_db or 0)[:count]

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for strict JSON: an infinite SQNR becomes None."""
        return dataclasses.asdict(self, dict_factory=_without_infinities)


def _without_infinities(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: None if value in (math.inf, -math.inf) else value for key, value in fields}
