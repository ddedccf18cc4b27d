"""The values of a quantized tensor."""

from numpy.typing import DTypeLike

from lowcast._arrays import CpuOrGpuArray

from .quantized_tensor import QuantizedTensor, checked


def dequantize(
    q: QuantizedTensor, dtype: DTypeLike = "float32", *, out: object = None, stream: object = None
) -> CpuOrGpuArray:
    """The same as ``q.dequantize(dtype)``."""
    return checked("dequantize", "q", q).dequantize(dtype, out=out, stream=stream)
