"""What follows a quantized matrix product."""

import numpy as np
from numpy.typing import DTypeLike

from lowcast import _arrays, _core
from lowcast._arrays import CpuOrGpuArray, TensorLike, cuda
from lowcast._arrays.cuda import Call, DeviceArray

_OP = "matmul_epilogue"


def matmul_epilogue(
    product: TensorLike,
    scale: TensorLike,
    *,
    pertoken_scale: TensorLike | None = None,
    bias: TensorLike | None = None,
    offset: TensorLike | None = None,
    dtype: DTypeLike = "float32",
    out: object = None,
    stream: object = None,
) -> CpuOrGpuArray:
    """Scales an int32 or float32 matrix product, adds a bias and casts, in one pass.

    Args:
        scale: One value, or one per column.
        pertoken_scale: One per row. For a float ``dtype`` only.
        bias: One per column. An integer bias is added before the scales, and a float one after.
        offset: One value, or one per column. For ``int8`` only.
        dtype: A float type, ``int8``, or ``int32`` for unscaled sums that fit it.
    """
    gpu = cuda.call_for(_OP, product, stream, out)
    result = _core.matmul_epilogue(
        _narrowed("product", product, gpu),
        _arrays.floats(_OP, "scale", scale, gpu),
        _arrays.optional_floats(_OP, "pertoken_scale", pertoken_scale, gpu),
        None if bias is None else _narrowed("bias", bias, gpu),
        _arrays.optional_floats(_OP, "offset", offset, gpu),
        _arrays.result_dtype(_OP, dtype, choices="float32, float16, bfloat16, int32 or int8"),
        _arrays.output(_OP, "out", out, gpu),
        gpu,
    )
    return result if out is None else out


def _narrowed(name: str, x: object, gpu: Call | None) -> CpuOrGpuArray:
    """Lists and NumPy's products have 64 bits. On a GPU, an integer's overflow would not show."""
    array = _arrays.numbers(_OP, name, x, gpu)
    if array.dtype == np.float64:
        return _arrays.as_float32(name, array, gpu)
    if array.dtype == np.int64 and not isinstance(array, DeviceArray):
        return _arrays.as_int32(_OP, name, array, gpu)
    return array
