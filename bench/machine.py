"""The line that says where the operators' figures come from."""

import os

import onnxruntime
import torch

import lowcast
import report
from timing import THREADS


def machine() -> str:
    return (
        f"{report.processor()}, {os.cpu_count()} CPUs, "
        f"{THREADS} threads on {lowcast.active_target()}. lowcast {lowcast.__version__}, "
        f"torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}."
    )
