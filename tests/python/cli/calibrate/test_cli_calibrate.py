"""The options and outputs of `lowcast calibrate`."""

import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from calibration_runs import OUTLIER, TEXT
from checkpoint_files import contents
from lowcast import checkpoint
from lowcast._files import activation_scales


def test_options_in_any_letter_case(calibrate):
    scales, report = calibrate("--method", "MinMax", "--dtype", "BFloat16")
    assert scales.method == "minmax"
    assert "run in bfloat16" in report


def test_the_function_takes_the_commands_options(calibrate, llama, tmp_path):
    expected = calibrate("--method", "percentile", "--tokens", "100", "--length", "50")[0]
    steps, verbosity = [], transformers.logging.get_verbosity()
    report = checkpoint.calibrate(
        llama,
        tmp_path / "data.txt",
        output=tmp_path / "other.json",
        method="PERCENTILE",
        tokens=100,
        length=50,
        on_progress=lambda *step: steps.append(step),
    )
    assert activation_scales.read("other.json") == expected
    assert {layer.name: layer.scales for layer in report.layers} == expected.layers
    assert steps == [(0, 100), (50, 100), (100, 100)]
    assert transformers.logging.get_verbosity() == verbosity
    assert expected.model == llama.name
    assert str(llama.parent) not in Path("other.json").read_text()
    with pytest.raises(ValueError, match="no method 'best'"):
        checkpoint.calibrate(llama, "data.txt", method="best")


def test_no_output_replaces_an_input(calibrate, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    (tmp_path / "blob").write_bytes((model / "tokenizer.json").read_bytes())
    (model / "tokenizer.json").unlink()
    (model / "tokenizer.json").symlink_to(tmp_path / "blob")
    (tmp_path / "soft.png").symlink_to(model / "model.safetensors")
    (tmp_path / "hard.png").hardlink_to(model / "config.json")
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/a.txt").write_text(TEXT)
    (tmp_path / "text.svg").symlink_to("texts/a.txt")
    before = contents(tmp_path)
    for options, cause in (
        (["-o", "model/model.safetensors"], "replace the model's file model.safetensors"),
        (["-o", "model/added_tokens.json"], "take it for a file of the model's"),
        (["-o", "blob"], "replace the model's file tokenizer.json"),
        (["--plot", "soft.png"], "replace the model's file model.safetensors"),
        (["--plot", "hard.png"], "replace the model's file config.json"),
        (["--data", "texts", "-o", "texts/a.txt"], "--output and --data name the same file"),
        (["--data", "texts", "--plot", "text.svg"], "--plot and --data name the same file"),
        (["-o", "a.png", "--plot", "a.png"], "--output and --plot name the same file"),
    ):
        assert cause in calibrate(*options, model="model", fails=True)
    assert contents(tmp_path) == before | {"data.txt": TEXT.encode()}

    for tokens in (30, 40):  # Its own output it may replace, even beside the weights.
        checkpoint.calibrate(model, "texts", output=model / "scales.json", tokens=tokens)
        assert activation_scales.read(model / "scales.json").tokens == tokens


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--data", "absent.txt"], "absent.txt: No such file"),
        (["--output", "absent/scales.json"], "its folder does not exist"),
        (["--output", "./data.txt"], "--output and --data name the same file"),
        (["--output", "."], "not a regular file"),
        (["--plot", "plot.bmp"], "must end in .png"),
        (["--percentile", "99.9"], "at most 1, not 99.9"),
        (["--length", "65", "--plot", "plot.png"], "over the model's limit, 64"),
        (["--length", "2"], "no room beside the model's special tokens"),
        (["--device", "abacus"], "cannot use the device 'abacus'"),
    ],
)
def test_bad_options_are_refused(calibrate, options, cause):
    assert cause in calibrate(*options, fails=True)


def test_the_plot_names_the_worst_layers(calibrate, tmp_path):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        calibrate("--plot", "plot.svg", "--worst", "4")
    picture = (tmp_path / "plot.svg").read_text()
    assert picture.count("bulk SQNR") == 4
    assert OUTLIER in picture
    assert "mathdefault" not in picture


def test_a_terminal_gets_a_progress_bar(llama, tmp_path):
    (tmp_path / "data.txt").write_text(TEXT, encoding="utf-8")
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "lowcast", "calibrate", llama, "--data", "data.txt"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    shown = b""
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=terminal) as process:
        os.close(terminal)
        with pytest.raises(OSError, match="Input/output"):  # Once the command has ended.
            while True:
                shown += os.read(reader, 4096)
    os.close(reader)
    assert process.returncode == 0
    assert b"Calibrating" in shown
    assert b"208/208" in shown
