"""FP8 casts that also return the greatest magnitude."""

from typing import Any

from lowcast import _arrays, _core
from lowcast._arrays import CpuOrGpuArray, TensorLike, cuda
from lowcast._arrays.cuda import Call


def quant_max(
    x: TensorLike,
    scale: TensorLike,
    format: str,
    *,
    rounding: str | None = None,
    out: tuple[Any, Any] | None = None,
    stream: object = None,
) -> tuple[CpuOrGpuArray, CpuOrGpuArray]:
    """Returns ``(codes, amax)`` in one pass: the delayed-scaling cast of FP8 training.

    The codes are those of ``x * scale``, saturated, with NaN as code 0. ``amax`` is ``max(abs(x))``
    of the unscaled input, in its dtype and of shape ``[1]``.

    Args:
        scale: One finite, positive value. It multiplies.
        format: ``float8_e4m3fn``, ``float8_e5m2`` or ``hifloat8``.
    """
    op = "quant_max"
    return _quant_max(op, x, scale, None, format, rounding, out, cuda.call_for(op, x, stream, out))


def grouped_quant_max(
    x: TensorLike,
    scale: TensorLike,
    group_list: TensorLike,
    format: str,
    *,
    rounding: str | None = None,
    out: tuple[Any, Any] | None = None,
    stream: object = None,
) -> tuple[CpuOrGpuArray, CpuOrGpuArray]:
    """``quant_max`` with a scale and an amax for each group of rows.

    ``group_list`` holds the groups' cumulative ends along axis 0. An empty group has amax 0, and
    its scale is not read.
    """
    op = "grouped_quant_max"
    gpu = cuda.call_for(op, x, stream, out)
    groups = _arrays.counts(op, "group_list", group_list, gpu)
    return _quant_max(op, x, scale, groups, format, rounding, out, gpu)


def _quant_max(
    op: str,
    x: TensorLike,
    scale: TensorLike,
    group_list: CpuOrGpuArray | None,
    format: str,
    rounding: str | None,
    out: tuple[Any, Any] | None,
    gpu: Call | None,
) -> tuple[CpuOrGpuArray, CpuOrGpuArray]:
    result = _core.quant_max(
        _arrays.values(op, "x", x, gpu),
        _arrays.floats(op, "scale", scale, gpu),
        group_list,
        format,
        rounding,
        *_arrays.output_pair(op, ("codes", "amax"), out, gpu),
        gpu,
    )
    return result if out is None else out
