"""Opens the checkpoints that are measured, and refuses those that would be measured wrongly."""

import math
from collections.abc import Iterator
from dataclasses import replace

from lowcast._files.model_files import open_model, read_folder
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint import _kv_cache
from lowcast.checkpoint._activations import InputRounding
from lowcast.checkpoint._evaluation.report import ModelSize
from lowcast.checkpoint._formats import SHARD_STEMS
from lowcast.checkpoint._run.runner import Runner
from lowcast.checkpoint._source import Source, read_source
from lowcast.checkpoint._streamed import FLOAT_DTYPES, StreamedTensor


class Checkpoint:
    """At first only its headers are read, so that a fault is found before any download."""

    def __init__(self, name: str, runner: Runner, revision: str | None = None) -> None:
        place = runner.as_seen_by_workers(name)
        self._files = open_model(place, revision=revision, download=False, stems=SHARD_STEMS)
        self._runner = runner
        self.source = read_source(name, self._files)
        assert self._files.folder is not None
        self.folder = self._files.folder

    def make_readable(self) -> None:
        """For a model on the hub."""
        files = replace(self._files, is_readable=True)
        if files.remote and self._runner.downloads_first(files.remote):
            files = read_folder(self.folder, stems=SHARD_STEMS)
        self.source = read_source(self.source.name, files)

    def check_activations(self) -> None:
        if stored := self.source.stored:
            stored.format.check_activations(stored)
            _kv_cache.is_quantized(stored)

    def input_roundings(self) -> dict[str, InputRounding]:
        """By the name of the tensor that holds the codes, which may be those of many experts."""
        if not (stored := self.source.stored):
            return {}
        found = stored.format.input_roundings(stored)
        for weight in stored.weights:
            if weight.name in found and weight.coding and weight.coding.is_smoothed:
                raise stored.not_applied(f"factors on the rounded input of {weight.name}")
        return {each.origin.name: found[each.name] for each in stored.weights if each.name in found}

    def refuse_additions(self, original: Source) -> None:
        """A loader may use a bias or a factor that was added to a layer. transformers would not."""
        for tensor in _additions(self.source, original):
            if not tensor.name.endswith(".bias") or tensor.origin.read().any():
                raise ValueError(
                    f"{self.source.name}: lowcast cannot measure a model with the added tensor "
                    f"{tensor.name!r}"
                )

    def size(self, original: Source) -> ModelSize:
        """Bits are per weight of the original, so a second copy of a tied weight adds some."""
        source = self.source
        quantized = [tensor for tensor in source.tensors if tensor.is_decoded]
        quantized_bytes = sum(tensor.stored_bytes for tensor in quantized)
        return ModelSize(
            name=source.name,
            revision=self.folder.commit,
            format=source.quantization or "float",
            bytes=source.stored_bytes,
            bits_per_weight=8 * source.stored_bytes / _count(original.tensors),
            bits_per_quantized_weight=8 * quantized_bytes / _count(quantized)
            if quantized
            else None,
        )


def _additions(source: Source, original: Source) -> Iterator[StreamedTensor]:
    names = {tensor.name for tensor in original.tensors}
    for tensor in source.tensors:
        parts = tensor.name.split(".")
        owners = (".".join(parts[:depth]) + WEIGHT for depth in range(1, len(parts)))
        if tensor.name not in names and not names.isdisjoint(owners):
            yield tensor


def _count(tensors: list[StreamedTensor]) -> int:
    """Some files hold attention masks and positions, which are no weights."""
    return sum(math.prod(tensor.shape) for tensor in tensors if tensor.dtype in FLOAT_DTYPES)
