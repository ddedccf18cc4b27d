"""Fits one block's layers, a stage at a time, so that each sees the errors of all before it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing

import torch

from lowcast._files.activation_scales import InputScales
from lowcast.checkpoint._calibration.report import assess
from lowcast.checkpoint._fitting.aims import Aims
from lowcast.checkpoint._fitting.notes import Notes
from lowcast.checkpoint._fitting.passes import Passes
from lowcast.checkpoint._fitting.stages import LayerSet, Stage, find_stages
from lowcast.checkpoint._fitting.sums import Sums, capped
from lowcast.checkpoint._forward.block import Block, BlockLayer
from lowcast.checkpoint._forward.rounding import input_rounding
from lowcast.checkpoint._forward.store import Store
from lowcast.checkpoint._forward.stream import Stream
from lowcast.checkpoint._layers import FittedLayer, PlannedLayer
from lowcast.checkpoint._methods import calibrated
from lowcast.checkpoint._methods.nearest import nearest

# The sums of as many experts as fit in this are gathered in one pass.
SUMS_BUDGET = 256 << 20


@torch.no_grad()
def fit_block(
    block: Block,
    layers: Mapping[str, PlannedLayer],
    exact: Stream,
    rounded: Stream,
    *,
    with_offset: bool,
) -> dict[str, FittedLayer]:
    """Moves both streams on: that of the float model, and that of the quantized one."""
    stages, store = find_stages(block, layers, exact), exact.store
    counted = [each for each in stages if layers[each.first.name].scheme.activations == "static"]
    with ExitStack() as stack:
        # Experts must see the float block again, with the quantized one's routing.
        has_experts = any(stage.first.is_expert for stage in stages)
        floats = stack.enter_context(closing(exact.copy())) if has_experts else exact
        aims = Aims(block, stages, counted, store)
        aims.advance(exact)
        fit = _Fit(layers, aims, Passes(block, floats, store), Passes(block, rounded, store), store)
        for stage in stages:
            fit.add(stage, with_offset)
    unreached = {
        name: _plainly(block.layers[name], planned, 0, None)
        for name, planned in layers.items()
        if name not in fit.layers
    }
    fit.ours.advance()
    return fit.layers | unreached


class _Fit:
    def __init__(
        self,
        planned: Mapping[str, PlannedLayer],
        aims: Aims,
        floats: Passes,
        ours: Passes,
        store: Store,
    ) -> None:
        self.layers: dict[str, FittedLayer] = {}
        self.ours = ours
        self._planned = planned
        self._aims = aims
        self._floats = floats
        self._inputs = Notes(store)

    def add(self, stage: Stage, with_offset: bool) -> None:
        calibrator = self._aims.calibrators.get(stage)
        scales = calibrator and assess(stage.first.name, calibrator).scales
        for layer in stage.layers:
            scheme = self._planned[layer.name].scheme
            self.ours.roundings[layer.name] = input_rounding(
                scheme, scales, with_offset=with_offset
            )
        for sets in _groups(stage):
            gather = self._gather_experts if stage.first.is_expert else self._gather
            totals = gather(stage, sets)
            while totals:
                self._solve(totals.pop(), scales)
        if stage.branch:
            self.ours.finish_branch(stage, stage.branch, self._inputs)

    def _gather(self, stage: Stage, sets: Sequence[LayerSet]) -> list[Sums]:
        sums = Sums(sets[0], aims_at_outputs=stage.aims_at_outputs)
        for batch in range(len(self.ours.stream)):
            seen = self.ours.watch(batch, stage, sets)
            aim, weights = (
                each.take(stage, batch) for each in (self._aims.rows, self._aims.weights)
            )
            if (z := seen.rows(sets[0])) is None or aim is None:
                continue
            z = self.ours.roundings[stage.first.name](z)
            if stage.branch:
                self._inputs.add(stage, batch, z)
            aim = aim.to(z) if seen.residual is None else aim.to(z).sub_(seen.residual)
            sums.add(z, aim, capped(z) if weights is None else weights.to(z))
        return [sums]

    def _gather_experts(self, stage: Stage, sets: Sequence[LayerSet]) -> list[Sums]:
        totals = [Sums(layers, aims_at_outputs=False) for layers in sets]
        for batch in range(len(self.ours.stream)):
            seen = self.ours.watch(batch, stage, sets)
            wanted = self._floats.watch(batch, stage, sets, seen.routes)
            for layers, sums in zip(sets, totals, strict=True):
                if (z := seen.rows(layers)) is not None:
                    # Without a router's output to repeat, the two may have had other tokens.
                    x = wanted.rows(layers) if seen.routes else None
                    x = z if x is None or x.shape != z.shape else x
                    sums.add(self.ours.roundings[layers[0].name](z), x, capped(z))
        return totals

    def _solve(self, sums: Sums, scales: InputScales | None) -> None:
        layers, tokens = sums.layers, sums.tokens
        if tokens < calibrated.LEAST_TOKENS:
            for layer in layers:
                self._keep(layer, _plainly(layer, self._planned[layer.name], tokens, scales))
            return
        hessian, crosses = sums.totals()
        inputs = calibrated.factor_inputs(self._planned[layers[0].name], hessian, tokens)
        del sums, hessian  # Of a wide layer, it is the largest array of all.
        for layer, cross in zip(layers, crosses, strict=True):
            coupling = self._aims.sensitivity.couplings.pop(layer.name, None)
            codes = calibrated.calibrated(
                self._planned[layer.name],
                layer.weight.cpu().numpy(),
                inputs,
                cross,
                coupling and coupling.total().cpu().numpy(),
            )
            self._keep(layer, FittedLayer(codes, tokens, input_scales=scales))

    def _keep(self, layer: BlockLayer, fitted: FittedLayer) -> None:
        self.layers[layer.name] = fitted
        self.ours.codes[layer.name] = fitted.quantized


def _groups(stage: Stage) -> Iterator[Sequence[LayerSet]]:
    columns = stage.first.shape[1]
    step = max(SUMS_BUDGET // (2 * 4 * columns**2), 1)
    return (stage.sets[start : start + step] for start in range(0, len(stage.sets), step))


def _plainly(
    layer: BlockLayer, planned: PlannedLayer, tokens: int, scales: InputScales | None
) -> FittedLayer:
    codes = nearest(layer.weight.cpu().numpy(), planned.scheme, planned.dtype)
    return FittedLayer(codes, tokens, is_nearest=True, input_scales=scales)
