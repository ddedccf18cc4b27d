"""transformers loads what we write, where the plan says so, and computes what it should."""

import json
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import checkpoint_models as models
from checkpoint_files import (
    SCHEMES,
    as_fp8,
    fp8_settings,
    read_json,
    read_tensors,
    sqnr_db,
    write_calibration,
    write_model,
)
from lowcast.checkpoint import dequantize, quantize

STATIC = "w8a8-static"
ALL = [*SCHEMES, STATIC]
WEIGHTS_ONLY = ("w4a16", "mxfp8", "mxfp4", "nvfp4a16", "w8a16")
# Of the logits, in dB: the weights' own SQNR, less 8 to 13 for activations and for depth.
NEAR = {"w8a8": 29, STATIC: 29, "fp8": 19, "fp8-block": 19, "mxfp8": 21, "w4a16": 10, "mxfp4": 10}
NEAR |= {"nvfp4a16": 10, "w8a16": 29}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name, dtype=torch.bfloat16, **options):
        model, folder = models.build(name, dtype), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder / "model", max_shard_size="1MB", **options)
        return SimpleNamespace(
            name=name,
            folder=folder / "model",
            logits=models.logits(name, model),
            calibration=write_calibration(folder / "scales", models.input_ranges(name, model)),
            load=lambda path: models.load(path, type(model), dtype),
        )

    return save


def logits_of(original, folder):
    model, faults = original.load(folder)
    # A model that is unpacked as it loads has no use for its input scales.
    is_unpacked = read_json(folder).get("quantization_config", {}).get("dequantize")
    assert not [key for key in faults if not (is_unpacked and key.endswith("input_scale"))]
    return models.logits(original.name, model)


def check(original, folder, scheme, **options):
    """Returns whether the plan says that transformers loads the output."""
    calibration = original.calibration if scheme == STATIC else None
    report = quantize(original.folder, folder / "out", scheme, calibration=calibration, **options)
    dequantize(folder / "out", folder / "float")
    decoded = logits_of(original, folder / "float")
    assert NEAR[scheme] < sqnr_db(original.logits, decoded) < np.inf
    (loader,) = (loader for loader in report.loaders if loader.name == "transformers")
    if loader.loads:
        loaded = logits_of(original, folder / "out")
        assert sqnr_db(original.logits, loaded) > NEAR[scheme]
        # The weights are the same, so only the quantization of activations sets the two apart.
        same = torch.equal(loaded, decoded)
        if original.name == "llama4":
            # Quantized, its experts are separate layers, whose sums run in another order.
            same = same or sqnr_db(decoded, loaded) > 55
        assert same == (scheme in WEIGHTS_ONLY or "activations in float" in loader.note)
    return loader.loads


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        *((name, scheme) for name in ("llama", "llava", "qwen2_5_vl", "llama4") for scheme in ALL),
        *(("qwen2_moe", scheme) for scheme in ("w8a8", STATIC, "fp8", "w4a16", "mxfp4")),
        ("mixtral", "w4a16"),
        ("deepseek_v3", "fp8"),
        ("t5", STATIC),
        ("bert", "w8a8"),
    ],
)
def test_it_loads_and_the_logits_are_near(saved, tmp_path, name, scheme):
    assert check(saved(name), tmp_path, scheme)


@pytest.mark.parametrize(
    ("name", "scheme", "ignore"),
    [
        ("llama", "w4a16", ["layers.0.self_attn.k_proj", "down_proj"]),
        ("llava", "w8a8", ["language_model.model.layers.1"]),
        ("qwen2_5_vl", "mxfp4", ["layers.1.mlp"]),
        ("mixtral", "fp8", ["layers.0.block_sparse_moe"]),
        ("qwen2_moe", "mxfp8", ["experts"]),
        ("qwen2_moe", "w4a16", ["experts"]),
        ("llama4", "w4a16", ["experts"]),
        ("gpt_oss", "w4a16", ["experts"]),
        ("qwen3_vl_moe", "w8a8", ["experts"]),
    ],
)
def test_layers_left_in_float_load_as_they_were(saved, tmp_path, name, scheme, ignore):
    assert check(saved(name), tmp_path, scheme, ignore=ignore)


@pytest.mark.parametrize(
    ("dtype", "scheme"), [(torch.float16, "fp8"), (torch.float16, STATIC), (torch.float32, "w4a16")]
)
def test_models_of_other_types(saved, tmp_path, dtype, scheme):
    assert check(saved("llama", dtype), tmp_path, scheme)


def test_experts_that_were_saved_in_one_tensor(saved, tmp_path):
    original = saved("qwen2_moe", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in read_tensors(original.folder)
    assert check(original, tmp_path, "w4a16", group_size=32)


def test_a_vision_tower_that_the_config_missed_would_show(saved, tmp_path):
    original = saved("qwen2_5_vl")
    quantize(original.folder, tmp_path / "out", "w8a8")
    config = read_json(tmp_path / "out")
    config["quantization_config"]["ignore"] = ["lm_head"]
    (tmp_path / "out/config.json").write_text(json.dumps(config))
    # What the missing scales hold is whatever was in memory, so the logits prove nothing.
    _, faults = original.load(tmp_path / "out")
    assert any("visual" in key and key.endswith("weight_scale") for key in faults)


@pytest.mark.parametrize("format", ["compressed-tensors", "ascend"])
def test_deepseek_v3_from_fp8_to_w8a8(saved, tmp_path, format):
    original = saved("deepseek_v3")
    tensors, config = read_tensors(original.folder), read_json(original.folder)
    matrices = [name for name in tensors if "_proj" in name]
    stored, values = as_fp8(tensors, matrices)
    write_model(tmp_path / "fp8", stored, 3, **config, quantization_config=fp8_settings())
    write_model(tmp_path / "exact", values, **config)

    report = quantize(tmp_path / "fp8", tmp_path / "out", "w8a8", format=format)
    result = read_tensors(tmp_path / "out")
    assert len(report.layers) == len(matrices) - 2
    for name in matrices:
        assert result[name].dtype == ("bfloat16" if "kv_b_proj" in name else "int8")
    assert not any(name.endswith("scale_inv") for name in result)
    dequantize(tmp_path / "out", tmp_path / "float")
    exact, found = (logits_of(original, tmp_path / name) for name in ("exact", "float"))
    assert sqnr_db(exact, found) > 32
