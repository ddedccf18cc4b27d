"""Adaptive average pooling of floats and of codes, and its gradient."""

from collections.abc import Sequence
from typing import Any, TypeAlias, overload

import numpy as np

from lowcast import _arrays, _core
from lowcast._arrays import CpuOrGpuArray, TensorLike, cuda

from . import results
from .quantization import read_quantization
from .quantized_tensor import QuantizedTensor

OutputSize: TypeAlias = int | Sequence[int | None]


@overload
def adaptive_avg_pool2d(
    x: QuantizedTensor, output_size: OutputSize, *, out: Any = ..., stream: object = ...
) -> QuantizedTensor: ...
@overload
def adaptive_avg_pool2d(
    x: TensorLike, output_size: OutputSize, *, out: Any = ..., stream: object = ...
) -> CpuOrGpuArray: ...
def adaptive_avg_pool2d(
    x: TensorLike | QuantizedTensor,
    output_size: OutputSize,
    *,
    out: Any = None,
    stream: object = None,
) -> object:
    """Averages the last two axes of ``[C,H,W]`` or ``[N,C,H,W]`` down, or up, to ``output_size``.

    The result keeps the dtype, and is channels-last if ``x`` is. A ``QuantizedTensor`` of int8 or
    uint8, per tensor or per channel on the C axis, is pooled exactly on its codes and keeps its
    scale and zero point.

    Args:
        output_size: ``(height, width)``, or one integer for both. None keeps that axis.
    """
    op = "adaptive_avg_pool2d"
    height, width = _height_and_width(op, "output_size", output_size)
    if isinstance(x, QuantizedTensor):
        gpu = cuda.call_for(op, x.codes, stream)
        target = results.codes_to_fill(op, out, x._quantization, (x.codes,), gpu)
        codes = _core.pool_quantized(x.codes, x._quantization, height, width, target, gpu)
        return results.finish(codes, x._quantization, out, gpu)
    gpu = cuda.call_for(op, x, stream, out)
    pooled = _core.pool(
        _arrays.values(op, "x", x, gpu), height, width, _arrays.output(op, "out", out, gpu), gpu
    )
    return pooled if out is None else out


def adaptive_avg_pool2d_backward(
    grad_output: TensorLike,
    input_size: int | Sequence[int],
    *,
    out: object = None,
    stream: object = None,
) -> CpuOrGpuArray:
    """Returns the gradient of pooling's input, whose height and width were ``input_size``."""
    op = "adaptive_avg_pool2d_backward"
    height, width = _height_and_width(op, "input_size", input_size)
    gpu = cuda.call_for(op, grad_output, stream, out)
    gradient = _core.pool_backward(
        _arrays.values(op, "grad_output", grad_output, gpu),
        height,
        width,
        _arrays.output(op, "out", out, gpu),
        gpu,
    )
    return gradient if out is None else out


def quantized_adaptive_avg_pool2d(
    codes: TensorLike,
    output_size: OutputSize,
    zero_point: TensorLike | None = None,
    *,
    out: object = None,
    stream: object = None,
) -> CpuOrGpuArray:
    """Pools int8 or uint8 codes exactly. There is one zero point, or one per channel."""
    op = "quantized_adaptive_avg_pool2d"
    height, width = _height_and_width(op, "output_size", output_size)
    gpu = cuda.call_for(op, codes, stream, out)
    array = _arrays.codes(op, codes, "int8", gpu)
    axis = None
    if zero_point is not None:
        zero_point = zeros = _arrays.numbers(op, "zero_point", zero_point, gpu)
        if zeros.size != 1:
            axis = -3
            if array.ndim < 3 or zeros.shape != (array.shape[axis],):
                raise ValueError(
                    f"{op}: zero_point must be one value or one per channel of "
                    f"{list(array.shape)}, but its shape is {list(zeros.shape)}"
                )
    format = "uint8" if array.dtype == np.uint8 else "int8"
    # The codes of the result do not depend on the scale.
    quantization = read_quantization(op, array.shape, format, 1, zero_point, axis, None, gpu)
    pooled = _core.pool_quantized(
        array, quantization, height, width, _arrays.output(op, "out", out, gpu), gpu
    )
    return pooled if out is None else out


def _height_and_width(op: str, name: str, size: Any) -> tuple[object, object]:
    if not isinstance(size, Sequence) and np.ndim(size) == 0:
        return size, size
    if len(size) != 2:
        raise ValueError(f"{op}: {name} must be one integer or two, not {size!r}")
    return size[0], size[1]
