"""The exact product of int8 matrices."""

from lowcast import _arrays, _core
from lowcast._arrays import Array, CpuOrGpuArray, TensorLike, cuda

_OP = "int_mm"


def int_mm(a: TensorLike, b: TensorLike, *, out: object = None) -> CpuOrGpuArray:
    """Returns the int32 product of int8 matrices ``[M, K]`` and ``[K, N]``, exactly.

    It is fastest where ``b`` is the transposed view of an ``[N, K]`` weight. It runs on the CPU; on
    a GPU, use ``lowcast.torch.int_mm``.
    Raises ValueError for a sum that int32 cannot hold, which takes a K of over 131,071.
    """
    product = _core.int_mm(_matrix("a", a), _matrix("b", b), _arrays.output(_OP, "out", out))
    return product if out is None else out


def _matrix(name: str, x: object) -> Array:
    if cuda.device_of(x) is not None:
        raise ValueError(f"{_OP}: {name} is on a GPU, where only lowcast.torch.int_mm runs")
    return _arrays.codes(_OP, x, "int8")
