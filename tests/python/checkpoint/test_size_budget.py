"""`--size`: the files fit, and the bytes go where the model's outputs gain most."""

import re
from collections import Counter

import pytest
import torch

from block_runs import open_source
from lowcast._cli import main
from lowcast.checkpoint import evaluate, quantize
from lowcast.checkpoint._forward import outputs
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._forward.store import Store
from lowcast.checkpoint._schemes import SCHEMES
from lowcast.checkpoint._sizes import at_least, read_size
from text_models import random_batches, save_model, write_text

FRAIL = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A Llama in which one layer in the middle decides most of the output, and one of experts."""
    folder = tmp_path_factory.mktemp("size")
    model = save_model("llama", folder / "llama")
    model.get_submodule(FRAIL).weight.data.mul_(30)
    model.save_pretrained(folder / "llama")
    save_model("qwen3_moe", folder / "moe")
    write_text(folder / "text.txt", 600)
    return folder


@pytest.fixture
def convert(work, tmp_path):
    def run(size, source="llama", scheme="w4a16", out="out", **options):
        data = {"data": work / "text.txt", "length": 64, "tokens": 512}
        return quantize(work / source, tmp_path / out, scheme, size=size, **data, **options)

    return run


@pytest.fixture
def least(convert):
    def find(*arguments, **options):
        with pytest.raises(ValueError, match="--size 1kB is too small; the least") as refusal:
            convert(1000, *arguments, **options)
        return read_size(str(refusal.value).split()[-1])

    return find


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def widened(report):
    return {layer.name for layer in report.layers if SCHEMES[layer.scheme].bits == 8}


def test_the_bytes_go_to_the_layer_that_suffers_most(work, convert, least, tmp_path):
    size = least() + 4300
    report = convert(size)
    assert widened(report) == {FRAIL}
    assert "--size gave w8a16 to 1 of 21 layers, by block: down_proj in 1." in report.notes
    assert stored_bytes(tmp_path / "out") <= size
    convert(None, out="first", layers={"layers.0.mlp.down_proj": "w8a16"})
    text = write_text(tmp_path / "other.txt", 600, seed=1)
    found = evaluate(work / "llama", [tmp_path / "out", tmp_path / "first"], text, length=64)
    ours, first = found.checkpoints
    assert ours.size.bytes == first.size.bytes
    assert ours.quality.kl < 0.9 * first.quality.kl


def test_the_least_size_can_be_met_and_the_largest_needs_no_measuring(convert, least, tmp_path):
    size, stages = least(kv_cache="fp8"), set()
    assert not list(tmp_path.iterdir())
    options = {"on_block": lambda stage, *_: stages.add(stage)}
    assert not widened(convert(size, kv_cache="fp8", **options))
    assert 0.95 * size < stored_bytes(tmp_path / "out") <= size
    assert len(widened(convert("1GB", out="wide", **options))) == 21
    assert "choosing" not in stages


def test_rules_and_ignored_layers_stay_and_fused_sets_stay_whole(convert, least, tmp_path):
    options = {"layers": {FRAIL: "w4a16", "layers.2.self_attn": "fp8"}, "ignore": "layers.0.mlp"}
    size = least(**options) + 15_000
    plan, report = (convert(size, **options, dry_run=dry) for dry in (True, False))
    assert stored_bytes(tmp_path / "out") <= size
    assert {use.group_size for use in report.schemes} == {64, None}
    assert 0.9 * size < report.output_bytes <= plan.output_bytes <= size
    schemes = {layer.name.removeprefix("model.layers."): layer.scheme for layer in report.layers}
    assert (schemes["1.mlp.down_proj"], schemes["2.self_attn.o_proj"]) == ("w4a16", "fp8")
    assert "0.mlp.up_proj" not in schemes
    assert schemes["1.mlp.gate_proj"] == schemes["1.mlp.up_proj"] == "w8a16"


@pytest.mark.parametrize(("loader", "counts"), [(None, {0, 3}), ("lowcast", {1, 2})])
def test_transformers_gets_one_scheme_for_all_experts(convert, least, loader, counts):
    report = convert(least("moe") + 60_000, "moe", loader=loader)
    blocks = Counter(name.split(".")[2] for name in widened(report) if ".experts." in name)
    assert len(blocks) in counts
    assert set(blocks.values()) <= {4 * 3}
    assert widened(report)


@pytest.mark.parametrize(
    ("scheme", "wide", "format"),
    [
        ("w4a8", "w8a8", None),
        ("mxfp4", "mxfp8", None),
        ("mxfp4", "mxfp8", "ascend"),
        ("nvfp4a16", "w8a16", None),
        ("nvfp4", "fp8", None),
    ],
)
def test_each_scheme_is_mixed_with_its_kin(convert, least, tmp_path, scheme, wide, format):
    size = least(scheme=scheme, format=format) + 20_000
    report = convert(size, scheme=scheme, format=format)
    assert {use.name for use in report.schemes} == {scheme, wide}
    assert FRAIL in widened(report)
    assert stored_bytes(tmp_path / "out") <= size


def test_no_bytes_go_to_layers_that_are_repacked(work, convert):
    quantize(work / "llama", work / "mixed", "w4a16", layers="down_proj=fp8")
    report = convert("1GB", "mixed")
    rounded = {layer.name for layer in report.layers if not layer.repacked}
    assert widened(report) == rounded == {f"model.layers.{n}.mlp.down_proj" for n in range(3)}


@pytest.mark.parametrize(
    "family", ["gemma2", "gemma4", "phi3", "gpt_oss", "qwen3_next", "bert", "bert_masked", "t5"]
)
def test_the_gradients_are_those_of_the_whole_model(tmp_path, family, monkeypatch):
    whole = save_model(family, tmp_path / "model")
    (batch,), sent, seen = random_batches((2, 9)), [], {}
    real = torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda x, y: (sent.append(y), real(x, y)))
    monkeypatch.setattr(torch, "randperm", lambda count, generator: torch.arange(count))
    model = BlockModel(open_source(tmp_path / "model"))
    model.send_back(
        batch, Store(tmp_path / "store", 0), 0, lambda x: seen.update({x.layer.name: x})
    )
    assert not list((tmp_path / "store").iterdir())

    tokens = torch.tensor(batch).long()
    result = whole(tokens, labels=tokens).logits if family == "t5" else whole(tokens)[0]
    real(result.flatten(0, 1), *sent)
    linears = {name: x for name, x in whole.named_modules() if name in seen and name != "lm_head"}
    assert len(linears) > 5
    for name in sorted(linears)[:: len(linears) // 5]:
        if "predictions" not in name:
            found, expected = seen[name].of_output.T @ seen[name].x, linears[name].weight.grad
            assert (found - expected).norm() < 1e-3 * expected.norm(), name


def test_the_signals_measure_the_divergence_on_some_of_the_tokens(tmp_path, monkeypatch):
    whole = save_model("llama", tmp_path / "model", initializer_range=0.2)
    (batch,), heads = random_batches((32, 64)), []
    monkeypatch.setattr(outputs, "PIECE_ELEMENTS", 1024 * whole.config.vocab_size)
    model, store = BlockModel(open_source(tmp_path / "model")), Store(tmp_path / "store", 1 << 30)
    model.send_back(batch, store, 0, lambda x: heads.extend([x] * x.layer.is_head))
    ((_, x, _, signals),) = heads
    assert len(x) == 1024
    logits = whole.lm_head(x).detach().double()
    errors = 0.01 * torch.randn_like(logits)
    log_p, log_q = logits.log_softmax(-1), (logits + errors).log_softmax(-1)
    divergence = (log_p.exp() * (log_p - log_q)).sum()
    assert (signals * errors).sum(-1).square().sum() / 2 == pytest.approx(divergence, rel=0.25)


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("5GB", 5 * 10**9),
        ("4.5 GiB", 9 << 29),
        (" 800mb ", 8 * 10**8),
        ("1.1TB", 11 * 10**11),
        ("123B", 123),
        (123, 123),
    ],
)
def test_sizes_are_read_plainly(given, size):
    assert read_size(given) == size
    assert size < read_size(at_least(size + 1)) < 1.01 * size


@pytest.mark.parametrize("given", ["5", "5G", "5,5GB", "-1GB", "0MB", "GB", "5iB", 0, 5.0, True])
def test_an_unclear_size_is_refused(given):
    with pytest.raises(ValueError, match=f"such as 5GB.*not {re.escape(repr(given))}"):
        read_size(given)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--scheme w4a16", "--size needs --data"),
        ("--scheme w8a8 --data text.txt", "w8a8 has 8 already"),
        ("--scheme w4a16 --data text.txt --layers *_proj=w4a16", "--size has no layer to choose"),
    ],
)
def test_the_command_refuses_what_cannot_work(work, monkeypatch, capsys, options, words):
    monkeypatch.chdir(work)
    assert main(["quantize", "llama", "out", "--size", "1MB", *options.split()]) != 0
    assert words in " ".join(capsys.readouterr().err.split())
