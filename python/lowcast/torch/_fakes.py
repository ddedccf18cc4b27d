"""The shapes, dtypes and strides of results, for tracing and for the ``meta`` device.

The core's ``_spec`` functions take no symbolic sizes, so their rules are repeated here, and a test
holds the two together. Only what a shape depends on is checked; the core checks the rest.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._prims_common import is_contiguous_or_false

import lowcast
from lowcast import _core
from lowcast._ops import nvfp4_quant as nvfp4

from . import _fused, _int_mm, _operators, _products  # noqa: F401  # They define the operators.
from ._library import library, ops
from ._schemas import Pair

Fake = TypeVar("Fake", bound=Callable[..., Any])

_FORMATS = {name: lowcast.format_info(name) for name in lowcast.formats()}


def _fake(function: Fake) -> Fake:
    """Registers a function for the operator of its name. It gets the arguments that it names."""
    op = getattr(ops, function.__name__).default
    # The dispatcher leaves out trailing arguments that have their default.
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    wanted = inspect.signature(function).parameters
    formats = _core.formats(function.__name__)

    def kernel(*arguments: Any) -> Any:
        try:
            _check_one_device(arguments)
            given = defaults | dict(zip(defaults, arguments, strict=False))
            if "format" in given and (format := given["format"]) not in formats:
                raise ValueError(f"format must be one of {', '.join(formats)}, not {format!r}")
            return function(*(given[name] for name in wanted))
        except ValueError as error:
            prefix = f"{function.__name__}: "
            raise ValueError(prefix + str(error).removeprefix(prefix)) from None

    torch.library.register_fake(op, kernel, lib=library)
    return function


@_fake
def cast(x: Tensor, format: str) -> Tensor:
    return _codes(x, format, _layout(x))


@_fake
def decode(codes: Tensor, format: str, dtype: torch.dtype | None) -> Tensor:
    shape = list(codes.shape)
    if _FORMATS[format].bits == 4:
        _check_rank("codes", codes, 1)
        shape[-1] *= 2
    return _empty(codes, shape, dtype or torch.float32, _layout(codes))


@_fake
def quantize(x: Tensor, format: str) -> Tensor:
    return cast(x, format)


@_fake
def dequantize(codes: Tensor, format: str, dtype: torch.dtype | None) -> Tensor:
    return decode(codes, format, dtype)


@_fake
def squared_error(x: Tensor) -> Pair:
    return _empty(x, [], torch.float64), _empty(x, [], torch.float64)


@_fake
def dynamic_quant(
    x: Tensor, format: str, mode: str, symmetric: bool
) -> tuple[Tensor, Tensor, Tensor]:
    _check_rank("x", x, 2 if mode == "perchannel" else 1)
    shapes = {"pertoken": x.shape[:-1], "perchannel": x.shape[:-2] + x.shape[-1:], "pertensor": [1]}
    if mode not in shapes:
        raise ValueError(f"mode must be one of {', '.join(shapes)}, not {mode!r}")
    scale = _empty(x, shapes[mode], torch.float32)
    return _codes(x, format), scale, _empty(x, [0] if symmetric else scale.shape, torch.float32)


@_fake
def quant_max(x: Tensor, format: str) -> Pair:
    return cast(x, format), _empty(x, [1], _result_dtype(x))


@_fake
def grouped_quant_max(x: Tensor, group_list: Tensor, format: str) -> Pair:
    return cast(x, format), _empty(x, [group_list.numel()], _result_dtype(x))


@_fake
def block_quant(x: Tensor, format: str, block: Sequence[int], symmetric: bool) -> list[Tensor]:
    _check_rank("x", x, 2)
    if len(block) != 2:
        raise ValueError(f"block must be (rows, columns), not {block}")
    shape = [*x.shape[:-2], _blocks(x.shape[-2], block[0]), _blocks(x.shape[-1], block[1])]
    zero_points = [] if symmetric else [_empty(x, shape, torch.int32)]
    return [_codes(x, format), _empty(x, shape, torch.float32), *zero_points]


@_fake
def mx_quant(x: Tensor, format: str, axis: int, block_size: int) -> Pair:
    shape = list(x.shape)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis {axis} is out of range for the shape {shape}")
    shape[axis] = _blocks(shape[axis], block_size)
    return _codes(x, format), _empty(x, shape, torch.float8_e8m0fnu)


@_fake
def nvfp4_quant(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    codes = _codes(x, nvfp4.FORMAT)
    scale = _empty(x, [*x.shape[:-1], _blocks(x.shape[-1], nvfp4.BLOCK_SIZE)], torch.float8_e4m3fn)
    return codes, scale, _empty(x, [], torch.float32)


@_fake
def scale_cast(x: Tensor, format: str) -> Tensor:
    return cast(x, format)


@_fake
def grouped_scale_cast(x: Tensor, format: str) -> Tensor:
    return _codes(x, format)


@_fake
def scale_decode(codes: Tensor, format: str, dtype: torch.dtype | None) -> Tensor:
    return decode(codes, format, dtype)


@_fake
def rms_norm(x: Tensor, residual: Tensor | None, return_rstd: bool) -> tuple[Tensor, ...]:
    _check_rank("x", x, 1)
    return (
        _empty(x, x.shape, _result_dtype(x)),
        _empty(x, [0] if residual is None else x.shape, _result_dtype(x)),
        _empty(x, [*x.shape[:-1], 1] if return_rstd else [0], torch.float32),
    )


@_fake
def rms_norm_quant(
    x: Tensor, residual: Tensor | None, return_rstd: bool, format: str, mode: str
) -> tuple[Tensor, ...]:
    y, *extras = rms_norm(x, residual, return_rstd)
    return *_quantized_rows(y, format, mode), *extras


@_fake
def swiglu(x: Tensor) -> Tensor:
    _check_rank("x", x, 1)
    torch._check_value(
        x.shape[-1] % 2 == 0, lambda: "each gate has a value, so the last axis must be even"
    )
    return _empty(x, [*x.shape[:-1], x.shape[-1] // 2], _result_dtype(x))


@_fake
def swiglu_quant(x: Tensor, format: str, mode: str) -> Pair:
    return _quantized_rows(swiglu(x), format, mode)


@_fake
def matmul_epilogue(product: Tensor, dtype: torch.dtype | None) -> Tensor:
    return _empty(product, product.shape, dtype or torch.float32)


@_fake
def ifmr(data: Tensor) -> Pair:
    return _empty(data, [1], torch.float32), _empty(data, [1], torch.float32)


@_fake
def adaptive_avg_pool2d(x: Tensor, output_size: Sequence[int]) -> Tensor:
    _check_rank("x", x, 3, 4)
    for extent in output_size:
        torch._check_value(extent >= 0, lambda: f"the size must not be negative: {output_size}")
    return _empty(x, [*x.shape[:-2], *output_size], _result_dtype(x), _layout(x))


@_fake
def adaptive_avg_pool2d_backward(grad_output: Tensor, input_size: Sequence[int]) -> Tensor:
    return adaptive_avg_pool2d(grad_output, input_size)


@_fake
def quantized_adaptive_avg_pool2d(codes: Tensor, output_size: Sequence[int]) -> Tensor:
    return adaptive_avg_pool2d(codes, output_size)


@_fake
def int_mm(a: Tensor, b: Tensor) -> Tensor:
    _int_mm.check(a, b)
    return _empty(a, [a.shape[0], b.shape[1]], torch.int32)


@_fake
def linear(x: Tensor, out_features: int, dtype: torch.dtype | None) -> Tensor:
    _check_rank("x", x, 1)
    own_dtype = _result_dtype(x) if x.is_floating_point() else torch.float32
    return _empty(x, [*x.shape[:-1], out_features], dtype or own_dtype)


@_fake
def grouped_linear(x: Tensor, out_features: int) -> Tensor:
    return linear(x, out_features, None)


@_fake
def half_linear(x: Tensor, weight: Tensor) -> Tensor:
    _check_rank("weight", weight, 2, 2)
    return linear(x, weight.shape[0], None)


@_fake
def weight_rows(in_features: int, indices: Tensor, dtype: torch.dtype) -> Tensor:
    return _empty(indices, [*indices.shape, in_features], dtype)


def _check_one_device(arguments: Sequence[object]) -> None:
    """One ``meta`` tensor sends a call here, and a result on the CPU would pass for a real one."""
    first, *others = (x.device for x in arguments if isinstance(x, Tensor))
    # A GPU call's scales and other parameters may be on the CPU.
    devices = {str(first), *(str(d) for d in others if (first.type, d.type) != ("cuda", "cpu"))}
    if len(devices) > 1:
        raise ValueError(f"tensors must be on one device, not {' and '.join(sorted(devices))}")


def _layout(x: Tensor) -> list[int] | None:
    """The axes in memory order if ``x`` is channels-last and not also row-major."""
    if not 3 <= x.ndim <= 5 or is_contiguous_or_false(x):
        return None
    channels = 0 if x.ndim == 3 else 1
    order = [*range(channels), *range(channels + 1, x.ndim), channels]
    return order if is_contiguous_or_false(x.permute(order)) else None


def _empty(
    beside: Tensor, shape: Sequence[int], dtype: torch.dtype, layout: list[int] | None = None
) -> Tensor:
    order = layout or list(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=dtype, device=beside.device)


def _codes(x: Tensor, format: str, layout: list[int] | None = None) -> Tensor:
    info = _FORMATS[format]
    shape = list(x.shape)
    if info.bits == 4:
        _check_rank("x", x, 1)
        torch._check_value(
            shape[-1] % 2 == 0,
            lambda: f"{format} packs two codes to a byte, so the last axis must be even",
        )
        shape[-1] //= 2
    return _empty(x, shape, getattr(torch, info.dtype.name), layout)


def _quantized_rows(values: Tensor, format: str, mode: str) -> Pair:
    if mode == "pertoken":
        return dynamic_quant(values, format, mode, True)[:2]
    if mode == "mx":
        return mx_quant(values, format, -1, 32)
    if mode != "static":
        raise ValueError(f"mode must be one of pertoken, static, mx, not {mode!r}")
    return _codes(values, format), _empty(values, [0], torch.float32)


def _result_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.dtype == torch.float64 else x.dtype


def _blocks(extent: int, block: int) -> int:
    if block < 1:
        raise ValueError(f"a block must have positive extents, not {block}")
    return (extent + block - 1) // block


def _check_rank(name: str, x: Tensor, least: int, most: int = 8) -> None:
    if not least <= x.ndim <= most:
        raise ValueError(
            f"{name} must have rank {least} to {most}, but its shape is {list(x.shape)}"
        )
