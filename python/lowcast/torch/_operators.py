"""The operators, with keywords, defaults and Python numbers in place of small tensors.

Each signature here is also the operator's schema in ``torch.ops.lowcast``.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _traced_numbers as traced
from ._library import ops
from ._schemas import Block, Numbers, OutputSize, Pair, operator


@operator()
def cast(x: Tensor, format: str, *, rounding: str | None = None, saturate: bool = True) -> Tensor:
    """Rounds each element once, and returns the format's codes. See ``lowcast.cast``."""
    return ops.cast.default(x, format, rounding, saturate)


@operator()
def decode(codes: Tensor, format: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns the values of codes, rounded once to float32, float16 or bfloat16."""
    return ops.decode.default(codes, format, _dtype("decode", "dtype", dtype))


@operator()
def quantize(
    x: Tensor,
    format: str,
    scale: Numbers,
    zero_point: Numbers | None = None,
    *,
    axis: int | None = None,
    block: Block | None = None,
    global_scale: Numbers | None = None,
) -> Tensor:
    """Returns the codes for given scales, as ONNX's QuantizeLinear. See ``lowcast.quantize``."""
    if traced.go_unchecked(x):
        traced.check_scales("quantize", scale)
        if global_scale is not None:
            traced.check_scales("quantize", global_scale)
        traced.check_zero_points("quantize", zero_point, format)
    return ops.quantize.default(
        x,
        format,
        _floats(scale, x),
        _whole(zero_point, x),
        axis,
        _extents(block),
        _floats(global_scale, x),
    )


@operator()
def dequantize(
    codes: Tensor,
    format: str,
    scale: Numbers,
    zero_point: Numbers | None = None,
    *,
    axis: int | None = None,
    block: Block | None = None,
    dtype: torch.dtype = torch.float32,
    global_scale: Numbers | None = None,
) -> Tensor:
    """Returns ``(decode(codes) - zero_point) * scale`` in float32, then rounded to ``dtype``.

    A ``global_scale`` multiplies every scale first.
    """
    return ops.dequantize.default(
        codes,
        format,
        _floats(scale, codes),
        _whole(zero_point, codes),
        axis,
        _extents(block),
        _dtype("dequantize", "dtype", dtype),
        _floats(global_scale, codes),
    )


@operator(results=2)
def squared_error(
    x: Tensor,
    codes: Tensor,
    format: str,
    scale: Numbers,
    zero_point: Numbers | None = None,
    *,
    axis: int | None = None,
    block: Block | None = None,
    global_scale: Numbers | None = None,
) -> Pair:
    """Returns ``(signal, noise)``: the float64 sums of ``x**2`` and of the squared errors."""
    signal, noise = ops.squared_error.default(
        x,
        codes,
        format,
        _floats(scale, x),
        _whole(zero_point, x),
        axis,
        _extents(block),
        _floats(global_scale, x),
    )
    return signal, noise


@operator(results=3)
def dynamic_quant(
    x: Tensor,
    format: str = "int8",
    *,
    mode: str = "pertoken",
    symmetric: bool = True,
    smooth_scales: Numbers | None = None,
    group_index: Numbers | None = None,
    dst_type_max: float = 0.0,
) -> tuple[Tensor, ...]:
    """Returns ``(codes, scale)``, or ``(codes, scale, zero_point)`` if not ``symmetric``.

    The scales are taken from ``x * smooth_scales``. See ``lowcast.dynamic_quant``.
    """
    if traced.go_unchecked(x):
        traced.check_group_ends("dynamic_quant", "group_index", group_index, x.shape[:-1])
    codes, scale, zero_point = ops.dynamic_quant.default(
        x, format, mode, symmetric, _floats(smooth_scales, x), _whole(group_index, x), dst_type_max
    )
    return (codes, scale) if symmetric else (codes, scale, zero_point)


@operator(results=2)
def quant_max(x: Tensor, scale: Numbers, format: str, *, rounding: str | None = None) -> Pair:
    """Returns the codes of ``x * scale``, and ``max(abs(x))``. See ``lowcast.quant_max``."""
    if traced.go_unchecked(x):
        traced.check_scales("quant_max", scale)
    codes, amax = ops.quant_max.default(x, _floats(scale, x), format, rounding)
    return codes, amax


@operator(results=2)
def grouped_quant_max(
    x: Tensor, scale: Numbers, group_list: Numbers, format: str, *, rounding: str | None = None
) -> Pair:
    """``quant_max`` for groups of rows, whose cumulative ends are ``group_list``."""
    if traced.go_unchecked(x):
        traced.check_group_ends("grouped_quant_max", "group_list", group_list, x.shape[:1])
        if not isinstance(group_list, Tensor):  # Otherwise any group may be empty.
            traced.check_scales("grouped_quant_max", scale, group_list)
    codes, amax = ops.grouped_quant_max.default(
        x, _floats(scale, x), _whole(group_list, x), format, rounding
    )
    return codes, amax


@operator(results=None)
def block_quant(
    x: Tensor,
    format: str,
    block: Block = (1, 128),
    *,
    scale_dtype: torch.dtype = torch.float32,
    dst_type_max: float = 0.0,
    max_scale: float = math.inf,
    symmetric: bool = True,
    search: bool = False,
) -> tuple[Tensor, ...]:
    """Returns ``(codes, scale)``, or ``(codes, scale, zero_point)`` if not ``symmetric``.

    There is a scale for each block. See ``lowcast.block_quant``.
    """
    extents = _extents(block)
    parts = ops.block_quant.default(
        x,
        format,
        [1, *extents] if extents is not None and len(extents) == 1 else extents,
        _dtype("block_quant", "scale_dtype", scale_dtype),
        dst_type_max,
        None if max_scale == math.inf else max_scale,
        symmetric,
        search,
    )
    return tuple(parts)


@operator(results=2)
def mx_quant(
    x: Tensor,
    format: str,
    *,
    axis: int = -1,
    block_size: int = 32,
    scale_rule: str = "floor",
    rounding: str | None = None,
    dst_type_max: float = 0.0,
    min_amax: float = 0.0,
    bfloat16_amax: bool = False,
) -> Pair:
    """Returns ``(codes, scale)``, with ``float8_e8m0fnu`` scales. See ``lowcast.mx_quant``."""
    codes, scale = ops.mx_quant.default(
        x, format, axis, block_size, scale_rule, rounding, dst_type_max, min_amax, bfloat16_amax
    )
    return codes, scale


@operator(results=3)
def nvfp4_quant(
    x: Tensor, *, global_scale: Numbers | None = None, search: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns ``(codes, scale, global_scale)``, on the CPU. See ``lowcast.nvfp4_quant``."""
    codes, scale, found = ops.nvfp4_quant.default(x, _floats(global_scale, x), search)
    return codes, scale, found


@operator()
def scale_cast(
    x: Tensor,
    format: str,
    scale: Numbers,
    offset: Numbers | None = None,
    *,
    axis: int = -1,
    divide: bool = False,
) -> Tensor:
    """Returns the saturated codes of ``x * scale + offset``, or of ``x / scale + offset``.

    ``scale`` and ``offset`` are each one value, or one per index of ``axis``. NaN gives code 0.
    """
    return ops.scale_cast.default(x, format, _floats(scale, x), _floats(offset, x), axis, divide)


@operator()
def grouped_scale_cast(
    x: Tensor, format: str, scale: Numbers, group_index: Numbers, offset: Numbers | None = None
) -> Tensor:
    """Returns the saturated codes of ``x * scale[group] + offset``.

    ``x`` is ``[S, H]``, ``scale`` is ``[E, H]`` and ``offset`` is one value. ``group_index`` holds
    the groups' cumulative ends over the rows.
    """
    if traced.go_unchecked(x):
        traced.check_group_ends("grouped_scale_cast", "group_index", group_index, x.shape[:1])
    return ops.grouped_scale_cast.default(
        x, format, _floats(scale, x), _whole(group_index, x), _floats(offset, x)
    )


@operator()
def scale_decode(
    codes: Tensor,
    format: str,
    scale: Numbers,
    offset: Numbers | None = None,
    *,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Returns ``(decode(codes) + offset) * scale``, each one value or one per column."""
    return ops.scale_decode.default(
        codes,
        format,
        _floats(scale, codes),
        _floats(offset, codes),
        _dtype("scale_decode", "dtype", dtype),
    )


@operator()
def matmul_epilogue(
    product: Tensor,
    scale: Numbers,
    *,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    offset: Numbers | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Scales an int32 or float32 matrix product, adds a bias and casts, in one pass.

    Args:
        scale: One value, or one per column.
        pertoken_scale: One per row. For a float ``dtype`` only.
        bias: One per column. An int32 bias is added before the scales, and a float one after.
        offset: One value, or one per column. For ``torch.int8`` only.
        dtype: A float type, ``torch.int8``, or ``torch.int32`` for unscaled sums that fit it.
    """
    return ops.matmul_epilogue.default(
        product,
        _floats(scale, product),
        pertoken_scale,
        bias,
        _floats(offset, product),
        _dtype("matmul_epilogue", "dtype", dtype),
    )


@operator(results=2)
def ifmr(
    data: Tensor,
    data_min: Numbers | None = None,
    data_max: Numbers | None = None,
    cumsum: Numbers | None = None,
    *,
    min_percentile: float = 0.999999,
    max_percentile: float = 0.999999,
    search_start: float = 0.7,
    search_end: float = 1.3,
    search_step: float = 0.01,
    with_offset: bool = True,
    bits: int = 8,
    ascend_epsilon: bool = False,
) -> Pair:
    """Returns the ``(scale, offset)`` with the least squared error. See ``lowcast.ifmr``.

    With ``ascend_epsilon``, a scale below float32's epsilon becomes 1, as in Ascend's operator.
    """
    scale, offset = ops.ifmr.default(
        data,
        _floats(data_min, data),
        _floats(data_max, data),
        _whole(cumsum, data),
        min_percentile,
        max_percentile,
        search_start,
        search_end,
        search_step,
        with_offset,
        bits,
        ascend_epsilon,
    )
    return scale, offset


@operator()
def adaptive_avg_pool2d(x: Tensor, output_size: OutputSize) -> Tensor:
    """Averages the last two axes down, or up, to ``output_size``. It is differentiable.

    Args:
        output_size: ``(height, width)``, or one integer for both. None keeps that axis.
    """
    size = _height_and_width("adaptive_avg_pool2d", "output_size", x, output_size)
    return ops.adaptive_avg_pool2d.default(x, size)


@operator()
def adaptive_avg_pool2d_backward(grad_output: Tensor, input_size: OutputSize) -> Tensor:
    """Returns the gradient of pooling's input, whose height and width were ``input_size``."""
    size = _height_and_width("adaptive_avg_pool2d_backward", "input_size", grad_output, input_size)
    return ops.adaptive_avg_pool2d_backward.default(grad_output, size)


@operator()
def quantized_adaptive_avg_pool2d(
    codes: Tensor, output_size: OutputSize, zero_point: Numbers | None = None
) -> Tensor:
    """Pools int8 or uint8 codes exactly. There is one zero point, or one per channel."""
    size = _height_and_width("quantized_adaptive_avg_pool2d", "output_size", codes, output_size)
    if traced.go_unchecked(codes):
        format = "uint8" if codes.dtype == torch.uint8 else "int8"
        traced.check_zero_points("quantized_adaptive_avg_pool2d", zero_point, format)
    return ops.quantized_adaptive_avg_pool2d.default(codes, size, _whole(zero_point, codes))


def _as_tensor(numbers: Numbers | None, beside: Tensor, dtype: torch.dtype) -> Tensor | None:
    if numbers is None or isinstance(numbers, Tensor):
        return numbers
    # If it is no tensor, the operator says so.
    device = beside.device if isinstance(beside, Tensor) else None
    if device is not None and device.type == "cuda" and not torch.compiler.is_compiling():
        # torch's copy to the GPU would wait for it, and cannot be captured. The core's does not,
        # and it checks the values. In a compiled graph, they are a constant that is there already.
        device = torch.device("cpu")
    return torch.tensor(numbers, dtype=dtype, device=device)


def _floats(numbers: Numbers | None, beside: Tensor) -> Tensor | None:
    return _as_tensor(numbers, beside, torch.float32)


def _whole(numbers: Numbers | None, beside: Tensor) -> Tensor | None:
    """float64 holds every count exactly, and keeps a fraction for the operator to judge."""
    return _as_tensor(numbers, beside, torch.int64 if isinstance(numbers, int) else torch.float64)


def _extents(block: Block | None) -> Sequence[int] | None:
    return block if block is None or isinstance(block, Sequence) else [block]


def _dtype(op: str, name: str, dtype: torch.dtype) -> torch.dtype:
    """torch would take an integer here for a dtype's number, unchecked."""
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{op}: {name} must be a torch.dtype, not {dtype!r}")
    return dtype


def _height_and_width(op: str, name: str, x: Tensor, given: OutputSize) -> list[int]:
    sizes = list(given) if isinstance(given, Sequence) else [given, given]
    if len(sizes) != 2:
        raise ValueError(f"{op}: {name} must be one integer or two, not {given!r}")
    # The operator refuses a tensor with too few axes.
    kept = (0, 0, *x.shape)[-2:]
    return [own if size is None else size for size, own in zip(sizes, kept, strict=True)]
