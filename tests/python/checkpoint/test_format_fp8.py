"""The layout of FP8 releases, with transformers' own loader as the oracle."""

from functools import cache

import numpy as np
import pytest
import torch
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import checkpoint_models
from checkpoint_files import (
    DOWN_PROJ,
    as_fp8,
    fp8_settings,
    llama,
    read_json,
    read_tensors,
    sqnr_db,
    weights,
    write_model,
)
from fitted_runs import write_narrow_text
from lowcast._files.model_files import open_model
from lowcast.checkpoint import _streamed, dequantize, evaluate, quantize
from lowcast.checkpoint._activations import FP8, InputRounding
from lowcast.checkpoint._source import read_source
from support import assert_same_bits
from text_models import save_model

ATTENTION = "model.layers.0.self_attn"
LATENT = f"{ATTENTION}.kv_a_proj_with_mqa"


def to_fp8(source, out, **options):
    return quantize(source, out, "fp8-block", format="fp8", **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name):
        model, folder = checkpoint_models.build(name), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        return folder, model

    return save


CASES = [
    ("llama", ["layers.1.self_attn.k_proj"]),
    ("qwen2_moe", []),
    ("mixtral", ["layers.0.block_sparse_moe"]),
    ("deepseek_v3", []),
    ("llava", []),
    ("llama4", ["experts"]),
    ("t5", []),
]


@pytest.mark.parametrize(("name", "ignore"), CASES)
def test_transformers_decodes_the_weights_that_we_do(saved, tmp_path, name, ignore):
    source, model = saved(name)
    to_fp8(source, tmp_path / "out", ignore=ignore, loader="transformers")
    dequantize(tmp_path / "out", tmp_path / "float")
    theirs, faults = checkpoint_models.load(tmp_path / "out", type(model))
    ours = checkpoint_models.load(tmp_path / "float", type(model))[0].state_dict()
    assert not faults
    for key, original in model.state_dict().items():
        assert torch.equal(theirs.state_dict()[key], ours[key]), key
        assert original.ndim < 2 or sqnr_db(original.float(), ours[key].float()) > 28, key


@pytest.mark.parametrize(("name", "ignore"), CASES)
def test_for_a_gpu_transformers_makes_fp8_modules_of_just_the_quantized_layers(
    saved, tmp_path, monkeypatch, name, ignore
):
    source, model = saved(name)
    report = to_fp8(source, tmp_path / "out", ignore=ignore, loader="transformers")
    # It is this check that falls back to float where there is no GPU.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    loaded, faults = checkpoint_models.load(tmp_path / "out", type(model))
    assert not faults
    counts = (
        3 * len(module.down_proj) if isinstance(module, FP8Experts) else 1
        for module in loaded.modules()
        if isinstance(module, FP8Linear | FP8Experts)
    )
    assert sum(counts) == len(report.layers)


def test_vllm_is_given_whole_names_and_those_of_fused_layers(tmp_path):
    source = write_model(tmp_path / "source", llama(layers=2))
    to_fp8(source, tmp_path / "out", ignore="layers.0.self_attn.k_proj")
    settings = read_json(tmp_path / "out")["quantization_config"]
    names = {f"{ATTENTION}.{name}_proj" for name in ("q", "k", "v", "qkv", "kv")}
    assert set(settings["ignored_layers"]) == {"lm_head", *names}
    assert (settings["weight_block_size"], settings["activation_scheme"]) == ([128, 128], "dynamic")


@pytest.fixture
def latent(tmp_path):
    """DeepSeek-V3's 576 rows, which are four blocks and a half."""
    shapes = {f"{ATTENTION}.q_a_proj": (128, 256), LATENT: (576, 256), DOWN_PROJ: (256, 128)}
    tensors = weights({f"{module}.weight": shape for module, shape in shapes.items()})
    return write_model(tmp_path / "source", tensors), tensors[f"{LATENT}.weight"]


def test_a_partial_block_stays_float_where_transformers_counts(latent, tmp_path):
    report = to_fp8(latent[0], tmp_path / "out")
    assert [layer.name for layer in report.layers] == [DOWN_PROJ]
    assert all(kept.remedy == "--for vllm" for kept in report.kept)


def test_for_vllm_the_last_block_may_be_partial(latent, tmp_path, monkeypatch):
    monkeypatch.setattr(_streamed.StreamedTensor, "piece_elements", 256 * 256)
    source, weight = latent
    report = to_fp8(source, tmp_path / "out", loader="vllm")
    stored = read_tensors(tmp_path / "out")
    expected, _ = as_fp8({"w": weight}, ["w"])
    assert_same_bits(stored[f"{LATENT}.weight_scale_inv"], expected["w_scale_inv"])
    assert_same_bits(stored[f"{LATENT}.weight"], expected["w"])
    verdict = next(loader for loader in report.loaders if loader.name == "transformers")
    assert verdict.loads is False
    assert "partial blocks" in verdict.note


@pytest.mark.parametrize("sizes", [{"keys": 64}, {"inner": 192}])
def test_no_other_partial_block_is_written(tmp_path, sizes):
    source = write_model(tmp_path / "source", llama(**sizes))
    report = to_fp8(source, tmp_path / "out", loader="vllm")
    assert len(report.layers) == 4
    assert all(size % 128 == 0 for layer in report.layers for size in layer.shape)


def test_experts_that_transformers_would_not_find_are_refused(saved, tmp_path):
    with pytest.raises(ValueError, match="transformers would run a wrong model with no error"):
        to_fp8(saved("qwen3_vl_moe")[0], tmp_path / "out")


def test_data_fits_a_partial_block_too(tmp_path):
    source, folders = tmp_path / "source", [tmp_path / "fitted", tmp_path / "plain"]
    sizes = {"hidden_size": 128, "q_lora_rank": 128, "kv_lora_rank": 160, "num_hidden_layers": 1}
    save_model("deepseek_v3", source, **sizes)
    text = write_narrow_text(tmp_path / "text.txt", 1300)
    report = to_fp8(source, folders[0], loader="vllm", data=text, tokens=1024, length=64)
    assert {layer.name: layer.fitted for layer in report.layers}[LATENT]
    to_fp8(source, folders[1], loader="vllm")
    other = write_narrow_text(tmp_path / "other.txt", 500, seed=1)
    fitted, plain = evaluate(source, folders, other, length=64).checkpoints
    assert 0 < fitted.quality.kl < plain.quality.kl


def test_it_holds_no_other_scheme(tmp_path):
    source = write_model(tmp_path / "source", llama())
    for options in ({"scheme": "fp8"}, {"scheme": "fp8-block", "layers": "o_proj=w8a8"}):
        with pytest.raises(ValueError, match="the format fp8 has fp8-block, not"):
            quantize(source, tmp_path / "out", format="fp8", **options)


@pytest.mark.parametrize("codes", ["int8", "uint8"])
def test_a_source_with_power_of_two_scales_and_fp4_experts(tmp_path, codes):
    dense, expert = f"{DOWN_PROJ}.weight", "model.layers.0.mlp.experts.0.up_proj.weight"
    stored, values = as_fp8(llama(), [dense], scale_dtype="float8_e8m0fnu")
    stored[expert] = np.full((2, 16), 0xF2, np.uint8).view(codes)
    stored[f"{expert}_scale_inv"] = np.array([[127], [129]], np.uint8)
    settings = fp8_settings() | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"}
    source = write_model(tmp_path / "source", stored, quantization_config=settings)
    dequantize(source, tmp_path / "float", "float32")
    decoded = read_tensors(tmp_path / "float")
    assert_same_bits(decoded[dense], values[dense])
    assert decoded[expert].tolist() == [16 * [1, -6], 16 * [4, -24]]

    model = read_source("source", open_model(str(source))).stored
    model.format.check_activations(model)
    rounding = InputRounding(FP8, group_size=128, scale_rule="ceil")
    assert model.format.input_roundings(model) == {dense: rounding, expert: rounding}
