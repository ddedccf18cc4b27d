"""quantize_model on pretrained models, judged on text that it was not calibrated on."""

import runpy
from pathlib import Path

import pytest
import torch
import transformers

import lowcast.torch as lt

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("ignore:quantize_model")]

EXAMPLE = Path(__file__).parents[3] / "examples/calibration/compare_methods.py"


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
@torch.no_grad()
def test_calibration_helps_and_static_scales_stay_near_float32(name):
    example = runpy.run_path(str(EXAMPLE))
    windows, row = example["windows"], example["Row"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    calibration = windows(tokenizer, dict.fromkeys(example["topics"].values()), 4)
    plain = row("per token", lt.quantize_model(model))
    calibrated = row("calibrated", lt.quantize_model(model, calibration))
    static = row("static", lt.quantize_model(model, calibration, method="ifmr"))
    evaluation = windows(tokenizer, dict.fromkeys(example["docstrings"]()), 4)
    example["evaluate"]([row("float32", model), plain, calibrated, static], evaluation)

    assert 0 < calibrated.divergence < plain.divergence
    assert static.divergence < 0.12
    layers = example["w8a8_layers"](static.model).values()
    assert sum(layer.input_scale is not None for layer in layers) > 0.8 * len(layers)
