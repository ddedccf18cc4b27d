"""The calls that measure their input: per row, per block, or for the next step's scale."""

from typing import Any

import numpy as np
from torch import Tensor

import lowcast.torch as ops

from . import dtypes, rules
from .dtypes import FLOAT8, HIFLOAT8, INT4, INT8
from .registry import operator

_DYNAMIC_QUANT_ARGUMENTS = (
    "(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, int? dst_type=None, "
    'str quant_mode="pertoken", float dst_type_max=0.0)'
)


@operator(f"{_DYNAMIC_QUANT_ARGUMENTS} -> (Tensor, Tensor)")
def npu_dynamic_quant(input: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return _dynamic_quant(input, symmetric=True, **options)


@operator(f"{_DYNAMIC_QUANT_ARGUMENTS} -> (Tensor, Tensor, Tensor)")
def npu_dynamic_quant_asymmetric(input: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return _dynamic_quant(input, symmetric=False, **options)


def _dynamic_quant(
    input: Tensor,
    *,
    symmetric: bool,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: int | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, ...]:
    input_dtype = rules.dtype("input", input, ["float16", "bfloat16"])
    rules.rank("input", input, 2, 8)
    if smooth_scales is not None:
        rules.dtype("smooth_scales", smooth_scales, [input_dtype], "like the input's")
    if group_index is not None:
        rules.at_most("group_index", group_index, 1024, "experts")
    rules.one_of("quant_mode", quant_mode, ["pertoken", "perchannel", "pertensor"])
    format = "int8"
    if dst_type is not None:
        format = dtypes.format_of("dst_type", dst_type, INT8 | INT4 | FLOAT8 | HIFLOAT8)
    dtypes.check_packable("input", input, format)

    codes, *parameters = ops.dynamic_quant(
        input,
        format,
        mode=quant_mode,
        symmetric=symmetric,
        smooth_scales=smooth_scales,
        group_index=group_index,
        dst_type_max=dst_type_max,
    )
    return dtypes.packed(codes, format), *parameters


@operator(
    '(Tensor x, *, float min_scale=0.0, str round_mode="rint", int dst_type=1, '
    "int row_block_size=1, int col_block_size=128, float dst_type_max=0.0) "
    "-> (Tensor y, Tensor scale)"
)
def npu_dynamic_block_quant(
    x: Tensor,
    *,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: int = 1,
    row_block_size: int = 1,
    col_block_size: int = 128,
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    rules.rank("x", x, 2, 3)
    format = dtypes.format_of("dst_type", dst_type, INT8 | FLOAT8 | HIFLOAT8)
    rounding = "round" if format == "hifloat8" else "rint"
    rules.one_of("round_mode", round_mode, [rounding], f"for {format}")
    rules.one_of("row_block_size", row_block_size, [1, 64, 128, 256, 512])
    rules.one_of("col_block_size", col_block_size, [64, 128, 192, 256])
    if not min_scale >= 0:
        raise ValueError(f"min_scale must be 0 or more, not {min_scale}")
    # It bounds the factor that x is multiplied by, which is the scale's reciprocal.
    with np.errstate(divide="ignore", over="ignore"):
        max_scale = float(1 / np.float32(abs(min_scale)))

    codes, scale = ops.block_quant(
        x, format, (row_block_size, col_block_size), dst_type_max=dst_type_max, max_scale=max_scale
    )
    return codes, scale


@operator(
    '(Tensor x, Tensor scale, *, str round_mode="rint", int dst_dtype=291, '
    "Tensor? group_list=None) -> (Tensor, Tensor)"
)
def npu_quant_max(
    x: Tensor,
    scale: Tensor,
    *,
    round_mode: str = "rint",
    dst_dtype: int = 291,
    group_list: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    format = dtypes.format_of("dst_dtype", dst_dtype, FLOAT8 | HIFLOAT8)
    roundings = ["round", "hybrid"] if format == "hifloat8" else ["rint"]
    rules.one_of("round_mode", round_mode, roundings, f"for {format}")
    rules.dtype("scale", scale, ["float32"])
    if group_list is None:
        return ops.quant_max(x, scale, format, rounding=round_mode)
    rules.dtype("group_list", group_list, ["int64"])
    rules.at_most("group_list", group_list, 384, "groups")
    return ops.grouped_quant_max(x, scale, group_list, format, rounding=round_mode)


@operator(
    "(Tensor data, Tensor data_min, Tensor data_max, Tensor cumsum, float min_percentile, "
    "float max_percentile, float search_start, float search_end, float search_step, "
    "bool with_offset) -> (Tensor, Tensor)"
)
def npu_ifmr(
    data: Tensor,
    data_min: Tensor,
    data_max: Tensor,
    cumsum: Tensor,
    min_percentile: float,
    max_percentile: float,
    search_start: float,
    search_end: float,
    search_step: float,
    with_offset: bool,
) -> tuple[Tensor, Tensor]:
    rules.dtype("data", data, ["float32", "float16"])
    rules.dtype("cumsum", cumsum, ["int32"])
    rules.at_most("cumsum", cumsum, 8192, "bins")
    scale, offset = ops.ifmr(
        data,
        data_min,
        data_max,
        cumsum,
        min_percentile=min_percentile,
        max_percentile=max_percentile,
        search_start=search_start,
        search_end=search_end,
        search_step=search_step,
        with_offset=with_offset,
        ascend_epsilon=True,
    )
    return scale.reshape(data_min.shape), offset.reshape(data_min.shape)
