"""Block FP8 and MX, beside the compiled formula or torchao's compiled code."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx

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
