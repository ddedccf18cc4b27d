"""The signal-to-quantization-noise ratio."""

import math


def sqnr_db(signal: float, noise: float) -> float:
    """The ratio of two sums of squares in decibels; infinite if nothing was lost."""
    if noise == 0:
        return math.inf
    ratio = signal / noise
    return 10 * math.log10(ratio) if ratio > 0 else -math.inf
