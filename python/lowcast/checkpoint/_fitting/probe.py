"""Watches a block run on made-up products, which shows how its parts are joined.

No product depends on its input, so a change goes no further than the next layers' inputs.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowcast.checkpoint._fitting.notes import first_state
from lowcast.checkpoint._forward import nested
from lowcast.checkpoint._forward.block import Block, BlockLayer, Watcher
from lowcast.checkpoint._forward.stream import Stream

# Far more than float32 loses in a block, and far less than any change that a probe makes.
_TOLERANCE = 1e-3


def is_near(rows: Tensor, expected: Tensor) -> bool:
    """For the typical token, since the few huge ones round a change away."""
    if rows.numel() != expected.numel():
        return False
    expected = expected.reshape(rows.shape)
    return bool(((rows - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < _TOLERANCE)


class Call(NamedTuple):
    """A layer's first. `attention` is the outermost module of that kind which was running."""

    layer: BlockLayer
    x: Tensor
    output: Tensor
    attention: nn.Module | None


class Probe(Watcher):
    """One pass over the stream's first batch, in which each layer gives fixed random outputs.

    Args:
        changes: By a layer's name, what is done to those.

    Attributes:
        calls: By the layers' names, in their order.
        states: What each module was first given, if it is shaped as the hidden state, in that
            order. The block itself comes last, with its output.
        results: What those modules returned, if that was one such state and they were given
            nothing that they could change.
        passed_on: All the tensors that later blocks could get from this one.
    """

    def __init__(
        self,
        block: Block,
        sample: Stream,
        changes: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
    ) -> None:
        self.block = block
        self.sample = sample
        self.hidden = sample.hidden(0)
        self.calls: dict[str, Call] = {}
        self.counts: Counter[str] = Counter()
        self.states: dict[nn.Module, Tensor] = {}
        self.results: dict[nn.Module, Any] = {}
        self._changes = changes or {}
        self._attentions: list[nn.Module] = []
        with _hooked(block.module, self._enter, self._leave):
            result = block.result(sample, 0, self)
        self.passed_on = list(nested.tensors_in(result))
        self.states[block.module] = first_state(result)

    def product(self, layer: BlockLayer, x: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(layer.name.encode()))
        output = torch.randn(*x.shape[:-1], layer.shape[0], generator=generator).to(x)
        if change := self._changes.get(layer.name):
            output = change(output)
        self.counts[layer.name] += 1
        # The input is held, so that no other can come to have its address.
        call = Call(layer, x, output, next(iter(self._attentions), None))
        self.calls.setdefault(layer.name, call)
        return output.clone()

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
        first, *others = result if type(result) is tuple and result else (result,)
        is_alone = isinstance(first, Tensor) and all(other is None for other in others)
        if is_pure and is_alone and module in self.states and self._is_state(first):
            # Some models add the residual to it in place.
            self.results[module] = nested.copy_of(result)

    def _is_state(self, tensor: Tensor) -> bool:
        hidden = self.hidden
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
