"""RMS norm and SwiGLU, alone and before a quantizer. They run on the CPU."""

import math
from typing import Any

from torch import Tensor

from ._library import ops
from ._operators import _floats, _whole
from ._schemas import Numbers, operator


@operator(results=3)
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    return_rstd: bool = False,
) -> Any:
    """Returns the norm ``y`` of each row. It is differentiable. See ``lowcast.rms_norm``.

    With a ``residual`` the result is ``(y, sum)``, and ``return_rstd`` adds ``rstd`` at the end.
    """
    results = ops.rms_norm.default(x, weight, bias, residual, eps, return_rstd)
    return _wanted(results, residual is not None, return_rstd)


@operator(results=4)
def rms_norm_quant(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    return_rstd: bool = False,
    format: str = "int8",
    mode: str = "pertoken",
    round_first: bool = False,
    smooth_scales: Numbers | None = None,
    group_index: Numbers | None = None,
    scale: Numbers | None = None,
    offset: Numbers | None = None,
    divide: bool = False,
    scale_rule: str = "floor",
    rounding: str | None = None,
) -> Any:
    """``rms_norm`` with ``codes, scale`` in place of ``y``. See ``lowcast.rms_norm_quant``.

    The mode ``static`` gives no ``scale``.
    """
    norm = (weight, bias, residual, eps, return_rstd)
    parameters = _parameters(x, smooth_scales, group_index, scale, offset)
    results = ops.rms_norm_quant.default(
        x, *norm, format, mode, round_first, *parameters, divide, scale_rule, rounding
    )
    return _wanted(results, mode != "static", residual is not None, return_rstd)


@operator()
def swiglu(
    x: Tensor,
    *,
    gate: str = "left",
    alpha: float = 1.0,
    limit: float = math.inf,
    up_bias: float = 0.0,
) -> Tensor:
    """Returns ``silu(gate) * up`` for each row. It is differentiable. See ``lowcast.swiglu``."""
    return ops.swiglu.default(x, gate, alpha, _finite(limit), up_bias)


@operator(results=2)
def swiglu_quant(
    x: Tensor,
    *,
    gate: str = "left",
    alpha: float = 1.0,
    limit: float = math.inf,
    up_bias: float = 0.0,
    bias: Tensor | None = None,
    weight_scale: Numbers | None = None,
    token_scale: Numbers | None = None,
    format: str = "int8",
    mode: str = "pertoken",
    round_first: bool = False,
    smooth_scales: Numbers | None = None,
    group_index: Numbers | None = None,
    scale: Numbers | None = None,
    offset: Numbers | None = None,
    divide: bool = False,
    scale_rule: str = "floor",
    rounding: str | None = None,
) -> Any:
    """Returns ``(codes, scale)``, or in the mode ``static`` codes. See ``lowcast.swiglu_quant``."""
    gating = (gate, alpha, _finite(limit), up_bias)
    product = (bias, _floats(weight_scale, x), _floats(token_scale, x))
    parameters = _parameters(x, smooth_scales, group_index, scale, offset)
    results = ops.swiglu_quant.default(
        x, *gating, *product, format, mode, round_first, *parameters, divide, scale_rule, rounding
    )
    return _wanted(results, mode != "static")


def _parameters(
    x: Tensor,
    smooth_scales: Numbers | None,
    group_index: Numbers | None,
    scale: Numbers | None,
    offset: Numbers | None,
) -> tuple[Tensor | None, ...]:
    return _floats(smooth_scales, x), _whole(group_index, x), _floats(scale, x), _floats(offset, x)


def _finite(limit: float) -> float | None:
    return None if limit == math.inf else limit


def _wanted(results: tuple[Tensor, ...], *is_wanted: bool) -> Any:
    """An operator returns an empty tensor for each optional result that is not wanted."""
    first, *optional = results
    others = [result for result, wanted in zip(optional, is_wanted, strict=True) if wanted]
    return (first, *others) if others else first
