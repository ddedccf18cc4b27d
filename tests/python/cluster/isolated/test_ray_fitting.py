"""Fitting and measuring, with the text shared out among Ray's workers."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from checkpoint_files import contents, read_tensors
from cluster_runs import WITH_DATA, another_node, assert_as_good, assert_same_files, save_runnable
from fitted_runs import narrow_tokens
from local_hub import LocalHub
from lowcast import checkpoint
from text_models import FAMILIES

# Conv1D layers, layers that all blocks share, and tokenizers that transformers replaces.
UNFITTED = "gpt2", "albert", "qwen2", "qwen2_5_vl"


def assert_like_one_machine(scheme, **options):
    options = WITH_DATA | options
    there = checkpoint.quantize("source", "out", scheme, **options, ray="auto")
    here = checkpoint.quantize("source", "expected", scheme, **options)
    assert there.notes == here.notes
    for ours, theirs in zip(there.layers, here.layers, strict=True):
        assert (ours.scheme, ours.fitted) == (theirs.scheme, theirs.fitted)
        # Earlier errors may route a token otherwise.
        margin = 0.05 * options["tokens"] if "expert" in ours.name else 0
        assert ours.tokens == pytest.approx(theirs.tokens, abs=margin)
    assert_as_good("out", "expected")
    plain = [each.held_out.plain_kl or 1 - each.held_out.plain_cosine for each in (there, here)]
    assert plain[0] == pytest.approx(plain[1], rel=0.1)
    return there


@pytest.mark.parametrize(
    ("family", "scheme", "options"),
    [
        ("llama", "w4a16", {}),
        ("qwen3", "w8a8-static", {"kv_cache": "fp8"}),
        ("qwen3_moe", "nvfp4", {"loader": "vllm"}),
    ],
)
def test_two_workers_fit_as_one_machine_does(family, scheme, options):
    save_runnable(family)
    assert assert_like_one_machine(scheme, **options).cluster.exchanged_bytes > 0
    # Until two roundings part, only the order of the sums differs.
    ours, theirs = read_tensors(Path("out")), read_tensors(Path("expected"))
    assert ours.keys() == theirs.keys()
    for name in ours:
        if name.startswith(("model.layers.0.self_attn.k_", "model.layers.0.input_layernorm")):
            last_bits = 1e-5 if ours[name].dtype == np.float32 else 0
            pair = (each[name].astype(np.float64) for each in (ours, theirs))
            assert np.isclose(*pair, rtol=last_bits, atol=0).mean() > 0.9, name
        if name.endswith(("k_scale", "v_scale", "input_scale", "input_global_scale")):
            np.testing.assert_allclose(ours[name], theirs[name], rtol=0.2, err_msg=name)


def test_a_rerun_gives_the_same_bytes_and_transformers_runs_them():
    save_runnable("mixtral")
    for name in "out", "again":
        checkpoint.quantize("source", name, "w4a16", **WITH_DATA, ray="auto")
    assert_same_files("again", "out")
    checkpoint.quantize("source", "plain", "w4a16")
    tokens = torch.tensor(narrow_tokens((4, 64), seed=1))
    exact, fitted, plain = (
        transformers.AutoModelForCausalLM.from_pretrained(name)(tokens).logits.detach()
        for name in ("source", "out", "plain")
    )
    assert (fitted - exact).norm() < 0.5 * (plain - exact).norm()


def test_size_chooses_the_layers_that_one_machine_does():
    save_runnable()
    sizes = [checkpoint.quantize("source", "a", x, dry_run=True) for x in ("w4a16", "w8a16")]
    report = assert_like_one_machine("w4a16", size=sum(x.output_bytes for x in sizes) // 2)
    assert len(report.schemes) == 2


def test_a_worker_with_no_text_still_solves_layers():
    save_runnable("qwen3_moe")
    assert_like_one_machine("w4a16", tokens=1024)


@pytest.mark.parametrize("family", ["llama", "bert_masked"])
def test_eval_gives_the_figures_of_one_machine(family):
    save_runnable(family)
    for scheme in "w8a8", "w4a16":
        checkpoint.quantize("source", scheme, scheme, loader="lowcast")
    arguments, seen = ("source", ["w8a8", "w4a16"], "text.txt"), []
    there = checkpoint.evaluate(
        *arguments,
        length=64,
        ray="auto",
        on_block=lambda _, *both: seen.append((0, *both)),
        on_progress=lambda *both: seen.append((1, *both)),
    )
    here = checkpoint.evaluate(*arguments, length=64)
    for ours, theirs in zip(there.checkpoints, here.checkpoints, strict=True):
        for key, expected in asdict(theirs.quality).items():
            near = expected and pytest.approx(expected, rel=0.01)
            assert getattr(ours.quality, key) == near, key
    assert seen == sorted(seen)
    assert {(0, 3, 3), (1, there.inputs, there.inputs)} <= set(seen)


def test_a_model_on_the_hub_is_downloaded_by_the_workers_alone(tmp_path, monkeypatch):
    save_runnable()
    with LocalHub(tmp_path / "cache", monkeypatch) as hub:
        hub.commit("org/m", contents(Path("source")))
        for source, name in ("org/m", "out"), ("source", "expected"):
            checkpoint.quantize(source, name, "w4a16", **WITH_DATA, ray="auto")
        measured = [
            checkpoint.evaluate(source, "out", "text.txt", length=64, ray="auto").checkpoints
            for source in ("org/m", "source")
        ]
    assert measured[0] == measured[1]
    assert len({Path(x, "model.safetensors").read_bytes() for x in ("out", "expected")}) == 1
    assert list(Path("cache").rglob("*.safetensors")) == []


def test_rows_that_share_scales_are_solved_by_one_worker():
    save_runnable(hidden_size=128, intermediate_size=384, head_dim=64, num_hidden_layers=1)
    assert_like_one_machine("fp8-block")


@pytest.mark.large
@pytest.mark.parametrize(
    ("scheme", "options"), [("mxfp4", {}), ("w4a8", {}), ("w4a16", {"asymmetric": True})]
)
def test_more_schemes(scheme, options):
    save_runnable("mixtral")
    assert_like_one_machine(scheme, **options, loader="lowcast")


@pytest.mark.large
def test_three_workers(cluster):
    save_runnable("deepseek_v3")
    with another_node(cluster):
        assert assert_like_one_machine("w4a16", loader="lowcast").cluster.workers == 3


@pytest.mark.large
@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in UNFITTED])
def test_every_family(family):
    save_runnable(family)
    assert_like_one_machine("w4a16", loader="lowcast")
