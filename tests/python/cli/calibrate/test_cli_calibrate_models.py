"""The models that `lowcast calibrate` takes, and those that it refuses."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from calibration_runs import OUTLIER, TINY, save_tokenizer
from checkpoint_files import contents
from local_hub import LocalHub


def test_one_commit_of_a_hub_model_is_used(calibrate, llama, tmp_path, monkeypatch):
    first = contents(llama)
    weights = safetensors.torch.load(first["model.safetensors"])
    doubled = safetensors.torch.save({name: 2 * x for name, x in weights.items()})
    expected = calibrate()[0]
    with LocalHub(tmp_path / "cache", monkeypatch) as hub:
        old = hub.commit("org/tiny", first)
        hub.after_download["config.json"] = lambda: hub.commit(
            "org/tiny", first | {"model.safetensors": doubled}
        )
        scales, report = calibrate(model="org/tiny")
        assert (scales.model, scales.layers) == ("org/tiny", expected.layers)
        assert scales.weights == expected.weights
        assert f"org/tiny at {old[:7]}" in report
        assert calibrate(model="org/tiny")[0].layers != expected.layers
        assert calibrate("--revision", old, model="org/tiny")[0] == scales

        cached = next((tmp_path / "cache").glob(f"*/snapshots/{old}/model.safetensors"))
        for path in (cached, cached.resolve()):
            assert "the hub's cache" in calibrate("-o", str(path), model="org/tiny", fails=True)
        assert "org/absent: no such" in calibrate(model="org/absent", fails=True)
    assert "is for a model on the hub" in calibrate("--revision", "main", fails=True)


def test_bad_models_are_refused(calibrate, llama, tmp_path):
    def error_after(change):
        folder = shutil.copytree(llama, tmp_path / "model", dirs_exist_ok=True)
        change(folder)
        return calibrate(model=folder, fails=True)

    def with_weights(change):
        weights = safetensors.torch.load_file(llama / "model.safetensors")
        change(weights)
        return error_after(
            lambda at: safetensors.torch.save_file(weights, at / "model.safetensors")
        )

    def mark_quantized(folder):
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = {"quant_method": "hqq"}
        (folder / "config.json").write_text(json.dumps(config))

    assert "no config.json" in error_after(lambda at: (at / "config.json").unlink())
    assert "tokenizer" in error_after(lambda at: [*map(os.remove, at.glob("tokenizer*"))])
    assert "cannot load its weights" in error_after(
        lambda at: os.truncate(at / "model.safetensors", 999)
    )
    assert "quantized with the method 'hqq'" in error_after(mark_quantized)
    assert f"such as {OUTLIER}" in with_weights(lambda weights: weights.pop(f"{OUTLIER}.weight"))
    assert "lm_head holds a NaN" in with_weights(
        lambda weights: weights["model.norm.weight"].div_(0)
    )
    nested = '{"model_type": "llama", ' + '"text_config": {' * 600 + "}" * 601
    assert "nested over the limit" in error_after(
        lambda at: (at / "config.json").write_text(nested)
    )
    assert "WhisperModel takes input_features, not text" in error_after(
        transformers.WhisperConfig().save_pretrained
    )
    assert "not a file" in calibrate(model=llama / "config.json", fails=True)
    assert "no such" in calibrate(model=tmp_path / "absent", fails=True)


@pytest.mark.parametrize(
    ("kind", "sizes", "layer"),
    [
        (
            "BertForMaskedLM",
            {"hidden_size": 8, "intermediate_size": 8},
            "bert.encoder.layer.1.output.dense",
        ),
        ("GPT2LMHeadModel", {"hidden_size": 8, "n_positions": 30}, "transformer.h.1.mlp.c_proj"),
        (
            "T5ForConditionalGeneration",
            {"d_model": 8, "d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0},
            "decoder.block.0.layer.1.EncDecAttention.k",
        ),
        (
            "Qwen3MoeForCausalLM",
            {
                "hidden_size": 8,
                "num_key_value_heads": 2,
                "moe_intermediate_size": 8,
                "num_experts": 8,
            },
            "model.layers.1.self_attn.o_proj",
        ),
    ],
)
def test_other_kinds_of_model(calibrate, tmp_path, kind, sizes, layer):
    model_class = getattr(transformers, kind)
    model_class(model_class.config_class(**TINY, **sizes)).save_pretrained(tmp_path / "model")
    save_tokenizer(tmp_path / "model")
    assert layer in calibrate("--dtype", "bfloat16", model="model")[0].layers


def test_layers_have_the_checkpoints_names(calibrate, tmp_path):
    text = transformers.LlamaConfig(**TINY, hidden_size=8, intermediate_size=8)
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=2
    )
    config = transformers.LlavaConfig(text_config=text, vision_config=vision)
    model = transformers.LlavaForConditionalGeneration(config)
    model.save_pretrained(tmp_path / "model")
    save_tokenizer(tmp_path / "model")
    stored = safetensors.torch.load_file(tmp_path / "model/model.safetensors")
    weights = {f"{name}.weight" for name in calibrate(model="model")[0].layers}
    assert len(weights) == 15
    assert weights <= stored.keys() - model.state_dict().keys()


def test_weights_in_a_bin_file_are_identified_too(calibrate, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    weights = safetensors.torch.load_file(llama / "model.safetensors")
    torch.save(weights, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    scales, expected = calibrate(model="model")[0], calibrate()[0]
    assert (scales.layers, scales.weights) == (expected.layers, expected.weights)


def test_weights_in_several_bin_files(calibrate, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    weights = safetensors.torch.load_file(llama / "model.safetensors")
    (model / "model.safetensors").unlink()
    files = {name: f"part-{number % 2}.bin" for number, name in enumerate(weights)}
    for file in set(files.values()):
        # Such a file may hold a matrix column by column.
        part = {name: x.t().contiguous().t() for name, x in weights.items() if files[name] == file}
        torch.save(part, model / file)
    (model / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert calibrate(model="model")[0].layers == calibrate()[0].layers
