"""What each loader makes of a saved model with packed layers: the same model, or an error."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn

import lowcast.checkpoint
import lowcast.torch as lt
from lowcast.checkpoint._schemes import SCHEMES
from quantized_models import TOKENS, error_of, output_of, tiny

pytestmark = pytest.mark.filterwarnings("error:save_pretrained", "ignore:quantize_model")

ONE = {"num_hidden_layers": 1}
WIDE = ONE | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
ONLY_OURS = "only lowcast.torch.from_pretrained can load"


def quantized(family, dtype=torch.float32, changes=ONE, **options):
    needs_data = options.get("smooth") or SCHEMES[options.get("scheme", "w8a8")].needs_data
    calibration = [TOKENS] if needs_data or "method" in options else None
    return lt.quantize_model(tiny(family, dtype, **changes), calibration, **options)


def assert_lowcast_gives_the_same(folder, saved):
    assert output_of(lt.from_pretrained(folder, dtype=saved.dtype)).equal(output_of(saved))


def assert_transformers_has_the_same_weights(folder, saved):
    loaded = type(saved).from_pretrained(folder)
    output_of(loaded)  # That decodes them.
    for name, layer in saved.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding) and ".experts." not in name:
            assert error_of(loaded.get_submodule(name).weight, layer.weight) < 0.005
    return loaded


@pytest.mark.parametrize(
    "options",
    [
        *({"scheme": scheme} for scheme in SCHEMES),
        {"scheme": "w4a16", "asymmetric": True, "layers": "down_proj=fp8", "exclude": "o_proj"},
    ],
    ids=str,
)
def test_every_scheme_comes_back_in_both_loaders(options, tmp_path):
    saved = quantized("llama", torch.bfloat16, WIDE, **options)
    saved.save_pretrained(tmp_path)
    assert_lowcast_gives_the_same(tmp_path, saved)
    assert_transformers_has_the_same_weights(tmp_path, saved)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("mixtral", "w4a16"), ("qwen3_moe", "w8a8"), ("llama4", "fp8"), ("llava", "w4a16")],
)
def test_the_files_are_the_converters(family, scheme, tmp_path):
    model = tiny(family, torch.bfloat16)
    model.save_pretrained(tmp_path / "float")
    lowcast.checkpoint.quantize(tmp_path / "float", tmp_path / "theirs", scheme, loader="lowcast")
    saved = lt.quantize_model(model, scheme=scheme)
    saved.save_pretrained(tmp_path / "ours")
    lt.from_pretrained(tmp_path / "theirs").save_pretrained(tmp_path / "again")
    expected = safetensors.torch.load_file(tmp_path / "theirs/model.safetensors")
    for folder in (tmp_path / "ours", tmp_path / "again"):
        actual = safetensors.torch.load_file(folder / "model.safetensors")
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
        assert_lowcast_gives_the_same(folder, saved)
    loaded = assert_transformers_has_the_same_weights(tmp_path / "ours", saved)
    assert error_of(output_of(loaded), output_of(saved)) < 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["gemma3", "t5"])
def test_int8_embeddings_are_floats_to_others_and_the_same_codes_to_us(family, dtype, tmp_path):
    saved = quantized(family, dtype, {}, scheme="w4a16", embeddings="int8")
    saved.save_pretrained(tmp_path)
    assert isinstance(lt.from_pretrained(tmp_path).get_input_embeddings(), lt.PackedEmbedding)
    assert_lowcast_gives_the_same(tmp_path, saved)
    assert_transformers_has_the_same_weights(tmp_path, saved)


def test_a_tied_head_takes_the_mode_of_activations_in_both_calls(tmp_path):
    saved = quantized("llama", scheme="w4a16", embeddings="int8", activations="int8")
    saved.save_pretrained(tmp_path)
    assert saved.lm_head.activations == "int8"
    assert output_of(lt.from_pretrained(tmp_path, activations="int8")).equal(output_of(saved))


def test_float_experts_come_back_and_are_multiplied_one_at_a_time(tmp_path):
    saved = quantized("mixtral", torch.bfloat16, scheme="w4a16", exclude="experts")
    saved.save_pretrained(tmp_path)
    saved.set_experts_implementation("eager")  # The default rounds at other steps.
    assert_lowcast_gives_the_same(tmp_path, saved)


def test_float_experts_are_split_for_a_family_whose_loader_needs_that(tmp_path):
    saved = quantized("llama4", changes={}, scheme="w8a16", exclude="experts")
    saved.save_pretrained(tmp_path)
    assert error_of(output_of(lt.from_pretrained(tmp_path)), output_of(saved)) < 1e-5
    assert error_of(output_of(type(saved).from_pretrained(tmp_path)), output_of(saved)) < 1e-4


def test_a_model_whose_only_codes_are_its_embeddings_is_saved_in_float(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "float")
    saved = lt.from_pretrained(tmp_path / "float", embeddings="int8")
    saved.save_pretrained(tmp_path / "again")
    assert "quantization_config" not in (tmp_path / "again/config.json").read_text()
    assert_transformers_has_the_same_weights(tmp_path / "again", saved)


def test_static_scales_that_the_models_dtype_would_round_come_back_exactly(tmp_path):
    saved = quantized("qwen2", torch.bfloat16, method="minmax")
    saved.save_pretrained(tmp_path)
    assert_lowcast_gives_the_same(tmp_path, saved)
    assert error_of(output_of(type(saved).from_pretrained(tmp_path)), output_of(saved)) < 0.05


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", {"smooth": True}, "is smoothed"),
        ("llama", {"smooth": True, "method": "minmax"}, "is smoothed"),
        ("mixtral", {"smooth": True, "scheme": "w4a8"}, "is smoothed"),
        ("mixtral", {"scheme": "nvfp4a16"}, "transformers"),
        (
            "gpt_oss",
            {"scheme": "mxfp4", "embeddings": "int8", "dtype": torch.bfloat16, "changes": {}},
            "transformers",
        ),
    ],
)
def test_what_transformers_would_misread_makes_it_raise(family, options, cause, tmp_path):
    saved = quantized(family, **options)
    with pytest.warns(UserWarning, match=f"{ONLY_OURS}.*{cause}"):
        saved.save_pretrained(tmp_path)
    assert_lowcast_gives_the_same(tmp_path, saved)
    with pytest.raises(ValueError, match="lowcast-"):
        type(saved).from_pretrained(tmp_path)


def test_a_smoothed_checkpoint_is_dequantized_with_its_factors(tmp_path):
    saved = quantized("llama", smooth=True)
    with pytest.warns(UserWarning, match=ONLY_OURS):
        saved.save_pretrained(tmp_path / "small")
    lowcast.checkpoint.dequantize(tmp_path / "small", tmp_path / "float")
    restored = type(saved).from_pretrained(tmp_path / "float").model.layers[0].mlp.up_proj
    assert error_of(restored.weight, saved.model.layers[0].mlp.up_proj.weight) < 1e-6


def test_reordered_columns_come_back(tmp_path):
    saved = quantized("llama", scheme="w4a16", group_size=32, activations="float")
    saved.model.layers[0].mlp.down_proj.column_order = torch.randperm(128)
    with pytest.warns(UserWarning, match=f"{ONLY_OURS}.*reordered"):
        saved.save_pretrained(tmp_path)
    loaded = lt.from_pretrained(tmp_path, activations="float")
    assert error_of(output_of(loaded), output_of(saved)) < 1e-5
