"""Quantization with a scale for each row, column or tensor, taken from the data."""

from lowcast import _arrays, _core
from lowcast._arrays import TensorLike, cuda

from . import results
from .quantized_tensor import QuantizedTensor


def dynamic_quant(
    x: TensorLike,
    format: str = "int8",
    *,
    mode: str = "pertoken",
    symmetric: bool = True,
    smooth_scales: TensorLike | None = None,
    group_index: TensorLike | None = None,
    dst_type_max: float = 0.0,
    out: QuantizedTensor | None = None,
    stream: object = None,
) -> QuantizedTensor:
    """Quantizes ``x * smooth_scales`` with scales taken from the data: Ascend's DynamicQuant.

    Args:
        format: ``int8``, ``int4``, ``float8_e4m3fn``, ``float8_e5m2`` or ``hifloat8``.
        mode: One scale for each row (``pertoken``), for each column of each matrix
            (``perchannel``), or for everything (``pertensor``).
        symmetric: If false, the result has a float32 ``zero_point``.
        smooth_scales: A factor per column, or per row with ``perchannel``. With ``group_index``,
            a row of factors for each expert.
        group_index: Each expert's cumulative end over the flattened rows. ``pertoken`` only.
        dst_type_max: For ``hifloat8``, the magnitude that the largest value maps to, if not 0.
    """
    op = "dynamic_quant"
    gpu = cuda.call_for(op, x, stream, out)
    result = _core.dynamic_quant(
        _arrays.values(op, "x", x, gpu),
        format,
        mode,
        symmetric,
        _arrays.optional_floats(op, "smooth_scales", smooth_scales, gpu),
        None if group_index is None else _arrays.counts(op, "group_index", group_index, gpu),
        dst_type_max,
        results.arrays_to_fill(op, out, format, gpu),
        gpu,
    )
    return results.computed(format, result, out)
