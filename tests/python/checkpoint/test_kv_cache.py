"""`--kv-cache`, and `evaluate` on a quantized cache, against whole models in transformers."""

import json
import shutil

import pytest
import torch
from compressed_tensors.modeling import KV_CACHE_ATTR

from checkpoint_files import read_json, read_tensors
from lowcast import checkpoint
from lowcast._cli import main
from text_models import save_model
from whole_measures import (
    TOKENS,
    edit_settings,
    edit_tensors,
    load,
    measures,
    outputs,
    write_records,
)

ATTENTION = "model.layers.1.self_attn"
# Keys and values then matter as much as in a trained model.
SHARP = {"initializer_range": 0.2}


def convert(family, folder, scheme="w8a16", dtype=torch.float32, **changes):
    save_model(family, folder / "source", dtype, **changes)
    options = {"data": write_records(folder / "text.jsonl"), "loader": "lowcast"}
    return checkpoint.quantize(folder / "source", folder / "out", scheme, kv_cache="fp8", **options)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    convert("llama", folder, **SHARP)
    return folder


@pytest.fixture
def copy(work, tmp_path):
    return shutil.copytree(work / "out", tmp_path / "copy")


def measured(work, folder):
    return checkpoint.evaluate(work / "source", folder, work / "text.jsonl").checkpoints[0]


def simulated(work, folder):
    model = load(folder)
    found = measures(outputs(load(work / "source")), outputs(model))
    assert hasattr(model.get_submodule(ATTENTION), KV_CACHE_ATTR)
    return found


def scales_in(folder):
    tensors = read_tensors(folder)
    return {name: x for name, x in tensors.items() if name.endswith((".k_scale", ".v_scale"))}


def test_the_scales_are_those_of_the_written_models_own_cache(tmp_path):
    report = convert("qwen3", tmp_path, "w4a16", **SHARP)
    assert report.fitting.is_rescaled
    checkpoint.dequantize(tmp_path / "out", tmp_path / "float")
    cache = outputs(load(tmp_path / "float"), use_cache=True).past_key_values
    scales = scales_in(tmp_path / "out")
    assert len(scales) == 2 * len(cache.layers)
    # A tenth of the text is held out, and may have had the largest.
    for index, layer in enumerate(cache.layers):
        for name, states in (("k", layer.keys), ("v", layer.values)):
            amax = 448 * scales[f"model.layers.{index}.self_attn.{name}_scale"].item()
            assert (states.abs().amax((1, 3)) / amax - 1).abs().min() < 1e-4
            assert (states.abs().amax((1, 3)) > 1.0001 * amax).sum() < TOKENS.numel() / 10


def test_eval_agrees_with_the_simulation_of_compressed_tensors(work, copy):
    found = measured(work, work / "out")
    assert found.rounded_caches == 3
    assert found.quality.kl == pytest.approx(simulated(work, work / "out")["kl"], rel=0.05)
    edit_settings(copy, lambda settings: settings.pop("kv_cache_scheme"))
    without = measured(work, copy)
    assert without.rounded_caches == 0
    assert without.quality.kl < found.quality.kl / 2


def test_the_held_out_check_has_the_cache_too(work, tmp_path):
    cached, plain = (
        checkpoint.quantize(
            work / "source", tmp_path / str(kind), "w8a16", data=work / "text.jsonl", kv_cache=kind
        )
        for kind in ("fp8", None)
    )
    assert cached.held_out.kl > 2 * plain.held_out.kl
    assert cached.held_out.plain_kl > 2 * plain.held_out.plain_kl


def test_a_scale_for_each_head_is_applied(work, copy):
    def by_head(tensors):
        for name in scales_in(copy):
            tensors[name] = tensors[name] * torch.tensor([1, 0.2]).view(2, 1, 1)

    edit_tensors(copy, by_head)
    edit_settings(copy, lambda settings: settings["kv_cache_scheme"].update(strategy="attn_head"))
    found = measured(work, copy)
    assert found.quality.kl == pytest.approx(simulated(work, copy)["kl"], rel=0.05)
    assert found.quality.kl > 2 * measured(work, work / "out").quality.kl


def test_a_checkpoint_may_quantize_its_cache_alone(work, tmp_path):
    alone = shutil.copytree(work / "source", tmp_path / "alone")
    settings = read_json(work / "out")["quantization_config"]
    settings |= {"config_groups": {}, "format": "dense", "ignore": []}
    (alone / "config.json").write_text(
        json.dumps(read_json(alone) | {"quantization_config": settings})
    )
    scales = {name: torch.tensor(x) for name, x in scales_in(work / "out").items()}
    edit_tensors(alone, lambda tensors: tensors.update(scales))
    assert measured(work, alone).quality.kl == pytest.approx(simulated(work, alone)["kl"], rel=0.05)


def test_scales_beside_the_projections_count_the_same(work, copy):
    def as_in_modelopt(tensors):
        for name in scales_in(copy):
            attention, _, kind = name.rpartition(".")
            tensors[f"{attention}.{kind[0]}_proj.{kind}"] = tensors.pop(name).reshape(())

    edit_tensors(copy, as_in_modelopt)
    assert measured(work, copy).quality == measured(work, work / "out").quality


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda x: x[f"{ATTENTION}.v_scale"].zero_(), "v_scale' must hold positive numbers"),
        (lambda x: [x.pop(f"{ATTENTION}.{k}_scale") for k in "kv"], "k_scale' is missing"),
    ],
)
def test_eval_refuses_a_damaged_scale(work, copy, edit, words):
    edit_tensors(copy, edit)
    with pytest.raises(ValueError, match=words):
        measured(work, copy)


@pytest.mark.parametrize(
    ("family", "attentions"),
    [
        ("phi3", [f"model.layers.{index}.self_attn" for index in range(3)]),
        ("qwen3_next", ["model.layers.1.self_attn"]),
        ("llava", [f"language_model.model.layers.{index}.self_attn" for index in range(3)]),
    ],
)
def test_each_attention_gets_both_scales_and_transformers_takes_them(tmp_path, family, attentions):
    report = convert(family, tmp_path, dtype=torch.bfloat16)
    scales = scales_in(tmp_path / "out")
    assert sorted(scales) == [f"{name}.{kind}_scale" for name in attentions for kind in "kv"]
    assert {(x.dtype.name, x.shape) for x in scales.values()} == {("bfloat16", (1,))}
    assert read_json(tmp_path / "out")["quantization_config"]["kv_cache_scheme"]["type"] == "float"
    loaded = load(tmp_path / "out").named_parameters()
    taken = [x.item() for name, x in loaded if name.endswith((".k_scale", ".v_scale"))]
    assert sorted(taken) == sorted(float(x[0]) for x in scales.values())
    assert report.kv_cache == "fp8"


@pytest.mark.parametrize("family", ["gemma3n", "gemma4"])
def test_a_layer_that_reads_anothers_cache_gets_its_scales(tmp_path, family):
    convert(family, tmp_path)
    scales = scales_in(tmp_path / "out")
    for kind in "kv":
        found = [scales[f"model.layers.{n}.self_attn.{kind}_scale"].item() for n in range(4)]
        assert found[2:] == found[:2]
        assert 0 < min(found) < max(found)


def test_keys_that_are_always_zero_get_a_positive_scale(tmp_path):
    model = save_model("llama", tmp_path / "source", torch.float16)
    model.get_submodule(ATTENTION).k_proj.weight.data.zero_()
    model.get_submodule(ATTENTION).v_proj.weight.data.mul_(1e-5)
    model.save_pretrained(tmp_path / "source")
    data = write_records(tmp_path / "text.jsonl")
    checkpoint.quantize(tmp_path / "source", tmp_path / "out", "fp8", data=data, kv_cache="fp8")
    assert min(scales_in(tmp_path / "out").values()) > 0


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("deepseek_v3", r"DeepseekV3\w+ is latent attention \(MLA\)"),
        ("gpt_neox", "loaders find no scales for a cache in GPTNeoXAttention"),
        ("t5", "T5ForConditionalGeneration is no decoder-only language model"),
        ("bert", "BertModel is no decoder-only language model"),
        ("mamba2", "Mamba2ForCausalLM has no attention"),
    ],
)
def test_other_attention_is_refused_by_name_before_any_work(tmp_path, family, words):
    with pytest.raises(ValueError, match=f"cannot quantize its KV cache: {words}"):
        convert(family, tmp_path)
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data": None}, "--kv-cache needs --data"),
        ({"kv_cache": "int8"}, "there is no kv_cache 'int8'; choose from fp8"),
        ({"format": "ascend"}, "the format ascend has no place for the scales of --kv-cache"),
    ],
)
def test_options_that_cannot_work_are_refused(work, tmp_path, options, words):
    options = {"data": work / "text.jsonl", "kv_cache": "fp8"} | options
    with pytest.raises(ValueError, match=words):
        checkpoint.quantize(work / "source", tmp_path / "out", "w8a8", **options)


def test_the_commands_tell_of_it(work, tmp_path, capsys):
    source, out, data = map(str, (work / "source", tmp_path / "out", work / "text.jsonl"))
    assert main(["quantize", source, out, "--scheme=fp8", "--data", data, "--kv-cache=fp8"]) == 0
    assert main(["eval", source, out, "--data", data]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "with a KV cache in fp8" in printed
    assert "ran with its keys and values in FP8" in printed
    assert "--kv-cache fp8" in (tmp_path / "out/README.md").read_text()
