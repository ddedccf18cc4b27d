"""Sends random signals back from a model's outputs, to find how much each layer's errors count.

The model runs whole under autograd. Each weight is read for its product and dropped again, both
ways, and what autograd keeps for the way back lies in a `Store`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowcast.checkpoint._forward import outputs
from lowcast.checkpoint._forward.layer import BlockLayer, Watcher
from lowcast.checkpoint._forward.lazy import LazyWeight
from lowcast.checkpoint._forward.store import Store

_SIGNAL_ROWS = 16


class Gradients(NamedTuple):
    """Of one product, each with a row for a token."""

    layer: BlockLayer
    x: Tensor
    of_input: Tensor
    of_output: Tensor


OnGradients = Callable[[Gradients], None]


def send_back(
    run: outputs.LastStep,
    model: Any,
    has_head: bool,
    store: Store,
    generator: torch.Generator,
    on_gradients: OnGradients,
) -> None:
    """The mean square of a gradient times a small error is twice the divergence that it adds.

    For an encoder, it is twice what the cosine loses.
    """
    tracer = _Tracer(on_gradients, generator, model.device)
    with torch.enable_grad(), _saving_in(store):
        if has_head:
            values, signal = outputs.logits_in(run(tracer))[0], _of_logits
        else:
            values, signal = outputs.hidden_states(run, model, tracer).values, _of_states
        sent = torch.empty_like(values)
        for rows, part in zip(
            *(x.split(_SIGNAL_ROWS) for x in (values.detach(), sent)), strict=True
        ):
            signs = torch.randint(2, rows.shape, generator=generator).to(rows).mul_(2).sub_(1)
            part.copy_(signal(rows, signs))
        values.backward(sent)


def _of_logits(logits: Tensor, signs: Tensor, /) -> Tensor:
    """Its covariance is diag(p) - ppᵀ, the curvature of the divergence."""
    p = logits.softmax(-1)
    signs *= p.sqrt()
    return signs - p * signs.sum(-1, keepdim=True)


def _of_states(states: Tensor, signs: Tensor, /) -> Tensor:
    return signs / states.norm(dim=-1, keepdim=True).clamp_(min=1e-12)


class _Tracer(Watcher):
    def __init__(
        self, on_gradients: OnGradients, generator: torch.Generator, device: torch.device
    ) -> None:
        self._on_gradients = on_gradients
        self._generator = generator
        # Through it, autograd also follows the first products, whose inputs need no gradient.
        self._anchor = torch.zeros((), device=device, requires_grad=True)

    def product(self, layer: BlockLayer, x: Tensor) -> Tensor:
        if layer.is_head:
            # The logits of all tokens could take gigabytes.
            rows = x.reshape(-1, x.shape[-1])
            order = torch.randperm(len(rows), generator=self._generator)
            x = rows[order[: max(outputs.PIECE_ELEMENTS // layer.shape[0], 1)]][None]
        unkept = replace(layer, keep=lambda _, read: read())
        return _Product.apply(x, self._anchor, unkept, self._on_gradients)


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, layer: BlockLayer, notify: OnGradients) -> Tensor:
        ctx.layer, ctx.notify = layer, notify
        ctx.save_for_backward(x)
        return layer.multiply(x).detach()  # No view, since the model may change it in place.

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor, None, None, None]:
        (x,), of_input = ctx.saved_tensors, ctx.layer.multiply_back(of_output)
        rows = (each.reshape(-1, each.shape[-1]) for each in (x, of_input, of_output))
        ctx.notify(Gradients(ctx.layer, *rows))
        return of_input, None, None, None


@contextmanager
def _saving_in(store: Store) -> Iterator[None]:
    keys: list[object] = []

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if isinstance(tensor, LazyWeight):
            return tensor.real
        # Some kernels expect the axes in the order in which they left them in memory.
        axes = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
        keys.append(object())
        store.put(keys[-1], tensor.permute(axes))
        return partial(unpack, keys[-1], axes, tensor.device)

    def unpack(key: object, axes: list[int], device: torch.device) -> Tensor:
        return store.get(key).to(device).permute([axes.index(axis) for axis in range(len(axes))])

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda read: read()):
            yield
    finally:
        for key in keys:
            store.discard(key)
