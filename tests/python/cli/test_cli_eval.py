"""`lowcast eval`: what it prints and draws, and how it ends."""

import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from checkpoint_files import contents
from lowcast import checkpoint
from lowcast._cli import main
from lowcast.checkpoint._evaluation import distances
from text_models import save_model
from whole_measures import edit_tensors, write_records


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    save_model("llama", folder / "source")
    write_records(folder / "text.jsonl")
    for scheme in ("w4a16", "w8a8"):
        checkpoint.quantize(folder / "source", folder / scheme, scheme)
    broken = shutil.copytree(folder / "w8a8", folder / "broken")
    edit_tensors(broken, lambda t: t["model.layers.1.input_layernorm.weight"].fill_(torch.nan))
    return folder


@pytest.fixture
def run(work, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(work, tmp_path / "work"))
    monkeypatch.setenv("COLUMNS", "120")

    def run(*arguments, source="source", data="text.jsonl", status=0):
        capsys.readouterr()
        assert main(["eval", source, *arguments, "--data", data]) == status
        return capsys.readouterr()

    return run


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def row(printed, name):
    (found,) = (line.split() for line in printed.out.splitlines() if line.startswith(f"{name}  "))
    return found


def test_the_table_has_the_figures_of_the_json(run):
    printed, report = run("w4a16", "w8a8"), strict_json(run("w4a16", "w8a8", "--json").out)
    assert "288 tokens in 6 inputs" in printed.out
    assert "Measuring: 0 of 3 blocks" in printed.err
    assert row(printed, "source")[-2:] == ["32.00", f"{report['source_perplexity']:.2f}"]
    assert "kl" not in report
    for model, name in zip(report["checkpoints"], ("w4a16", "w8a8"), strict=True):
        keys = ("bits_per_weight", "kl", "kl_error", "kl_p99", "top1", "perplexity")
        cells = "{:.2f} {:.3g} ± {:.2g} {:.3g} {:.1%} {:.2f}".format(*map(model.get, keys))
        assert row(printed, name)[3:] == cells.split()


def test_the_figures_of_one_checkpoint_are_at_the_top(run):
    report = strict_json(run("w4a16", "--json", "--tokens", "50", "--length", "20").out)
    (model,) = report["checkpoints"]
    assert all(report[key] == model[key] > 0 for key in ("kl", "top1", "perplexity"))
    assert report["source_perplexity"] == model["source_perplexity"] > 0
    assert [report[key] for key in ("tokens", "length", "has_more_text")] == [50, 20, True]


def test_one_short_line_is_enough(run):
    Path("line.txt").write_text("w1 w2")
    report = strict_json(run("w4a16", "--json", data="line.txt").out)
    assert (report["tokens"], report["kl_error"]) == (3, None)
    assert report["kl"] > 0
    assert "One input gives no standard error" in run("w4a16", "--plot=a.png", data="line.txt").out
    report = strict_json(run("w4a16", "--json", "--tokens", "1").out)
    assert (report["tokens"], report["perplexity"], report["cosine"]) == (1, None, None)


def test_the_field_chooses_the_text(run):
    Path("two.jsonl").write_text(json.dumps({"text": "w1", "body": "w1 w2 w3"}))
    assert strict_json(run("w8a8", "--json", "--field=body", data="two.jsonl").out)["tokens"] == 4


def test_nan_is_reported_and_spoils_no_other_checkpoint(run):
    broken, sound = strict_json(run("broken", "w8a8", "--json").out)["checkpoints"]
    assert [broken[key] for key in ("nan_tokens", "kl", "top1")] == [288, None, None]
    assert [error is None for error in broken["block_errors"]] == [False, True, True]
    assert sound["nan_tokens"] == 0 < sound["kl"]
    printed = run("broken", "--plot", "nan.svg")
    assert row(printed, "broken")[-4:] == ["NaN"] * 4
    assert "broken gives NaN or Inf at 288 tokens." in printed.out
    assert "gives NaN" in Path("nan.svg").read_text()


def test_nan_from_the_source_is_not_blamed_on_a_checkpoint(run):
    printed = run("w8a8", source="broken").out
    assert "The source gives NaN or Inf at 288 tokens." in printed
    assert "w8a8 gives" not in printed


def test_an_encoder_has_a_table_and_a_plot_of_its_own(run):
    save_model("bert", "bert")
    checkpoint.quantize("bert", "bert-int4", "w4a16")
    printed = run("bert-int4", "--plot", "a.svg", source="bert")
    assert row(printed, "Model") == ["Model", "Size", "Bits", "Cosine", "Cosine", "p1"]
    assert 0.9 < float(row(printed, "bert-int4")[4]) < 1
    assert "1 - cosine" in Path("a.svg").read_text()


def test_names_stay_text_in_the_table_and_the_plot(run):
    Path("w8a8").rename(name := "_[red]$x^$")
    assert row(run(name, "w4a16", "source", "--plot", "plot.svg"), name)
    drawn = Path("plot.svg").read_text()
    assert all(text in drawn for text in (name, "Size against divergence", "through the blocks"))


def test_hub_models_are_checked_before_they_are_downloaded(run, tmp_path, monkeypatch):
    local_hub = pytest.importorskip("local_hub", reason="the local hub needs datasets")
    save_model("llama", "deeper", num_hidden_layers=4)
    expected = strict_json(run("w8a8", "--json").out)
    with local_hub.LocalHub(tmp_path / "cache", monkeypatch) as hub:
        names = ("source", "w8a8", "deeper")
        commits = {name: hub.commit(f"org/{name}", contents(Path(name))) for name in names}
        assert "not the same model" in run("org/deeper", source="org/source", status=1).err
        assert not list((tmp_path / "cache").rglob("*.safetensors"))
        report = strict_json(run("org/w8a8", "--json", source="org/source").out)
    assert (report["kl"], report["revision"]) == (expected["kl"], commits["w8a8"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["./missing"], "./missing: no such file or folder"),
        (["w8a8/model.safetensors"], "this is one file"),
        (["w8a8", "--plot", "plot.gif"], "must end in .png, .svg or .pdf"),
        (["w8a8", "--plot", "link.png"], "would replace the model's file"),
        (["w8a8", "--length", "513"], "over the model's limit, 512"),
        (["w8a8", "--device", "nowhere"], "cannot use the device 'nowhere'"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(arguments, words, run):
    Path("link.png").symlink_to("w8a8/config.json")
    before = contents(Path())
    printed = run(*arguments, status=1)
    (line,) = printed.err.splitlines()
    assert words in line
    assert (printed.out, contents(Path())) == ("", before)


def test_the_extra_is_named_if_it_is_missing(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "lowcast.checkpoint._forward.text", None)
    assert "pip install 'lowcast[calibrate]'" in run("w8a8", status=1).err


def test_a_terminated_run_leaves_nothing(run, tmp_path, monkeypatch):
    def terminate(*_):
        assert list(tmp_path.glob("lowcast-*"))
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(distances, "relative_error", terminate)
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        run("w8a8", "--plot", "plot.png")
    assert [*tmp_path.glob("lowcast-*"), *Path().glob("*plot*")] == []
    assert signal.getsignal(signal.SIGTERM) == handler
