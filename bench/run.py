"""Measures lowcast beside its peers and puts the figures in docs/reference/performance.md."""

import argparse
from pathlib import Path

import torch

import lowcast
import report
from block_cases import blocks
from calibration_cases import calibrator, w8a8
from chart import draw_shares
from cliff_cases import cliffs
from dynamic_cases import grouped, per_token
from fused_cases import experts, fused
from ifmr_cases import ifmr
from limit import Limits
from limit_cases import shares
from machine import machine
from npu_cases import npu
from onnx_cases import onnx_node
from pooling_cases import pooling
from static_cases import static
from timing import THREADS
from torch_cases import through_torch

# The stand-in device comes last, since installing it changes the process for good.
CASES = {
    case.__name__: case
    for case in (
        shares,
        cliffs,
        per_token,
        grouped,
        static,
        blocks,
        fused,
        experts,
        ifmr,
        calibrator,
        w8a8,
        pooling,
        onnx_node,
        through_torch,
        npu,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--limits", type=Path, required=True, help="the library built from limits.cc"
    )
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()

    lowcast.set_num_threads(THREADS)
    torch.set_num_threads(THREADS)
    limits = Limits(arguments.limits.resolve())
    print(machine())
    for name, case in CASES.items():
        if name not in arguments.only:
            continue
        results = list(case(limits))
        print(f"\n{report.tables(results)}", flush=True)
        report.put_on_page(name, f"{machine()}\n\n{report.tables(results)}")
        if case is shares:
            draw_shares(results)


if __name__ == "__main__":
    main()
