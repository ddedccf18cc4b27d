"""Conversion to and from the codes of a number format, with no scale."""

from numpy.typing import DTypeLike

from lowcast import _arrays, _core
from lowcast._arrays import CpuOrGpuArray, TensorLike, cuda


def cast(
    x: TensorLike,
    format: str,
    *,
    rounding: str | None = None,
    saturate: bool = True,
    out: object = None,
    stream: object = None,
) -> CpuOrGpuArray:
    """Rounds each element once, float64 included, and returns the format's codes.

    NaN stays NaN where the format has one, and becomes code 0 elsewhere. 4-bit codes are packed
    along the last axis, which must be even.

    Args:
        rounding: One of ``format_info(format).roundings``. The first is the default.
        saturate: If false, overflow gives Inf, or NaN in ``float8_e4m3fn``. Formats with neither
            always saturate.
    """
    op = "cast"
    gpu = cuda.call_for(op, x, stream, out)
    codes = _core.cast(
        _arrays.values(op, "x", x, gpu),
        format,
        rounding,
        saturate,
        _arrays.output(op, "out", out, gpu),
        gpu,
    )
    return codes if out is None else out


def decode(
    codes: TensorLike,
    format: str,
    dtype: DTypeLike = "float32",
    *,
    out: object = None,
    stream: object = None,
) -> CpuOrGpuArray:
    """Returns the values of codes, rounded once to float32, float16 or bfloat16.

    The codes of an 8-bit float format may also be given as uint8.
    """
    op = "decode"
    gpu = cuda.call_for(op, codes, stream, out)
    values = _core.decode(
        _arrays.codes(op, codes, format, gpu),
        format,
        _arrays.result_dtype(op, dtype),
        _arrays.output(op, "out", out, gpu),
        gpu,
    )
    return values if out is None else out
