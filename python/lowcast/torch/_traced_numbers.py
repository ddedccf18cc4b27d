"""Checks of Python numbers that are about to become constants on a GPU, in a traced graph.

The core checks only what is on the CPU, so its rules are repeated here, and a test holds the two
together. torch.compile traces this code too, and so checks again whenever a number changes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import lowcast

# These are the first to round to 0 and to Inf in float32.
_TOO_SMALL = 2.0**-150
_TOO_LARGE = 2.0**128 - 2.0**103
_ZERO_POINTS = {
    info.name: (int(info.min), int(info.max)) if "int" in info.name else (0, 0)
    for info in map(lowcast.format_info, lowcast.formats())
}


def go_unchecked(data: object) -> bool:
    """Whether numbers beside this tensor are put on its GPU, where the core cannot check them."""
    return torch.compiler.is_compiling() and isinstance(data, Tensor) and data.is_cuda


def check_scales(op: str, scales: object, group_ends: object = None) -> None:
    """An empty group's scale may be anything."""
    ends = [0, *_flat(group_ends)]
    for index, scale in enumerate(_flat(scales)):
        if index + 1 < len(ends) and _known(ends[index] == ends[index + 1]):
            continue
        if _known(scale != scale) or _known(scale <= _TOO_SMALL) or _known(scale >= _TOO_LARGE):
            raise ValueError(
                f"{op}: scale must be finite and positive, but element {index} is {scale}"
            )


def check_zero_points(op: str, zero_points: object, format: str) -> None:
    if format not in _ZERO_POINTS:
        return  # The operator says so.
    least, most = _ZERO_POINTS[format]
    for value in _flat(zero_points):
        if _known(value < least) or _known(value > most) or _has_fraction(value):
            raise ValueError(
                f"{op}: zero_point must be a whole number from {least} to {most} for {format}, "
                f"not {value}"
            )


def check_group_ends(op: str, name: str, group_ends: object, shape: Sequence[int]) -> None:
    """``shape`` is that of the axes that count as rows."""
    ends = _flat(group_ends)
    previous: float = 0
    for end in ends:
        if _known(end < previous) or _has_fraction(end):
            raise ValueError(
                f"{op}: {name} must hold whole running totals from 0, but has {end} "
                f"after {previous}"
            )
        previous = end
    rows = 1
    for extent in shape:
        rows *= extent
    if ends and _known(previous != rows):
        raise ValueError(f"{op}: {name} must end with the row count {rows}, not {previous}")


def _flat(numbers: object) -> list[float]:
    """Empty for a tensor."""
    if isinstance(numbers, (list, tuple)):
        return [number for part in numbers for number in _flat(part)]
    return [numbers] if isinstance(numbers, (int, float, torch.SymInt)) else []


def _has_fraction(number: float) -> bool:
    return isinstance(number, float) and _known(number % 1 != 0)


def _known(condition: bool) -> bool:
    """False for a number that the graph reads from a tensor, which is unknown until it runs."""
    # It imports SymPy, which only tracing needs.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    is_true: bool = guard_or_false(condition)
    return is_true
