"""RMS norm, alone and before a quantizer. The `add` forms first add a residual."""

from typing import Any

import torch
from torch import Tensor

import lowcast.torch as ops

from . import dtypes, rules
from .dtypes import FLOAT4, FLOAT8, HIFLOAT8, INT4, INT8
from .microscaling import in_pairs
from .registry import operator
from .rules import FLOATS, HALVES

_BYTES = INT8 | FLOAT8 | HIFLOAT8
_MX_OPTIONS = (
    '*, Tensor? beta=None, float epsilon=1e-06, int scale_alg=0, str round_mode="rint", '
    "int dst_type=296"
)


@operator("(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)", gradient=None)
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    arguments = _norm_arguments("self", self, gamma)
    y, rstd = ops.rms_norm(**arguments, eps=epsilon, return_rstd=True)
    return y.reshape(self.shape), _with_reduced_axes(rstd, gamma)


@operator("(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)")
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    arguments = _norm_arguments("x1", x1, gamma, x2=x2)
    y, x, rstd = ops.rms_norm(**arguments, eps=epsilon, return_rstd=True)
    return y.reshape(x1.shape), _with_reduced_axes(rstd, gamma), x.reshape(x1.shape)


@operator(
    "(Tensor x, Tensor gamma, Tensor beta, Tensor scale, Tensor offset, float epsilon=1e-06, *, "
    "int? dst_dtype=None) -> Tensor"
)
def npu_rms_norm_quant(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    scale: Tensor,
    offset: Tensor,
    epsilon: float = 1e-6,
    *,
    dst_dtype: int | None = None,
) -> Tensor:
    format = _format("dst_dtype", dst_dtype, _BYTES | INT4)
    dtypes.check_packable("x", x, format)
    gamma, beta = (row.squeeze(0) if row.dim() == 2 else row for row in (gamma, beta))
    rules.shape("gamma", gamma, x.shape[-1:])
    rules.shape("scale", scale, [1])
    rules.shape("offset", offset, [1])
    codes = ops.rms_norm_quant(
        **_norm_arguments("x", x, gamma, beta),
        eps=epsilon,
        format=format,
        mode="static",
        scale=scale.float(),
        offset=offset.float(),
    )
    return dtypes.packed(codes, format)


@operator(
    "(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1, Tensor? zero_points1, Tensor? beta=None, "
    "Tensor? scales2=None, Tensor? zero_points2=None, *, int axis=-1, float epsilon=1e-06, "
    "bool div_mode=True, int? dst_type=None) -> (Tensor, Tensor, Tensor)"
)
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None = None,
    scales2: Tensor | None = None,
    zero_points2: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-6,
    div_mode: bool = True,
    dst_type: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    rules.one_of("axis", axis, [-1])
    format = _format("dst_type", dst_type, _BYTES)
    arguments = _norm_arguments("x1", x1, gamma, beta, x2)
    arguments |= {"eps": epsilon, "format": format, "mode": "static", "divide": div_mode}

    def branch(number: int, scales: Tensor, zero_points: Tensor | None) -> list[Tensor]:
        scale = _like_gamma(f"scales{number}", scales, gamma)
        offset = _like_gamma(f"zero_points{number}", zero_points, gamma)
        results = ops.rms_norm_quant(**arguments, scale=scale, offset=offset)
        return [result.reshape(x1.shape) for result in results]

    y1, x = branch(1, scales1, zero_points1)
    if scales2 is not None:
        return y1, branch(2, scales2, zero_points2)[0], x
    if zero_points2 is not None:
        raise ValueError("zero_points2 needs scales2")
    return y1, torch.zeros_like(y1), x


@operator(
    "(Tensor x1, Tensor x2, Tensor gamma, *, Tensor? smooth_scale1=None, "
    "Tensor? smooth_scale2=None, Tensor? beta=None, float epsilon=1e-6, bool[2]? output_mask=None, "
    "int? y_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    smooth_scale1: Tensor | None = None,
    smooth_scale2: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    output_mask: list[bool] | None = None,
    y_dtype: int | None = None,
) -> tuple[Tensor, ...]:
    rules.dtype("x1", x1, HALVES)
    rules.rank("x1", x1, 2, 8)
    rules.shape("gamma", gamma, x1.shape[-1:])
    format = _format("y_dtype", y_dtype, _BYTES | INT4)
    dtypes.check_packable("x1", x1, format)
    arguments = _norm_arguments("x1", x1, gamma, beta, x2)
    arguments |= {"eps": epsilon, "format": format}

    smooth_scales = {1: smooth_scale1, 2: smooth_scale2}
    results = {}
    for number in _branches(output_mask, smooth_scales):
        smooth = _like_gamma(f"smooth_scale{number}", smooth_scales[number], gamma)
        codes, scale, x = ops.rms_norm_quant(**arguments, smooth_scales=smooth)
        results[number] = dtypes.packed(codes, format), scale
    off = [result.new_zeros(()) for result in results[min(results)]]
    (y1, scale1), (y2, scale2) = (results.get(number, off) for number in smooth_scales)
    return y1, y2, x, scale1, scale2


def _branches(mask: list[bool] | None, smooth_scales: dict[int, Tensor | None]) -> list[int]:
    """The numbers of those that run."""
    smoothed = [number for number, smooth in smooth_scales.items() if smooth is not None]
    if not mask:
        if smoothed == [2]:
            raise ValueError("without an output_mask, smooth_scale2 needs smooth_scale1")
        return smoothed or [1]
    if len(mask) != 2 or not any(mask):
        raise ValueError(f"output_mask must have two values and turn a branch on, not {mask}")
    if unused := [number for number in smoothed if not mask[number - 1]]:
        raise ValueError(f"smooth_scale{unused[0]} is for a branch that output_mask turns off")
    return [number for number in smooth_scales if mask[number - 1]]


@operator(f"(Tensor x, Tensor gamma, {_MX_OPTIONS}) -> (Tensor, Tensor, Tensor)")
def npu_rms_norm_dynamic_mx_quant(x: Tensor, gamma: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return _mx_norm("x", x, gamma, None, **options)


@operator(
    f"(Tensor x1, Tensor x2, Tensor gamma, {_MX_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)"
)
def npu_add_rms_norm_dynamic_mx_quant(
    x1: Tensor, x2: Tensor, gamma: Tensor, **options: Any
) -> tuple[Tensor, ...]:
    return _mx_norm("x1", x1, gamma, x2, **options)


def _mx_norm(
    name: str,
    x: Tensor,
    gamma: Tensor,
    x2: Tensor | None,
    *,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    scale_alg: int = 0,
    round_mode: str = "rint",
    dst_type: int = 296,
) -> tuple[Tensor, ...]:
    rules.dtype(name, x, HALVES)
    rules.rank(name, x, 1, 7)
    rules.shape("gamma", gamma, x.shape[-1:])
    format = dtypes.format_of("dst_type", dst_type, FLOAT8 | FLOAT4)
    roundings = ["rint"] if format in FLOAT8 else ["rint", "round", "floor"]
    rules.one_of("round_mode", round_mode, roundings, f"for {format}")
    rules.one_of("scale_alg", scale_alg, [0, 1] if format in FLOAT8 else [0], f"for {format}")
    codes, scale, *total, rstd = ops.rms_norm_quant(
        **_norm_arguments(name, x, gamma, beta, x2),
        eps=epsilon,
        return_rstd=True,
        format=format,
        mode="mx",
        round_first=True,
        scale_rule="ceil" if scale_alg else "floor",
        rounding=round_mode,
    )
    if not any(term is not None and term.requires_grad for term in (x, x2)):
        rstd = rstd.new_zeros(0)
    return codes, *total, in_pairs(scale.view(torch.uint8), x.dim() - 1), rstd


def _norm_arguments(
    name: str, x: Tensor, gamma: Tensor, beta: Tensor | None = None, x2: Tensor | None = None
) -> dict[str, Any]:
    """Those of ``lowcast.torch.rms_norm``, for which gamma's axes become one."""
    dtype = rules.dtype(name, x, FLOATS)
    rules.rank(name, x, 1, 8)
    rules.rank("gamma", gamma, 1, x.dim())
    rules.shape("gamma", gamma, x.shape[-gamma.dim() :])
    rules.dtype("gamma", gamma, sorted({dtype, "float32"}), f"for {name} of {dtype}")
    if x2 is not None:
        rules.dtype("x2", x2, [dtype], "like x1's")
        rules.shape("x2", x2, x.shape)
    return {
        "x": x.flatten(-gamma.dim()),
        "weight": gamma.flatten(),
        "bias": _like_gamma("beta", beta, gamma),
        "residual": None if x2 is None else x2.flatten(-gamma.dim()),
    }


def _like_gamma(name: str, values: Tensor | None, gamma: Tensor) -> Tensor | None:
    if values is None:
        return None
    rules.shape(name, values, gamma.shape)
    return values.flatten().float()


def _with_reduced_axes(rstd: Tensor, gamma: Tensor) -> Tensor:
    return rstd.unflatten(-1, [1] * gamma.dim())


def _format(argument: str, code: int | None, formats: dict[str, str]) -> str:
    return "int8" if code is None else dtypes.format_of(argument, code, formats)
