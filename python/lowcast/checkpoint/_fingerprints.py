"""Tells one model's weights from another's by a small sample of each tensor.

Rounding to another float type keeps every sign, and nearly keeps the mean magnitude. Training
changes some signs, and rescaling changes the magnitude.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from lowcast._files.activation_scales import Fingerprint
from lowcast._files.safetensors import Tensor
from lowcast._models import roles
from lowcast.checkpoint._streamed import FLOAT_DTYPES, Array

_SAMPLE = 4096
# Rounding to bfloat16 moves a value by up to 2^-8 of itself, and to float16 a tiny one by 2^-25.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 0.01, 2.0**-24
_FLOAT16_MAX = 65504


def fingerprint(shape: Sequence[int], read: Callable[[int, int], Array]) -> Fingerprint:
    """`read(start, stop)` gives those elements of the tensor, in C order."""
    size = math.prod(shape)
    start = max(size - _SAMPLE, 0) // 2
    with np.errstate(invalid="ignore"):
        values = read(start, min(start + _SAMPLE, size)).astype(np.float64)
    values = np.nan_to_num(values).clip(-_FLOAT16_MAX, _FLOAT16_MAX)
    signs = zlib.crc32(f"{size}:".encode() + np.packbits(np.signbit(values)).tobytes())
    return Fingerprint(f"{signs:08x}", float(f"{np.abs(values).sum() / max(values.size, 1):.4g}"))


def of_tensors(tensors: Iterable[Tensor]) -> dict[str, Fingerprint]:
    """Those of the float tensors, but for the routed experts', which may be 100,000."""
    return {
        tensor.name: fingerprint(tensor.shape, tensor.read_elements)
        for tensor in tensors
        if tensor.dtype in FLOAT_DTYPES
        and not roles.ROUTED_EXPERT.match(tensor.name.rpartition(".")[0])
    }


def first_difference(expected: Mapping[str, Fingerprint], tensors: Iterable[Tensor]) -> str | None:
    """The name of a tensor that shows `tensors` to be another model's.

    A tensor that is absent or quantized shows nothing: a head may be tied, and the FP8 copy of a
    model is the same model.
    """
    if not expected:
        return None
    found = of_tensors(tensors)
    if shared := [name for name in expected if name in found]:
        return next((name for name in shared if not _agree(expected[name], found[name])), None)
    # Saved by another class, the same tensors have other names, and a head may have gone.
    by_signs = defaultdict(list)
    for each in found.values():
        by_signs[each.signs].append(each)
    absent = [
        name
        for name, each in expected.items()
        if not any(_agree(each, other) for other in by_signs[each.signs])
    ]
    # Norms and biases can be the same in two models, and they have few patterns of signs.
    patterns = {each.signs for each in expected.values()}
    lost = {expected[name].signs for name in absent}
    return absent[0] if 2 * len(lost) > len(patterns) else None


def _agree(a: Fingerprint, b: Fingerprint) -> bool:
    return a.signs == b.signs and math.isclose(
        a.magnitude, b.magnitude, rel_tol=_RELATIVE_ERROR, abs_tol=_ABSOLUTE_ERROR
    )
