"""Quantization that keeps a layer's outputs close, given the Hessian of its inputs."""

import math
import numbers
import re
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from lowcast import _arrays, _core
from lowcast._arrays import Array, TensorLike, cuda

from . import nvfp4_quant as nvfp4
from .block_quant import block_quant
from .cast import cast
from .gptq_band import Band
from .gptq_scales import ScaleChoices, is_searched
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


@dataclass(frozen=True)
class _Grid:
    """What the weights are rounded to."""

    format: str
    block: tuple[int, int]
    scale_dtype: DTypeLike
    microscaling: bool
    symmetric: bool
    global_scale: TensorLike | None

    def round_plainly(self, weight: Array) -> QuantizedTensor:
        ends = (weight.min(initial=0), weight.max(initial=0))
        if not all(abs(float(end)) < _GREATEST_WEIGHT for end in ends):
            raise ValueError(
                f"the weight holds a NaN, an Inf or a magnitude over {_GREATEST_WEIGHT:g}"
            )
        if self.microscaling:
            return mx_quant(weight, self.format, block_size=self.block[1], scale_rule="even")
        if _asks_for_nvfp4(self.scale_dtype):
            return nvfp4.nvfp4_quant(weight, global_scale=self.global_scale)
        return block_quant(
            weight, self.format, self.block, scale_dtype=self.scale_dtype, symmetric=self.symmetric
        )


def gptq_quant(
    weight: TensorLike,
    hessian: TensorLike,
    format: str,
    block: BlockLike | None = None,
    *,
    scale_dtype: DTypeLike = "float32",
    microscaling: bool = False,
    symmetric: bool = True,
    global_scale: TensorLike | None = None,
    damping: float = 0.03,
    passes: int = _PASSES,
) -> QuantizedTensor:
    """Chooses codes and scales that keep a linear layer's outputs close, by GPTQ.

    The result has the layout that ``block_quant``, ``mx_quant`` or ``nvfp4_quant`` gives. It runs
    on the CPU.

    Args:
        weight: ``[N, K]``, as ``torch.nn.Linear`` holds it.
        hessian: ``x.T @ x`` for samples ``x`` of the layer's inputs, ``[T, K]``, or any positive
            multiple of that.
        format: ``int4``, ``int8`` or either FP8. With ``microscaling``, either FP8 or either FP4.
            For NVFP4, ``float4_e2m1fn``.
        block: The ``(rows, columns)`` that share a scale, or only the columns. Edge blocks may be
            partial. The default is a whole row, 32 columns with ``microscaling``, and 16 for NVFP4.
        scale_dtype: Scales are exact in this type. The result's ``scale`` is still float32.
            The exception is float8_e4m3fn, which asks for NVFP4.
        microscaling: Makes the scales float8_e8m0fnu powers of two, whatever ``scale_dtype`` is.
        symmetric: False gives each block of ``int4`` or ``int8`` a zero point.
        global_scale: For NVFP4, as in ``nvfp4_quant``.
        damping: This share of the Hessian's mean diagonal is added to its diagonal. It is raised
            until the Hessian can be factored.
        passes: The passes of coordinate descent that follow GPTQ's sweep.
    """
    w, h = _matrix("weight", weight), _matrix("hessian", hessian)
    _check_options(damping, passes, microscaling=microscaling, symmetric=symmetric)
    is_nvfp4 = not microscaling and _asks_for_nvfp4(scale_dtype)
    extents = _block_extents(block, nvfp4.BLOCK_SIZE if is_nvfp4 else w.shape[1], microscaling)
    grid = _Grid(format, extents, scale_dtype, microscaling, symmetric, global_scale)
    _check_grid(grid, is_nvfp4)
    try:
        _check_hessian(h, w.shape)
        result = grid.round_plainly(w)
        if w.size:
            group = extents[1] if is_searched(format, extents[0], microscaling) else None
            _improve(result, w, FactoredHessian(h, float(damping), group), grid, int(passes))
    except (TypeError, ValueError) as error:
        reason = re.sub(r"^\w+_quant: ", "", str(error))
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
    symmetric: bool = True,
    global_scale: TensorLike | None = None,
    passes: int = _PASSES,
) -> QuantizedTensor:
    """``gptq_quant`` for a Hessian that serves several weights, or several bands of one.

    Where scales are searched, as for every 4-bit format, its ``group`` is the block's columns.
    """
    grid = _Grid(format, block, scale_dtype, microscaling, symmetric, global_scale)
    result = grid.round_plainly(weight)
    _improve(result, weight, hessian, grid, passes)
    return result


def _asks_for_nvfp4(scale_dtype: DTypeLike) -> bool:
    choices = "float32, float16, bfloat16 or float8_e4m3fn"
    dtype = _arrays.result_dtype(_OP, scale_dtype, "scale_dtype", choices)
    return bool(dtype == ml_dtypes.float8_e4m3fn)


def _improve(
    q: QuantizedTensor, weight: Array, hessian: FactoredHessian, grid: _Grid, passes: int
) -> None:
    """Overwrites plain rounding's result, a band of whole blocks at a time."""
    choices = ScaleChoices.of(q, grid.block[0], grid.scale_dtype)
    height, width = map(min, q.block, weight.shape)
    if choices.is_search and hessian.group != width:
        raise ValueError(f"the Hessian is ordered for groups of {hessian.group}, not {width}")
    plain = choices.working(q)
    step = math.ceil(max(_BAND_WEIGHTS // hessian.size, _LEAST_BAND_ROWS) / height)
    for first in range(0, len(plain), step):
        blocks, rows = slice(first, first + step), slice(first * height, (first + step) * height)
        zero_points = None if q.zero_point is None else q.zero_point[blocks]
        band = Band(weight[rows], plain[blocks], zero_points, hessian, q.format, (height, width))
        if choices.is_search:
            band.search_and_sweep(choices)
        else:
            band.sweep()
        for _ in range(passes):
            band.descend()
        cast(band.codes(), q.format, out=q.codes[rows])
        q.scale[blocks] = choices.stored(band.scales())
        if zero_points is not None:
            zero_points[:] = band.zero_points()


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


def _check_options(damping: Any, passes: Any, **flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"{_OP}: {name} must be True or False, not {flag!r}")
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


def _check_grid(grid: _Grid, is_nvfp4: bool) -> None:
    if is_nvfp4 and (grid.format, grid.block) != (nvfp4.FORMAT, (1, nvfp4.BLOCK_SIZE)):
        raise ValueError(
            f"{_OP}: scales of float8_e4m3fn are for NVFP4, which is {nvfp4.FORMAT} in blocks of "
            f"[1, {nvfp4.BLOCK_SIZE}], not {grid.format!r} in blocks of {[*grid.block]}"
        )
    if not is_nvfp4:
        _check_format(grid.format, grid.microscaling)
        if grid.global_scale is not None:
            raise ValueError(
                f"{_OP}: global_scale is for NVFP4, whose scale_dtype is float8_e4m3fn"
            )
    if not grid.symmetric and not grid.format.startswith("int"):
        raise ValueError(f"{_OP}: zero points need int8 or int4, not {grid.format}")


def _check_format(format: object, microscaling: bool) -> None:
    scaled = _core.formats("mx_quant" if microscaling else "block_quant")
    *others, last = taken = [name for name in _core.formats(_OP) if name in scaled]
    if format not in taken:
        mode = "with" if microscaling else "without"
        is_near_nvfp4 = format == nvfp4.FORMAT
        hint = "; for NVFP4, give scale_dtype='float8_e4m3fn'" if is_near_nvfp4 else ""
        raise ValueError(
            f"{_OP}: {mode} microscaling, format must be {', '.join(others)} or {last}, "
            f"not {format!r}{hint}"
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
