"""Watches a block run on made-up products, which shows how its parts are joined at little cost."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowcast.checkpoint._forward import nested
from lowcast.checkpoint._forward.block import Block, BlockLayer, Watcher
from lowcast.checkpoint._forward.stream import Stream


class Call(NamedTuple):
    """A layer's first. `attention` is the outermost module of that kind which was running."""

    layer: BlockLayer
    x: Tensor
    output: Tensor
    attention: nn.Module | None


class Probe(Watcher):
    """One pass over a batch, in which each layer gives a fixed row of the hidden state's size.

    Args:
        changed: This layer's outputs get `change` added.

    Attributes:
        calls: By the layers' names, in their order.
        states: What each module was first given, if it is shaped as the hidden state, in that
            order. The block itself comes last, with its output.
        results: What those modules returned, if they were given nothing that they could change.
    """

    def __init__(self, block: Block, stream: Stream, batch: int, changed: str = "") -> None:
        self.calls: dict[str, Call] = {}
        self.counts: Counter[str] = Counter()
        self.states: dict[nn.Module, Tensor] = {}
        self.results: dict[nn.Module, Any] = {}
        self._hidden = block.hidden(stream, batch)
        self._size = self._hidden.abs().median().clamp(min=1e-3)
        self.change = self._row(self._hidden.shape[-1], phase=0)
        self._changed = changed
        self._attentions: list[nn.Module] = []
        with _hooked(block.module, self._enter, self._leave):
            output = block.run(stream, batch, self)
        self.states[block.module] = output

    def product(self, layer: BlockLayer, x: Tensor) -> Tensor:
        row = self._row(layer.shape[0], phase=sum(layer.name.encode()))
        row = row + self.change if layer.name == self._changed else row
        output = row.expand(*x.shape[:-1], -1)
        self.counts[layer.name] += 1
        # The input is held, so that no other can come to have its address.
        call = Call(layer, x, output, next(iter(self._attentions), None))
        self.calls.setdefault(layer.name, call)
        return output.clone()

    def _row(self, size: int, phase: int) -> Tensor:
        steps = torch.arange(size, device=self._size.device)
        return self._size * (steps * (phase + 1) + phase).sin()

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if type(module).__name__.endswith("Attention"):
            self._attentions.append(module)
        state = next(nested.tensors_in((args, kwargs)), None)
        if state is not None and state.is_floating_point() and self._is_state(state):
            self.states.setdefault(module, state.clone())

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if module in self._attentions:
            self._attentions.remove(module)
        given = (*args, *kwargs.values())
        is_pure = all(x is None or isinstance(x, Tensor | tuple | int | float) for x in given)
        first, *others = result if type(result) is tuple else (result,)
        is_alone = isinstance(first, Tensor) and all(other is None for other in others)
        if is_pure and is_alone and module in self.states and self._is_state(first):
            # Some models add the residual to it in place.
            self.results[module] = nested.copy_of(result)

    def _is_state(self, tensor: Tensor) -> bool:
        hidden = self._hidden
        return bool(tensor.numel() == hidden.numel() and tensor.shape[-1:] == hidden.shape[-1:])


@contextmanager
def _hooked(
    block: nn.Module, enter: Callable[..., None], leave: Callable[..., None]
) -> Iterator[None]:
    with ExitStack() as hooks:
        for module in block.modules():
            if module is not block:
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, with_kwargs=True))
        yield
