"""Whether a layer's inputs can share one static int8 scale."""

import numpy as np

import lowcast

# A few huge values can hold nearly all of the signal, and hide that the rest is lost.
_BULK = 0.999
# Noise of this share of the energy, 20 dB, leaves fewer than four of the eight bits at work.
_MOST_NOISE = 0.01
# Zeros count as the middle of their bin, which is subnormal.
_LEAST_NORMAL = 2.0**-126


def one_scale_ruins(calibrator: lowcast.Calibrator, *, with_offset: bool | None = None) -> bool:
    """Whether the scale that `calibrator` chooses loses too much of the values that it counted.

    A scale fails if it is so coarse that it rounds the bulk of the values away, or so fine that it
    clips the few that hold the signal. Values that are all 0 give no scale, so they fail too.
    `with_offset` replaces the calibrator's own option, as in `Calibrator.result`.
    """
    values, counts = calibrator.bins()
    by_magnitude = np.argsort(np.abs(values), kind="stable")
    by_magnitude = by_magnitude[np.abs(values[by_magnitude]) >= _LEAST_NORMAL]
    values, counts = values[by_magnitude], counts[by_magnitude]
    if not values.size:
        return True
    # A percentile below the method's own asks for clipping, which is no fault of the layer's.
    percentile = max(calibrator.percentile, lowcast.Calibrator(calibrator.method).percentile)
    scale, offset = calibrator.result(with_offset=with_offset, percentile=percentile)
    rounded = lowcast.quantize(values, "int8", scale, offset).dequantize()
    exact = values.astype(np.float64)
    signal, noise = counts * exact**2, counts * (exact - rounded) ** 2
    bulk = np.searchsorted(counts.cumsum(), _BULK * counts.sum()) + 1
    return any(noise[:end].sum() > _MOST_NOISE * signal[:end].sum() for end in (bulk, None))
