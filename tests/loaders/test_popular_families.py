"""transformers does with the popular families what the plan says it does."""

import re
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers

import conversions
import tiny_models
import transformers_judge
from lowcast._models import trials
from lowcast.checkpoint import dequantize, quantize
from variants import save_as_published

DENSE = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "exaone"]
HYBRID = ["lfm2", "olmo_hybrid", "zamba2", "mamba"]
WITH_EXPERTS = ["mixtral", "qwen3_moe", "deepseek_v3", "deepseek_v4", "nemotron_h", "llama4"]
WITH_ENCODERS = ["gemma3", "llava", "qwen2_5_vl", "t5", "bart", "whisper"]
ENCODERS = ["bert", "modernbert", "vit", "siglip_vision_model", "wav2vec2"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(model_type, dtype=torch.bfloat16):
        model, inputs = tiny_models.build(model_type)
        folder = tmp_path_factory.mktemp(model_type) / "source"
        save_as_published(model.to(dtype), folder)
        return SimpleNamespace(folder=folder, model=model, inputs=inputs)

    return save


def in_transformers(original, folder, scheme, model_class=None, **options):
    """The plan, its word on transformers, and what transformers then does."""
    report = quantize(original.folder, folder / "out", scheme, **options)
    dequantize(folder / "out", folder / "float")
    model_class = model_class or type(original.model)
    torch.manual_seed(0)
    expected = transformers_judge.reference(model_class, folder / "float", original.inputs)
    generate = expected.model.can_generate()
    torch.manual_seed(0)  # For a head that is in no file.
    verdict = transformers_judge.judge(folder / "out", expected, generate=generate)
    return report, report.loaders[0], verdict


def test_the_table_is_of_many_families():
    assert len(trials.table()["families"]) > 400


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
@pytest.mark.parametrize("model_type", [*DENSE, *HYBRID, *WITH_EXPERTS, *WITH_ENCODERS, *ENCODERS])
def test_it_loads_and_generates(saved, tmp_path, model_type, scheme):
    report, loader, verdict = in_transformers(saved(model_type), tmp_path, scheme)
    assert (loader.loads, verdict) == (True, ("right", ""))
    assert report.quantized_share > 0.6 or "tower" in report.notes[0]


@pytest.mark.parametrize("model_type", ["llama", "exaone", "t5", "vit", "mixtral"])
def test_static_dynamic_and_float_layers_side_by_side(saved, tmp_path, model_type):
    original = saved(model_type)
    options = conversions.cases(original.folder)[0][trials.SOME_STATIC]
    report, loader, verdict = in_transformers(original, tmp_path, **options)
    assert {layer.scheme for layer in report.layers} == {"w8a8", "w8a8-static"}
    assert (loader.loads, verdict) == (True, ("right", ""))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"scheme": "w4a16", "asymmetric": True}),
        ("llama", {"scheme": "w4a8"}),
        ("llama", {"scheme": "w4a8-fp8"}),
        ("phi3", {"scheme": "nvfp4a16", "layers": ["self_attn=fp8", "layers.1=w8a16"]}),
        ("qwen3_moe", {"scheme": "fp8-block", "layers": "experts=w4a16"}),
        ("t5", {"scheme": "nvfp4a16"}),
    ],
    ids=str,
)
def test_zero_points_global_scales_and_mixes(saved, tmp_path, model_type, options):
    _, loader, verdict = in_transformers(saved(model_type), tmp_path, **options)
    assert (loader.loads, verdict) == (True, ("right", ""))


def test_nvfp4_experts_that_it_would_misread_are_refused(saved, tmp_path):
    original, options = saved("qwen3_moe"), {"layers": "experts=nvfp4a16"}
    with pytest.raises(ValueError, match=r"drops the global scale.*--for vllm"):
        quantize(original.folder, tmp_path / "refused", "fp8", **options)
    _, loader, verdict = in_transformers(original, tmp_path, "fp8", loader="vllm", **options)
    assert (loader.loads, verdict.outcome) == (False, "wrong")


@pytest.mark.parametrize(
    ("model_type", "scheme"), [("qwen3_moe", "fp8-block"), ("mixtral", "mxfp8")]
)
def test_a_no_that_is_not_refused_is_an_error_in_the_loader(saved, tmp_path, model_type, scheme):
    _, loader, verdict = in_transformers(saved(model_type), tmp_path, scheme)
    assert (loader.loads, verdict.outcome) == (False, "raises")


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_vl_moe", "granitemoe", "mistral4"])
def test_experts_that_it_would_make_up_are_refused(saved, tmp_path, model_type):
    original = saved(model_type)
    with pytest.raises(ValueError, match=r"transformers would run a wrong model.*--ignore experts"):
        quantize(original.folder, tmp_path / "refused", "w8a8")
    report, loader, verdict = in_transformers(original, tmp_path / "a", "w8a8", loader="lowcast")
    assert (loader.loads, verdict.outcome) == (False, "wrong")
    assert any(".experts." in layer.name for layer in report.layers)
    report, loader, verdict = in_transformers(original, tmp_path / "b", "w8a8", ignore="experts")
    assert (loader.loads, verdict.outcome) == (True, "right")
    assert report.notes[0].startswith("Only")


def test_a_dense_model_of_a_family_that_can_have_experts(tmp_path):
    model, inputs = tiny_models.build("gemma4_text", enable_moe_block=False)
    save_as_published(model, tmp_path / "source")
    original = SimpleNamespace(folder=tmp_path / "source", model=model, inputs=inputs)
    _, loader, verdict = in_transformers(original, tmp_path, "w4a16")
    assert (loader.loads, verdict) == (True, ("right", ""))


def test_a_head_that_the_loader_adds(saved, tmp_path):
    head = transformers.LlamaForSequenceClassification
    assert in_transformers(saved("llama"), tmp_path, "w8a8", head)[2] == ("right", "")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("scheme", "least_db"), [("mxfp8", 20), ("nvfp4a16", 8)])
def test_the_plans_own_lines_load_a_model_of_another_type(saved, tmp_path, dtype, scheme, least_db):
    original = saved("qwen2", dtype)
    loader = quantize(original.folder, tmp_path / "out", scheme).loaders[0]
    assert loader.loads
    assert re.search('dtype="bfloat16"', loader.note)
    names = {"MODEL": tmp_path / "out"}
    exec(loader.usage, names)
    exact, found = (
        tiny_models.outputs(m, original.inputs) for m in (original.model, names["model"])
    )
    assert transformers_judge.sqnr_db(exact, found) > least_db
