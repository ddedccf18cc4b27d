"""Quantized sources on the hub, which are planned from their headers before any download."""

import json
import shutil

import numpy as np
import pytest

import lowcast.torch
from checkpoint_files import contents, projections, read_json, read_tensors, write_model
from foreign_checkpoints import assert_holds, encoded, gptq, modelopt_nvfp4, write_foreign
from local_hub import LocalHub
from lowcast.checkpoint import evaluate, quantize
from text_models import save_model
from whole_measures import write_records

ATTENTION = "model.layers.0.self_attn"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    with LocalHub(tmp_path / "cache", monkeypatch) as hub:
        yield lambda folder: hub.commit("org/m", contents(folder))


@pytest.mark.parametrize(
    ("layout", "is_promised"),
    [
        (gptq(signed=True), True),
        # It is in order after all, as with static groups.
        ((gptq()[0], gptq()[1] | {"desc_act": True}), False),
    ],
)
def test_the_files_settle_what_the_settings_only_suggest(tmp_path, publish, layout, is_promised):
    values = write_foreign(tmp_path / "source", layout)
    publish(tmp_path / "source")
    plans = []
    report = quantize("org/m", tmp_path / "out", "w4a16", on_plan=plans.append)
    assert {layer.repacked for layer in plans[0].layers} == {is_promised}
    assert all(layer.repacked for layer in report.layers)
    assert_holds(tmp_path / "out", values)


def test_scales_of_inputs_and_of_the_cache_come_with_the_download(tmp_path, publish):
    layer, settings = modelopt_nvfp4()
    stored, values = encoded(layer)
    stored |= {f"{ATTENTION}.{x}_proj.{x}_scale": np.array(0.25, np.float32) for x in "kv"}
    source = write_model(tmp_path / "source", stored, dtype="bfloat16")
    settings = {"quantization": settings | {"kv_cache_quant_algo": "FP8"}}
    (source / "hf_quant_config.json").write_text(json.dumps(settings))
    publish(source)
    plans = []
    report = quantize(
        "org/m", out := tmp_path / "out", "nvfp4", loader="vllm", on_plan=plans.append
    )
    assert (plans[0].output_bytes, plans[0].notes) == (report.output_bytes, report.notes)
    assert read_tensors(out)[f"{ATTENTION}.k_scale"] == 0.25
    assert read_tensors(out)[f"{ATTENTION}.o_proj.input_global_scale"] == 2**8
    assert_holds(out, values)


def test_autogptqs_added_biases_do_not_stop_a_model_before_its_download(tmp_path, publish):
    save_model("llama", plain := tmp_path / "plain", num_hidden_layers=1)
    stored, values = encoded(gptq(group=-1)[0], read_tensors(plain))
    for module in projections(values):
        stored[f"{module}.bias"] = np.zeros(len(values[f"{module}.weight"]), np.float16)
    source = shutil.copytree(plain, tmp_path / "source")
    publish(write_model(source, stored, **read_json(plain), quantization_config=gptq(group=-1)[1]))
    assert lowcast.torch.from_pretrained("org/m").model.layers[0].mlp.up_proj.bias is None
    (measured,) = evaluate(plain, "org/m", write_records(tmp_path / "text.jsonl")).checkpoints
    assert measured.quality.kl > 0
