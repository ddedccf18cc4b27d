"""How much an error in each output of a layer would change the attention that it feeds.

Most tokens' keys and values are hardly looked at, and a few by every query. Random signs are sent
back from the attention's result, and what arrives at a layer has the covariance of that change.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from lowcast.checkpoint._fitting.division import MOST_COUPLED_ROWS, coupled_layers
from lowcast.checkpoint._fitting.merging import add_up
from lowcast.checkpoint._fitting.notes import as_rows
from lowcast.checkpoint._fitting.stages import Stage
from lowcast.checkpoint._fitting.sums import Gram, row_norms
from lowcast.checkpoint._forward.block import BlockLayer
from lowcast.checkpoint._streamed import Array
from lowcast.checkpoint._worker import Worker


class Sensitivity:
    """Follows the layers of a pass with autograd, from their outputs to their outlet."""

    def __init__(self, stages: Iterable[Stage]) -> None:
        self._stages = [stage for stage in stages if stage.outlet]
        self._traced = {layer.name for stage in self._stages for layer in stage.layers}
        self.outlets = {stage.outlet for stage in self._stages}
        self._outputs: dict[str, Tensor] = {}
        self._sent: dict[str, Tensor] = {}
        self._sizes: dict[str, Tensor] = {}
        self._couplings: dict[str, Gram] = {}

    def trace(self, layer: BlockLayer, output: Tensor) -> Tensor:
        """Turns autograd on, until `weigh`, if the layer feeds an attention."""
        if layer.name not in self._traced:
            return output
        torch.set_grad_enabled(True)
        self._outputs[layer.name] = output.requires_grad_()
        return output.clone()  # The model may change it in place.

    def weigh(self, outlet: BlockLayer, x: Tensor, hidden: Tensor) -> dict[Stage, Tensor]:
        """For each stage that led to the outlet's input `x`, a column of weights for its tokens."""
        torch.set_grad_enabled(False)
        outputs, self._outputs = self._outputs, {}
        if not (outputs and x.requires_grad):
            return {}
        sent, hidden = self._signs_through(outlet, x.numel() // x.shape[-1]), as_rows(hidden)
        if len(hidden) == len(sent):
            sent = sent / row_norms(hidden)  # The next norm divides by about this.
        try:
            found = torch.autograd.grad(
                x, list(outputs.values()), sent.view_as(x), allow_unused=True
            )
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # The model's code works in place, so its tokens count alike.
            return {}
        gradients = {
            name: each.reshape(-1, each.shape[-1])
            for name, each in zip(outputs, found, strict=True)
            if each is not None and each.sum().isfinite()
        }
        return {
            stage: _as_weights(sum(self._energy(x, gradients[x.name]) for x in stage.layers))
            for stage in self._stages
            if all(layer.name in gradients for layer in stage.layers)
        }

    def merge(self, worker: Worker) -> None:
        """Each layer's coupling goes whole to the worker that solves it."""
        found = set[str]().union(*worker.gather(set(self._couplings)))
        for stage in self._stages:
            for layer, rank in coupled_layers(stage, worker.count).items():
                if layer.name in found:
                    add_up(worker, self._coupling(layer).bands(), [rank])
                    if rank != worker.rank:
                        del self._couplings[layer.name]

    def take_coupling(self, layer: BlockLayer) -> Array | None:
        """The sum over tokens of the outer product of the layer's gradient."""
        coupling = self._couplings.pop(layer.name, None)
        return None if coupling is None else coupling.total().cpu().numpy()

    def _coupling(self, layer: BlockLayer) -> Gram:
        if layer.name not in self._couplings:
            self._couplings[layer.name] = Gram(layer.shape[0], layer.device)
        return self._couplings[layer.name]

    def _signs_through(self, outlet: BlockLayer, tokens: int) -> Tensor:
        """Every batch gets the same, which saves a product."""
        if len(self._sent.get(outlet.name, ())) < tokens:
            shape, generator = (tokens, outlet.shape[0]), torch.Generator().manual_seed(0)
            signs = torch.randint(2, shape, generator=generator).to(outlet.weight) - 0.5
            self._sent[outlet.name] = signs @ outlet.weight
        return self._sent[outlet.name][:tokens]

    def _energy(self, layer: BlockLayer, gradient: Tensor) -> Tensor:
        """What each token would lose by errors in proportion to the layer's weights."""
        norms = row_norms(gradient)
        if layer.shape[0] <= MOST_COUPLED_ROWS:
            # A few tokens would decide everything, and they are not those of other text.
            self._coupling(layer).add(gradient * norms.rsqrt())
        if layer.name not in self._sizes:
            self._sizes[layer.name] = layer.weight.square().mean()
        return norms.square() * self._sizes[layer.name]


def _as_weights(energies: Tensor) -> Tensor:
    """Their squares have the mean 1, like those of a batch that is not traced."""
    squares = energies.sqrt().clamp_(min=1e-20)
    return (squares / squares.mean()).sqrt_()
