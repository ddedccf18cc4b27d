"""Chooses rows of a quantized tensor: their codes, and the scales that belong to them."""

import numpy as np

from lowcast import _arrays, _core
from lowcast._arrays import CpuOrGpuArray, Rows, cuda
from lowcast._arrays.cuda import Call

from .cast import cast, decode
from .quantization import PER_BLOCK, Quantization

_OP = "QuantizedTensor"
_MAX_RANK = 8  # The core's limit.
# Each holds every value of a 4-bit format.
_WIDER = {"int4": "int8", "float4_e2m1fn": "float8_e4m3fn", "float4_e1m2fn": "float8_e4m3fn"}


def select(
    codes: CpuOrGpuArray, quantization: Quantization, index: object
) -> tuple[CpuOrGpuArray, Quantization]:
    """The codes and the quantization of ``q[index]``."""
    shape, block = _core.geometry(codes, quantization)
    rows = _arrays.read_rows(_OP, index, shape)
    if (rank := _rank(rows) + len(shape) - 1) > _MAX_RANK:
        raise IndexError(f"{_OP}: the result would have rank {rank}, and the limit is {_MAX_RANK}")
    gpu = cuda.call_for(_OP, codes, None)
    if len(shape) == 1 and quantization.format in _WIDER:
        codes, format = _from_packed_vector(codes, quantization.format, rows, gpu)
        quantization = quantization._replace(format=format)
    else:
        codes = _arrays.take_rows(codes, rows, gpu)
    if quantization.global_scale is not None:
        shared = _shared("global_scale", quantization.global_scale, 1, rows, gpu)
        quantization = quantization._replace(global_scale=_arrays.reshaped(shared, ()))
    if quantization.block is None and quantization.axis != 0:
        return codes, _for_every_row(quantization, shape, rows, gpu)
    return codes, _for_some_rows(quantization, shape, block, rows, gpu)


def _from_packed_vector(
    codes: CpuOrGpuArray, format: str, rows: Rows, gpu: Call | None
) -> tuple[CpuOrGpuArray, str]:
    """A slice of whole bytes stays packed. Any other choice gets a byte for each code."""
    if isinstance(rows, range) and rows.step == 1 and rows.start % 2 == rows.stop % 2 == 0:
        return _arrays.take_rows(codes, range(rows.start // 2, rows.stop // 2), gpu), format
    if isinstance(rows, int):  # Iteration must not widen the whole vector at each step.
        codes, rows = _arrays.take_rows(codes, range(rows // 2, rows // 2 + 1), gpu), rows % 2
    widened = cast(decode(codes, format), _WIDER[format])
    return _arrays.take_rows(widened, rows, gpu), _WIDER[format]


def _for_every_row(
    quantization: Quantization, shape: tuple[int, ...], rows: Rows, gpu: Call | None
) -> Quantization:
    """Per tensor, or per channel along another axis than the first."""
    axis = quantization.axis
    count = 1 if axis is None else shape[axis]
    kept = quantization.map(lambda name, array: _shared(name, array, count, rows, gpu), PER_BLOCK)
    return kept._replace(axis=None if axis is None else axis + _rank(rows) - 1)


def _shared(
    name: str, array: CpuOrGpuArray, count: int, rows: Rows, gpu: Call | None
) -> CpuOrGpuArray:
    """A vector that other rows use too: a copy if the codes are one, and else a read-only view."""
    array = _arrays.reshaped(array, (count,))
    if isinstance(rows, np.ndarray):
        return array.copy() if gpu is None else gpu.duplicate(name, array)
    return _arrays.take_rows(array, range(count), gpu, writable=False)


def _for_some_rows(
    quantization: Quantization,
    shape: tuple[int, ...],
    block: tuple[int, ...],
    rows: Rows,
    gpu: Call | None,
) -> Quantization:
    """Per channel along the first axis, or per block."""
    height = max(block[0], 1)
    count = -(-shape[0] // height) if block[0] else 1
    chosen: Rows
    if isinstance(rows, range) and rows.step == 1 and rows.start % height == 0:
        chosen = range(rows.start // height, -(-rows.stop // height))
        leading: tuple[int, ...] = (height,)
        writable = rows.stop % height == 0 or rows.stop == shape[0]
    else:  # Blocks are cut apart, so each row gets the scales of the block that it was in.
        chosen = rows if height == 1 else _blocks_of(rows, height)
        leading = (1,) * _rank(rows)
        writable = height == 1 or isinstance(rows, np.ndarray)

    def taken(_name: str, array: CpuOrGpuArray) -> CpuOrGpuArray:
        if array.shape[:1] != (count,):  # Scales may leave out an axis that has one block.
            array = _arrays.reshaped(array, (1, *array.shape))
        return _arrays.take_rows(array, chosen, gpu, writable=writable)

    quantization = quantization.map(taken, PER_BLOCK)
    extents = (*leading, *block[1:])
    if quantization.axis is not None and len(leading) == 1:
        return quantization
    if leading or (extents and quantization.axis is None):
        return quantization._replace(axis=None, block=extents)
    return quantization.map(lambda _, one: _arrays.reshaped(one, (1,)), PER_BLOCK)._replace(
        axis=None, block=None
    )


def _blocks_of(rows: Rows, height: int) -> Rows:
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step) // height
    return rows // height


def _rank(rows: Rows) -> int:
    """How many axes take the place of the first."""
    return rows.ndim if isinstance(rows, np.ndarray) else int(isinstance(rows, range))
