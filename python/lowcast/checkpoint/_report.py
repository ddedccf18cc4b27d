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
    tokens: int | None = None
    """Those of the data that reached it. None without data, or if it is no one block's own."""
    fitted: bool = False
    """True if the data chose its codes. They then have a lower SQNR by design."""
    repacked: bool = False
    """True if it keeps the codes and scales of a source that was quantized already."""


@dataclass(frozen=True, slots=True)
class Kept:
    """A tensor that is not quantized."""

    name: str
    shape: tuple[int, ...]
    bytes: int
    reason: str
    remedy: str | None = None
    """What would get it quantized, if its shape is the obstacle."""


@dataclass(frozen=True, slots=True)
class SchemeUse:
    """The layers that have one scheme."""

    name: str
    group_size: int | None
    asymmetric: bool
    layers: int
    bytes: int

    def __str__(self) -> str:
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        return f"{'asymmetric ' * self.asymmetric}{self.name}{groups}"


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
    argument: str = ""
    """What it must be told, if the usual load is not enough."""


@dataclass(frozen=True)
class Fitting:
    """What a conversion with data runs, and what it is estimated to take."""

    tokens: int
    """Those that the weights are fitted on."""
    held_out_tokens: int
    length: int
    """The most tokens in one input."""
    device: str
    blocks: int
    memory_bytes: int
    """An estimate of the peak."""
    disk_bytes: int
    """An estimate of the peak beside the destination, the output included."""
    resumed_blocks: int = 0
    is_rescaled: bool = False
    """Sizes were moved between layers and what feeds them, so the source's adapters do not fit."""


@dataclass(frozen=True)
class HeldOut:
    """How near the result is to its source, beside plain rounding on the same text.

    A model with a language head has ``kl`` and ``top1``, and an encoder has ``cosine``.
    """

    tokens: int
    is_unseen: bool
    """False if the data repeats itself so much that this text was fitted on too."""
    is_worse: bool
    """True if plain rounding is nearer to the source."""
    kl: float | None
    """The mean KL divergence from the source, in nats per token."""
    top1: float | None
    """The share of the tokens after which both expect the same token."""
    cosine: float | None
    plain_kl: float | None
    plain_top1: float | None
    plain_cosine: float | None


@dataclass(frozen=True)
class Cluster:
    """The part of a Ray cluster that a conversion could use when it began."""

    nodes: int
    workers: int
    """The most that run at once."""
    threads: int
    """Those of each worker."""
    exchanged_bytes: int = 0
    """What the workers sent each other, to fit the weights to data."""


@dataclass(frozen=True)
class Report:
    """A conversion. Until `written`, it is a plan, with no errors and no time."""

    source: str
    destination: str
    scheme: str | None
    """The one that was named for the model. None for a plain float model."""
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
    """Of the linear layers' weights, less the output head. Below 0.9, `share_note` says why."""
    revision: str | None = None
    """The commit of a model from the hub."""
    share_note: str | None = None
    """Why `quantized_share` is below 0.9, if it is. It is among the notes too."""
    fitting: Fitting | None = None
    """None without data."""
    held_out: HeldOut | None = None
    """None without data, and in a plan."""
    schemes: tuple[SchemeUse, ...] = ()
    """Every scheme that some layer has, the one with the most bytes first."""
    kv_cache: str | None = None
    """The format in which loaders are to cache keys and values, or None for the model's own."""
    cluster: Cluster | None = None
    """None on one machine."""

    def worst_layers(self, count: int = 5) -> list[Layer]:
        """The layers with the lowest SQNR, lowest first."""
        measured = (layer for layer in self.layers if layer.sqnr_db is not None)
        return sorted(measured, key=lambda layer: layer.sqnr_db or 0)[:count]

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for strict JSON: a number that is not finite becomes None."""
        return dataclasses.asdict(self, dict_factory=_only_finite)


def _only_finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in fields
    }
