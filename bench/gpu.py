"""Times lowcast.torch on a GPU beside a device-to-device copy and torch.compile."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import lowcast
import lowcast.torch as lt
from dynamic_cases import torch_grouped, torch_per_token
from timing import Contender

_E4M3 = "float8_e4m3fn"
_GROUPS = 8
_TURNS = 9
_CALLS_PER_TURN = 20
# Compiled GPU code does not divide as IEEE does, so some ties go the other way.
_LEAST_AGREEMENT = 0.95

Quantizer = Callable[[Any], tuple[Any, ...]]


@dataclass(frozen=True)
class Case:
    work: str
    ours: Quantizer
    formula: Quantizer | None = None
    """The same in torch, to be compiled."""


def torch_e4m3(x: Any, rows: int, columns: int) -> tuple[Any, Any]:
    v = x.float().unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scale = v.abs().amax((1, 3), keepdim=True) / 448
    return (v / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def cases(x: Any) -> Iterator[Case]:
    scale = torch.linspace(20, 90, _GROUPS, device=x.device)
    ends = torch.arange(1, _GROUPS + 1, device=x.device) * (len(x) // _GROUPS)

    def per_token(format: str) -> Quantizer:
        return lambda x: lt.dynamic_quant(x, format)

    def grouped(format: str) -> Quantizer:
        return lambda x: lt.grouped_quant_max(x, scale, ends, format)

    def blocks(rows: int) -> Case:
        return Case(
            f"block FP8 {rows}x128",
            lambda x: lt.block_quant(x, _E4M3, (rows, 128)),
            lambda x: torch_e4m3(x, rows, 128),
        )

    yield Case("per-token int8", per_token("int8"), torch_per_token)
    yield Case("per-token e4m3", per_token(_E4M3), lambda x: torch_e4m3(x, 1, x.shape[1]))
    yield Case("grouped e4m3 with amax", grouped(_E4M3), lambda x: torch_grouped(x, scale))
    yield blocks(1)
    yield blocks(128)
    yield Case("per-token HiFloat8", per_token("hifloat8"))
    yield Case("grouped HiFloat8 with amax", grouped("hifloat8"))
    yield Case("MXFP8", lambda x: lt.mx_quant(x, _E4M3))
    yield Case("MXFP4", lambda x: lt.mx_quant(x, "float4_e2m1fn"))


def seconds_per_call(contender: Contender, device: Any) -> float:
    # One call ahead of the clock, so that a GPU is busy while the next is being queued.
    contender()
    if device.type == "cpu":
        began = time.perf_counter()
        contender()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(_CALLS_PER_TURN):
        contender()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / _CALLS_PER_TURN


def medians(contenders: list[Contender], device: Any) -> list[float]:
    turns = [[seconds_per_call(each, device) for each in contenders] for _ in range(_TURNS)]
    return [statistics.median(seconds) for seconds in zip(*turns, strict=True)]


def check_agreement(work: str, ours: tuple[Any, ...], theirs: tuple[Any, ...]) -> None:
    our_codes, their_codes = (result[0].view(torch.uint8).flatten() for result in (ours, theirs))
    agreement = float((our_codes == their_codes).sum()) / len(our_codes)
    if agreement < _LEAST_AGREEMENT:
        raise AssertionError(f"{work}: only {agreement:.1%} of the codes are torch's")
    torch.testing.assert_close(ours[1].flatten(), theirs[1].flatten())


def row(case: Case, x: Any, compiler: str) -> str:
    result, duplicate = case.ours(x), torch.empty_like(x)
    contenders: list[Contender] = [lambda: case.ours(x), lambda: duplicate.copy_(x)]
    if case.formula is not None:
        torch.compiler.reset()
        compiled = torch.compile(case.formula, backend=compiler, fullgraph=True, dynamic=False)
        check_agreement(case.work, result, compiled(x))
        contenders.append(lambda: compiled(x))
    ours, copy, *peers = medians(contenders, x.device)

    our_rate = sum(tensor.nbytes for tensor in (x, *result)) / ours
    copy_rate = 2 * x.nbytes / copy
    cells = (
        case.work,
        f"{ours * 1e6:.1f}",
        f"{our_rate / 1e9:.0f}",
        f"{copy_rate / 1e9:.0f}",
        f"{our_rate / copy_rate:.0%}",
        "".join(f"{peer * 1e6:.1f} ({peer / ours:.2f}x)" for peer in peers),
    )
    return f"| {' | '.join(cells)} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument(
        "--shape", type=int, nargs=2, default=(32768, 4096), help="multiples of 128"
    )
    parser.add_argument("--compiler", default="inductor", help="torch.compile's back end")
    arguments = parser.parse_args(argv)

    device = torch.device(arguments.device)
    torch.manual_seed(0)
    x = torch.randn(arguments.shape, dtype=torch.bfloat16, device=device)
    name = "the CPU" if device.type == "cpu" else torch.cuda.get_device_name()
    print(
        f"lowcast {lowcast.__version__} on {name}, bfloat16 {len(x)}x{x.shape[1]}; "
        f"torch {torch.__version__} with {arguments.compiler}\n"
    )
    print("| Work | lowcast, us | GB/s | Copy, GB/s | Share | torch.compile, us |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for case in cases(x):
        print(row(case, x, arguments.compiler), flush=True)


if __name__ == "__main__":
    main()
