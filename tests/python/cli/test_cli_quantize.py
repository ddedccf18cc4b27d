"""What `lowcast quantize` and `lowcast dequantize` print."""

import json
import re
from pathlib import Path

import pytest

from checkpoint_files import (
    DOWN_PROJ,
    contents,
    llama,
    projections,
    read_tensors,
    weights,
    write_calibration,
    write_model,
)
from lowcast import checkpoint
from lowcast._cli import conversion, main
from support import run_python


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    tensors = llama(hidden=192)
    tensors[f"{DOWN_PROJ}.weight"][:, ::64] *= 20
    return write_model(Path("source"), tensors, shards=2, num_attention_heads=6)


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        assert main(command.split()) == status
        return capsys.readouterr()

    return run


def test_the_plan_comes_before_the_result(run):
    output = run("quantize source out --scheme w4a16 --group-size 128").out
    expected = [
        "Quantizing 1 layer of a bfloat16 model to w4a16 in groups of 128",
        "in 2 shards\nOnly 18% of the linear weights are quantized. In float: 82%, such as",
        r"192 columns are not a multiple of 128; try --group-size 64 +6",
        r"transformers +yes +trials",
        r"vllm-ascend +no +trials +it raises an error; it takes --scheme w8a8",
        "Tensor-parallel sizes: 1, 2\n",
        rf"{DOWN_PROJ} +\d+\.\d",
        r"Wrote out in \d+\.\d s: 556.8 kB -> 483.9 kB",
    ]
    assert re.search(".*".join(expected), output, re.DOTALL), output
    assert max(map(len, output.splitlines())) <= 80


def test_json_has_stdout_to_itself_and_is_the_functions_report(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    output, errors = run(
        "quantize source out --scheme w4a16 --group-size 64 --ignore o_proj --json"
    )
    assert "vllm-ascend" in errors
    assert re.search(r"Converting.*/556\.8 kB", errors)
    report = json.loads(output)
    files = contents(Path("out"))
    same = checkpoint.quantize("source", "out", "w4a16", group_size=64, ignore="o_proj", force=True)
    assert report == json.loads(json.dumps(same.to_dict())) | {"seconds": report["seconds"]}
    assert contents(Path("out")) == files
    assert same.worst_layers()[0].name == DOWN_PROJ


def test_a_log_gets_lines_of_progress(run, monkeypatch):
    monkeypatch.setattr(conversion, "_SECONDS_PER_LOG_LINE", 0)
    assert run("quantize source out --scheme fp8").err.endswith("Converted 556.8 kB of 556.8 kB\n")


def test_an_exact_layer_is_null_in_json(run):
    write_model(Path("zeros"), {name: 0 * x for name, x in llama().items()})
    assert json.loads(run("quantize zeros out --scheme fp8 --json").out)["sqnr_db"] is None
    assert "exact" in run("quantize zeros out --scheme fp8 --force").out


def test_the_result_says_so_if_no_loader_is_known_to_run_it(run):
    assert "No loader" not in run("quantize source out --scheme w8a8").out
    write_model(Path("odd"), llama(), model_type="novel")
    assert "No loader is known" in run("quantize odd other --scheme w8a8").out.splitlines()[-1]


def test_a_dry_run(run):
    assert "nothing was written" in run("quantize source out --scheme w8a8 --dry-run").out
    output, errors = run("quantize source out --scheme w8a8 --dry-run --json")
    assert (json.loads(output)["written"], len(json.loads(output)["layers"])) == (False, 7)
    assert (errors, list(Path().iterdir())) == ("", [Path("source")])


def test_a_refusal_is_one_line(run):
    output, errors = run("quantize source source --scheme w8a8 --force", status=1)
    assert (output, errors) == (
        "",
        "lowcast: error: source: the destination is or holds the input source\n",
    )
    assert (
        "name the model's folder"
        in run("quantize source/model-00001-of-00002.safetensors out --scheme w8a8", status=1).err
    )


def test_names_stay_text(run):
    names = ["[/red]:smile:\x1b[2J.0.q_proj.weight", "\x07" + "very." * 30 + "weight"]
    write_model(Path("odd"), weights(dict.fromkeys(names, (8, 8))))
    output = run("quantize odd out --scheme w8a8").out
    assert r"[/red]:smile:\x1b[2J" in output
    assert not re.search("[\x1b\x07…]", output)
    assert max(map(len, output.splitlines())) <= 80


def test_there_and_back_without_pytorch():
    write_calibration("scales.json", dict.fromkeys(projections(llama()), (-1, 2)))
    process = run_python(
        """
        import sys
        sys.modules.update(torch=None, transformers=None, safetensors=None)
        sys.modules["huggingface_hub.hf_api"] = None  # It takes long to import.
        from lowcast._cli import main
        static = "--scheme w8a8-static --calibration scales.json --format ascend"
        sys.exit(
            main(f"quantize source out {static}".split())
            or main("dequantize out float --dtype float16".split())
        )
        """
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert "Input scales are from a model, by minmax over 16 tokens" in process.stdout
    assert "Decoding 7 layers to float16" in process.stdout
    assert {name: x.dtype for name, x in read_tensors("float").items()} == dict.fromkeys(
        llama(), "float16"
    )
