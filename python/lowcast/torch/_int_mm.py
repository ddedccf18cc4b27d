"""The exact product of int8 matrices, on any CPU."""

import functools
import math
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

from ._library import library, ops

# No sum of this many products of int8 values passes 2^24, so float32 holds each exactly.
_EXACT_DEPTH = 2**24 // 128**2
# No sum of this many leaves int32.
SAFE_DEPTH = (2**31 - 1) // 128**2
_PART_DEPTH = 2**16
# Columns of a weight that are widened at once. They stay in cache, however large the weight is.
_TILE = 512
_CACHE_LINE = 64
_TRIALS = 20


def int_mm(a: Tensor, b: Tensor) -> Tensor:
    """Returns the int32 product of int8 matrices ``[M, K]`` and ``[K, N]``, exactly.

    Raises ValueError for a sum that int32 cannot hold, which takes a K of over 131,071.

    For few rows it is fastest where ``b`` is the transposed view of an ``[N, K]`` weight.
    """
    return ops.int_mm.default(a, b)


def is_fast(device: torch.device) -> bool:
    """Whether the product runs on int8 instructions there."""
    return device.type in ("cuda", "meta") or _native_is_usable()


def with_fast_strides(weight: Tensor) -> Tensor:
    """An ``[N, K]`` weight, or a copy of it whose transpose multiplies faster.

    Rows that lie a multiple of 1 KiB apart compete for a few cache sets while oneDNN packs them,
    which can double the time of a product. A cache line between rows spreads them over all sets.
    """
    rows, columns = weight.shape
    if weight.device.type != "cpu" or columns % 1024 != 0:
        return weight.contiguous()
    if weight.stride() == (columns + _CACHE_LINE, 1):
        return weight
    return weight.new_zeros((rows, columns + _CACHE_LINE))[:, :columns].copy_(weight)


def _kernel(a: Tensor, b: Tensor) -> Tensor:
    check(a, b)
    if a.shape[1] > SAFE_DEPTH:
        return deep_product(_kernel, a, b)
    if a.numel() > 0 and b.numel() > 0 and _native_is_usable():
        return _native(a, b)
    return _through_floats(a, b)


def deep_product(product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Adds up products of a safe depth in int64, where an overflow of int32 shows."""
    total = a.new_zeros((a.shape[0], b.shape[1]), dtype=torch.int64)
    for left, right in zip(a.split(_PART_DEPTH, 1), b.split(_PART_DEPTH), strict=True):
        total += product(left, right)
    narrow = total.int()
    if (overflows := narrow != total).any():
        raise ValueError(
            f"int_mm: a sum of {a.shape[1]} products is {total[overflows][0].item()}, which int32 "
            f"cannot hold. Multiply parts of K of at most {SAFE_DEPTH}, and add them as int64"
        )
    return narrow


def check(a: Tensor, b: Tensor) -> None:
    if a.dtype != torch.int8 or b.dtype != torch.int8:
        raise TypeError(f"int_mm: a and b must be int8, not {a.dtype} and {b.dtype}")
    torch._check_value(
        a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0],
        lambda: f"int_mm: a and b must be [M, K] and [K, N], not {[*a.shape]} and {[*b.shape]}",
    )


def _native(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(_plainly_strided(a), _plainly_strided(b))


def _plainly_strided(matrix: Tensor) -> Tensor:
    """oneDNN takes dense rows or dense columns, and heeds the stride of an axis of length 1."""
    rows, columns = matrix.shape
    down, across = matrix.stride()
    if (down, across) == (columns, 1) or (
        rows > 1 and columns > 1 and down == 1 and across in (rows, rows + _CACHE_LINE)
    ):
        return matrix
    return matrix.contiguous().as_strided((rows, columns), (columns, 1))


def _through_floats(a: Tensor, b: Tensor) -> Tensor:
    total = a.new_zeros((a.shape[0], b.shape[1]), dtype=torch.int32)
    for left, right in zip(a.float().split(_EXACT_DEPTH, 1), b.split(_EXACT_DEPTH), strict=True):
        for sums, tile in zip(total.split(_TILE, 1), right.split(_TILE, 1), strict=True):
            # With out=, autocast leaves the product in float32.
            sums += torch.mm(left, tile.float(), out=left.new_empty(sums.shape)).int()
    return total


@functools.cache
def _native_is_usable() -> bool:
    """Without VNNI instructions, ``torch._int_mm`` can saturate at 16 bits, or be a plain loop."""
    # The sums are odd and above 2^24, so a detour through float32 shows too.
    depth = 2 * _EXACT_DEPTH + 1
    a = torch.full((32, depth), 127, dtype=torch.int8, device="cpu")
    weight = torch.full((128, depth), 127, dtype=torch.int8, device="cpu")
    spaced = torch.nn.functional.pad(weight, (0, _CACHE_LINE))[:, :depth]
    for rows in (a[:1], a):
        for b in (weight.T, weight.T.contiguous(), spaced.T):
            if (_native(rows, b) != 127 * 127 * depth).any():
                return False

    def seconds(product: Callable[[Tensor, Tensor], Tensor]) -> float:
        return timeit.timeit(lambda: product(a, weight.T), number=1)

    # On a busy machine any one trial can lose its core, so each side's best counts.
    native = floats = math.inf
    for trial in range(_TRIALS):
        native, floats = min(native, seconds(_native)), min(floats, seconds(_through_floats))
        if trial >= 2 and native < floats:
            return True
    return False


library.define("int_mm(Tensor a, Tensor b) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
library.impl("int_mm", _kernel, "CPU")
library.impl("int_mm", torch.library.fallthrough_kernel, "Autograd")
