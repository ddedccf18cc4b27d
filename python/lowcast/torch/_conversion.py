"""``QuantizedTensor`` to and from PyTorch's own quantized tensors."""

import numpy as np
import torch
from torch import Tensor

from lowcast import QuantizedTensor, format_info

_FORMATS = {"torch.qint8": "int8", "torch.quint8": "uint8", "torch.qint32": "int32"}


def from_torch(tensor: Tensor) -> QuantizedTensor:
    """Copies a qint8, quint8 or qint32 tensor. Its float64 scales are rounded to float32."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"from_torch: tensor must be a Tensor, not {type(tensor).__name__}")
    if str(tensor.dtype) not in _FORMATS:
        raise TypeError(f"from_torch: tensor must be qint8, quint8 or qint32, not {tensor.dtype}")
    if tensor.qscheme() == torch.per_tensor_affine:
        scale, zero_point, axis = np.array(tensor.q_scale()), tensor.q_zero_point(), None
    else:
        scale = tensor.q_per_channel_scales().numpy(force=True).copy()
        zero_point = tensor.q_per_channel_zero_points().numpy(force=True).copy()
        axis = tensor.q_per_channel_axis()

    with np.errstate(all="ignore"):
        rounded = scale.astype(np.float32)
    lost = (np.isinf(rounded) & np.isfinite(scale)) | ((rounded == 0) & (scale != 0))
    if lost.any():
        raise ValueError(f"from_torch: the scale {scale[lost][0]} is out of float32's range")
    codes = tensor.int_repr().numpy(force=True)
    try:
        return QuantizedTensor(codes, _FORMATS[str(tensor.dtype)], rounded, zero_point, axis=axis)
    except ValueError as error:
        raise ValueError(str(error).replace("QuantizedTensor", "from_torch", 1)) from None


def to_torch(q: QuantizedTensor) -> Tensor:
    """Copies an int8, uint8 or int32 tensor that is quantized per tensor or per channel."""
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"to_torch: q must be a QuantizedTensor, not {type(q).__name__}")
    if q.format not in _FORMATS.values():
        raise ValueError(f"to_torch: PyTorch has no quantized tensor of the format {q.format}")
    if q.qscheme == "per_block_affine":
        raise ValueError(f"to_torch: PyTorch has no {q.qscheme} tensor; the block is {q.block}")

    # A copy, since torch takes neither negative strides nor read-only memory.
    codes = torch.from_numpy(q.codes.copy(order="K"))
    products = q.scale.astype(np.float32) * (1 if q.global_scale is None else q.global_scale)
    scale = torch.from_numpy(products.astype(np.float64).ravel())
    offsets = np.zeros(q.scale.size) if q.zero_point is None else q.zero_point.astype(np.float64)
    zero_point = torch.from_numpy(offsets.ravel())
    limits = format_info(q.format)
    if zero_point.equal(zero_point.round().clamp(limits.min, limits.max)):
        zero_point = zero_point.long()
    elif q.axis is not None and q.format != "int32":
        scale, zero_point = scale.float(), zero_point.float()
    else:
        raise ValueError(
            f"to_torch: PyTorch's {q.qscheme} tensors of {q.format} need whole zero points that "
            f"fit the format, not {q.zero_point}"
        )
    if q.axis is None:
        return torch._make_per_tensor_quantized_tensor(codes, scale.item(), zero_point.item())
    tensor = torch._make_per_channel_quantized_tensor(codes, scale, zero_point, q.axis)
    if codes.is_contiguous(memory_format=torch.channels_last):
        return tensor.contiguous(memory_format=torch.channels_last)
    return tensor
