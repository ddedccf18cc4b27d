"""NVFP4: 4-bit floats, an 8-bit float scale for each 16 of them, and one global scale."""

from lowcast import _arrays, _core
from lowcast._arrays import TensorLike, cuda

from . import results
from .quantized_tensor import QuantizedTensor

FORMAT = "float4_e2m1fn"
BLOCK_SIZE = 16


def nvfp4_quant(
    x: TensorLike,
    *,
    global_scale: TensorLike | None = None,
    search: bool = False,
    out: QuantizedTensor | None = None,
) -> QuantizedTensor:
    """Quantizes each run of 16 along the last axis to NVFP4. It runs on the CPU.

    The result has float4_e2m1fn codes, a float8_e4m3fn ``scale`` and a ``global_scale``. A block
    with a NaN or an Inf decodes to NaN.

    Args:
        global_scale: The number that multiplies every scale. The default is
            ``nvfp4_global_scale`` of the greatest finite magnitude in ``x``.
        search: Tries each block's neighbouring scales too, and keeps the one with the least
            squared error.
    """
    op = "nvfp4_quant"
    if cuda.device_of(x) is not None:
        raise ValueError(f"{op}: x is on a GPU, but this runs on the CPU; move it there")
    result = _core.nvfp4_quant(
        _arrays.values(op, "x", x),
        None if global_scale is None else one_number(op, "global_scale", global_scale),
        search,
        results.arrays_to_fill(op, out, FORMAT),
    )
    return results.computed(FORMAT, result, out)


def nvfp4_global_scale(amax: TensorLike) -> float:
    """The global scale for values whose greatest magnitude is ``amax``.

    It is the least power of two that is at least ``amax / 1536``, or 1 if ``amax`` is 0. Use it
    to give several tensors, or the parts of one, the same global scale.
    """
    return _core.nvfp4_global_scale(one_number("nvfp4_global_scale", "amax", amax))


def one_number(op: str, name: str, value: object) -> float:
    array = _arrays.numbers(op, name, value)
    if array.size != 1:
        raise ValueError(f"{op}: {name} must be one value, but its shape is {list(array.shape)}")
    return float(array.item())
