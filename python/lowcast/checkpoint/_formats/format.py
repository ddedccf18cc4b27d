"""What a plan asks of the format that it writes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from lowcast.checkpoint._jobs import Job, Packing
from lowcast.checkpoint._layers import PlannedLayer, PlannedModel
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._streamed import DType


class Format(ABC):
    name: ClassVar[str]
    shard_stem: ClassVar[str]
    # Those that read it, and those that must run it rightly unless the user names one.
    loaders: ClassVar[tuple[str, ...]]
    default_loaders: ClassVar[tuple[str, ...]]
    # Its loaders look for each expert on its own even if it is not quantized.
    splits_float_experts: ClassVar[bool] = False

    @abstractmethod
    def holds(self, scheme: Scheme) -> bool: ...

    @abstractmethod
    def packing(self, layer: PlannedLayer) -> Packing: ...

    @abstractmethod
    def describe(
        self, model: PlannedModel, jobs: Iterable[Job], config: dict[str, Any]
    ) -> dict[str, Any]:
        """Adds what loaders need to `config`, and returns any other JSON files by their names."""

    def loaded_dtype(self, dtype: DType) -> DType:
        """The type in which its loaders run a model that is stored as `dtype`."""
        return dtype

    def server_flags(self, dtype: DType) -> str:
        """What `vllm serve` must be told."""
        return ""
