"""Whether a layer's inputs can share one static int8 scale."""

import numpy as np

import lowcast

# A few huge values can hold nearly all of the signal, and hide that the rest is lost.
_BULK = 0.999
_MOST_NOISE = 0.01
# Zeros count as the middle of their bin, which is subnormal.
_LEAST_NORMAL = 2.0**-126


def one_scale_ruins(calibrator: lowcast.Calibrator, *, with_offset: bool | None = None) -> bool:
    """Whether the scale that `calibrator` chooses loses too much of the values that it counted.

    `with_offset` replaces the calibrator's own option, as in `Calibrator.result`.
    """
    values, counts = calibrator.bins()
    by_magnitude = np.argsort(np.abs(values), kind="stable")
    by_magnitude = by_magnitude[np.abs(values[by_magnitude]) >= _LEAST_NORMAL]
    values, counts = values[by_magnitude], counts[by_magnitude]
    if not values.size:
        return True  # Zeros tell nothing of the range.
    scale, offset = calibrator.result(with_offset=with_offset)
    rounded = lowcast.quantize(values, "int8", scale, offset).dequantize()
    exact = values.astype(np.float64)
    signal, noise = counts * exact**2, counts * (exact - rounded) ** 2
    bulk = np.searchsorted(counts.cumsum(), _BULK * counts.sum()) + 1
    return any(noise[:end].sum() > _MOST_NOISE * signal[:end].sum() for end in (bulk, None))
