"""Quantization that keeps a layer's outputs close, given the Hessian of its inputs."""

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lowcast import _arrays, _core
from lowcast._arrays import Array, TensorLike, cuda

from .block_quant import block_quant
from .cast import cast
from .gptq_band import Band
from .gptq_scales import ScaleChoices
from .hessian import FactoredHessian, panels
from .mx_quant import mx_quant
from .quantization import BlockLike, as_shape
from .quantized_tensor import QuantizedTensor

_OP = "gptq_quant"
_PASSES = 2
# A band has about this many weights, but enough rows to be worth reading the factor for.
_BAND_WEIGHTS = 2**20
_LEAST_BAND_ROWS = 256
# Beyond these, sums of errors could overflow float32.
_GREATEST_WEIGHT = 1e15
_GREATEST_DAMPING = 1e9
# The share of √(Hii·Hjj) by which Hij and Hji may differ: two steps of a bfloat16.
_ASYMMETRY = 2.0**-6


def gptq_quant(
    weight: TensorLike,
    hessian: TensorLike,
    format: str,
    block: BlockLike | None = None,
    *,
    scale_dtype: DTypeLike = "float32",
    microscaling: bool = False,
    damping: float = 0.03,
    passes: int = _PASSES,
) -> QuantizedTensor:
    """Chooses codes and scales that keep a linear layer's outputs close, by GPTQ.

    The result has the layout that ``block_quant`` or ``mx_quant`` gives. It runs on the CPU.

    Args:
        weight: ``[N, K]``, as ``torch.nn.Linear`` holds it.
        hessian: ``x.T @ x`` for samples ``x`` of the layer's inputs, ``[T, K]``, or any positive
            multiple of that.
        format: ``int4``, ``int8`` or either FP8. With ``microscaling``, either FP8 or either FP4.
        block: The ``(rows, columns)`` that share a scale, or only the columns. Edge blocks may be
            partial. The default is a whole row, or 32 columns with ``microscaling``.
        scale_dtype: Scales are exact in this type. The result's ``scale`` is still float32.
        microscaling: Makes the scales float8_e8m0fnu powers of two, whatever ``scale_dtype`` is.
        damping: This share of the Hessian's mean diagonal is added to its diagonal. It is raised
            until the Hessian can be factored.
        passes: The passes of coordinate descent that follow GPTQ's sweep.
    """
    w, h = _matrix("weight", weight), _matrix("hessian", hessian)
    _check_options(microscaling, damping, passes)
    extents = _block_extents(block, w.shape[1], microscaling)
    _check_format(format, microscaling)
    choices = ScaleChoices.of(format, extents[0], scale_dtype, microscaling)
    try:
        _check_hessian(h, w.shape)
        result = _round_plainly(w, format, extents, scale_dtype, microscaling)
        if w.size:
            group = extents[1] if choices.is_search else None
            _improve(result, w, FactoredHessian(h, float(damping), group), choices, int(passes))
    except (TypeError, ValueError) as error:
        reason = str(error).removeprefix("block_quant: ").removeprefix("mx_quant: ")
        raise type(error)(f"{_OP}: {reason}") from None
    return result


def quantize_factored(
    weight: Array,
    hessian: FactoredHessian,
    format: str,
    block: tuple[int, int],
    *,
    scale_dtype: DTypeLike = "float32",
    microscaling: bool = False,
    passes: int = _PASSES,
) -> QuantizedTensor:
    """``gptq_quant`` for a Hessian that serves several weights, or several bands of one.

    Where scales are searched, as for every 4-bit format, its ``group`` is the block's columns.
    """
    result = _round_plainly(weight, format, block, scale_dtype, microscaling)
    choices = ScaleChoices.of(format, block[0], scale_dtype, microscaling)
    _improve(result, weight, hessian, choices, passes)
    return result


def _round_plainly(
    weight: Array, format: str, block: tuple[int, int], scale_dtype: DTypeLike, microscaling: bool
) -> QuantizedTensor:
    if not all(abs(float(end(initial=0))) < _GREATEST_WEIGHT for end in (weight.min, weight.max)):
        raise ValueError(f"the weight holds a NaN, an Inf or a magnitude over {_GREATEST_WEIGHT:g}")
    if microscaling:
        return mx_quant(weight, format, block_size=block[1], scale_rule="even")
    return block_quant(weight, format, block, scale_dtype=scale_dtype)


def _improve(
    q: QuantizedTensor, weight: Array, hessian: FactoredHessian, choices: ScaleChoices, passes: int
) -> None:
    """Overwrites plain rounding's codes and scales, a band of whole blocks at a time."""
    height, width = map(min, q.block, weight.shape)
    if choices.is_search and hessian.group != width:
        raise ValueError(f"the Hessian is ordered for groups of {hessian.group}, not {width}")
    plain = choices.working(q.scale)
    step = math.ceil(max(_BAND_WEIGHTS // hessian.size, _LEAST_BAND_ROWS) / height)
    for first in range(0, len(plain), step):
        blocks, rows = slice(first, first + step), slice(first * height, (first + step) * height)
        band = Band(weight[rows], plain[blocks], hessian, q.format, (height, width))
        if choices.is_search:
            band.search_and_sweep(choices)
        else:
            band.sweep()
        for _ in range(passes):
            band.descend()
        cast(band.codes(), q.format, out=q.codes[rows])
        q.scale[blocks] = choices.stored(band.scales())


def _matrix(name: str, x: object) -> Array:
    if cuda.device_of(x) is not None:
        raise ValueError(f"{_OP}: {name} is on a GPU, but this runs on the CPU; move it there")
    array = _arrays.values(_OP, name, x)
    if array.dtype.name not in ("float32", "float16", "bfloat16", "float64"):
        raise TypeError(
            f"{_OP}: {name} must be float32, float16, bfloat16 or float64, not {array.dtype.name}"
        )
    if array.ndim != 2:
        raise ValueError(f"{_OP}: {name} must be a matrix, not of shape {[*array.shape]}")
    return np.asarray(array)


def _check_options(microscaling: object, damping: Any, passes: Any) -> None:
    if not isinstance(microscaling, bool | np.bool_):
        raise TypeError(f"{_OP}: microscaling must be True or False, not {microscaling!r}")
    if not (isinstance(damping, numbers.Real) and 0 <= float(damping) <= _GREATEST_DAMPING):
        raise ValueError(f"{_OP}: damping must be from 0 to {_GREATEST_DAMPING:g}, not {damping!r}")
    if not (isinstance(passes, numbers.Integral) and int(passes) >= 0):
        raise ValueError(f"{_OP}: passes must be a whole number from 0 up, not {passes!r}")


def _block_extents(block: BlockLike | None, columns: int, microscaling: bool) -> tuple[int, int]:
    if block is None:
        return 1, 32 if microscaling else max(columns, 1)
    given = as_shape(_OP, "block", block)
    if len(given) not in (1, 2) or min(given) < 1:
        raise ValueError(f"{_OP}: block must be one or two positive extents, not {[*given]}")
    rows, columns = (1, *given)[-2:]
    if microscaling and rows != 1:
        raise ValueError(f"{_OP}: with microscaling, a block has one row, not {rows}")
    return rows, columns


def _check_format(format: object, microscaling: bool) -> None:
    scaled = _core.formats("mx_quant" if microscaling else "block_quant")
    *others, last = taken = [name for name in _core.formats(_OP) if name in scaled]
    if format not in taken:
        mode = "with" if microscaling else "without"
        raise ValueError(
            f"{_OP}: {mode} microscaling, format must be {', '.join(others)} or {last}, "
            f"not {format!r}"
        )


def _check_hessian(h: Array, shape: tuple[int, ...]) -> None:
    if h.shape != (shape[1], shape[1]):
        raise ValueError(
            f"for a weight of shape {[*shape]}, hessian must have shape {[shape[1]] * 2}, "
            f"not {[*h.shape]}"
        )
    diagonal = h.diagonal().astype(np.float64)
    if (diagonal < 0).any():
        raise ValueError("hessian must be x.T @ x, but its diagonal holds a negative number")
    roots = np.sqrt(diagonal)
    with np.errstate(invalid="ignore"):  # Factoring refuses a NaN or an Inf.
        for at in panels(0, len(h)):
            gaps = np.abs(h[at, : at.stop].astype(np.float64) - h[: at.stop, at].T)
            if (gaps > _ASYMMETRY * np.outer(roots[at], roots[: at.stop])).any():
                raise ValueError("hessian must be x.T @ x, but it is not symmetric")
