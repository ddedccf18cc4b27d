"""What a checkpoint holds for each of a model's tensors, as far as the headers tell."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowcast._models.conv1d import is_conv1d
from lowcast.checkpoint import _experts
from lowcast.checkpoint._forward import matrices
from lowcast.checkpoint._forward.matrices import Layout
from lowcast.checkpoint._forward.origins import Origin, find_origins
from lowcast.checkpoint._forward.reading import read_whole
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import StreamedTensor


@dataclass(frozen=True)
class Entry:
    shape: torch.Size
    dtype: torch.dtype
    # None if the files lack it.
    origin: Origin | None
    # Its name among what the origin makes. A tied tensor has that of the one in the files.
    made_as: str
    stored_shape: torch.Size | None
    is_tied_to_embedding: bool


class Inventory:
    """It is made while the model's tensors are on the meta device.

    Attributes:
        entries: By the model's name for the tensor.
        computed: The tensors that the files need not hold, and do not.
    """

    def __init__(self, model: Any, source: Source) -> None:
        self._model = model
        self._name = source.name
        self._layouts: dict[str, Layout | None] = {}
        tensors = _experts.join(source)
        self._stacks = matrices.StoredStacks(source, tensors)
        origins, ties = find_origins(model, tensors), _ties(model)
        optional = _any_of(model._keys_to_ignore_on_load_missing or ())
        in_float32 = _any_of(name.replace("*", ".*") for name in model._get_dtype_plan(model.dtype))

        self.entries: dict[str, Entry] = {}
        self.computed: list[str] = []
        for name, tensor in model.state_dict().items():
            held = next((each for each in (name, *ties.get(name, ())) if each in origins), name)
            if held not in origins and optional.search(name) and name not in ties:
                self.computed.append(name)
                continue
            origin, shape = origins.get(held, (None, None))
            dtype = torch.float32 if in_float32.search(name) else tensor.dtype
            is_tied = held != name and isinstance(self._module_of(held), nn.Embedding)
            self.entries[name] = Entry(tensor.shape, dtype, origin, held, shape, is_tied)
        self._loaded_shapes = {
            entry.origin.parts[0].name: entry.shape
            for entry in self.entries.values()
            if entry.origin
        }

    def require(self, names: Iterable[str]) -> None:
        """Refuses a checkpoint that does not hold all of these as the model needs them."""
        entries = {name: self.entries[name] for name in sorted(names)}
        if missing := [name for name, entry in entries.items() if entry.origin is None]:
            raise ValueError(
                f"{self._name}: the files lack {len(missing)} of the model's tensors, such as "
                f"{missing[0]}, and random ones would give wrong results"
            )
        for name, entry in entries.items():
            if entry.stored_shape != entry.shape:
                raise ValueError(
                    f"{self._name}: the files have {name} as {list(entry.stored_shape or ())}, "
                    f"and the configuration makes it {list(entry.shape)}"
                )

    def unconverted(self, name: str) -> StreamedTensor | None:
        """The stored tensor, if it is loaded as it is."""
        entry = self.entries[name]
        if entry.origin and entry.origin.converter is None and entry.stored_shape == entry.shape:
            return entry.origin.parts[0]
        return None

    def convert(self, name: str) -> Tensor:
        self.require([name])
        entry = self.entries[name]
        assert entry.origin is not None
        made = entry.origin.make(self._model, lambda part: read_whole(part, entry.dtype))
        return made[entry.made_as]

    def layout(self, name: str) -> Layout | None:
        """None if the tensor is not made of the checkpoint's layers."""
        if name not in self._layouts:
            self._layouts[name] = self._find_layout(name, self.entries[name])
        return self._layouts[name]

    def _find_layout(self, name: str, entry: Entry) -> Layout | None:
        origin = entry.origin
        if origin is None or entry.stored_shape != entry.shape or len(entry.shape) not in (2, 3):
            return None
        if len(origin.parts) == 1 and len(origin.parts[0].shape) == len(entry.shape) == 3:
            return self._stacks.layout(origin.parts[0], self._loaded_shapes)
        layout = matrices.of_stored_matrices(self._model, entry.made_as, entry.shape, origin)
        if layout and is_conv1d(self._module_of(name)):
            return layout._replace(is_transposed=True) if origin.converter is None else None
        return layout

    def _module_of(self, name: str) -> nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])


def _ties(model: Any) -> dict[str, list[str]]:
    """For each tensor that is one with others, all of their names. A file holds any one."""
    by_identity: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        by_identity.setdefault(id(tensor), []).append(name)
    return {name: names for names in by_identity.values() if len(names) > 1 for name in names}


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")
