"""SmoothQuant: moves the range of a layer's outlying input channels into its weight."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lowcast._torch_base.linear import weight_of
from lowcast._torch_base.observe import observe_inputs

from ._linear_layers import LinearLayers
from ._operators import dynamic_quant

DEFAULT_STRENGTH = 0.5
_LEAST_SHARE_OF_PEAK = 2.0**-16
_TRIAL_ROWS = 32
# An error that is measured on so few rows is uncertain by about this factor.
_TRIAL_MARGIN = 1.1
# Its multiples spread evenly over [0, 1), and in step with no length of a sequence.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class _Inputs:
    """The peak of each input channel, over a layer's even rows and over its odd rows.

    A sample of the odd rows is kept, to try smoothing on rows that it was not made from.
    """

    def __init__(self, rows: Tensor) -> None:
        self.peaks = rows.new_zeros((2, rows.shape[1]), dtype=torch.float32)
        self.sample = rows.new_empty((0, rows.shape[1]))
        self._lots = torch.empty(0, dtype=torch.float64, device="cpu")
        self._count = 0

    def update(self, rows: Tensor) -> None:
        even, odd = rows[self._count % 2 :: 2], rows[1 - self._count % 2 :: 2]
        for peak, half in zip(self.peaks, (even, odd), strict=True):
            if len(half):
                peak.copy_(peak.maximum(half.abs().amax(0)))
        if not self.peaks.isfinite().all():
            raise ValueError("the input is not finite")
        numbers = torch.arange(len(odd), dtype=torch.float64, device="cpu") + self._count // 2 + 1
        lots, order = torch.cat([self._lots, numbers * _GOLDEN_RATIO % 1]).sort()
        self._lots = lots[:_TRIAL_ROWS]
        self.sample = torch.cat([self.sample, odd])[order[:_TRIAL_ROWS]]
        self._count += len(rows)


def smooth_scales(
    model: nn.Module,
    selection: LinearLayers,
    batches: Iterable[Any],
    strength: float,
    *,
    unless_worse: bool,
) -> dict[str, Tensor]:
    """By layer, what its input's channels are multiplied by, and its weight's divided by."""
    group_of = {name: number for number, group in enumerate(selection.groups) for name in group}
    seen: dict[int, _Inputs] = {}

    def observe(name: str, rows: Tensor) -> None:
        if group_of[name] not in seen:
            seen[group_of[name]] = _Inputs(rows)
        seen[group_of[name]].update(rows)

    observe_inputs(model, selection.layers, batches, observe)
    scales: dict[str, Tensor] = {}
    for number, inputs in seen.items():
        group = selection.groups[number]
        weight = weight_of(next(iter(group.values()))).float()
        if not unless_worse or _passes_trial(weight, inputs, strength):
            scales |= dict.fromkeys(group, _factors(weight, inputs.peaks.amax(0), strength))
    return scales


def _factors(weight: Tensor, peaks: Tensor, strength: float) -> Tensor:
    # A channel that calibration found quiet may speak later, so it counts as an ordinary one.
    ordinary = peaks.where(peaks > 0, torch.nan).nanmedian()
    inputs, weights = _relative(peaks.maximum(ordinary)), _relative(weight.abs().amax(0))
    return weights ** (1 - strength) / inputs**strength


def _relative(peaks: Tensor) -> Tensor:
    """Only their ratios matter. With the greatest at 1, no size of the inputs can overflow."""
    return (peaks / peaks.max()).nan_to_num(1).clamp(min=_LEAST_SHARE_OF_PEAK)


def _passes_trial(weight: Tensor, inputs: _Inputs, strength: float) -> bool:
    rows = inputs.sample.float()
    # Each row counts alike, and none overflows.
    rows = (rows / rows.abs().amax(1, keepdim=True)).nan_to_num(0)
    exact = rows @ weight.T

    def error(factors: Tensor | int) -> Tensor:
        return (_rounded(rows * factors) @ _rounded(weight / factors).T - exact).square().sum()

    return bool(error(_factors(weight, inputs.peaks[0], strength)) < _TRIAL_MARGIN * error(1))


def _rounded(matrix: Tensor) -> Tensor:
    codes, scale = dynamic_quant(matrix)
    return codes * scale[:, None]
