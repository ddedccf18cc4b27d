"""How much nearer to the source the model's outputs come if a layer gets more bits.

docs/internals/fitting.md has the method.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

import lowcast
from lowcast.checkpoint._forward.gradients import Gradients
from lowcast.checkpoint._forward.layer import BlockLayer
from lowcast.checkpoint._forward.rounding import dequantized, input_rounding
from lowcast.checkpoint._forward.store import Store
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._methods.nearest import round_rows

# The share of an error on the inputs' mean that a fit cancels.
_CANCELLED = 0.9


class Gains:
    """Takes the gradients of each product. A layer that no text reaches gains nothing.

    Args:
        choices: For each layer, its plan with fewer bits and that with more.
    """

    def __init__(
        self, choices: Mapping[str, Sequence[PlannedLayer]], store: Store, *, with_offset: bool
    ) -> None:
        self.totals = dict.fromkeys(choices, 0.0)
        self._choices = choices
        self._store = store
        self._with_offset = with_offset
        self._known: set[object] = set()

    def add(self, seen: Gradients) -> None:
        if (name := seen.layer.name) in self._choices:
            narrow, wide = (
                self._of_weights(seen, each) + self._of_inputs(seen, each)
                for each in self._choices[name]
            )
            if not math.isfinite(narrow - wide):
                raise ValueError(f"the text gives {name} inputs or gradients that are NaN or Inf")
            self.totals[name] += narrow - wide

    def _of_weights(self, seen: Gradients, planned: PlannedLayer) -> float:
        of_rows, of_columns = self._noise(seen.layer, planned)
        of_tokens = seen.of_output.square() @ of_rows
        if (total := of_tokens.sum()) == 0:
            return 0
        shares = of_tokens / total
        # The mean of a few tokens is mostly chance.
        cancelled = _CANCELLED * (1 - shares.square().sum()) * (shares @ seen.x).square()
        return float(total * ((shares @ seen.x.square() - cancelled) @ of_columns))

    def _of_inputs(self, seen: Gradients, planned: PlannedLayer) -> float:
        if planned.scheme.activations is None:
            return 0
        overall = lowcast.nvfp4_global_scale(float(seen.x.abs().max()))
        rounding = input_rounding(
            planned.scheme, None, overall, with_offset=self._with_offset, module=planned.module
        )
        return float(rounding(seen.x).sub_(seen.x).mul_(seen.of_input).square_().sum())

    def _noise(self, layer: BlockLayer, planned: PlannedLayer) -> tuple[Tensor, Tensor]:
        """Plain rounding's squared errors: the sum in each row, and each column's share."""
        if (key := (layer.name, planned.scheme)) not in self._known:
            weight = layer.weight.cpu()
            squares = dequantized(round_rows(planned, 0, weight.numpy())).sub_(weight).square_()
            of_rows, of_columns = squares.sum(1), squares.sum(0)
            self._store.put(key, torch.cat([of_rows, of_columns / (of_columns.sum() or 1)]))
            self._known.add(key)
        of_rows, of_columns = self._store.get(key).to(layer.device).split(layer.shape)
        return of_rows, of_columns
