"""Times `linear` and the W8A8 layer beside ONNX Runtime, ggml and torch.

A run with no options puts its figures in docs/reference/product-speed.md, in the table for the
processor if there is one. Any other run only prints them.
"""

import argparse
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

import lowcast
import product_peers as peers
import report
from data import Array, activations
from limit import Limits
from machine import machine
from peer_ggml import ggml
from product_work import Product, Work, linear, w8a8_layer
from timing import THREADS, medians

_LIMITS = Path(__file__).parents[1] / "build/dev/bench/liblowcast_limits.so"
_PAGE = Path(__file__).parents[1] / "docs/reference/product-speed.md"
_COLUMNS = 4096
_BAND_ROWS = 256
_CACHE_SIZES = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
_CACHES = [int(size.read_text().rstrip("K\n")) << 10 for size in _CACHE_SIZES]
# Copies of a weight that take this much in all have left the cache by their next turn.
_BEYOND_THE_CACHE = max(2**27, 2 * sum(_CACHES))
# Most contenders round x, each in its own way. torch's to 7 bits costs the most, at about 2%.
_TOLERANCE = 0.05

Maker = Callable[[Work], Product]


@dataclass(frozen=True)
class Case:
    title: str
    quantize: Callable[[Array], lowcast.QuantizedTensor]
    ours: Maker
    peers: dict[str, Maker]


_INT4 = partial(lowcast.block_quant, format="int4", block=128, scale_dtype="float16")
_FP8 = "float8_e4m3fn"
_INT8_PEERS: dict[str, Maker] = {
    "ONNX Runtime": peers.dynamic_quantize_matmul,
    "torch `quantize_dynamic`": peers.torch_dynamic,
    "ggml Q8_0": ggml,
    "lowcast 0.1's method": peers.exact_in_torch,
}
_FLOAT_PEER: dict[str, Maker] = {"torch float32": peers.torch_float32}
CASES = {
    "int4": Case(
        "int4, int8 blocks",
        _INT4,
        linear("int8-blocks"),
        {
            "ONNX Runtime": peers.matmul_nbits(rounds_x=True),
            "ggml Q4_0": ggml,
            "torch int4": peers.torch_int4,
        },
    ),
    "mxfp4": Case(
        "MXFP4, int8 blocks",
        partial(lowcast.mx_quant, format="float4_e2m1fn"),
        linear("int8-blocks"),
        {"ggml": ggml},
    ),
    "nvfp4": Case(
        "NVFP4, int8 blocks",
        partial(lowcast.nvfp4_quant, global_scale=1),  # ggml applies it in a node of its own.
        linear("int8-blocks"),
        {"ggml": ggml},
    ),
    "int4-float": Case(
        "int4, float", _INT4, linear(None), {"ONNX Runtime": peers.matmul_nbits(rounds_x=False)}
    ),
    "int8": Case("int8, int8 per token", lowcast.dynamic_quant, linear("int8"), _INT8_PEERS),
    "w8a8": Case("`W8A8Linear`", lowcast.dynamic_quant, w8a8_layer, _INT8_PEERS),
    "fp8": Case(
        "FP8 per row, float", partial(lowcast.dynamic_quant, format=_FP8), linear(None), _FLOAT_PEER
    ),
    "fp8-block": Case(
        "FP8 128x128, float",
        partial(lowcast.block_quant, format=_FP8, block=(128, 128)),
        linear(None),
        _FLOAT_PEER,
    ),
}


def race(case: Case, work: Work, turns: int) -> list[float]:
    """The seconds of one product, ours and then each peer's."""
    makers = {"lowcast": case.ours, **case.peers}
    # float32 takes four times the bytes, so fewer copies fill as much memory.
    in_float = replace(work, copies=math.ceil(work.copies / 4))
    works = [in_float if name in _FLOAT_PEER else work for name in makers]
    products = [make(its) for make, its in zip(makers.values(), works, strict=True)]
    expected = torch.from_numpy(work.expected())
    for name, product in zip(makers, products, strict=True):
        error = (torch.as_tensor(product()) - expected).norm() / expected.norm()
        if not error < _TOLERANCE:
            raise AssertionError(f"{case.title}: the result of {name} is off by {error:.1%}")
    seconds = medians(*products, turns=turns)
    return [total / its.copies for total, its in zip(seconds, works, strict=True)]


def lines_of(
    case: Case, rows: int, token_counts: list[int], turns: int, bytes_per_second: float
) -> Iterator[report.Row]:
    band = case.quantize(np.random.default_rng(1).standard_normal((_BAND_ROWS, _COLUMNS), "f4"))
    size = lowcast.pack(band).nbytes * rows // _BAND_ROWS
    columns = []
    for tokens in token_counts:
        copies = math.ceil(_BEYOND_THE_CACHE / size) if tokens == 1 else 1
        work = Work(activations((tokens, _COLUMNS), "float32"), band, rows, copies)
        ours, *theirs = race(case, work, turns)
        share = f" ({size / bytes_per_second / ours:.0%})" if tokens == 1 else ""
        beside = (f"{report.figure(each * 1e3)} ({each / ours:.2f}x)" for each in theirs)
        columns.append([report.figure(ours * 1e3) + share, *beside])
    for name, *cells in zip(["lowcast", *case.peers], *columns, strict=True):
        work_cells = (case.title, f"{rows}x{_COLUMNS}") if name == "lowcast" else ("", "")
        yield (*work_cells, name, *cells)


def reading_speed() -> float:
    """The bytes per second of the fastest loop that only reads memory."""
    source = np.ones(_BEYOND_THE_CACHE, np.uint8)
    return source.nbytes / medians(Limits(_LIMITS).fastest(source, source[:0]))[0]


def place_on_page() -> str | None:
    if lowcast.active_target() == "AVX3_DL":
        return "amx" if "amx_int8" in Path("/proc/cpuinfo").read_text() else "vnni"
    return "avx2" if lowcast.active_target() == "AVX2" else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rows", nargs="+", type=int, choices=(4096, 14336), default=[4096, 14336])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256])
    parser.add_argument("--turns", type=int, default=7, help="for each contender")
    parser.add_argument("--no-peers", action="store_true", help="time lowcast alone")
    arguments = parser.parse_args()

    lowcast.set_num_threads(THREADS)
    torch.set_num_threads(THREADS)
    speed = reading_speed() if 1 in arguments.tokens else math.nan
    setting = machine()
    if 1 in arguments.tokens:
        setting += f" Reading memory alone runs at {speed / 1e9:.0f} GB/s."
    counts = (f"{tokens} token{'s' * (tokens != 1)}, ms" for tokens in arguments.tokens)
    header, lines = ("Work", "Weight", "Contender", *counts), []
    print(f"\n{setting}\n\n{report.table(header, [])}", flush=True)
    for name in arguments.only:
        case = replace(CASES[name], peers={}) if arguments.no_peers else CASES[name]
        for rows in arguments.rows:
            for line in lines_of(case, rows, arguments.tokens, arguments.turns, speed):
                print(f"| {' | '.join(line)} |", flush=True)
                lines.append(line)
    if not sys.argv[1:] and (place := place_on_page()):
        report.put_on_page(place, f"{setting}\n\n{report.table(header, lines)}", _PAGE)


if __name__ == "__main__":
    main()
