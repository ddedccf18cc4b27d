"""A model's last step, from its last block to its logits or its hidden states."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowcast._arrays import Array
from lowcast.checkpoint._forward import nested
from lowcast.checkpoint._forward.layer import BlockLayer, Watcher

NO_TARGET = -1
# The logits of one piece. The head is read again for each, so fewer would be slower.
PIECE_ELEMENTS = 1 << 24

LastStep = Callable[[Watcher], Any]


class Outputs(NamedTuple):
    """Some tokens of a batch, in the order of its windows.

    Attributes:
        values: `[t, vocabulary]` logits, or an encoder's `[t, hidden]` states.
        targets: The `[t]` tokens that the logits are to predict, or `NO_TARGET`.
    """

    values: Tensor
    targets: Tensor


class _HeadOnSomeTokens(Watcher):
    """The model goes on with a few tokens' logits, and caps or scales them as it would all."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self.inputs: Tensor | None = None
        self.tokens = slice(0)

    def product(self, layer: BlockLayer, x: Tensor) -> Tensor:
        if not layer.is_head:
            is_first_piece = self.tokens.start == 0
            return self._watcher.product(layer, x) if is_first_piece else layer.multiply(x)
        if self.inputs is None:
            self.inputs = x.reshape(1, -1, x.shape[-1])
        return self._watcher.product(layer, self.inputs[:, self.tokens])


def logits(run: LastStep, head: BlockLayer, targets: Tensor, watcher: Watcher) -> Iterator[Outputs]:
    cutter, step = _HeadOnSomeTokens(watcher), max(PIECE_ELEMENTS // head.shape[0], 1)
    for start in range(0, len(targets), step):
        cutter.tokens = slice(start, start + step)
        yield Outputs(logits_in(run(cutter))[0], targets[cutter.tokens])


def logits_in(output: Any) -> Any:
    return getattr(output, "logits", getattr(output, "prediction_logits", None))


def hidden_states(run: LastStep, model: Any, watcher: Watcher) -> Outputs:
    """Those of the base model, before any pooler or classifier."""
    found = []
    hook = model.base_model.register_forward_hook(lambda *call: found.append(call[-1]))
    try:
        found.append(run(watcher))
    finally:
        hook.remove()
    states = nested.main_state(nested.tensors_in(found))
    rows = states.reshape(-1, states.shape[-1])
    return Outputs(rows, torch.full((len(rows),), NO_TARGET, device=rows.device))


def targets_of(model: Any, batch: Array) -> Tensor:
    """A model that fills gaps has none, since it is shown every token."""
    tokens = torch.tensor(batch, dtype=torch.long, device=model.device)
    if model.config.is_encoder_decoder:
        return tokens.flatten()
    targets = torch.full_like(tokens, NO_TARGET)
    if model.can_generate():
        targets[:, :-1] = tokens[:, 1:]
    return targets.flatten()
