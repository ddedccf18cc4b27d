"""`evaluate` on lowcast's own checkpoints, against whole models in transformers."""

import math
import tempfile
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from compressed_tensors import quantization
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

from block_runs import open_source
from checkpoint_files import read_tensors
from lowcast import checkpoint
from lowcast.checkpoint._evaluation import distances, measure, quality
from lowcast.checkpoint._evaluation.candidates import replacing
from lowcast.checkpoint._forward import outputs as last_step
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._methods.nearest import nearest
from lowcast.checkpoint._run.runner import Runner
from lowcast.checkpoint._schemes import SCHEMES
from text_models import save_model
from whole_measures import (
    TOKENS,
    assert_agrees,
    edit_settings,
    load,
    measures,
    outputs,
    write_records,
)

WIDE = {"hidden_size": 128, "head_dim": 64, "num_hidden_layers": 2, "attention_bias": True}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A Llama, and its checkpoint in each scheme."""
    folder = tmp_path_factory.mktemp("evaluate")
    save_model("llama", folder / "source", **WIDE)
    write_records(folder / "text.jsonl")
    checkpoint.calibrate(folder / "source", folder / "text.jsonl", output=folder / "scales.json")
    for name, scheme in SCHEMES.items():
        scales = folder / "scales.json" if scheme.activations == "static" else None
        data = folder / "text.jsonl" if scheme.activations == "local" else None
        checkpoint.quantize(folder / "source", folder / name, name, calibration=scales, data=data)
    return folder


@pytest.fixture(scope="module")
def together(work):
    evaluation = evaluate(work, *SCHEMES)
    return dict(zip(SCHEMES, evaluation.checkpoints, strict=True))


def evaluate(work, *names, **options):
    folders = [work / name for name in names]
    return checkpoint.evaluate(work / "source", folders, work / "text.jsonl", **options)


def measured(family, scheme, folder, **changes):
    save_model(family, folder / "source", **changes)
    write_records(folder / "text.jsonl")
    checkpoint.quantize(folder / "source", folder / "out", scheme, loader="lowcast")
    found = evaluate(folder, "out").checkpoints[0]
    # With this entry, transformers would keep the activations in float.
    edit_settings(folder / "out", lambda settings: settings.pop("dequantize", None))
    return found


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_agrees_with_transformers(scheme, work, together):
    expected = measures(outputs(load(work / "source")), outputs(load(work / scheme)))
    assert_agrees(together[scheme], expected)
    assert together[scheme].rounded_inputs == (14 if SCHEMES[scheme].activations else 0)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("mixtral", "w4a16"), ("qwen3_moe", "w4a16"), ("gemma2", "w4a16"), ("bart", "fp8")],
)
def test_other_families_agree_with_transformers(family, scheme, tmp_path):
    found = measured(family, scheme, tmp_path)
    assert_agrees(found, measures(*(outputs(load(tmp_path / each)) for each in ("source", "out"))))


class RoundsForProjections(torch.overrides.TorchFunctionMode):
    """transformers rounds no routed expert's input, though the config asks for it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_router_or_head = function is torch.nn.functional.linear and len(args[1]) in (4, 96)
        if function is torch.nn.functional.linear and not is_router_or_head:
            arguments = quantization.QuantizationArgs(strategy="token", dynamic=True)
            scales = compute_dynamic_scales_and_zp(args[0], arguments, None)
            args = (quantization.fake_quantize(args[0], *scales, arguments), *args[1:])
        return function(*args, **(kwargs or {}))


def test_the_inputs_of_experts_are_rounded(tmp_path):
    # Every token goes to every expert, so that no last bit can change a route.
    found = measured("mixtral", "w8a8", tmp_path, num_experts_per_tok=4)
    checkpoint.dequantize(tmp_path / "out", tmp_path / "decoded")
    decoded = load(tmp_path / "decoded")
    with RoundsForProjections():
        rounded = outputs(decoded)
    assert_agrees(found, measures(outputs(load(tmp_path / "source")), rounded))


@pytest.mark.parametrize("family", ["bert", "bert_masked"])
def test_an_encoder_gets_the_cosine_of_its_outputs(family, tmp_path):
    found = measured(family, "w4a16", tmp_path).quality
    both = [outputs(load(tmp_path / each), output_hidden_states=True) for each in ("source", "out")]
    cosines = torch.cosine_similarity(*(each.hidden_states[-1].double() for each in both), dim=-1)
    assert 1 - found.cosine == pytest.approx(1 - cosines.mean().item(), rel=0.01)
    assert 1 - found.cosine_p1 == pytest.approx(1 - cosines.quantile(0.01).item(), rel=0.01)
    assert found.cosine_error == pytest.approx(cosines.mean(1).std().item() / 6**0.5, rel=0.01)
    assert (found.perplexity, found.source_perplexity) == (None, None)
    if family == "bert":
        assert (found.kl, found.top1, found.divergence) == (None, None, 1 - found.cosine)
    else:
        assert found.divergence == pytest.approx(measures(*both)["kl"], rel=0.01)


def test_the_error_after_a_block_is_that_of_its_hidden_state(work, together):
    exact, near = (
        outputs(load(work / each), output_hidden_states=True).hidden_states[1]
        for each in ("source", "w4a16")
    )
    first, second = together["w4a16"].quality.block_errors
    expected = ((near - exact).norm(dim=-1) / exact.norm(dim=-1)).mean().item()
    assert first == pytest.approx(expected, rel=0.01)
    assert second > first


def test_sizes_are_those_of_the_tensors(work, together):
    stored = sum(tensor.nbytes for tensor in read_tensors(work / "w4a16").values())
    size = together["w4a16"].size
    assert size.bytes == stored
    assert size.bits_per_weight == 8 * stored / load(work / "source").num_parameters()
    assert size.bits_per_quantized_weight == pytest.approx(4 + 32 / 128, abs=0.02)


def test_a_model_is_no_distance_from_itself(work):
    (same,) = evaluate(work, "source").checkpoints
    found = same.quality
    assert (found.kl, found.kl_p99, found.top1, found.block_errors) == (0, 0, 1, (0, 0))
    assert (same.size.format, same.size.bits_per_weight) == ("float", 32)


def test_a_quantized_source_counts_as_its_decoded_weights(work, tmp_path):
    checkpoint.dequantize(work / "fp8-block", tmp_path / "decoded")
    found = checkpoint.evaluate(work / "fp8-block", work / "w4a16", work / "text.jsonl")
    expected = measures(outputs(load(tmp_path / "decoded")), outputs(load(work / "w4a16")))
    assert_agrees(found.checkpoints[0], expected)


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "fp8-block"])
def test_replaced_weights_measure_as_their_checkpoint_does(scheme, work, together):
    source = open_source(work / "source")
    weights = [tensor for tensor in source.tensors if tensor.name.endswith("_proj.weight")]
    layers = [PlannedLayer(weight, SCHEMES[scheme], source.dtype) for weight in weights]
    model = BlockModel(source)

    def halved(layer):
        values = layer.weight.read(0, layer.weight.rows, source.dtype)
        return nearest(values / 2, layer.scheme, layer.dtype)

    candidates = [replacing(model, layers, how, with_offset=False) for how in (None, halved)]
    with (runner := Runner()).working([], None):
        plain, other = measure.measure(model, candidates, [TOKENS.numpy()], runner)
    assert plain.kl == pytest.approx(together[scheme].quality.kl, rel=0.01)
    assert other.kl > 2 * plain.kl


def test_the_source_runs_once_and_few_logits_are_held(work, together, monkeypatch):
    opened, pieces, most_held = Counter(), weakref.WeakSet(), 0
    block, compare_logits = BlockModel.block, distances.compare_logits

    def counting(model, index):
        opened[model, index] += 1
        return block(model, index)

    def comparing(*tensors):
        nonlocal most_held
        pieces.update(tensor.untyped_storage() for tensor in tensors[:2])
        most_held = max(most_held, sum(piece.nbytes() for piece in pieces))
        return compare_logits(*tensors)

    monkeypatch.setattr(BlockModel, "block", counting)
    monkeypatch.setattr(distances, "compare_logits", comparing)
    monkeypatch.setattr(last_step, "PIECE_ELEMENTS", 50 * 96)
    found = evaluate(work, "w4a16", "mxfp4", "mxfp8").checkpoints
    assert list(opened.values()) == [1] * 4 * 2
    assert most_held == 2 * 50 * 96 * 4
    assert found[1].quality.kl == pytest.approx(together["mxfp4"].quality.kl, rel=1e-3)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_activations_spill_to_a_private_folder_that_goes(
    is_interrupted, work, together, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(measure, "STORE_BUDGET", 0)
    seen = []

    def look(_stage, done, _total):
        if done == 1:
            (folder,) = tmp_path.glob("lowcast-*")
            seen.append((folder.stat().st_mode & 0o777, any(folder.iterdir())))
            if is_interrupted:
                raise KeyboardInterrupt

    if is_interrupted:
        with pytest.raises(KeyboardInterrupt):
            evaluate(work, "w8a8", on_block=look)
    else:
        assert evaluate(work, "w8a8", on_block=look).checkpoints == (together["w8a8"],)
    assert seen == [(0o700, True)]
    assert not list(tmp_path.glob("lowcast-*"))


@pytest.mark.parametrize("noise", [1e-4, 100])
def test_the_least_and_the_greatest_divergences_survive_float32(noise):
    generator = torch.Generator().manual_seed(0)
    logits = 5 * torch.randn(64, 5000, generator=generator)
    near = logits + noise * torch.randn(logits.shape, generator=generator)
    logits[:, :7] = near[:, :7] = -math.inf
    log_p, log_q = (each[:, 7:].double().log_softmax(-1) for each in (logits, near))
    expected = (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()
    found = distances.compare_logits(logits, near, torch.full((64,), 9))
    assert found.kl.mean() == pytest.approx(expected, rel=0.01)


def test_the_standard_error_is_the_spread_of_the_mean_though_tokens_are_correlated():
    generator, lengths = np.random.default_rng(0), [5, 40, 100, 60] * 10

    def sample():
        shared = np.repeat(generator.random(len(lengths)), lengths)
        kl = shared + generator.random(sum(lengths))
        return quality.of_predictions(quality.Predictions(kl, kl > 1, kl, kl), lengths)

    samples = [sample() for _ in range(400)]
    spread = np.std([each.kl for each in samples])
    assert np.mean([each.kl_error for each in samples]) == pytest.approx(spread, rel=0.15)


def test_an_input_of_one_token_does_not_make_the_mean_look_certain():
    values = np.append(np.full(512, 0.5), 0.25)
    assert quality._summary(values, [512, 1], 99)[1] > 0.01
