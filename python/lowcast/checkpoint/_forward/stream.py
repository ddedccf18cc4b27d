"""One model's state between two blocks, for every batch of a text."""

import json
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowcast._arrays import Array
from lowcast._files import safetensors
from lowcast.checkpoint._forward import nested
from lowcast.checkpoint._forward.store import Store, bytes_of

# The slot of the next block's arguments. Slot `i` has the result of block `i`.
NEXT = -1

_BYTE = safetensors.DTYPES["U8"]


class Stream:
    """For each batch, the next block's arguments and those earlier results that are yet needed.

    Attributes:
        batches: The tokens, as `[B, T]` arrays.
        first: The number of the first of them in the whole text, of which they may be a share.
        position: The number of the block before which it stands.
        store: Where its tensors are.
    """

    def __init__(
        self, batches: Sequence[Array], store: Store, device: torch.device, first: int = 0
    ) -> None:
        self.batches = batches
        self.first = first
        self.position = 0
        self.store = store
        self._device = device
        self._identity = object()
        # Of a result that is no longer held, the outline is enough to make a stand-in.
        self._outlines: list[dict[int, str]] = [{} for _ in batches]
        self._held: list[set[int]] = [set() for _ in batches]

    def __len__(self) -> int:
        return len(self.batches)

    def hidden(self, batch: int) -> Tensor:
        """The main hidden state: the next block's input, or else the last one's output."""
        slot = NEXT if NEXT in self._held[batch] else self.position - 1
        specs = nested.specs_of(self._outlines[batch][slot])
        first = next(number for number, (dtype, _) in enumerate(specs) if dtype.is_floating_point)
        return self.store.get(self._key(batch, slot, first)).to(self._device)

    def copy(self) -> "Stream":
        other = Stream(self.batches, self.store, self._device, self.first)
        other.position = self.position
        for batch, held in enumerate(self._held):
            other._outlines[batch] = dict(self._outlines[batch])
            for slot in sorted(held):
                other.put(batch, slot, self.get(batch, slot))
        return other

    def close(self) -> None:
        """Gives its room in the store back."""
        for batch in range(len(self)):
            self.keep_only(batch, ())

    def put(self, batch: int, slot: int, value: Any) -> None:
        self.keep_only(batch, self._held[batch] - {slot})
        self._outlines[batch][slot], tensors = nested.pack(value)
        self._held[batch].add(slot)
        for number, tensor in enumerate(tensors):
            self.store.put(self._key(batch, slot, number), tensor)

    def get(self, batch: int, slot: int) -> Any:
        tensors = [self.store.get(key).to(self._device) for key in self._keys(batch, slot)]
        return nested.unpack(self._outlines[batch][slot], tensors)

    def outline(self, batch: int, slot: int) -> str:
        return self._outlines[batch][slot]

    def keep_only(self, batch: int, slots: Collection[int]) -> None:
        for slot in self._held[batch].difference(slots):
            for key in self._keys(batch, slot):
                self.store.discard(key)
            self._held[batch].remove(slot)

    def save(self, folder: Path) -> None:
        """Adds one file to the folder, in which the other shares of the text have theirs."""
        specs = {
            f"{batch}.{slot}.{number}": safetensors.Spec(_BYTE, (math.prod(shape) * kind.itemsize,))
            for batch, held in enumerate(self._held)
            for slot in sorted(held)
            for number, (kind, shape) in enumerate(nested.specs_of(self._outlines[batch][slot]))
        }
        numbers: dict[str, int] = {}
        slots = [
            [[slot, numbers.setdefault(outline, len(numbers))] for slot, outline in each.items()]
            for each in self._outlines
        ]
        shapes = [batch.shape for batch in self.batches]
        state = [self.position, shapes, list(numbers), slots, list(map(sorted, self._held))]
        folder.mkdir(exist_ok=True)
        path = folder / f"{self.first}-{self.first + len(self)}.safetensors"
        metadata = {"state": json.dumps(state, separators=(",", ":"))}
        with safetensors.write_in_pieces(path, specs, metadata) as writer:
            for name in specs:
                tensor = self.store.get(self._key(*map(int, name.split("."))))
                writer.write(name, 0, bytes_of(tensor))

    def load(self, folder: Path) -> None:
        """Takes on the saved state of its batches, however the text was shared out then."""
        shapes: list[object] = [None] * len(self)
        for path in folder.glob("*.safetensors"):
            header, offset = (
                safetensors.read_header(path),
                int(path.name.split("-")[0]) - self.first,
            )
            self.position, sizes, outlines, slots, held = json.loads(header.metadata["state"])
            for batch, (size, own, kept) in enumerate(zip(sizes, slots, held, strict=True), offset):
                if batch in range(len(self)):
                    shapes[batch], self._held[batch] = tuple(size), set(kept)
                    self._outlines[batch] = {slot: outlines[number] for slot, number in own}
            for name, stored in header.tensors.items():
                batch, slot, number = map(int, name.split("."))
                if batch + offset in range(len(self)):
                    self._load_tensor(stored, batch + offset, slot, number)
        if shapes != [batch.shape for batch in self.batches]:
            raise ValueError(f"{folder}: these are the activations of another text")

    def _load_tensor(self, stored: safetensors.Tensor, batch: int, slot: int, number: int) -> None:
        dtype, shape = nested.specs_of(self._outlines[batch][slot])[number]
        tensor = torch.empty(shape, dtype=dtype)
        bytes_of(tensor)[:] = stored.read()
        self.store.put(self._key(batch, slot, number), tensor)

    def _keys(self, batch: int, slot: int) -> list[tuple[object, ...]]:
        count = len(nested.specs_of(self._outlines[batch][slot]))
        return [self._key(batch, slot, number) for number in range(count)]

    def _key(self, batch: int, slot: int, number: int) -> tuple[object, ...]:
        return self._identity, batch, slot, number
