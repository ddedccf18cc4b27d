"""What `lowcast quantize --data` prints, and what it refuses before any work."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from checkpoint_files import contents, read_tensors
from fitted_runs import write_narrow_text
from lowcast import QuantizedTensor, checkpoint
from lowcast._cli import block_progress, main
from lowcast._files import safetensors
from lowcast.checkpoint._with_data import blocks
from support import run_python
from text_models import save_model

WITHOUT_DATA = "quantize source out --scheme w4a16 --tokens 512 --length 64"
COMMAND = f"{WITHOUT_DATA} --data secret.txt"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    save_model("llama", folder, num_hidden_layers=2)
    return folder


@pytest.fixture(autouse=True)
def _files(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    shutil.copytree(source, "source")
    write_narrow_text(Path("secret.txt"), 800)


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        capsys.readouterr()
        assert main(command.split()) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def _no_weight_is_read(monkeypatch):
    monkeypatch.setattr(safetensors.Tensor, "_read", lambda *_: pytest.fail("a tensor was read"))


def test_the_report_ends_with_the_held_out_figures_and_the_card_has_them(run):
    output, errors = run(COMMAND)
    expected = [
        r"Fitting 2 blocks on 512 tokens, and measuring on 64, on cpu",
        r"It needs about [\d.]+ MB of memory and [\d.]+ kB of disk",
        r"Wrote out in",
        r"one narrow topic",
        r"On 64 held-out tokens +This model +Plain rounding",
        r"KL divergence +(\S+) +(\S+)\nTop-token agreement +(\S+%) +(\S+%)\n$",
    ]
    found = re.search(".*".join(expected), output, re.DOTALL)
    assert found, output
    assert max(map(len, output.splitlines())) <= 80
    assert not re.search("Worst layers|WORSE|much better", output)
    assert errors.startswith("Fitting: 0 of 2 blocks\n")
    card = Path("out/README.md").read_text()
    assert (
        "| KL divergence | {} | {} |\n| Top-token agreement | {} | {} |".format(*found.groups())
        in card
    )
    assert "fitted on 512 tokens" in card
    assert "--data DATA --tokens 512 --length 64" in card
    assert not any(b"secret" in content for content in contents(Path("out")).values())


def test_json_has_them_too(run):
    Path("rows.jsonl").write_text(json.dumps({"body": Path("secret.txt").read_text()}))
    report = json.loads(run(f"{WITHOUT_DATA} --data rows.jsonl --field body --json").out)
    same = checkpoint.quantize("source", "same", "w4a16", data="secret.txt", tokens=512, length=64)
    assert report["held_out"] == same.to_dict()["held_out"]
    assert contents(Path("same")) == contents(Path("out"))


def test_a_result_that_is_worse_than_plain_rounding_says_so(run, monkeypatch):
    def spoiled(layer):
        q = layer.quantized
        return replace(
            layer, quantized=QuantizedTensor(q.codes, q.format, 2 * q.scale, block=q.block)
        )

    def fit_badly(*arguments, real=blocks.fit_block, **options):
        block = real(*arguments, **options)
        return replace(block, layers={name: spoiled(each) for name, each in block.layers.items()})

    monkeypatch.setattr(blocks, "fit_block", fit_badly)
    assert "WORSE than plain rounding" in run(COMMAND).out
    assert "WORSE than plain rounding" in Path("out/README.md").read_text()


def test_figures_on_text_that_was_fitted_on_are_not_called_held_out(run):
    Path("secret.txt").write_text(200 * "w1 w2 w3 ")
    output = run(COMMAND).out
    assert "The data repeats itself" in output
    assert "held-out" not in output + Path("out/README.md").read_text()


def test_very_many_tiny_documents(run):
    lines = (json.dumps({"text": f"w{n % 80} w{n // 80}"}) for n in range(170))
    Path("rows.jsonl").write_text("\n".join(lines))
    report = json.loads(run(f"{WITHOUT_DATA} --data rows.jsonl --json").out)
    assert (report["fitting"]["tokens"], report["held_out"]["tokens"]) == (459, 51)


def test_without_data_only_a_4_bit_plan_suggests_it(run):
    assert "--data" in run("quantize source out --scheme mxfp4 --dry-run").out
    assert "--data" not in run("quantize source out --scheme fp8 --dry-run").out


@pytest.mark.parametrize("on_a_terminal", [False, True])
def test_the_time_left_counts_only_this_runs_blocks(capsys, monkeypatch, on_a_terminal):
    if on_a_terminal:
        monkeypatch.setenv("FORCE_COLOR", "1")
        monkeypatch.setenv("TERM", "xterm")
    clock = iter([1000, 1600, 2000])
    monkeypatch.setattr(block_progress, "time", SimpleNamespace(monotonic=clock.__next__))
    progress = block_progress.BlockProgress()
    for done in (20, 21, 22):
        progress("fitting", done, 32)
    progress.close()
    assert "Fitting: 22 of 32 blocks, about 1:23:20 left" in capsys.readouterr().err


@pytest.mark.usefixtures("_no_weight_is_read")
def test_a_dry_run_estimates_from_the_headers(run):
    small, large = (
        json.loads(run(f"{COMMAND} --tokens {tokens} --dry-run --json").out)
        for tokens in (256, 600)
    )
    assert small["output_bytes"] < small["fitting"]["disk_bytes"] < large["fitting"]["disk_bytes"]
    assert small["fitting"]["memory_bytes"] < large["fitting"]["memory_bytes"]
    assert (small["held_out"], list(Path().glob("out*"))) == (None, [])


@pytest.mark.usefixtures("_no_weight_is_read")
@pytest.mark.parametrize("dry_run", ["", "--dry-run"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tokens 255", "--tokens 255 is too few; this model needs at least 256"),
        ("--length 513", "over the model's limit, 512"),
        ("--data short.txt", "short.txt: 102 tokens are too few.* needs at least 256"),
        ("--data absent.txt", "absent.txt: No such file"),
        ("--split test", "--split is for a folder"),
        ("--device abacus", "cannot use the device 'abacus'"),
        ("--scheme w8a8-static --calibration scales.json", "leave out --calibration"),
        ("--data .", "the destination is inside"),
    ],
)
def test_refusals(run, options, message, dry_run):
    write_narrow_text(Path("short.txt"), 100)
    output, errors = run(
        f"{WITHOUT_DATA if '--data' in options else COMMAND} {options} {dry_run}", status=1
    )
    assert re.fullmatch(f"lowcast: error: .*{message}.*\n", errors)
    assert (output, list(Path().glob("out*"))) == ("", [])


@pytest.mark.parametrize("option", ["tokens", "length", "device", "field", "subset", "split"])
def test_an_option_of_the_data_needs_data(run, option):
    errors = run(f"quantize source out --scheme w4a16 --{option} 512", status=1).err
    assert f"--{option} has no use without --data" in errors


@pytest.mark.parametrize("count", [0, 512.5, "512"])
def test_a_count_that_is_no_positive_whole_number(count):
    with pytest.raises(ValueError, match="--length must be a positive whole number"):
        checkpoint.quantize("source", "out", "w4a16", data="secret.txt", length=count)


def test_data_in_the_destination_is_not_replaced(run):
    run("quantize source out --scheme w4a16")
    Path("folder").mkdir()
    Path("folder/text.txt").symlink_to("../out/README.md")
    for data in ("out/README.md", "folder"):
        assert "holds the input" in run(f"{WITHOUT_DATA} --data {data} --force", status=1).err


@pytest.mark.usefixtures("_no_weight_is_read")
def test_a_model_that_data_cannot_serve(run):
    save_model("albert", "albert")
    command = COMMAND.replace("source", "albert")
    assert "shared by them" in run(f"{command} --for lowcast", status=1).err
    config = Path("source/config.json")
    config.write_text(config.read_text().replace('"llama"', '"novel"'))
    assert "novel" in run(COMMAND, status=1).err


@pytest.mark.usefixtures("_no_weight_is_read")
def test_a_disk_that_is_too_small(run, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20_000))
    assert re.search(r"needs about \S+ kB.*20.0 kB free", run(COMMAND, status=1).err)


def test_a_bad_weight_is_found_before_the_first_block(run, monkeypatch):
    tensors = read_tensors("source")
    tensors["model.norm.weight"][3] = np.nan
    safetensors.write("source/model.safetensors", tensors)
    monkeypatch.delattr(blocks, "fit_block")
    assert "'model.norm.weight' holds NaN" in run(COMMAND, status=1).err


def test_without_the_extra():
    process = run_python(
        f"""
        import sys
        sys.modules.update(torch=None, transformers=None)
        from lowcast._cli import main
        sys.exit(main("{COMMAND} --dry-run".split()))
        """
    )
    assert re.fullmatch(r"lowcast: error: --data needs \w+: pip install .*\n", process.stderr)


def test_a_hub_models_weights_are_downloaded_only_for_the_work(run, tmp_path, monkeypatch):
    local_hub = pytest.importorskip("local_hub", reason="the local hub needs datasets")
    with local_hub.LocalHub(tmp_path / "cache", monkeypatch) as hub:
        hub.commit("org/m", contents(Path("source")))
        run(f"{COMMAND.replace('source', 'org/m')} --dry-run")
        assert not list(Path("cache").rglob("model.safetensors"))
        run(COMMAND.replace("source out", "org/m from-hub"))
    run(COMMAND)
    assert len({Path(name, "model.safetensors").read_bytes() for name in ("out", "from-hub")}) == 1


@pytest.mark.parametrize("command", ["quantize a b --scheme w4a16", "eval a b", "calibrate a"])
def test_a_second_data_is_not_dropped(capsys, command):
    with pytest.raises(SystemExit):
        main([*command.split(), "--data", "one.txt", "--data", "two.txt"])
    assert "--data is given twice" in capsys.readouterr().err
