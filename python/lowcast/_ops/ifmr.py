"""Choosing a scale and an offset from data."""

from typing import Any

from lowcast import _arrays, _core
from lowcast._arrays import Array, CpuOrGpuArray, TensorLike, cuda
from lowcast._arrays.cuda import Call


def ifmr(
    data: TensorLike,
    data_min: TensorLike | None = None,
    data_max: TensorLike | None = None,
    cumsum: TensorLike | None = None,
    *,
    min_percentile: float = 0.999999,
    max_percentile: float = 0.999999,
    search_start: float = 0.7,
    search_end: float = 1.3,
    search_step: float = 0.01,
    with_offset: bool = True,
    bits: int = 8,
    ascend_epsilon: bool = False,
    out: tuple[Any, Any] | None = None,
    stream: object = None,
) -> tuple[CpuOrGpuArray, CpuOrGpuArray]:
    """Returns the ``(scale, offset)`` whose clipping range gives the least squared error.

    Both are float32 of shape ``[1]``, and ``quantize(x, "int8", *ifmr(x))`` works as written.

    Args:
        data: Finite, and not empty.
        data_min, data_max, cumsum: All three, as Ascend's operator takes them, or none. ``cumsum``
            is the cumulative histogram of equal bins over ``[data_min, data_max]``. Without them,
            the starting range comes from the data's exact order statistics.
        min_percentile, max_percentile: The share of the data, in (0.5, 1], that each end of the
            starting range leaves inside.
        search_start, search_end, search_step: The candidates for the upper end, as factors of the
            starting one. At most 4,096.
        with_offset: If false, the range is symmetric and the offset is 0.
        bits: The width of the signed integers, from 2 to 16.
        ascend_epsilon: If true, a scale below float32's epsilon becomes 1, as in Ascend's operator.
    """
    op = "ifmr"
    gpu = cuda.call_for(op, data, stream, out)
    result = _core.ifmr(
        _arrays.values(op, "data", data, gpu),
        _histogram(gpu, data_min=data_min, data_max=data_max, cumsum=cumsum),
        min_percentile,
        max_percentile,
        (search_start, search_end, search_step),
        with_offset,
        bits,
        ascend_epsilon,
        *_arrays.output_pair(op, ("scale", "offset"), out, gpu),
        gpu,
    )
    return result if out is None else out


def _histogram(gpu: Call | None, **inputs: TensorLike | None) -> tuple[float, float, Array] | None:
    missing = [name for name, value in inputs.items() if value is None]
    if len(missing) == len(inputs):
        return None
    if missing:
        raise ValueError(
            f"ifmr: give data_min, data_max and cumsum together; {' and '.join(missing)} missing"
        )
    low, high, cumsum = (_on_host(name, value, gpu) for name, value in inputs.items())
    return (
        _one_number("data_min", low),
        _one_number("data_max", high),
        _arrays.counts("ifmr", "cumsum", cumsum),
    )


def _on_host(name: str, value: object, gpu: Call | None) -> Array:
    """The search waits for the GPU in any case, so these are checked as the CPU's are."""
    array = _arrays.numbers("ifmr", name, value, gpu)
    if gpu is not None and isinstance(array, cuda.DeviceArray):
        return gpu.to_host(name, array)
    return array


def _one_number(name: str, array: Array) -> float:
    if array.size != 1:
        raise ValueError(f"ifmr: {name} must be one value, but its shape is {list(array.shape)}")
    return float(array.item())
