"""Hunts for inputs that cost much more per byte than the ones next to them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

import lowcast
import workloads
from data import DTYPES, MEMORY_SHAPE, Array, activations
from limit import Limits
from timing import Result, medians
from workloads import E4M3, Maker

_SIZE = 2**23
_WIDTH = 4096
_SHORT_ROW = 64

_OPERATORS: dict[str, Maker] = {
    "per-token int8": workloads.dynamic("int8"),
    "per-token FP8": workloads.dynamic(E4M3),
    "per-token HiFloat8": workloads.dynamic("hifloat8"),
    "asymmetric int8": workloads.dynamic("int8", symmetric=False),
    "smoothed int8": workloads.smoothed("int8"),
    "per-channel int8": workloads.dynamic("int8", "perchannel"),
    "per-tensor int8": workloads.dynamic("int8", "pertensor"),
    "static int8": workloads.static("int8", 3),
    "grouped int8": workloads.grouped_int8(),
    "grouped FP8": workloads.grouped(E4M3),
    "block FP8 1x128": workloads.block(1),
    "block FP8 128x128": workloads.block(128),
    "MXFP8": workloads.mx(E4M3),
    "dequantize FP8": workloads.dequantize(lowcast.dynamic_quant, E4M3),
}
_GROUPED: dict[str, Callable[[int], Maker]] = {
    "smoothed int8": lambda groups: workloads.smoothed("int8", groups),
    "grouped int8": workloads.grouped_int8,
    "grouped FP8": lambda groups: workloads.grouped(E4M3, groups),
}


@dataclass(frozen=True)
class _Point:
    label: str
    cost: float
    """Seconds per element."""


Step = tuple[_Point, _Point]
"""A point, and a neighbour to hold it against."""


def cliffs(_: Limits) -> Iterator[Result]:
    """For each operator and sweep, the steepest step in either input type."""
    pools = [activations((MEMORY_SHAPE[0] * MEMORY_SHAPE[1],), dtype) for dtype in DTYPES]
    for sweep, steps_of in _SWEEPS.items():
        for work in _GROUPED if steps_of is _groups else _OPERATORS:
            steps = [step for pool in pools for step in steps_of(work, pool)]
            point, neighbour = max(steps, key=lambda step: step[0].cost / step[1].cost)
            yield Result(work, "neighbour", point.cost, neighbour.cost, column=sweep)


def _point(make: Maker, x: Array, note: str = "") -> _Point:
    (seconds,) = medians(make(x).call, turns=2, pause=0)
    return _Point(f"{x.dtype} {x.shape} {note}", seconds / x.size)


def _matrix(pool: Array, columns: int, size: int = _SIZE) -> Array:
    return pool[: size // columns * columns].reshape(-1, columns)


def _both_ways(points: list[_Point]) -> list[Step]:
    return [*pairwise(points), *pairwise(reversed(points))]


def _widths(work: str, pool: Array, widths: list[int]) -> list[_Point]:
    return [_point(_OPERATORS[work], _matrix(pool, width)) for width in widths]


def _short_rows(work: str, pool: Array) -> list[Step]:
    return _both_ways(_widths(work, pool, [2**bits for bits in range(7)]))


def _row_lengths(work: str, pool: Array) -> list[Step]:
    return _both_ways(_widths(work, pool, [2**bits for bits in range(6, 21)]))


def _odd_widths(work: str, pool: Array) -> list[Step]:
    pairs = [(127, 128), (1369, 1024), *((n + 1, n) for n in (64, 128, 4096, 16384, 65536))]
    return [_against(*_widths(work, pool, list(pair))) for pair in pairs]


def _row_counts(work: str, pool: Array) -> list[Step]:
    """Up to half a million rows. A call's fixed cost makes fewer rows dearer, but only smoothly."""
    sizes = [_SHORT_ROW * 2**bits for bits in range(20)]
    make = _OPERATORS[work]
    return _both_ways([_point(make, _matrix(pool, _SHORT_ROW, n)) for n in sizes])


def _groups(work: str, pool: Array) -> list[Step]:
    x = _matrix(pool, _WIDTH)
    return _both_ways([_point(_GROUPED[work](n), x, f"{n}") for n in (1, 4, 16, 64, 256, 384)])


def _changed(change: Callable[[Array], Array], size: int = _SIZE) -> "Sweep":
    def steps_of(work: str, pool: Array) -> list[Step]:
        x = _matrix(pool, _WIDTH, size)
        return [_against(_point(_OPERATORS[work], change(x)), _point(_OPERATORS[work], x))]

    return steps_of


def _against(point: _Point, neighbour: _Point) -> Step:
    return point, neighbour


def _denormal(x: Array) -> Array:
    return np.asarray(x.astype(np.float32) * 2.0**-129, x.dtype)


def _nearly_denormal(x: Array) -> Array:
    """Of every normal size below 1, as a sharp softmax gives."""
    return np.asarray(np.exp(np.maximum(-40 * np.abs(x.astype(np.float32)), -85)), x.dtype)


def _with_nans(x: Array) -> Array:
    """About a sixth of the values, at random places."""
    return np.where(x > 1, x.dtype.type("nan"), x)


Sweep = Callable[[str, Array], list[Step]]

_SWEEPS: dict[str, Sweep] = {
    "Rows of 1 to 64": _short_rows,
    "Rows of 64 to 2^20": _row_lengths,
    "Odd widths": _odd_widths,
    "1 to 2^19 rows": _row_counts,
    "1 to 384 groups": _groups,
    "Transposed": _changed(np.asfortranarray),
    "Denormal": _changed(_denormal),
    "Nearly denormal": _changed(_nearly_denormal),
    "NaN": _changed(_with_nans),
    "Ten times the size": _changed(lambda x: np.tile(x, (10, 1)), np.prod(MEMORY_SHAPE).item()),
}
