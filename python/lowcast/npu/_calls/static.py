"""The calls that convert with scales and offsets given by the caller."""

import torch
from torch import Tensor

import lowcast.torch as ops
from lowcast._ascend.dtype_numbers import name_of

from . import dtypes, rules
from .dtypes import FLOAT8, HIFLOAT8, INT4
from .registry import operator

_INT8 = {"int8": "int8", "qint8": "int8"}
_WHEN_DIVIDING = (
    _INT8
    | {"uint8": "uint8", "quint8": "uint8", "int32": "int32", "qint32": "int32"}
    | FLOAT8
    | HIFLOAT8
)
_WHEN_MULTIPLYING = _INT8 | INT4 | {"int32": "int4"} | FLOAT8 | HIFLOAT8
_FORMAT_BY_STORAGE = {"int8": "int8", "int32": "int4", "uint8": "hifloat8"} | FLOAT8


@operator(
    "(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int axis=1, bool div_mode=True) "
    "-> Tensor"
)
def npu_quantize(
    self: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: int,
    axis: int = 1,
    div_mode: bool = True,
) -> Tensor:
    formats = _WHEN_DIVIDING if div_mode else _WHEN_MULTIPLYING
    format = dtypes.format_of("dtype", dtype, formats, f"with div_mode={div_mode}")
    dtypes.check_packable("self", self, format)
    if not div_mode:
        if axis < -2:
            raise ValueError(f"axis must be -2 or more with div_mode=False, not {axis}")
        axis = min(axis, -1)
    codes = ops.scale_cast(self, format, scales, zero_points, axis=axis, divide=div_mode)
    return dtypes.packed(codes, format)


@operator(
    "(Tensor x, Tensor scale, Tensor group_index, *, Tensor? offset=None, "
    "ScalarType? dst_dtype=None) -> Tensor"
)
def npu_group_quant(
    x: Tensor,
    scale: Tensor,
    group_index: Tensor,
    *,
    offset: Tensor | None = None,
    dst_dtype: torch.dtype | None = None,
) -> Tensor:
    formats = _INT8 | INT4
    name = rules.dtype_name(dst_dtype or torch.int8)
    format = formats[rules.one_of("dst_dtype", name, list(formats), "as a torch.dtype")]
    dtypes.check_packable("x", x, format)
    return dtypes.packed(ops.grouped_scale_cast(x, format, scale, group_index, offset), format)


@operator(
    "(Tensor x, Tensor scale, *, Tensor? offset=None, int? dst_dtype=None, int? src_dtype=None) "
    "-> Tensor"
)
def npu_anti_quant(
    x: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    dst_dtype: int | None = None,
    src_dtype: int | None = None,
) -> Tensor:
    stored = rules.dtype("x", x, list(_FORMAT_BY_STORAGE))
    format = _FORMAT_BY_STORAGE[stored]
    if src_dtype is not None:
        names = list(INT4) if format == "int4" else [format]
        rules.one_of("src_dtype", name_of(src_dtype), names, f"for x of {stored}")
    if format in FLOAT8 | HIFLOAT8:
        rules.dtype("scale", scale, ["float32"], f"for {format}")
        if offset is not None:
            rules.dtype("offset", offset, ["float32"], f"for {format}")
    dtype = torch.float16
    if dst_dtype is not None:
        dtype = dtypes.torch_dtype("dst_dtype", dst_dtype, ["float16", "bfloat16"])
    if format == "int4":
        rules.rank("x", x, 1, 8)
        x = dtypes.unpacked(x)
    return ops.scale_decode(x, format, scale, offset, dtype=dtype)
