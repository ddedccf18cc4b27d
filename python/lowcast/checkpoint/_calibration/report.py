"""What one static int8 scale does to a layer's input, worked out from its calibrator's counts."""

from dataclasses import dataclass

import numpy as np

import lowcast
from lowcast._arrays import Array
from lowcast._files.activation_scales import InputScales
from lowcast._models.static_inputs import one_scale_ruins
from lowcast._ops.sqnr import sqnr_db

# A few huge values can hold nearly all of the signal, and hide that the rest is lost.
BULK = 0.999
# Zeros count as the middle of their bin, which is subnormal.
_LEAST_NORMAL = 2.0**-126


@dataclass(frozen=True)
class InputNoise:
    """What rounding with one scale does to a layer's input."""

    sqnr_db: float
    bulk_sqnr_db: float
    """Of the BULK of the values that is nearest to 0."""
    zeroed: float
    """The share of the values that are not 0 and become it."""

    @property
    def worst_db(self) -> float:
        return min(self.sqnr_db, self.bulk_sqnr_db)


@dataclass(frozen=True)
class CalibratedLayer:
    name: str
    calibrator: lowcast.Calibrator
    scales: InputScales
    symmetric: InputNoise
    with_offset: InputNoise

    @property
    def peak(self) -> float:
        return max(-(self.calibrator.min or 0), self.calibrator.max or 0)


@dataclass(frozen=True)
class CalibrationReport:
    """What `calibrate` ran, and what it found."""

    model: str
    revision: str | None
    """The commit of a hub model."""
    method: str
    dtype: str
    tokens: int
    inputs: int
    has_more_text: bool
    layers: tuple[CalibratedLayer, ...]
    """Those that suffer most come first."""
    unreached: tuple[str, ...]
    """Layers that the text gave no input, and that have no scale."""


def assess(name: str, calibrator: lowcast.Calibrator) -> CalibratedLayer:
    symmetric_scale = calibrator.result(with_offset=False)[0].item()
    scale, offset = (part.item() for part in calibrator.result(with_offset=True))
    per_token = any(one_scale_ruins(calibrator, with_offset=each) for each in (False, True))
    values, counts = calibrator.bins()
    by_magnitude = np.argsort(np.abs(values), kind="stable")
    by_magnitude = by_magnitude[np.abs(values[by_magnitude]) >= _LEAST_NORMAL]
    values, counts = values[by_magnitude], counts[by_magnitude]
    return CalibratedLayer(
        name,
        calibrator,
        InputScales(symmetric_scale, scale, int(offset), per_token),
        _noise(values, counts, symmetric_scale, 0),
        _noise(values, counts, scale, int(offset)),
    )


def limits(scale: float, offset: int) -> tuple[float, float]:
    """The values of the least and the greatest code."""
    return (-128 - offset) * scale, (127 - offset) * scale


def _noise(values: Array, counts: Array, scale: float, offset: int) -> InputNoise:
    """`values` are not 0, and ascend in magnitude."""
    rounded = lowcast.quantize(values, "int8", scale, offset).dequantize()
    exact = values.astype(np.float64)
    signal, noise = counts * exact**2, counts * (exact - rounded) ** 2
    total = max(int(counts.sum()), 1)
    bulk = np.searchsorted(counts.cumsum(), BULK * total) + 1
    return InputNoise(
        sqnr_db(signal.sum(), noise.sum()),
        sqnr_db(signal[:bulk].sum(), noise[:bulk].sum()),
        counts[rounded == 0].sum() / total,
    )
