"""OCP microscaling: a power-of-two scale for each short run of elements."""

from lowcast import _arrays, _core
from lowcast._arrays import TensorLike, cuda

from . import results
from .quantized_tensor import QuantizedTensor


def mx_quant(
    x: TensorLike,
    format: str,
    *,
    axis: int = -1,
    block_size: int = 32,
    scale_rule: str = "floor",
    rounding: str | None = None,
    dst_type_max: float = 0.0,
    min_amax: float = 0.0,
    bfloat16_amax: bool = False,
    out: QuantizedTensor | None = None,
    stream: object = None,
) -> QuantizedTensor:
    """OCP microscaling: each run of ``block_size`` along ``axis`` gets a power-of-two scale.

    The result's ``scale`` is float8_e8m0fnu. A block with a NaN or an Inf decodes to NaN.

    Args:
        format: Either FP8 or either FP4. FP4 is packed along the last axis, whatever ``axis`` is.
        scale_rule: ``floor`` is the OCP standard's, ``ceil`` never saturates, and ``even`` is that
            of compressed-tensors.
        dst_type_max: With ``ceil``, the magnitude that no code passes, if not 0.
        min_amax: With ``ceil``, a block's greatest magnitude counts as at least this.
        bfloat16_amax: With ``ceil``, that magnitude is read as a bfloat16, as Ascend reads it.
    """
    op = "mx_quant"
    gpu = cuda.call_for(op, x, stream, out)
    result = _core.mx_quant(
        _arrays.values(op, "x", x, gpu),
        format,
        axis,
        block_size,
        scale_rule,
        rounding,
        dst_type_max,
        min_amax,
        bfloat16_amax,
        results.arrays_to_fill(op, out, format, gpu),
        gpu,
    )
    return results.computed(format, result, out)
