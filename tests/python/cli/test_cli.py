"""The `lowcast` command as a process: its streams, its exit status and its errors."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import lowcast
from lowcast._cli import _parser
from lowcast._files import safetensors

MATRIX = np.random.default_rng(0).standard_normal((8, 16)).astype(np.float32)


@pytest.fixture
def run(tmp_path):
    """Run the command in a folder with a small model, and with an empty hub cache."""
    safetensors.write(tmp_path / "model.safetensors", {"模型": MATRIX})
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not re.match("HF_|FORCE_COLOR|TTY_", name)
    }
    defaults = {"COLUMNS": "80", "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}

    def run(*arguments, python=("-m", "lowcast"), stdout=subprocess.PIPE, **environment):
        return subprocess.run(
            [sys.executable, *python, *arguments],
            cwd=tmp_path,
            env=inherited | defaults | environment,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            check=False,
        )

    return run


def assert_one_line_error(result, cause):
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(f"lowcast: error: .*{cause}.*\n", result.stderr)


def test_version(run):
    assert run("--version").stdout == f"lowcast {lowcast.__version__}\n"


@pytest.mark.parametrize("arguments", [[], ["convert"], ["compare"]])
def test_wrong_arguments_get_the_usage(run, arguments):
    result = run(*arguments)
    assert result.returncode == 2
    assert result.stderr.startswith("usage: lowcast")


@pytest.mark.parametrize("command", ["info", "onnx inspect m", "quantize a b --scheme fp8 --f="])
def test_a_usage_error_shows_escapes_as_text(capsys, command):
    with pytest.raises(SystemExit):
        _parser().parse_args(f"{command}{'' if '=' in command else ' '}\x1b[2J".split())
    errors = capsys.readouterr().err
    assert r"\x1b[2J" in errors
    assert "\x1b[2J" not in errors


@pytest.mark.parametrize(
    "command",
    [
        "quantize a b --scheme W8A8 --format Ascend --for vLLM-Ascend",
        "dequantize a b --dtype BFloat16",
        "calibrate a --data b -o c --method IFMR --dtype Float32",
    ],
)
def test_choices_take_any_letter_case(command):
    assert _parser().parse_args(command.split()) == _parser().parse_args(command.lower().split())


def test_info(run):
    result = run("info", LOWCAST_TARGET="reference", LOWCAST_NUM_THREADS="3")
    assert re.search(r"Instruction set +reference", result.stdout)
    assert re.search(r"Threads +3\b", result.stdout)
    for fact in [lowcast.__version__, *lowcast.targets(), *lowcast.backends(), *lowcast.formats()]:
        assert fact in result.stdout


def test_the_demo_needs_no_extras_and_its_claims_hold(run):
    without_extras = (
        "import sys; sys.modules.update(torch=None, matplotlib=None, huggingface_hub=None);"
        "from lowcast._cli import main; sys.exit(main())"
    )
    result = run("demo", python=("-c", without_extras))
    assert (result.returncode, result.stderr) == (0, "")
    assert max(map(len, result.stdout.splitlines())) <= 80
    sections = dict(re.findall(r"^\d\. (\w+)(.*?)(?=^\d\. |\Z)", result.stdout, re.M | re.S))

    def row(operator, label):
        line = re.search(rf"^ +{re.escape(label)}  (.*)", sections[operator], re.M)[1]
        return [float(number) for number in re.findall(r"\d+\.\d+", line)]

    assert row("quantize", "one per row")[-1] > row("quantize", "one in all")[-1] + 6
    per_tensor, per_token, smoothed = row("dynamic_quant", "int8")[-3:]
    assert per_tensor < per_token < smoothed
    first_step, *_, second_step = row("grouped_quant_max", "0")[1:]
    assert second_step > first_step + 6
    full_range, full_sqnr, clipped_range, clipped_sqnr = row("ifmr", "int4")
    assert clipped_range < full_range
    assert clipped_sqnr > full_sqnr + 6
    assert row("adaptive_avg_pool2d", "[1, 64, 7, 7]")[-1] > 30


def test_the_progress_bar_stays_off_stdout(run):
    result = run("compare", ".", "--json", FORCE_COLOR="1", TERM="xterm")
    assert "Quantizing" in result.stderr
    assert json.loads(result.stdout)["layers"][0]["name"] == "模型"


def test_a_terminal_without_unicode(run):
    result = run("compare", ".", PYTHONIOENCODING="ascii")
    assert (result.returncode, result.stderr) == (0, "")
    assert r"\u6a21\u578b" in result.stdout


@pytest.mark.parametrize("arguments", [["info"], ["compare", "."], ["compare", ".", "--json"]])
def test_a_closed_pipe_ends_quietly(run, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        result = run(*arguments, stdout=pipe)
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("gone.safetensors", "gone.safetensors: no such file or folder"),
        ("\x1b[2J", r"\\x1b\[2J: no such file or folder"),
        ("", "empty string"),
        ("org/model", "no such file or folder, and the hub cannot be reached"),
        ("cut.safetensors", "cut.safetensors: the file is cut off: tensor '模型'"),
        ("model.bin", "model.bin: not a safetensors file"),
        ("ids.npy", r"no weight matrix to compare \(1 tensor: stored as int32\)"),
        ("nan.npy", "1 tensor: holds NaN"),
    ],
)
def test_bad_input_gets_one_line(run, tmp_path, source, cause):
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-1])
    (tmp_path / "model.bin").write_bytes(b"PK\x03\x04" + bytes(100))
    np.save(tmp_path / "ids.npy", MATRIX.astype(np.int32))
    np.save(tmp_path / "nan.npy", MATRIX * np.nan)
    assert_one_line_error(run("compare", source), cause)


@pytest.mark.parametrize("arguments", [["info"], ["demo"], ["compare", "."]])
@pytest.mark.parametrize("variable", ["LOWCAST_TARGET", "LOWCAST_NUM_THREADS"])
def test_a_bad_environment_variable_gets_one_line(run, arguments, variable):
    assert_one_line_error(run(*arguments, **{variable: "many"}), "many")


@pytest.mark.parametrize(
    ("status", "error_code", "cause"),
    [(401, "RepoNotFound", "no model of that name on the hub"), (403, "GatedRepo", "is gated")],
)
def test_a_refusal_by_the_hub_gets_one_line(run, status, error_code, cause):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", error_code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        result = run("compare", "org/model", HF_ENDPOINT=endpoint, HF_HUB_OFFLINE="0", no_proxy="*")
        server.shutdown()
    assert_one_line_error(result, f"org/model: .*{cause}")


def test_a_downloaded_model_works_offline(run, tmp_path):
    cache = tmp_path / "hub" / "hub" / "models--org--model"
    commit = "0" * 40
    (cache / "snapshots" / commit).mkdir(parents=True)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(commit)
    safetensors.write(cache / "snapshots" / commit / "model.safetensors", {"cached": MATRIX})
    assert json.loads(run("compare", "org/model", "--json").stdout)["layers"][0]["name"] == "cached"
