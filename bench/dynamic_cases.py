"""Per-token int8 and the grouped cast with amax, beside torch."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import lowcast
from data import DTYPES, MEMORY_SHAPE, Array, activations, as_tensor, check_same_bytes, label
from limit import Limits
from timing import Result, race

_GROUPS = 8
_OTHER_SHAPES = ((128, 4096), (1000, 1369))
_INVERSE_127 = float(np.float32(1 / 127))


def compiled(function: Any) -> Any:
    # Each shape and dtype gets code of its own, which is torch's best case.
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def torch_per_token(x: Any) -> tuple[Any, Any]:
    v = x.float()
    scale = v.abs().amax(-1, keepdim=True) * _INVERSE_127
    return (v / scale).round().clamp(-128, 127).to(torch.int8), scale


def torch_grouped(x: Any, scale: Any) -> tuple[Any, Any]:
    # Groups of equal size, so that torch needs neither a loop nor a gather.
    groups = x.view(_GROUPS, -1)
    codes = (groups.float() * scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, groups.abs().amax(1)


def per_token(_: Limits) -> Iterator[Result]:
    for dtype in DTYPES:
        x = activations(MEMORY_SHAPE, dtype)
        yield _per_token_race(x, "torch.compile", compiled(torch_per_token))
        for shape in _OTHER_SHAPES:
            yield _per_token_race(
                activations(shape, dtype), "torch.compile", compiled(torch_per_token)
            )
        yield _per_token_race(activations((1, 4096), dtype), "torch eager", torch_per_token)


def _per_token_race(x: Array, name: str, peer: Any) -> Result:
    tensor = as_tensor(x)
    ours, (codes, scale) = lowcast.dynamic_quant(x), peer(tensor)
    check_same_bytes(ours.codes, codes)
    check_same_bytes(ours.scale, scale)
    work = f"per-token int8, {label(x)}"
    return race(work, lambda: lowcast.dynamic_quant(x), name, lambda: peer(tensor))


def grouped(_: Limits) -> Iterator[Result]:
    for dtype in DTYPES:
        yield from _grouped_races(activations(MEMORY_SHAPE, dtype))


def _grouped_races(x: Array) -> Iterator[Result]:
    scale = np.linspace(20, 90, _GROUPS, dtype=np.float32)
    ends = np.arange(1, _GROUPS + 1) * (len(x) // _GROUPS)
    ours = functools.partial(lowcast.grouped_quant_max, x, scale, ends)
    theirs = functools.partial(compiled(torch_grouped), as_tensor(x), as_tensor(scale))
    out = ours("float8_e4m3fn")
    for our_part, their_part in zip(out, theirs(), strict=True):
        check_same_bytes(our_part, their_part)

    work = f"grouped e4m3 with amax, {label(x)}"
    yield race(work, lambda: ours("float8_e4m3fn"), "torch.compile", theirs)
    e4m3 = functools.partial(ours, "float8_e4m3fn", out=out)
    hifloat8 = functools.partial(ours, "hifloat8", out=ours("hifloat8"))
    yield race(f"grouped HiFloat8 with amax, {label(x)}", hifloat8, "our e4m3", e4m3)
