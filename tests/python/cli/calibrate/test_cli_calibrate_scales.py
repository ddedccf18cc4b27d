"""Whether the scales of a calibration are right, and serve a model."""

import re
import runpy
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import lowcast
from calibration_runs import LINES, OUTLIER, TEXT, ids, inputs_of
from lowcast._cli import main
from lowcast.checkpoint._calibration.report import assess


def test_the_scales_are_those_of_each_layers_inputs(calibrate, llama):
    scales, report = calibrate("--method", "minmax")
    windows = [[0, *ids(TEXT)[start : start + 62], 1] for start in range(0, 200, 62)]
    inputs = inputs_of(transformers.AutoModelForCausalLM.from_pretrained(llama), windows)
    assert (scales.method, scales.tokens, list(scales.layers)) == ("minmax", 208, list(inputs))
    for name, x in inputs.items():
        layer = scales.layers[name]
        assert layer.symmetric_scale == pytest.approx(np.abs(x).max() / 127, rel=1e-5)
        assert layer.scale == pytest.approx((x.max() - x.min()) / 255, rel=1e-5)
        assert layer.offset == -round(x.min() / layer.scale) - 128

    assert "208 tokens in 4 inputs" in report
    assert re.search(rf"─\n{OUTLIER} ", report)
    assert [name for name, layer in scales.layers.items() if layer.per_token] == [OUTLIER]
    assert f"1 layer, marked per_token in the file: {OUTLIER}." in " ".join(report.split())
    assert max(map(len, report.splitlines())) <= 80


def test_the_damage_is_what_quantizing_the_values_does():
    x = np.random.default_rng(0).standard_normal(100_000).astype(np.float32)
    x[:5], x[5:20_000] = 300, 0
    layer = assess("layer", lowcast.Calibrator("minmax").update(x))
    x = x[x != 0]
    bulk = np.abs(x) <= np.quantile(np.abs(x), 0.999)
    for damage, scale, offset in (
        (layer.symmetric, layer.scales.symmetric_scale, 0),
        (layer.with_offset, layer.scales.scale, layer.scales.offset),
    ):
        rounded = (np.clip(np.rint(x / scale) + offset, -128, 127) - offset) * scale
        for decibels, part in ((damage.sqnr_db, slice(None)), (damage.bulk_sqnr_db, bulk)):
            ratio = np.square(x[part]).sum() / np.square(x - rounded)[part].sum()
            assert decibels == pytest.approx(10 * np.log10(ratio), abs=0.02)
        assert damage.zeroed == pytest.approx((rounded == 0).mean(), abs=0.001)


def test_transformers_runs_the_static_checkpoint(calibrate, llama):
    scales, _ = calibrate()
    options = ["--scheme", "w8a8-static", "--calibration", "calibration.json", "--ignore", OUTLIER]
    assert main(["quantize", str(llama), "static", *options]) == 0
    assert main(["quantize", str(llama), "ascend", *options, "--format", "ascend"]) == 0

    name = "model.layers.0.self_attn.o_proj"
    layer = scales.layers[name]
    ascend = safetensors.torch.load_file("ascend/quant_model_weights.safetensors")
    # A float32 model is served as bfloat16 there.
    assert ascend[f"{name}.input_scale"].item() == torch.tensor(layer.scale).bfloat16().item()
    assert ascend[f"{name}.input_offset"].item() == layer.offset

    load = transformers.AutoModelForCausalLM.from_pretrained
    static, tokens = load("static"), torch.tensor([[0, *ids(LINES[3])[::-1]]])
    assert static.get_submodule(name).input_scale.item() == layer.symmetric_scale
    exact = load(llama)(tokens).logits
    assert 0 < (static(tokens).logits - exact).norm() < 0.06 * exact.norm()


def test_the_table_of_methods(llama):
    script = runpy.run_path(
        str(Path(__file__).parents[4] / "examples/calibration/compare_methods.py")
    )
    arguments = SimpleNamespace(
        model=llama, calibration_windows=2, evaluation_windows=1, exclude=[OUTLIER]
    )
    with torch.no_grad():
        rows, raw_bytes, tokens = script["measure"](arguments)
        exact = rows[0].model(tokens, labels=tokens).loss.exp().item()
        script["show_accuracy"](rows, raw_bytes)
        script["show_times"](rows, tokens[:, :2])
    assert raw_bytes == 4 * 2 * 256 * (12 * 32 + 2048 + 32)
    assert (rows[0].perplexity, rows[0].agreement) == (pytest.approx(exact), 1)
    assert all(0 < abs(row.perplexity / rows[0].perplexity - 1) < 0.1 for row in rows[1:])
    assert [row.calibration_bytes > 0 for row in rows] == [False] * 2 + [True] * 7 + [False]


def test_on_real_activations_the_loss_is_within_a_hundredth_of_ifmrs():
    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        topics["specialnames"][:4000]
    ).input_ids
    model = transformers.AutoModel.from_pretrained(name)
    for x in inputs_of(model, [tokens[:200], tokens[200:400]]).values():
        calibrator = lowcast.Calibrator().update(x)
        for format, bits in (("int8", 8), ("int4", 4)):
            for with_offset in (False, True):
                options = {"bits": bits, "with_offset": with_offset}
                ours, best = (
                    lowcast.squared_error(x, lowcast.quantize(x, format, *chosen))[1]
                    for chosen in (calibrator.result(**options), lowcast.ifmr(x, **options))
                )
                assert ours <= 1.01 * best
