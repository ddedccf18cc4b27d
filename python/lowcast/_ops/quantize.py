"""Quantization with given scales."""

from collections.abc import Sequence

from lowcast import _arrays, _core
from lowcast._arrays import TensorLike, cuda

from . import results
from .quantization import BlockLike, as_shape, read_quantization, unscaled
from .quantized_tensor import QuantizedTensor


def quantize(
    x: TensorLike,
    format: str,
    scale: TensorLike,
    zero_point: TensorLike | None = None,
    *,
    axis: int | None = None,
    block: BlockLike | None = None,
    global_scale: TensorLike | None = None,
    out: QuantizedTensor | None = None,
    stream: object = None,
) -> QuantizedTensor:
    """Quantizes with given scales, as ONNX's QuantizeLinear does.

    Integer formats get ``clamp(rint(x / scale) + zero_point)``, and NaN becomes the zero point.
    Float formats get ``cast(x / scale)``.

    Args:
        scale: Finite and positive: one value, one per index of ``axis``, or one per block.
        zero_point: Whole numbers that fit the format: one, or as many as there are scales.
        block: The block's extents. Missing leading ones are 1, and edge blocks may be partial.
        global_scale: One finite, positive number that multiplies every scale, in float32.
    """
    op = "quantize"
    gpu = cuda.call_for(op, x, stream, out)
    array = _arrays.values(op, "x", x, gpu)
    quantization = read_quantization(
        op, array.shape, format, scale, zero_point, axis, block, gpu, global_scale=global_scale
    )
    codes = _core.quantize(
        array, quantization, results.codes_to_fill(op, out, quantization, (array,), gpu), gpu
    )
    return results.finish(codes, quantization, out, gpu)


def empty_quantized(
    shape: int | Sequence[int],
    format: str,
    scale: TensorLike,
    zero_point: TensorLike | None = None,
    *,
    channels_last: bool = False,
    axis: int | None = None,
    block: BlockLike | None = None,
    global_scale: TensorLike | None = None,
    device: object = None,
    stream: object = None,
) -> QuantizedTensor:
    """Returns a tensor whose codes are not initialised, for use as ``out``.

    The other arguments are those of ``quantize``. ``channels_last`` needs rank 3 to 5.
    ``device`` is ``cpu``, ``cuda`` or such as ``cuda:1``; by default, that of ``scale``.
    """
    op = "empty_quantized"
    gpu = cuda.call_for(op, scale, stream) if device is None else cuda.call_on(op, device, stream)
    extents = as_shape(op, "shape", shape)
    if axis is not None:
        # Refuses a bad shape before one scale is spread over it.
        _core.empty_codes(extents, unscaled(format), channels_last, gpu)
    quantization = read_quantization(
        op, extents, format, scale, zero_point, axis, block, gpu, global_scale=global_scale
    )
    return results.finish(
        _core.empty_codes(extents, quantization, channels_last, gpu), quantization, None, gpu
    )
