"""Runs the tests in standin/. They need the stand-in, which changes a process for good."""

import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "standin"


@pytest.mark.parametrize(
    ("path", "marks"),
    [
        pytest.param(FOLDER, "not large", id="folder"),
        pytest.param(FOLDER, "large", id="large", marks=pytest.mark.large),
        pytest.param(FOLDER / "transfer_to_npu_cases.py", "", id="transfer_to_npu"),
    ],
)
def test_with_the_standin(path, marks):
    child = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "lowcast.npu", "-q", "-m", marks, path],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if child.returncode != 0:
        pytest.fail(child.stdout, pytrace=False)
