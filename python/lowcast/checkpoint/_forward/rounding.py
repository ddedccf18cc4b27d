"""Quantizes and dequantizes a layer's input, as a loader would."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import lowcast
from lowcast._files.activation_scales import InputScales
from lowcast.checkpoint._activations import INT8, InputRounding, rounding_of
from lowcast.checkpoint._schemes import Scheme

_LEAST_SCALE = torch.finfo(torch.float32).tiny


def input_rounding(
    scheme: Scheme, scales: InputScales | None, *, with_offset: bool
) -> Callable[[Tensor], Tensor]:
    """A static scheme that has no `scales`, or ones marked `per_token`, rounds by token."""
    return partial(round_input, rounding_of(scheme, scales, with_offset=with_offset))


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
    # An integer code cannot hold a NaN, so lowcast's operator would hide it.
    is_plain = groups.is_cpu and bool((groups.sum() + scale.sum()).isfinite())
    rounded = (_by_lowcast if is_plain else _by_torch)(rounding, groups, scale, offset)
    return rounded.reshape(len(rows), -1)[:, :columns].reshape(x.shape).to(x.dtype)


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
        top = (most - least) / 2 if rounding.spans_all_codes else most
        return (torch.maximum(-low, high) / top).clamp_(min=_LEAST_SCALE), None
    scale = ((high - low) / (most - least)).clamp_(min=_LEAST_SCALE)
    return scale, (least - low / scale).clamp_(least, most).round_()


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
        return scaled.clamp_(*rounding.limits).to(getattr(torch, rounding.format)).float() * scale
    shift = 0 if offset is None else offset
    return scaled.round_().add_(shift).clamp_(*rounding.limits).sub_(shift).mul_(scale)
