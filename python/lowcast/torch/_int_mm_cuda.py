"""The exact product of int8 matrices on a GPU, even in shapes that ``torch._int_mm`` refuses."""

import torch
from torch import Tensor

from . import _int_mm
from ._library import library

# torch wants more than 16 rows, and multiples of 8 otherwise. cuBLAS has kernels for every GPU only
# where rows start at multiples of 16 bytes.
_LEAST_ROWS = 32
_MULTIPLE = 16
# No sum of this many products of int8 values leaves int32.
_SAFE_DEPTH = (2**31 - 1) // 128**2
_PART_DEPTH = 2**16


def kernel(a: Tensor, b: Tensor) -> Tensor:
    _int_mm.check(a, b)
    (rows, depth), columns = a.shape, b.shape[1]
    if a.numel() == 0 or b.numel() == 0:
        return a.new_zeros((rows, columns), dtype=torch.int32)
    if depth > _SAFE_DEPTH:
        return _deep_product(a, b)
    # The tensor cores take both operands with the summed axis innermost.
    left = _padded(a, max(rows, _LEAST_ROWS), _rounded_up(depth))
    right = _padded(b.T, _rounded_up(columns), _rounded_up(depth))
    product = torch._int_mm(left, right.T)
    if product.shape == (rows, columns):
        return product
    return product[:rows, :columns].clone(memory_format=torch.contiguous_format)


def _deep_product(a: Tensor, b: Tensor) -> Tensor:
    """Adds up products of a safe depth in int64, where an overflow of int32 shows."""
    total = a.new_zeros((a.shape[0], b.shape[1]), dtype=torch.int64)
    for left, right in zip(a.split(_PART_DEPTH, 1), b.split(_PART_DEPTH), strict=True):
        total += kernel(left, right)
    narrow = total.int()
    if (overflows := narrow != total).any():
        raise ValueError(
            f"int_mm: a sum of {a.shape[1]} products is {total[overflows][0].item()}, which int32 "
            f"cannot hold. Multiply parts of K of at most {_SAFE_DEPTH}, and add them as int64"
        )
    return narrow


def _rounded_up(extent: int) -> int:
    return -(-extent // _MULTIPLE) * _MULTIPLE


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Row-major and aligned, with zeros after its own rows and columns."""
    is_laid_out = matrix.shape == (rows, columns) and matrix.stride() == (columns, 1)
    if is_laid_out and matrix.data_ptr() % _MULTIPLE == 0:
        return matrix
    padded = matrix.new_zeros((rows, columns))
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded


library.impl("int_mm", kernel, "CUDA")
