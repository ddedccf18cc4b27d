"""All 2^32 float32 values, to each format of 8 bits or fewer, on every instruction set."""

import numpy as np
import pytest

import format_oracles as oracle
import lowcast

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("restored_settings")]

CHUNK = 2**19  # Small enough for NumPy's temporary arrays to stay in the cache.

CASTS = [
    (format, rounding, saturate)
    for format in lowcast.formats()
    if lowcast.format_info(format).bits <= 8
    for rounding in lowcast.format_info(format).roundings
    for saturate in ((True, False) if format in oracle.FLOAT8_TYPES else (True,))
]


def outside_codes(x, format, rounding, saturate):
    """None where no outside library defines the rounding."""
    if rounding != lowcast.format_info(format).roundings[0]:
        return None
    return oracle.cast(x, format, saturate=saturate).view(np.uint8)


@pytest.mark.parametrize(("format", "rounding", "saturate"), CASTS)
def test_every_float32(format, rounding, saturate):
    lowcast.set_num_threads(1)
    offsets = np.arange(CHUNK, dtype=np.uint32)

    def codes_on(target, x):
        lowcast.set_target(target)
        return lowcast.cast(x, format, rounding=rounding, saturate=saturate).view(np.uint8)

    for first in range(0, 2**32, CHUNK):
        x = (offsets + np.uint32(first)).view(np.float32)
        reference = codes_on("reference", x)
        others = {target: codes_on(target, x) for target in lowcast.targets()}
        others["the outside library"] = outside_codes(x, format, rounding, saturate)
        for name, codes in others.items():
            assert codes is None or np.array_equal(codes, reference), f"{name}, from {first:#x}"
