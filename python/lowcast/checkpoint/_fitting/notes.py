"""Tokens' rows that one pass over a block leaves for a later one."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from lowcast.checkpoint._forward import nested
from lowcast.checkpoint._forward.store import Store


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1, tensor.shape[-1])


def first_state(*values: Any) -> Tensor:
    return nested.main_state(nested.tensors_in(values))


class Notes:
    """By a subject and a batch. They lie in the store, and so on disk beyond its budget."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._counts: Counter[tuple[Hashable, int]] = Counter()

    def has(self, subject: Hashable, batch: int) -> bool:
        return (subject, batch) in self._counts

    def add(self, subject: Hashable, batch: int, tensor: Tensor) -> None:
        """After any rows that are there."""
        self._store.put((self, subject, batch, self._counts[subject, batch]), as_rows(tensor))
        self._counts[subject, batch] += 1

    def get(self, subject: Hashable, batch: int) -> Tensor:
        count = self._counts[subject, batch]
        parts = [self._store.get((self, subject, batch, part)) for part in range(count)]
        return parts[0] if count == 1 else torch.cat(parts)

    def take(self, subject: Hashable, batch: int) -> Tensor | None:
        """As `get`, but it gives the room back."""
        rows = self.get(subject, batch) if self.has(subject, batch) else None
        self._drop(subject, batch)
        return rows

    def clear(self) -> None:
        for subject, batch in list(self._counts):
            self._drop(subject, batch)

    def _drop(self, subject: Hashable, batch: int) -> None:
        for part in range(self._counts.pop((subject, batch), 0)):
            self._store.discard((self, subject, batch, part))
