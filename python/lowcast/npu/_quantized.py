"""Making and pooling PyTorch's own quantized tensors on the device, by lowcast's kernels."""

import functools
from collections.abc import Sequence

import torch

from ._kernels import call_lowcast, check_on_device
from ._pooling import check_arguments

_FORMATS = {"torch.qint8": "int8", "torch.quint8": "uint8", "torch.qint32": "int32"}


def register(library: torch.library.Library) -> None:
    library.impl("quantize_per_tensor", _per_tensor, "PrivateUse1")
    library.impl("quantize_per_tensor.tensor_qparams", _per_tensor_of_tensors, "PrivateUse1")
    library.impl("quantize_per_tensor.tensors", _per_tensor_of_each, "PrivateUse1")
    library.impl("quantize_per_tensor_dynamic", _per_tensor_dynamic, "PrivateUse1")
    library.impl("quantize_per_channel", _per_channel, "PrivateUse1")
    library.impl("_adaptive_avg_pool2d", _pool, "QuantizedPrivateUse1")
    library.impl("adaptive_avg_pool2d", _pool, "QuantizedPrivateUse1")


def _per_tensor(x: torch.Tensor, scale: float, zero_point: int, dtype: torch.dtype) -> torch.Tensor:
    scales = torch.tensor([abs(scale)], dtype=torch.float32, device=x.device)
    zero_points = torch.tensor([zero_point], device=x.device)
    codes = _codes(-x if scale < 0 else x, scales, zero_points, dtype, None)
    return torch._make_per_tensor_quantized_tensor(codes, scale, zero_point)


def _per_tensor_of_tensors(
    x: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    check_on_device("quantize_per_tensor", self=x)
    return _per_tensor(x, float(scale), int(zero_point), dtype)


def _per_tensor_of_each(
    tensors: list[torch.Tensor], scales: torch.Tensor, zero_points: torch.Tensor, dtype: torch.dtype
) -> list[torch.Tensor]:
    return [
        _per_tensor_of_tensors(x, scales[index], zero_points[index], dtype)
        for index, x in enumerate(tensors)
    ]


def _per_tensor_dynamic(x: torch.Tensor, dtype: torch.dtype, reduce_range: bool) -> torch.Tensor:
    """torch chooses the scale and the zero point."""
    q = torch.quantize_per_tensor_dynamic(x.cpu(), dtype, reduce_range)
    return _per_tensor(x, q.q_scale(), q.q_zero_point(), dtype) if q.is_quantized else q.npu()


def _per_channel(
    x: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor, axis: int, dtype: torch.dtype
) -> torch.Tensor:
    check_on_device("quantize_per_channel", self=x, scales=scales, zero_points=zero_points)
    if zero_points.is_floating_point():
        raise NotImplementedError(
            "the npu stand-in lacks quantize_per_channel with floating-point zero_points"
        )
    if not 0 <= axis < x.dim():
        raise RuntimeError(f"quantize_per_channel: axis {axis} is out of range for {list(x.shape)}")
    codes = _codes(*_with_positive_scales(x, scales.float(), axis), zero_points, dtype, axis)
    # The quantizer would share a float64 or int64 argument with the caller.
    return torch._make_per_channel_quantized_tensor(
        codes, scales.clone(), zero_points.clone(), axis
    )


def _with_positive_scales(
    x: torch.Tensor, scales: torch.Tensor, axis: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same quotients, for lowcast's kernel. torch also takes a negative scale, and 0."""
    is_refused = scales <= 0
    if scales.shape != (x.shape[axis],) or not is_refused.any():
        return x, scales
    signs = torch.where(is_refused, scales.sign(), 1).view(-1, *[1] * (x.dim() - 1 - axis))
    return x / signs, torch.where(scales == 0, 1, scales.abs())


def _codes(
    x: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor,
    dtype: torch.dtype,
    axis: int | None,
) -> torch.Tensor:
    if str(dtype) not in _FORMATS:
        raise NotImplementedError(f"the npu stand-in lacks quantizing to {dtype}")
    format_name = _FORMATS[str(dtype)]
    return call_lowcast("quantize", x.detach(), format_name, scale, zero_point.long(), axis)


def _pool(q: torch.Tensor, output_size: Sequence[int]) -> torch.Tensor:
    check_arguments(q, output_size)
    if q.dtype not in (torch.qint8, torch.quint8):
        raise NotImplementedError(f"the npu stand-in lacks adaptive_avg_pool2d of {q.dtype}")
    pool = functools.partial(call_lowcast, "quantized_adaptive_avg_pool2d")
    if q.qscheme() == torch.per_tensor_affine:
        codes = pool(q.int_repr(), output_size, torch.tensor([q.q_zero_point()], device=q.device))
        return torch._make_per_tensor_quantized_tensor(codes, q.q_scale(), q.q_zero_point())
    axis = q.q_per_channel_axis()
    if q.qscheme() != torch.per_channel_affine or axis != q.dim() - 3:
        raise NotImplementedError(
            f"the npu stand-in lacks adaptive_avg_pool2d of a {q.qscheme()} tensor on axis {axis}"
        )
    zero_points = q.q_per_channel_zero_points()
    codes = pool(q.int_repr(), output_size, zero_points)
    return torch._make_per_channel_quantized_tensor(
        codes, q.q_per_channel_scales(), zero_points, axis
    )
