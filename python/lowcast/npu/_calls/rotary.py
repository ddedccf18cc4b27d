"""Rotary position embedding. Each pair (a, b) becomes (a cos - b sin, b cos + a sin)."""

import torch
from torch import Tensor

from . import rules
from .registry import operator
from .rules import FLOATS

_WIDEST = 1024
# npu_mrope takes a head, and the part of it that turns, in runs of so many bytes.
_RUN_BYTES = 64


@operator(
    '(Tensor self, Tensor r1, Tensor r2, str rotary_mode="half", Tensor? rotate=None) -> Tensor',
    gradient=None,
)
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    for name, tensor in {"self": self, "r1": r1, "r2": r2}.items():
        rules.dtype(name, tensor, FLOATS)
        rules.rank(name, tensor, 3, 4)
    rules.one_of("rotary_mode", rotary_mode, ["half", "interleave", "quarter", "interleave-half"])
    width, step = self.shape[-1], 4 if rotary_mode == "quarter" else 2
    if width % step or width > _WIDEST:
        raise ValueError(
            f"self's last axis must be a multiple of {step} up to {_WIDEST}, not {width}"
        )
    rules.shape("r2", r2, r1.shape)
    sizes = zip(r1.shape[::-1], self.shape[::-1], strict=False)
    if r1.dim() > self.dim() or r1.shape[-1] != width or any(a not in (1, b) for a, b in sizes):
        raise ValueError(
            f"r1 of {list(r1.shape)} must be as wide as self, and broadcast to {list(self.shape)}"
        )

    x = self.float()
    if rotate is not None:
        rules.shape("rotate", rotate, [width, width])
        partners = x @ rotate.float()
    elif rotary_mode == "interleave-half":
        x = torch.cat([x[..., ::2], x[..., 1::2]], -1)
        partners = _partners(x, "half")
    else:
        partners = _partners(x, rotary_mode)
    return (x * r1.float() + partners * r2.float()).to(self.dtype)


@operator(
    "(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, int head_size, *, "
    'int[]? mrope_section=None, str? rotary_mode="half", str? cache_mode="default") '
    "-> (Tensor, Tensor)"
)
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: list[int] | None = None,
    rotary_mode: str | None = "half",
    cache_mode: str | None = "default",
) -> tuple[Tensor, Tensor]:
    _check_heads(query, key, cos_sin_cache, head_size)
    mode = rules.one_of("rotary_mode", rotary_mode or "half", ["half", "interleaved"])
    sections = mrope_section if any(mrope_section or ()) else None
    rules.shape("positions", positions, [*([len(sections)] if sections else []), query.shape[0]])
    table = _angles(positions, cos_sin_cache, sections, cache_mode or "default")
    # Both members of a pair get their frequency's entry, in every head.
    cos, sin = (
        torch.stack([part, part], -2 if mode == "half" else -1).flatten(-2)[:, None]
        for part in table.unbind(-2)
    )

    def turned(x: Tensor) -> Tensor:
        heads = x.unflatten(-1, (x.shape[-1] // head_size, head_size))
        front, rest = heads[..., : cos.shape[-1]].float(), heads[..., cos.shape[-1] :]
        front = front * cos + _partners(front, mode) * sin
        return torch.cat([front.to(x.dtype), rest], -1).flatten(-2)

    return turned(query), turned(key)


def _partners(x: Tensor, mode: str) -> Tensor:
    """(-b, a) in the place of each pair (a, b)."""
    width = x.shape[-1]
    distance = {"half": width // 2, "quarter": width // 4}.get(mode, 1)
    a, b = x.unflatten(-1, (width // (2 * distance), 2, distance)).unbind(-2)
    return torch.stack([-b, a], -2).flatten(-3)


def _check_heads(query: Tensor, key: Tensor, cache: Tensor, head_size: int) -> None:
    dtype = rules.dtype("query", query, FLOATS)
    for name, tensor in {"query": query, "key": key, "cos_sin_cache": cache}.items():
        rules.dtype(name, tensor, [dtype], "like the query's")
        rules.rank(name, tensor, 2, 2)
    step, width = _RUN_BYTES // query.element_size(), cache.shape[1]
    if head_size % step or width % step or not 0 < width <= head_size:
        raise ValueError(
            f"head_size and the cache's width must be multiples of {step} for {dtype}, and the "
            f"cache no wider than a head, but they are {head_size} and {width}"
        )
    if key.shape[0] != query.shape[0] or query.shape[1] % head_size or key.shape[1] % head_size:
        raise ValueError(
            f"query of {list(query.shape)} and key of {list(key.shape)} must hold whole heads "
            f"of {head_size} for the same tokens"
        )


def _angles(positions: Tensor, cache: Tensor, sections: list[int] | None, mode: str) -> Tensor:
    """Each token's cosines and sines, as float32 ``[tokens, 2, frequencies]``."""
    rules.dtype("positions", positions, ["int32", "int64"])
    modes = ["default", "interleave"] if sections and len(sections) == 3 else ["default"]
    rules.one_of("cache_mode", mode, modes, f"with mrope_section={sections}")
    rules.values(
        (positions >= 0) & (positions < cache.shape[0]), "positions must be rows of cos_sin_cache"
    )
    count = cache.shape[1] // 2
    table = cache[positions].float().unflatten(-1, (2, count))
    if sections is None:
        return table
    if len(sections) not in (3, 4) or min(sections) < 0 or sum(sections) != count:
        raise ValueError(f"mrope_section must be 3 or 4 sizes that sum to {count}, not {sections}")
    if mode == "default":
        return torch.cat([part[row] for row, part in enumerate(table.split(sections, -1))], -1)
    frequency = torch.arange(count, device=cache.device)
    row = (frequency % 3).where(frequency < 3 * sections[1], 0)
    return table.gather(0, row.expand(1, *table.shape[1:]))[0]
