"""Block FP8, MX, NVFP4 and integer groups, beside compiled formulas or torchao's code."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

import lowcast
from data import DTYPES, MEMORY_SHAPE, Array, activations, as_tensor, check_same_bytes, label
from dynamic_cases import compiled
from limit import Limits
from timing import Result, race

_MX_FORMATS = {
    "MXFP8": ("float8_e4m3fn", torch.float8_e4m3fn),
    "MXFP4": ("float4_e2m1fn", torch.float4_e2m1fn_x2),
}


def torch_blocks(x: Any, rows: int) -> tuple[Any, Any]:
    blocks = x.float().view(len(x) // rows, rows, -1, 128)
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    return (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def torchao_mx(x: Any, element: Any) -> tuple[Any, Any]:
    scale, codes = to_mx(x, element, 32)
    return codes, scale


def blocks(_: Limits) -> Iterator[Result]:
    for dtype in DTYPES:
        x = activations(MEMORY_SHAPE, dtype)
        for rows in (1, 128):
            ours = functools.partial(lowcast.block_quant, x, "float8_e4m3fn", (rows, 128))
            theirs = functools.partial(compiled(torch_blocks), as_tensor(x), rows)
            yield _race(f"block FP8 {rows}x128", x, ours, theirs)
        for name, (format, element) in _MX_FORMATS.items():
            ours = functools.partial(lowcast.mx_quant, x, format)
            theirs = functools.partial(compiled(torchao_mx), as_tensor(x), element)
            yield _race(name, x, ours, theirs)
        yield from _four_bits(x)


def torchao_nvfp4(x: Any) -> Any:
    return nvfp4_quantize(x, 16, x.abs().max().float() / (448 * 6))


def _four_bits(x: Array) -> Iterator[Result]:
    """Each of these finds all its scales, the global one included."""
    nvfp4 = functools.partial(lowcast.nvfp4_quant, x)
    mxfp4 = functools.partial(lowcast.mx_quant, x, "float4_e2m1fn")
    int4 = functools.partial(lowcast.block_quant, x, "int4")
    if x.dtype.name != "float16":  # torchao refuses it.
        theirs = functools.partial(compiled(torchao_nvfp4), as_tensor(x))
        yield race(f"NVFP4, {label(x)}", nvfp4, "torch.compile", theirs)
    yield race(f"NVFP4, {label(x)}", nvfp4, "our MXFP4", mxfp4)
    yield race(f"NVFP4 with a search, {label(x)}", lambda: nvfp4(search=True), "our MXFP4", mxfp4)
    asymmetric = functools.partial(int4, symmetric=False)
    yield race(f"int4 1x128 with zero points, {label(x)}", asymmetric, "ours without", int4)


def _race(
    name: str,
    x: Array,
    ours: Callable[..., lowcast.QuantizedTensor],
    theirs: Callable[[], tuple[Any, Any]],
) -> Result:
    out, (codes, scale) = ours(), theirs()
    check_same_bytes(out.codes, codes)
    check_same_bytes(out.scale, scale)
    return race(f"{name}, {label(x)}", ours, "torch.compile", theirs)
