"""The stand-in is there when asked for, in child processes too, and at no other time."""

import importlib.util
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import lowcast.npu
from support import output_of

USE = "import torch; print(torch.ones(2).npu().sum().item(), torch.npu.get_device_name())"


def python(*arguments, cwd, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | {"LOWCAST_NPU_NAME": ""} | variables,
        capture_output=True,
        text=True,
        check=False,
    )


def write(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source))


def test_importing_changes_nothing():
    assert importlib.util.find_spec("torch_npu") is None
    assert output_of("import sys, lowcast.npu; print('torch' in sys.modules)") == "False"


def test_install_works_late_and_twice():
    source = """
        import os, torch, lowcast.npu
        torch.ones(1, requires_grad=True).sum().backward()
        before = dict(os.environ)
        lowcast.npu.install("Ascend910B4")
        lowcast.npu.install()
        x = torch.ones(1, device="npu", requires_grad=True)
        (3 * x).sum().backward()
        print(x.grad.item(), torch.npu.get_device_name(), os.environ == before)
    """
    assert output_of(source) == "3.0 Ascend910B4 True"


def test_a_bad_name_is_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"device_name must start with Ascend950 .* 'H100'"):
        lowcast.npu.install("H100")
    with pytest.raises(TypeError, match="950"):
        lowcast.npu.install(950)
    monkeypatch.setenv("LOWCAST_NPU_NAME", "Ascend310")
    with pytest.raises(ValueError, match="LOWCAST_NPU_NAME"):
        lowcast.npu.install()
    assert importlib.util.find_spec("torch_npu") is None


def test_a_script_and_its_children(tmp_path):
    write(tmp_path / "app/sibling.py", f"USE = {USE!r}")
    write(tmp_path / "site/sitecustomize.py", "MINE = True")
    write(
        tmp_path / "app/script.py",
        """
        import multiprocessing, subprocess, sys
        from sibling import USE

        def child(source):
            subprocess.run([sys.executable, "-c", source], check=True)

        def work():
            exec(USE)

        if __name__ == "__main__":
            print(sys.argv)
            child("import sys, sitecustomize; print(sitecustomize.MINE, 'torch' in sys.modules)")
            for first in ("torch_npu", "lowcast.torch"):
                child(f"import {first}; {USE}")
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start()
            worker.join()
            sys.exit(3)
        """,
    )
    command = [
        "-m",
        "lowcast.npu",
        "--name",
        "Ascend910B2",
        "app/script.py",
        "--name",
        "x",
        "-m",
        "--",
        "y",
    ]
    result = python(*command, cwd=tmp_path, PYTHONPATH="site", PYTHONUNBUFFERED="1")
    assert result.returncode == 3, result.stderr
    assert result.stdout.splitlines() == [str(command[4:]), "True False", *["2.0 Ascend910B2"] * 3]


def test_a_module(tmp_path):
    write(tmp_path / "tool.py", f"import sys; print(__name__, sys.argv[1:]); {USE}")
    command = ["-m", "lowcast.npu", "-m", "tool", "-h", "--", "x"]
    result = python(*command, cwd=tmp_path, LOWCAST_NPU_NAME="Ascend950DT")
    assert result.stdout.splitlines() == ["__main__ ['-h', '--', 'x']", "2.0 Ascend950DT"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["absent.py"], "no file 'absent.py'"),
        (["-m", "absent.tool"], "no module 'absent.tool'"),
        (["--name", "H100", "-m", "this"], "must start with"),
    ],
)
def test_bad_command_lines(tmp_path, arguments, message):
    result = python("-m", "lowcast.npu", *arguments, cwd=tmp_path)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_real_torch_npu_is_never_hidden(tmp_path):
    write(tmp_path / "torch_npu/__init__.py", "REAL = True")
    write(tmp_path / "script.py", "import torch_npu; print(torch_npu.REAL)")
    result = python("-m", "lowcast.npu", "script.py", cwd=tmp_path)
    assert result.stdout == "True\n"
    assert f"would hide {tmp_path.resolve() / 'torch_npu/__init__.py'}" in result.stderr


def test_the_manuals_examples_run():
    """They are marked `py`, since those marked `python` run in this process."""
    page = (Path(__file__).parents[3] / "docs/guides/ascend.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```py\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    assert output_of("".join(blocks) + "print(codes.device)") == "npu:0"
