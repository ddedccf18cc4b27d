"""The exact product of int8 matrices."""

import itertools

import numpy as np

from lowcast import _arrays
from lowcast._arrays import Array, CpuOrGpuArray, TensorLike, cuda

# No sum of this many products of int8 values passes 2^24, so float32 holds each exactly.
_EXACT_DEPTH = 2**24 // 128**2
# Rows of `a` and columns of `b` that are widened at once, which bounds the temporary memory.
_TILE = 1024
_OP = "int_mm"


def int_mm(a: TensorLike, b: TensorLike, *, out: object = None) -> CpuOrGpuArray:
    """Returns the int32 product of int8 matrices ``[M, K]`` and ``[K, N]``, exactly.

    It runs on the CPU, through NumPy's float32 product. On a GPU, use ``lowcast.torch.int_mm``.
    Raises ValueError for a sum that int32 cannot hold, which takes a K of over 131,071.
    """
    left, right = _matrix("a", a), _matrix("b", b)
    if not (left.ndim == right.ndim == 2 and left.shape[1] == right.shape[0]):
        raise ValueError(
            f"{_OP}: a and b must be [M, K] and [K, N], not {[*left.shape]} and {[*right.shape]}"
        )
    product = np.empty((left.shape[0], right.shape[1]), np.int32)
    target = _arrays.output(_OP, "out", out)
    if target is not None:
        _check_out(target, product.shape)
    for row, column in itertools.product(*(range(0, n, _TILE) for n in product.shape)):
        rows, columns = slice(row, row + _TILE), slice(column, column + _TILE)
        product[rows, columns] = _sums(left[rows], right[:, columns])
    if target is None:
        return product
    target[...] = product  # Only now, so that an overflow leaves it as it was.
    return out


def _matrix(name: str, x: object) -> Array:
    if cuda.device_of(x) is not None:
        raise ValueError(f"{_OP}: {name} is on a GPU, where only lowcast.torch.int_mm runs")
    array = _arrays.codes(_OP, x, "int8")
    if array.dtype != np.int8:
        raise TypeError(f"{_OP}: {name} must be int8, not {array.dtype.name}")
    return array


def _check_out(out: Array, shape: tuple[int, ...]) -> None:
    if out.dtype != np.int32:
        raise TypeError(f"{_OP}: out must be int32, not {out.dtype}")
    if out.shape != shape:
        raise ValueError(f"{_OP}: out must have shape {[*shape]}, not {[*out.shape]}")
    if not out.flags.writeable:
        raise ValueError(f"{_OP}: out is read-only")


def _sums(a: Array, b: Array) -> Array:
    total = np.zeros((a.shape[0], b.shape[1]), np.int64)
    for start in range(0, a.shape[1], _EXACT_DEPTH):
        part = slice(start, start + _EXACT_DEPTH)
        total += (a[:, part].astype(np.float32) @ b[part].astype(np.float32)).astype(np.int32)
    narrow = total.astype(np.int32)
    if (overflows := narrow != total).any():
        raise ValueError(
            f"{_OP}: a sum of {a.shape[1]} products is {total[overflows][0]}, which int32 cannot "
            "hold. Multiply parts of K of at most 131071, and add them as int64"
        )
    return narrow
