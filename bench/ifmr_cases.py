"""IFMR beside a torch loop over the same 61 candidates."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import lowcast
from data import FLOAT_TYPES, Array, activations, as_tensor, label
from limit import Limits
from timing import Result, medians


def torch_losses(t: Any, scales: list[float]) -> list[float]:
    return [
        float((t / s).round_().clamp_(-128, 127).mul_(s).sub_(t).square_().sum()) for s in scales
    ]


def ifmr(_: Limits) -> Iterator[Result]:
    for dtype in FLOAT_TYPES:
        x = activations((4096, 4096), dtype)
        ours = functools.partial(lowcast.ifmr, x, with_offset=False)
        # The loop is handed its candidates and float32 data, in which alone its sums are right.
        scales = _candidate_scales(x)
        theirs = functools.partial(torch_losses, as_tensor(x.astype(np.float32)), scales)

        losses = theirs()
        chosen = scales.index(ours()[0].item())
        np.testing.assert_allclose(losses[chosen], min(losses), rtol=1e-5)
        our_seconds, their_seconds = medians(ours, theirs, turns=3)
        yield Result(f"IFMR, {label(x)}", "torch loop", our_seconds, their_seconds)


def _candidate_scales(x: Array) -> list[float]:
    ordered = np.sort(x.astype(np.float32), axis=None)
    k = x.size - int(0.999999 * x.size)
    hi = max(-ordered[k - 1], ordered[-k])
    factors = np.float32(0.7) + np.arange(61, dtype=np.float32) * np.float32(0.01)
    return [float(scale) for scale in factors * hi / np.float32(127)]
