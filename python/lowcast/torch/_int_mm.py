"""The exact product of int8 matrices. The core computes it on a CPU, and cuBLAS on a GPU."""

import torch
from torch import Tensor

from ._library import library, ops


def int_mm(a: Tensor, b: Tensor) -> Tensor:
    """Returns the int32 product of int8 matrices ``[M, K]`` and ``[K, N]``, exactly.

    Raises ValueError for a sum that int32 cannot hold, which takes a K of over 131,071.

    It is fastest where ``b`` is the transposed view of an ``[N, K]`` weight.
    """
    return ops.int_mm.default(a, b)


def check(a: Tensor, b: Tensor) -> None:
    """For the kernels that do not call the core."""
    if a.dtype != torch.int8 or b.dtype != torch.int8:
        raise TypeError(f"int_mm: a and b must be int8, not {a.dtype} and {b.dtype}")
    torch._check_value(
        a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0],
        lambda: f"int_mm: a and b must be [M, K] and [K, N], not {[*a.shape]} and {[*b.shape]}",
    )
    if a.device != b.device:
        raise ValueError(f"int_mm: tensors must be on one device, not {a.device} and {b.device}")


library.define("int_mm(Tensor a, Tensor b) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
library.impl("int_mm", torch.library.fallthrough_kernel, "Autograd")
