"""Casts with a scale and a shift: the arithmetic of Ascend's Quantize, GroupQuant and AntiQuant."""

from numpy.typing import DTypeLike

from lowcast import _arrays, _core
from lowcast._arrays import CpuOrGpuArray, TensorLike, cuda


def scale_cast(
    x: TensorLike,
    format: str,
    scale: TensorLike,
    offset: TensorLike | None = None,
    *,
    axis: int = -1,
    divide: bool = False,
    out: object = None,
    stream: object = None,
) -> CpuOrGpuArray:
    """Returns the saturated codes of ``x * scale + offset``, or of ``x / scale + offset``.

    Unlike ``quantize``, it adds the offset before it rounds, and takes scales of any value.
    ``scale`` and ``offset`` are each one value, or one per index of ``axis``. NaN gives code 0.
    """
    op = "scale_cast"
    gpu = cuda.call_for(op, x, stream, out)
    codes = _core.scale_cast(
        _arrays.values(op, "x", x, gpu),
        format,
        _arrays.floats(op, "scale", scale, gpu),
        _arrays.optional_floats(op, "offset", offset, gpu),
        axis,
        divide,
        _arrays.output(op, "out", out, gpu),
        gpu,
    )
    return codes if out is None else out


def grouped_scale_cast(
    x: TensorLike,
    format: str,
    scale: TensorLike,
    group_index: TensorLike,
    offset: TensorLike | None = None,
    *,
    out: object = None,
    stream: object = None,
) -> CpuOrGpuArray:
    """Returns the saturated codes of ``x * scale[group] + offset``.

    ``x`` is ``[S, H]``, ``scale`` is ``[E, H]`` and ``offset`` is one value. ``group_index`` holds
    the groups' cumulative ends over the rows.
    """
    op = "grouped_scale_cast"
    gpu = cuda.call_for(op, x, stream, out)
    codes = _core.grouped_scale_cast(
        _arrays.values(op, "x", x, gpu),
        format,
        _arrays.floats(op, "scale", scale, gpu),
        _arrays.counts(op, "group_index", group_index, gpu),
        _arrays.optional_floats(op, "offset", offset, gpu),
        _arrays.output(op, "out", out, gpu),
        gpu,
    )
    return codes if out is None else out


def scale_decode(
    codes: TensorLike,
    format: str,
    scale: TensorLike,
    offset: TensorLike | None = None,
    *,
    dtype: DTypeLike = "float32",
    out: object = None,
    stream: object = None,
) -> CpuOrGpuArray:
    """Returns ``(decode(codes) + offset) * scale``, in float32 and then rounded to ``dtype``.

    ``scale`` and ``offset`` are each one value, or one per column.
    """
    op = "scale_decode"
    gpu = cuda.call_for(op, codes, stream, out)
    values = _core.scale_decode(
        _arrays.codes(op, codes, format, gpu),
        format,
        _arrays.floats(op, "scale", scale, gpu),
        _arrays.optional_floats(op, "offset", offset, gpu),
        _arrays.result_dtype(op, dtype),
        _arrays.output(op, "out", out, gpu),
        gpu,
    )
    return values if out is None else out
