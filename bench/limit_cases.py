"""Every streaming operator as a share of the limit, on the best instruction set and on AVX2."""

import functools
from collections.abc import Iterator

import lowcast
import workloads
from data import FLOAT_TYPES, MEMORY_SHAPE, activations
from limit import Limits
from timing import Contender, Result, medians
from workloads import E4M3, Maker

_E2M1 = "float4_e2m1fn"
_WORK: dict[str, Maker] = {
    "per-token int8": workloads.dynamic("int8"),
    "per-token FP8": workloads.dynamic(E4M3),
    "static int8": workloads.static("int8", 3),
    "static FP8": workloads.static(E4M3),
    "grouped int8": workloads.grouped_int8(),
    "grouped FP8 with amax": workloads.grouped(E4M3),
    "dequantize int8": workloads.dequantize(lowcast.dynamic_quant, "int8"),
    "dequantize FP8": workloads.dequantize(lowcast.dynamic_quant, E4M3),
    "per-token HiFloat8": workloads.dynamic("hifloat8"),
    "grouped HiFloat8 with amax": workloads.grouped("hifloat8"),
    "per-token int4": workloads.dynamic("int4"),
    "block FP8 1x128": workloads.block(1),
    "block FP8 128x128": workloads.block(128),
    "MXFP8": workloads.mx(E4M3),
    "MXFP4": workloads.mx(_E2M1),
    "dequantize HiFloat8": workloads.dequantize(lowcast.dynamic_quant, "hifloat8"),
    "dequantize MXFP4": workloads.dequantize(lowcast.mx_quant, _E2M1),
    "per-channel int8": workloads.dynamic("int8", "perchannel"),
    "per-tensor int8": workloads.dynamic("int8", "pertensor"),
    "asymmetric per-token int8": workloads.dynamic("int8", symmetric=False),
    "smoothed per-token int8": workloads.smoothed("int8"),
}


def shares(limits: Limits) -> Iterator[Result]:
    best = lowcast.active_target()
    targets = [name for name in lowcast.targets() if name in (best, "AVX2")]
    for dtype in FLOAT_TYPES:
        x = activations(MEMORY_SHAPE, dtype)
        for work, make in _WORK.items():
            load = make(x)
            *ours, limit = medians(
                *(functools.partial(_on_target, name, load.call) for name in targets),
                limits.fastest(load.source, load.output, load.reads),
                turns=15,
            )
            lowcast.set_target(best)
            for name, seconds in zip(targets, ours, strict=True):
                yield Result(work, "limit", seconds, limit, column=f"{name}, {dtype}")


def _on_target(name: str, call: Contender) -> None:
    lowcast.set_target(name)
    call()
