"""transformers' verdict on the formats that it loads in one way with a GPU and another without."""

from unittest import mock

from transformers.quantizers import quantizer_mxfp4
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import transformers_judge
from transformers_judge import Verdict


def judge(format, folder, expected, **options):
    # With that package, transformers would download kernels.
    with mock.patch.object(quantizer_mxfp4, "is_kernels_available", lambda: False):
        verdict = transformers_judge.judge(folder, expected, **options)
    if format == "fp8" and verdict.outcome in ("right", "untried"):
        return _fault_for_a_gpu(folder, expected) or verdict
    return verdict


def _fault_for_a_gpu(folder, expected):
    """There it builds FP8 modules by the config's list, so each must find its codes and scales."""
    try:
        with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
            faults = transformers_judge.load(type(expected.model), folder)[1] - expected.faults
    except Exception as error:
        return Verdict("raises", f"for a GPU: {type(error).__name__}: {error}"[:200])
    return Verdict("wrong", f"for a GPU: {min(faults)}") if faults else None
