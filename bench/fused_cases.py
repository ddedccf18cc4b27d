"""RMS norm and SwiGLU with per-token int8, and the products of a mixture's experts."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import lowcast
from data import DTYPES, MEMORY_SHAPE, Array, activations, as_tensor, check_same_bytes, label
from dynamic_cases import compiled, torch_per_token
from limit import Limits
from timing import Contender, Result, medians, race

_EXPERTS = 64
_EXPERT_SHAPE = (1024, 2048)
_WEIGHTS: dict[str, tuple[Callable[[Array], lowcast.QuantizedTensor], str]] = {
    "int8": (lowcast.dynamic_quant, "int8"),
    "int4": (functools.partial(lowcast.block_quant, format="int4"), "int8-blocks"),
}


def torch_add_norm(x: Any, residual: Any, weight: Any) -> tuple[Any, ...]:
    total = x.float() + residual.float()
    y = torch.nn.functional.rms_norm(total, x.shape[-1:], weight.float(), 1e-6)
    return *torch_per_token(y), total.to(x.dtype)


def torch_swiglu(x: Any) -> tuple[Any, ...]:
    gates, ups = x.float().chunk(2, -1)
    return torch_per_token(torch.nn.functional.silu(gates) * ups)


def fused(limits: Limits) -> Iterator[Result]:
    for dtype in DTYPES:
        # The limit reads one array, so x and the residual are its halves.
        both = activations((2, *MEMORY_SHAPE), dtype)
        yield from _add_norm_races(limits, both)
        yield from _swiglu_races(limits, both[0])


def _add_norm_races(limits: Limits, both: Array) -> Iterator[Result]:
    x, residual = both
    weight = np.linspace(0.5, 1.5, x.shape[1]).astype(x.dtype)
    ours = functools.partial(lowcast.rms_norm_quant, x, weight, residual=residual)
    theirs = functools.partial(compiled(torch_add_norm), *map(as_tensor, (x, residual, weight)))
    (q, total), (codes, scale, their_total) = ours(), theirs()
    _check_close(q, codes, scale)
    check_same_bytes(total, their_total)
    work = f"add, RMS norm and int8, {label(x)}"
    yield race(work, ours, "torch.compile", theirs)
    written = np.empty(q.codes.nbytes + total.nbytes, np.uint8)
    yield _share(work, functools.partial(ours, out=(q, total)), limits.fastest(both, written))


def _swiglu_races(limits: Limits, x: Array) -> Iterator[Result]:
    ours = functools.partial(lowcast.swiglu_quant, x)
    theirs = functools.partial(compiled(torch_swiglu), as_tensor(x))
    q = ours()
    _check_close(q, *theirs())
    work = f"SwiGLU and int8, {label(x)}"
    yield race(work, ours, "torch.compile", theirs)
    yield _share(work, functools.partial(ours, out=q), limits.fastest(x, q.codes))


def _share(work: str, ours: Contender, limit: Contender) -> Result:
    our_seconds, limit_seconds = medians(ours, limit, turns=15)
    return Result(work, "limit", our_seconds, limit_seconds)


def _check_close(q: lowcast.QuantizedTensor, codes: Any, scale: Any) -> None:
    """torch adds squares in another order and has another exp, so a code near a tie may differ."""
    np.testing.assert_allclose(q.scale, scale.numpy().ravel(), rtol=1e-5)
    steps = np.abs(q.codes.astype(np.int16) - codes.numpy())
    np.testing.assert_array_less([steps.max(), steps.mean()], [2, 1e-4])


def experts(_: Limits) -> Iterator[Result]:
    for format, (quantize, mode) in _WEIGHTS.items():
        q = quantize(activations(_EXPERT_SHAPE, "float32"))
        weights = [lowcast.pack(q) for _ in range(_EXPERTS)]
        for rows in (8, 128, 2048):
            yield _experts_race(format, weights, mode, rows)


def _experts_race(format: str, weights: list[lowcast.PackedWeight], mode: str, rows: int) -> Result:
    # A quarter of the experts are never chosen.
    shares = np.resize([0.0, 1, 2, 5], _EXPERTS)
    counts = np.random.default_rng(0).multinomial(rows, shares / shares.sum())
    ends = np.cumsum(counts)
    x = activations((rows, _EXPERT_SHAPE[1]), "float32")
    together = lowcast.grouped_linear(x, weights, ends, activations=mode)
    apart = np.empty_like(together)
    busy = [
        (x[end - count : end], weight, apart[end - count : end])
        for weight, count, end in zip(weights, counts, ends, strict=True)
        if count
    ]

    def one_by_one() -> None:
        for tokens, weight, out in busy:
            lowcast.linear(tokens, weight, activations=mode, out=out)

    one_by_one()
    check_same_bytes(together, apart)
    return race(
        f"{format}, {rows} rows on {len(busy)} experts",
        lambda: lowcast.grouped_linear(x, weights, ends, activations=mode, out=together),
        "our linear, one by one",
        one_by_one,
    )
