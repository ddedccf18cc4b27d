"""The ways in which `lowcast compare` quantizes a matrix whose rows are output channels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lowcast

# HiFloat8 has three mantissa bits up to here, and only one at its limit of 32768.
_HIFLOAT8_FINEST_MAX = 15


@dataclass(frozen=True)
class Candidate:
    """A format with a way to choose its scales."""

    name: str
    format: str
    scales: str
    method: Callable[[NDArray[Any], str], lowcast.QuantizedTensor]
    # One of `lowcast quantize`, which stores float scales in the model's type, or the weight's.
    for_checkpoints: bool = False
    model_dtype: np.dtype[Any] | None = None


def _per_row(matrix: NDArray[Any], format: str, maximum: float = 0) -> lowcast.QuantizedTensor:
    return lowcast.dynamic_quant(matrix, format, dst_type_max=maximum)


def _per_row_fp4(matrix: NDArray[Any], format: str) -> lowcast.QuantizedTensor:
    # dynamic_quant has no FP4, but its int8 scales give each row's largest magnitude in one pass.
    stretch = lowcast.format_info("int8").max / lowcast.format_info(format).max
    scale = lowcast.dynamic_quant(matrix, "int8").scale * np.float32(stretch)
    return lowcast.quantize(matrix, format, np.where(scale > 0, scale, np.float32(1)), axis=0)


def _per_tensor(matrix: NDArray[Any], format: str) -> lowcast.QuantizedTensor:
    return lowcast.dynamic_quant(matrix, format, mode="pertensor")


def _per_tensor_clipped(matrix: NDArray[Any], format: str) -> lowcast.QuantizedTensor:
    # No offset, so that the clipping is all that sets this apart from _per_tensor.
    scale, _ = lowcast.ifmr(matrix, with_offset=False)
    return lowcast.quantize(matrix, format, scale)


FORMAT_CANDIDATES = (
    Candidate("int8", "int8", "per channel", _per_row),
    Candidate("int8-tensor", "int8", "per tensor", _per_tensor),
    Candidate("int8-ifmr", "int8", "per tensor, IFMR", _per_tensor_clipped),
    Candidate("e4m3", "float8_e4m3fn", "per channel", _per_row),
    Candidate("e5m2", "float8_e5m2", "per channel", _per_row),
    Candidate("hif8", "hifloat8", "per channel", _per_row),
    Candidate(
        "hif8-15",
        "hifloat8",
        f"per channel, max {_HIFLOAT8_FINEST_MAX}",
        partial(_per_row, maximum=_HIFLOAT8_FINEST_MAX),
    ),
    Candidate("int4", "int4", "per channel", _per_row),
    Candidate("e2m1", "float4_e2m1fn", "per channel", _per_row_fp4),
    Candidate("e1m2", "float4_e1m2fn", "per channel", _per_row_fp4),
)
