"""Runs a model's own code around its blocks, with recorded results in the place of the blocks."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lowcast.checkpoint._forward import architecture, calls, nested
from lowcast.checkpoint._forward.layer import BlockLayer, Watcher
from lowcast.checkpoint._forward.stream import NEXT, Stream
from lowcast.checkpoint._forward.trial import EMBEDDED, Route
from lowcast.checkpoint._forward.weights import Weights


class _ArrivedError(Exception):
    """Ends the model's pass at the next block."""


class _LastStep(Watcher):
    """Hides what the model does on its way to the step, which the watcher has seen before."""

    def __init__(self, watcher: Watcher, has_begun: Callable[[], bool]) -> None:
        self._watcher = watcher
        self._has_begun = has_begun

    def product(self, layer: BlockLayer, x: Tensor) -> Tensor:
        return self._watcher.product(layer, x) if self._has_begun() else layer.multiply(x)


class Replayer:
    def __init__(self, model: Any, weights: Weights, route: Route) -> None:
        self._model = model
        self._weights = weights
        self._route = route
        self._blocks = {name: model.get_submodule(name) for name in route.blocks}

    def lead_up(self, stream: Stream, batch: int, step: int, watcher: Watcher) -> None:
        """Stores the arguments of block `step`, and drops the results that nothing needs then."""
        needs = self._route.needs
        if step == len(self._route.blocks):
            stream.keep_only(batch, {step - 1} | needs[step] - {EMBEDDED})
            return
        with suppress(_ArrivedError):
            self.run(stream, batch, step, watcher)
        stream.keep_only(batch, {NEXT}.union(*needs[step + 1 :]))

    def run(self, stream: Stream, batch: int, step: int, watcher: Watcher) -> Any:
        """The model's output, if the step is the last. The watcher sees that step alone."""
        order, needs, device = self._route.blocks, self._route.needs[step], self._model.device
        zeros = cache(lambda dtype, shape: torch.zeros(shape, dtype=dtype, device=device))
        passed = 0

        def stand_in(name: str, arguments: calls.Arguments) -> Any:
            nonlocal passed
            if order[passed : passed + 1] != [name]:
                raise ValueError(f"the model calls {name} out of turn for this text")
            if passed == step:
                stream.put(batch, NEXT, arguments)
                raise _ArrivedError
            if passed in needs:
                result = stream.get(batch, passed)
            else:
                outline = stream.outline(batch, passed)
                result = nested.unpack(outline, [zeros(*each) for each in nested.specs_of(outline)])
            passed += 1
            return calls.repeat(result, arguments)

        inputs = architecture.inputs_for(self._model, stream.batches[batch])
        self._weights.skips_embeddings = EMBEDDED not in needs
        try:
            with (
                torch.no_grad(),
                self._weights.watched_by(_LastStep(watcher, lambda: passed == step)),
                calls.intercepted(self._blocks, stand_in),
            ):
                output = self._model(**inputs)
        finally:
            self._weights.skips_embeddings = False
        if passed < len(order):
            raise ValueError(f"the model leaves out {order[passed]} for this text")
        return output
