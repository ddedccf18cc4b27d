"""One block of a model, while its weights may be in memory."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lowcast.checkpoint._forward import calls, nested
from lowcast.checkpoint._forward.layer import BlockLayer, Watcher
from lowcast.checkpoint._forward.lazy import LazyWeight
from lowcast.checkpoint._forward.replay import Replayer
from lowcast.checkpoint._forward.stream import NEXT, Stream
from lowcast.checkpoint._forward.weights import Weights
from lowcast.checkpoint._streamed import StreamedTensor

__all__ = ["Block", "BlockLayer", "Watcher"]


class Block:
    """It runs on the streams that stand before it.

    Attributes:
        index: Its place among the model's blocks.
        module: The block as transformers has it, for hooks.
        layers: By their names in the checkpoint. Text need not reach all of them.
    """

    def __init__(
        self,
        index: int,
        module: nn.Module,
        layers: dict[str, BlockLayer],
        weights: Weights,
        replayer: Replayer,
    ) -> None:
        self.index = index
        self.module = module
        self.layers = layers
        self._weights = weights
        self._replayer = replayer

    def run(self, stream: Stream, batch: int, watcher: Watcher) -> Tensor:
        """The block's main hidden state. Whatever happens, the stream stays as it was."""
        arguments = self._arguments(stream, batch)
        with self._weights.watched_by(watcher):
            return nested.main_state(nested.tensors_in(calls.call(self.module, arguments)))

    def result(self, stream: Stream, batch: int, watcher: Watcher) -> calls.Result:
        """As `run`, but with all that the block returned and all that it changed."""
        with self._weights.watched_by(watcher):
            return calls.result_of(self.module, self._arguments(stream, batch))

    def stored(self, parameter: Tensor) -> StreamedTensor | None:
        """The checkpoint's tensor, if the parameter is loaded from one as it is."""
        is_own = isinstance(parameter, LazyWeight)
        return self._weights.inventory.unconverted(parameter.key) if is_own else None

    def advance(
        self, stream: Stream, watcher: Watcher, on_batch: Callable[[], object] = lambda: None
    ) -> None:
        """Moves every batch on to the next block. The watcher also sees the layers on the way."""
        for batch in range(len(stream)):
            with torch.no_grad():
                stream.put(batch, self.index, self.result(stream, batch, watcher))
            self._replayer.lead_up(stream, batch, self.index + 1, watcher)
            on_batch()
        stream.position += 1

    def release(self) -> None:
        """Frees the weights that were read. They are read again at the next need."""
        self._weights.free()

    def _arguments(self, stream: Stream, batch: int) -> calls.Arguments:
        if stream.position != self.index:
            raise ValueError(f"the stream is before block {stream.position}, not {self.index}")
        arguments: calls.Arguments = stream.get(batch, NEXT)
        return arguments
