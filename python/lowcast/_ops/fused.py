"""RMS norm and SwiGLU, alone or with a quantizer that reads their rows from the cache."""

import math
from collections.abc import Sequence
from typing import Any

from lowcast import _arrays, _core
from lowcast._arrays import TensorLike

from . import results


def rms_norm(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    residual: TensorLike | None = None,
    eps: float = 1e-6,
    return_rstd: bool = False,
    out: object = None,
) -> Any:
    """Returns ``x * rstd * weight + bias``, where ``rstd = 1 / sqrt(mean(x * x) + eps)``.

    The mean is over the last axis, and the result has the type of ``x``. It runs on the CPU.

    Args:
        weight: One for each column, of any float type.
        bias: The same.
        residual: Of the type and shape of ``x``. The norm is taken of their unrounded sum, and the
            result is ``(y, sum)``.
        return_rstd: Whether a last result holds ``rstd``, in float32 and with a last extent of 1.
        out: Like the result: an array, or a tuple of them.
    """
    op = "rms_norm"
    first, *rest = _each_out(op, out, residual, return_rstd)
    y, extras = _core.rms_norm(
        _arrays.values(op, "x", x),
        _norm(op, weight, bias, residual, eps),
        return_rstd,
        _arrays.output(op, "out", first),
        [_arrays.output(op, "out", each) for each in rest],
    )
    return _one_or_all(y, extras) if out is None else out


def rms_norm_quant(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    residual: TensorLike | None = None,
    eps: float = 1e-6,
    return_rstd: bool = False,
    format: str = "int8",
    mode: str = "pertoken",
    round_first: bool = False,
    smooth_scales: TensorLike | None = None,
    group_index: TensorLike | None = None,
    scale: TensorLike | None = None,
    offset: TensorLike | None = None,
    divide: bool = False,
    scale_rule: str = "floor",
    rounding: str | None = None,
    out: object = None,
) -> Any:
    """``rms_norm``, with its rows quantized before they leave the cache.

    In place of ``y`` it returns a ``QuantizedTensor``, or in the mode ``static`` only codes.

    Args:
        mode: ``pertoken`` quantizes as ``dynamic_quant`` does, ``static`` as ``scale_cast``, and
            ``mx`` as ``mx_quant``, in blocks of 32.
        round_first: Rounds the rows to the type of ``x``, which gives the bytes of two calls.
        smooth_scales: Factors for the rows: one value, one for each column, or with
            ``group_index`` such a row for each expert. ``scale`` and ``offset`` have these shapes.
        group_index: Each expert's cumulative end over the flattened rows.
        scale: For ``static``, which needs it. So are ``offset`` and ``divide``.
        scale_rule: For ``mx``. So is ``rounding``.
    """
    op = "rms_norm_quant"
    first, *rest = _each_out(op, out, residual, return_rstd)
    parameters = _parameters(op, smooth_scales, group_index, scale, offset)
    result, extras = _core.rms_norm_quant(
        _arrays.values(op, "x", x),
        _norm(op, weight, bias, residual, eps),
        return_rstd,
        (format, mode, round_first, *parameters, divide, scale_rule, rounding),
        _to_fill(op, first, format, mode),
        [_arrays.output(op, "out", each) for each in rest],
    )
    quantized = _filled(result, first, format, mode)
    return _one_or_all(quantized, extras) if out is None else out


def swiglu(
    x: TensorLike,
    *,
    gate: str = "left",
    alpha: float = 1.0,
    limit: float = math.inf,
    up_bias: float = 0.0,
    out: object = None,
) -> Any:
    """Returns ``g * sigmoid(alpha * g) * (up + up_bias)`` for the two halves of each row.

    The result has the type of ``x``, and half as many columns. It runs on the CPU.

    Args:
        gate: Where ``g`` lies: in the ``left`` half, the ``right`` half, or the ``even`` columns.
        limit: ``g`` counts as at most this, and ``up`` as at most this in magnitude.
    """
    op = "swiglu"
    y = _core.swiglu(
        _arrays.values(op, "x", x), (gate, alpha, limit, up_bias), _arrays.output(op, "out", out)
    )
    return y if out is None else out


def swiglu_quant(
    x: TensorLike,
    *,
    gate: str = "left",
    alpha: float = 1.0,
    limit: float = math.inf,
    up_bias: float = 0.0,
    bias: TensorLike | None = None,
    weight_scale: TensorLike | None = None,
    token_scale: TensorLike | None = None,
    format: str = "int8",
    mode: str = "pertoken",
    round_first: bool = False,
    smooth_scales: TensorLike | None = None,
    group_index: TensorLike | None = None,
    scale: TensorLike | None = None,
    offset: TensorLike | None = None,
    divide: bool = False,
    scale_rule: str = "floor",
    rounding: str | None = None,
    out: object = None,
) -> Any:
    """``swiglu``, with its rows quantized as ``rms_norm_quant`` quantizes its own.

    An int32 ``x``, from ``int_mm``, stands for ``(x + bias) * weight_scale * token_scale``.

    Args:
        bias: int32. It and ``weight_scale`` are shaped as ``smooth_scales``, for the columns of x.
        weight_scale: An int32 ``x`` needs it.
        token_scale: One for each row.
    """
    op = "swiglu_quant"
    parameters = _parameters(op, smooth_scales, group_index, scale, offset)
    result = _core.swiglu_quant(
        _arrays.values(op, "x", x),
        (gate, alpha, limit, up_bias),
        None if bias is None else _arrays.numbers(op, "bias", bias),
        _arrays.optional_floats(op, "weight_scale", weight_scale, None),
        _arrays.optional_floats(op, "token_scale", token_scale, None),
        (format, mode, round_first, *parameters, divide, scale_rule, rounding),
        _to_fill(op, out, format, mode),
    )
    return _filled(result, out, format, mode)


def _norm(op: str, weight: object, bias: object, residual: object, eps: float) -> tuple[Any, ...]:
    return (
        _arrays.optional_floats(op, "weight", weight, None),
        _arrays.optional_floats(op, "bias", bias, None),
        None if residual is None else _arrays.values(op, "residual", residual),
        eps,
    )


def _parameters(
    op: str, smooth_scales: object, group_index: object, scale: object, offset: object
) -> tuple[Any, ...]:
    return (
        _arrays.optional_floats(op, "smooth_scales", smooth_scales, None),
        None if group_index is None else _arrays.counts(op, "group_index", group_index),
        _arrays.optional_floats(op, "scale", scale, None),
        _arrays.optional_floats(op, "offset", offset, None),
    )


def _each_out(op: str, out: object, residual: object, return_rstd: bool) -> Sequence[Any]:
    """Where each result of a norm goes."""
    names = ["result", *["sum"] * (residual is not None), *["rstd"] * bool(return_rstd)]
    if out is None or len(names) == 1:
        return [out] * len(names)
    if not isinstance(out, tuple | list) or [each is None for each in out] != [False] * len(names):
        raise TypeError(f"{op}: out must be a tuple, ({', '.join(names)})")
    return out


def _one_or_all(first: object, extras: Sequence[object]) -> Any:
    return (first, *extras) if extras else first


def _to_fill(op: str, out: object, format: str, mode: str) -> object:
    if mode == "static":
        return _arrays.output(op, "out", out)
    return results.arrays_to_fill(op, out, format)


def _filled(result: Any, out: Any, format: str, mode: str) -> Any:
    if mode == "static":
        return result if out is None else out
    return results.computed(format, result, out)
