"""Holds activations: in memory up to a budget, and beyond it in files."""

import itertools
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lowcast._arrays import Array


class _Spilled(NamedTuple):
    path: Path
    shape: torch.Size
    dtype: torch.dtype


class Store:
    """Tensors by key. What it gives back is a contiguous copy, wherever it was kept.

    The folder is made at the first need, and is the caller's to remove.
    """

    def __init__(self, folder: Path, budget_bytes: int) -> None:
        self._folder = Path(folder)
        self._room = budget_bytes
        self._entries: dict[Hashable, Tensor | _Spilled] = {}
        self._numbers = itertools.count()

    def put(self, key: Hashable, tensor: Tensor) -> None:
        self.discard(key)
        copy = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
        if copy.nbytes <= self._room:
            self._room -= copy.nbytes
            self._entries[key] = copy
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{next(self._numbers)}.activations"
        with path.open("wb") as file:
            file.write(bytes_of(copy).data)
        self._entries[key] = _Spilled(path, copy.shape, copy.dtype)

    def get(self, key: Hashable) -> Tensor:
        entry = self._entries[key]
        if not isinstance(entry, _Spilled):
            return entry.clone()
        tensor = torch.empty(entry.shape, dtype=entry.dtype)
        with entry.path.open("rb") as file:
            if file.readinto(bytes_of(tensor).data) != tensor.nbytes:
                raise ValueError(f"{entry.path}: the file is cut off")
        return tensor

    def discard(self, key: Hashable) -> None:
        entry = self._entries.pop(key, None)
        if isinstance(entry, _Spilled):
            entry.path.unlink(missing_ok=True)
        elif entry is not None:
            self._room += entry.nbytes


def bytes_of(tensor: Tensor) -> Array:
    """A view of a contiguous tensor's memory."""
    flat: Array = tensor.view(-1).view(torch.uint8).numpy()
    return flat
