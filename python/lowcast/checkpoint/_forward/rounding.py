"""Quantizes and dequantizes a layer's input, as a loader would."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import lowcast
from lowcast._files.activation_scales import InputScales
from lowcast.checkpoint._activations import FP4, FP8, INT8, InputRounding, rounding_of
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._streamed import FLOAT32, Array

_LEAST_SCALE = torch.finfo(torch.float32).tiny
# By the rule `even`, a largest magnitude from this share of a power of two counts as that power.
_ROUNDS_UP = 0.875


def input_rounding(
    scheme: Scheme,
    scales: InputScales | None,
    global_scale: float | None = None,
    *,
    with_offset: bool,
    module: str = "",
) -> Callable[[Tensor], Tensor]:
    """A static scheme that has no `scales`, or ones marked `per_token`, rounds by token."""
    rounding = rounding_of(scheme, scales, global_scale, with_offset=with_offset, module=module)
    return partial(round_input, rounding)


def round_input(rounding: InputRounding | None, x: Tensor) -> Tensor:
    """A new tensor like `x`, or with no rounding `x` itself. NaN stays NaN."""
    if rounding is None or not x.numel():
        return x
    columns = x.shape[-1]
    size = rounding.group_size or columns
    rows = x.detach().reshape(-1, columns).float()
    if spare := -columns % size:
        rows = torch.nn.functional.pad(rows, (0, spare))  # Every range holds 0 already.
    groups = rows.reshape(-1, size).contiguous()
    scale, offset = _scales(rounding, groups)
    if rounding.ties_away:  # A tie's last bit is 0. Setting it makes no other value a tie.
        groups = (groups.view(torch.int32) | 1).view(torch.float32)
    # An integer code cannot hold a NaN, so lowcast's operator would hide it.
    is_plain = groups.is_cpu and bool((groups.sum() + scale.sum()).isfinite())
    rounded = (_by_lowcast if is_plain else _by_torch)(rounding, groups, scale, offset)
    return rounded.reshape(len(rows), -1)[:, :columns].reshape(x.shape).to(x.dtype)


def round_cached(x: Tensor, scale: Array) -> Tensor:
    """Keys or values, `[B, heads, T, width]`, as an FP8 cache holds them."""
    step = torch.tensor(scale.astype(FLOAT32), device=x.device).view(-1, 1, 1)
    return _cast(x.float() / step, FP8).mul_(step).to(x.dtype)


def dequantized(codes: lowcast.QuantizedTensor) -> Tensor:
    """In torch's own memory, since the last bits of a product may depend on its alignment."""
    values = torch.empty(codes.shape, dtype=torch.float32)
    codes.dequantize(out=values.numpy())
    return values


def _scales(rounding: InputRounding, groups: Tensor) -> tuple[Tensor, Tensor | None]:
    """A column of scales, and one of offsets if there are any."""
    if rounding.scale is not None:
        scale = groups.new_full((len(groups), 1), rounding.scale)
        return scale, torch.full_like(scale, rounding.offset) if rounding.offset else None
    least, most = rounding.limits
    low = groups.amin(1, keepdim=True).clamp_(max=0)
    high = groups.amax(1, keepdim=True).clamp_(min=0)
    if rounding.symmetric:
        return _symmetric_scales(rounding, torch.maximum(-low, high)).clamp_(min=_LEAST_SCALE), None
    scale = ((high - low) / (most - least)).clamp_(min=_LEAST_SCALE)
    return scale, (least - low / scale).clamp_(least, most).round_()


def _symmetric_scales(rounding: InputRounding, amax: Tensor) -> Tensor:
    least, most = rounding.limits
    if rounding.scale_rule:
        (fraction, exponent), (top_fraction, top_exponent) = amax.frexp(), math.frexp(most)
        if rounding.scale_rule == "even":
            exponent += fraction >= _ROUNDS_UP
        elif rounding.scale_rule == "ceil":
            exponent += fraction > top_fraction
        return (exponent - top_exponent).float().exp2_()
    scale = amax / ((most - least) / 2 if rounding.spans_all_codes else most)
    if rounding.global_scale is None:
        return scale
    inverse = 1 / rounding.global_scale
    scale = _cast(scale.mul_(inverse), FP8).div_(inverse)
    # A group that is too small for any scale becomes zeros, as in the loaders' kernels.
    return scale.masked_fill_(scale == 0, 1 / inverse)


def _by_lowcast(
    rounding: InputRounding, groups: Tensor, scale: Tensor, offset: Tensor | None
) -> Tensor:
    zero_point = None if offset is None else offset.int().numpy().ravel()
    codes = lowcast.quantize(
        groups.numpy(), rounding.format, scale.numpy().ravel(), zero_point, axis=0
    )
    return dequantized(codes)


def _by_torch(
    rounding: InputRounding, groups: Tensor, scale: Tensor, offset: Tensor | None
) -> Tensor:
    scaled = groups / scale
    if rounding.format != INT8:
        return _cast(scaled, rounding.format) * scale
    shift = 0 if offset is None else offset
    return scaled.round_().add_(shift).clamp_(*rounding.limits).sub_(shift).mul_(scale)


def _cast(x: Tensor, format: str) -> Tensor:
    """The nearest values of a float format, in float32. It overwrites `x`."""
    most = lowcast.format_info(format).max
    x.clamp_(-most, most)
    if format != FP4:
        return x.to(getattr(torch, format)).float()
    # torch has no cast to it. Its values are 0.5 apart up to 2, then 1 apart, and from 4 on 2.
    step = (x.abs().frexp().exponent.clamp_(min=1) - 2).float().exp2_()
    return x.div_(step).round_().mul_(step)
