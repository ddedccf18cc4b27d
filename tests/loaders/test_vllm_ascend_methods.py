"""The table of vllm-ascend's methods in docs/guides/ascend.md, from their own code."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.vllm

# What stops each method that does not run. Unfused is with `fusion_ops_gmmswigluquant` off.
STOPPED = {
    "W8A8_DYNAMIC moe": "_C_ascend",
    "W4A8_DYNAMIC moe": "_C_ascend",
    "W4A8_MXFP moe": "_C_ascend",
    "W4A8_MXFP moe unfused": "_C_ascend",
    "fp8 ds_w4a8_moe": "_C_ascend",
    "fp8 ds_w4a8_moe unfused": "_C_ascend",
    "W8A8FP8_DYNAMIC moe unfused": "must be float16 or bfloat16",
}


@pytest.fixture(scope="module")
def outcomes():
    script = Path(__file__).with_name("vllm_ascend_methods.py")
    printed = subprocess.check_output([sys.executable, script], text=True)
    return json.loads(printed.splitlines()[-1])


def bound(case):
    """The weights are exact, so an error comes from the rounding of activations."""
    return 0.3 if "W4A4" in case else 0.01 if "A16" in case else 0.08


def test_the_methods_that_run_give_the_float_product(outcomes):
    errors = {case: error for case, error in outcomes.items() if case not in STOPPED}
    assert all(isinstance(error, float) for error in errors.values()), errors
    assert {case: error for case, error in errors.items() if not error < bound(case)} == {}


@pytest.mark.parametrize("case", STOPPED)
def test_what_stops_a_method(outcomes, case):
    assert STOPPED[case] in str(outcomes[case])


def test_the_guide_lists_every_method(outcomes):
    guide = (Path(__file__).parents[2] / "docs/guides/ascend.md").read_text()
    table = guide.partition("| Method | Dense layers |")[2].partition("\n\n")[0]
    assert [case for case in outcomes if f"`{case.split()[0]}`" not in table] == []
