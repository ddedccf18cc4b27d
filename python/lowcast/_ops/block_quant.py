"""Quantization with a scale for each block of a matrix, taken from the data."""

import math

from numpy.typing import DTypeLike

from lowcast import _arrays, _core
from lowcast._arrays import TensorLike, cuda

from . import results
from .quantization import BlockLike
from .quantized_tensor import QuantizedTensor


def block_quant(
    x: TensorLike,
    format: str,
    block: BlockLike = (1, 128),
    *,
    scale_dtype: DTypeLike = "float32",
    dst_type_max: float = 0.0,
    max_scale: float = math.inf,
    symmetric: bool = True,
    search: bool = False,
    out: QuantizedTensor | None = None,
    stream: object = None,
) -> QuantizedTensor:
    """Quantizes each block of the last two axes with the scale ``max(abs(x)) / Q``.

    Args:
        format: ``int8``, ``int4``, ``float8_e4m3fn``, ``float8_e5m2`` or ``hifloat8``.
        block: ``(rows, columns)``. Edge blocks may be partial.
        scale_dtype: Scales are rounded to this type before they are used, so that storing them in
            it loses nothing. The result's ``scale`` is still float32.
        dst_type_max: For ``hifloat8``, the magnitude that the largest value maps to, if not 0.
        max_scale: A finite scale above this is lowered to it, so the largest values saturate.
        symmetric: False spreads the codes over each block's own range, widened to hold 0, and
            gives it an int32 zero point. For ``int8`` and ``int4``, on the CPU.
        search: Tries narrower ranges too, and keeps the one with the least squared error. For
            ``int8`` and ``int4``, on the CPU.
    """
    op = "block_quant"
    gpu = cuda.call_for(op, x, stream, out)
    result = _core.block_quant(
        _arrays.values(op, "x", x, gpu),
        format,
        block,
        _arrays.result_dtype(op, scale_dtype, "scale_dtype"),
        dst_type_max,
        max_scale,
        symmetric,
        search,
        results.arrays_to_fill(op, out, format, gpu),
        gpu,
    )
    return results.computed(format, result, out)
