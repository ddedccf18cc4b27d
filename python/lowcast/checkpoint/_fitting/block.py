"""Fits one block's layers, a stage at a time, so that each sees the errors of all before it."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

import lowcast
from lowcast._files.activation_scales import InputScales
from lowcast.checkpoint._calibration.report import assess
from lowcast.checkpoint._fitting.aims import Aims
from lowcast.checkpoint._fitting.feeders import Feeder, find_feeders
from lowcast.checkpoint._fitting.gathering import Gatherer
from lowcast.checkpoint._fitting.global_scales import WeightScales
from lowcast.checkpoint._fitting.passes import Passes, Rounding
from lowcast.checkpoint._fitting.probe import Probe
from lowcast.checkpoint._fitting.rescaling import rescale_stage
from lowcast.checkpoint._fitting.stages import Stage, find_stages
from lowcast.checkpoint._fitting.sums import Sums
from lowcast.checkpoint._forward.block import Block, BlockLayer, Watcher
from lowcast.checkpoint._forward.rounding import input_rounding
from lowcast.checkpoint._forward.stream import Stream
from lowcast.checkpoint._layers import FittedBlock, FittedLayer, PlannedLayer
from lowcast.checkpoint._methods import calibrated
from lowcast.checkpoint._methods.column_factors import gains_from_factors
from lowcast.checkpoint._methods.nearest import round_rows
from lowcast.checkpoint._methods.repacked import repack_rows
from lowcast.checkpoint._streamed import FLOAT32, Array
from lowcast.checkpoint._worker import Worker

_SAMPLE_TOKENS = 32


def sample_of(windows: Sequence[Array]) -> list[Array]:
    """One short batch, on which a block's structure is found at little cost."""
    return [max(windows, key=len)[None, :_SAMPLE_TOKENS]]


@torch.no_grad()  # type: ignore[untyped-decorator]
def fit_block(
    block: Block,
    layers: Mapping[str, PlannedLayer],
    exact: Stream,
    rounded: Stream,
    sample: Stream,
    worker: Worker,
    *,
    with_offset: bool,
    rescale: bool,
) -> FittedBlock:
    """Moves the streams on: the float model's, the quantized one's, and that of `sample_of`.

    The first two hold this worker's share of the text. Only the leader's result is complete.
    """
    probe = Probe(block, sample)
    stages = find_stages(probe, layers)
    schemes = {stage: layers[stage.first.name].scheme for stage in stages}
    scales = WeightScales(block, layers)
    gainers = [x for x in stages if gains_from_factors(schemes[x]) and scales.are_within(x)]
    feeders = find_feeders(probe, stages, layers, gainers if rescale else ())
    sized = [stage for stage in stages if stage in feeders or schemes[stage].activations == "local"]
    counted = [stage for stage in stages if schemes[stage].activations == "static"]
    _refuse_disagreement(worker, [(x.first.name, x.aims_at_outputs, x in feeders) for x in stages])
    block.advance(sample, Watcher())

    ours = Passes(block, rounded)
    with ExitStack() as stack:
        floats = None
        # Experts must see the float block again, with the quantized one's routing.
        if any(stage.first.is_expert for stage in stages):
            floats = Passes(block, stack.enter_context(closing(exact.copy())))
        aims = Aims(block, stages, counted, sized, exact)
        aims.advance(worker)
        fit = _Fit(layers, scales, aims, Gatherer(aims, floats, ours, worker), with_offset)
        for stage in stages:
            fit.add(stage, feeders.get(stage))
    ours.advance()
    unreached = {
        name: _plainly(block.layers[name], scales.settled(name), 0)
        for name in layers
        if worker.leads and name not in fit.layers
    }
    return FittedBlock(fit.layers | unreached, fit.vectors)


def _refuse_disagreement(worker: Worker, structure: object) -> None:
    if any(other != structure for other in worker.gather(structure)):
        raise ValueError("the workers run the model differently; give them one kind of device")


class _Fit:
    def __init__(
        self,
        planned: Mapping[str, PlannedLayer],
        scales: WeightScales,
        aims: Aims,
        gatherer: Gatherer,
        with_offset: bool,
    ) -> None:
        self.layers: dict[str, FittedLayer] = {}
        self.vectors: dict[str, Array] = {}
        self._planned = planned
        self._scales = scales
        self._aims = aims
        self._gatherer = gatherer
        self._ours = gatherer.ours
        self._worker = gatherer.worker
        self._with_offset = with_offset

    def add(self, stage: Stage, feeder: Feeder | None) -> None:
        scales, factors = self._worker.once(partial(self._scales_and_factors, stage, feeder))
        self._gatherer.begin(stage)
        scheme, overall = self._planned[stage.first.name].scheme, None
        if scheme.activations == "local":
            overall = self._input_global_scale(stage, factors)
        rounding = input_rounding(
            scheme, scales, overall, with_offset=self._with_offset, module=stage.first.name
        )
        if feeder and scheme.activations:
            divisors = torch.from_numpy(factors).to(stage.first.device)
            rounding = partial(_round_divided, rounding, divisors)
        self._ours.roundings |= {layer.name: rounding for layer in stage.layers}
        own: dict[str, FittedLayer] = {}
        for sums in self._gatherer.sums(stage, scheme.block_rows):
            own |= self._solve(sums, factors)
        solved = self._worker.gather(own)
        for name in (layer.name for layer in stage.layers):
            parts = [each[name] for each in solved if name in each]
            self.layers[name] = replace(
                parts[0],
                quantized=calibrated.stacked([part.quantized for part in parts]),
                input_scales=scales,
                is_rescaled=feeder is not None,
                input_global_scale=overall,
            )
            self._ours.codes[name] = self.layers[name].quantized, factors
        self._gatherer.finish(stage)

    def _scales_and_factors(
        self, stage: Stage, feeder: Feeder | None
    ) -> tuple[InputScales | None, Array]:
        calibrator = self._aims.calibrators.get(stage)
        scales = None if calibrator is None else assess(stage.first.name, calibrator).scales
        if not feeder:
            return scales, np.ones(stage.first.shape[1], FLOAT32)
        sizes = self._aims.columns[stage].sizes()
        factors, vectors = rescale_stage(
            self._ours.block, stage, feeder, sizes, self._planned, self.layers
        )
        self.vectors |= vectors
        return scales, factors

    def _input_global_scale(self, stage: Stage, factors: Array) -> float:
        """A layer's experts share one, since the few tokens of each would tell too little."""
        peak = float((self._aims.columns[stage].sizes().peak / factors).max())
        if not np.isfinite(peak):
            raise ValueError(f"the text gives {stage.first.name} inputs that are NaN or Inf")
        return lowcast.nvfp4_global_scale(peak)

    def _solve(self, sums: Sums, factors: Array) -> dict[str, FittedLayer]:
        """By the layers' names. One that is not fitted goes whole to whoever has its first row."""
        plans = {layer: self._scales.settled(layer.name, factors) for layer, _ in sums.parts}
        is_enough = sums.tokens >= calibrated.LEAST_TOKENS
        to_fit = [layer for layer, plan in plans.items() if is_enough and not plan.repacking]
        fitted = {
            layer.name: _plainly(layer, plans[layer], sums.tokens, factors)
            for layer, rows in sums.parts
            if layer not in to_fit and rows.start == 0
        }
        if not to_fit:
            return fitted
        hessian, crosses = sums.take_totals()
        inputs = calibrated.factor_inputs(plans[to_fit[0]], hessian, sums.tokens, factors)
        del hessian  # Of a wide layer, it is the largest array of all.
        for (layer, rows), cross in zip(sums.parts, crosses, strict=True):
            coupling = self._aims.sensitivity.take_coupling(layer)
            if layer in to_fit:
                weight = layer.weight[rows].cpu().numpy()
                codes = calibrated.calibrated(
                    plans[layer], weight, factors, inputs, cross, coupling
                )
                fitted[layer.name] = FittedLayer(codes, sums.tokens)
        return fitted


def _round_divided(rounding: Rounding, factors: Tensor, x: Tensor) -> Tensor:
    return rounding(x / factors).mul_(factors)


def _plainly(
    layer: BlockLayer, planned: PlannedLayer, tokens: int, factors: Array | int = 1
) -> FittedLayer:
    method = repack_rows if planned.repacking else round_rows
    codes = method(planned, 0, layer.weight.cpu().numpy() * factors)
    return FittedLayer(codes, tokens, is_nearest=True)
