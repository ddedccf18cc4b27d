"""Quantizes and dequantizes whole checkpoints, a few megabytes at a time and without PyTorch."""

from lowcast.checkpoint._calibration.report import CalibratedLayer, CalibrationReport
from lowcast.checkpoint._calibration.run import calibrate
from lowcast.checkpoint._compare.comparison import Comparison
from lowcast.checkpoint._compare.run import compare
from lowcast.checkpoint._convert import dequantize, quantize
from lowcast.checkpoint._evaluation.quality import Quality
from lowcast.checkpoint._evaluation.report import EvaluatedModel, Evaluation, ModelSize
from lowcast.checkpoint._evaluation.run import evaluate
from lowcast.checkpoint._report import (
    Cluster,
    Fitting,
    HeldOut,
    Kept,
    Layer,
    Loader,
    Report,
    SchemeUse,
)

__all__ = [
    "CalibratedLayer",
    "CalibrationReport",
    "Cluster",
    "Comparison",
    "EvaluatedModel",
    "Evaluation",
    "Fitting",
    "HeldOut",
    "Kept",
    "Layer",
    "Loader",
    "ModelSize",
    "Quality",
    "Report",
    "SchemeUse",
    "calibrate",
    "compare",
    "dequantize",
    "evaluate",
    "quantize",
]
