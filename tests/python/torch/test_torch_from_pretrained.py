"""`from_pretrained` against transformers, on the dequantized checkpoint."""

import copy
import io
import sys
from functools import cache

import pytest
import torch
import transformers
from torch import nn

import lowcast.torch
from lowcast import checkpoint
from lowcast._files import activation_scales
from lowcast._files.activation_scales import ActivationScales, InputScales
from lowcast.torch import PackedExperts, PackedLinear, from_pretrained
from lowcast.torch._generation import weight_bytes
from lowcast.torch._packed.matrix import PackedMatrix
from text_models import FAMILIES, save_model

IDS = torch.randint(4, 88, (2, 11), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The quantized folder, its plan, and transformers' model of its values."""

    @cache
    def convert(family, scheme="w4a16", dtype=torch.bfloat16, **options):
        folder = tmp_path_factory.mktemp(family)
        kind = type(save_model(family, folder / "source", dtype))
        out = folder / "out"
        report = checkpoint.quantize(folder / "source", out, scheme, loader="lowcast", **options)
        checkpoint.dequantize(out, folder / "float", dtype="float32")
        return out, report, kind.from_pretrained(folder / "float")

    return convert


@torch.no_grad()
def outputs(model):
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(input_ids=IDS, **decoder)[0].float()


def error_of(model, expected):
    return float((outputs(model) - outputs(expected)).norm() / outputs(expected).norm())


def packed_weights(model):
    return sum(m.shape[0] * m.shape[1] for m in model.modules() if isinstance(m, PackedMatrix))


def greedy(model):
    return model.generate(IDS[:1], max_new_tokens=4, do_sample=False).tolist()


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gpt2"])
def test_a_family_stays_packed_and_gives_the_dequantized_outputs(converted, family):
    folder, report, expected = converted(family)
    model = from_pretrained(folder, activations="float")
    assert (type(model), model.dtype, model.training) == (type(expected), torch.float32, False)
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert packed_weights(model) >= sum(x.shape[0] * x.shape[1] for x in report.layers)
    assert error_of(model, expected) < 1e-4


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss", "t5", "bart"])
def test_it_generates_as_the_dequantized_model(converted, family):
    folder, _, expected = converted(family)
    model = from_pretrained(folder, activations="float")
    with torch.inference_mode():
        assert greedy(model) == greedy(expected)


@pytest.mark.parametrize(
    ("scheme", "options", "mode"),
    [
        ("w4a16", {}, "int8-blocks"),
        ("w4a16", {"asymmetric": True}, "int8-blocks"),
        ("w8a16", {}, None),
        ("w8a8", {}, "int8"),
        ("w8a8", {"format": "ascend"}, "int8"),
        ("w4a8", {}, "int8"),
        ("fp8", {}, None),
        ("mxfp8", {}, None),
        ("mxfp4", {}, "int8-blocks"),
        ("nvfp4a16", {}, "int8-blocks"),
    ],
)
def test_each_scheme_is_exact_in_float_and_near_in_its_own_mode(converted, scheme, options, mode):
    folder, _, expected = converted("llama", scheme, **options)
    assert error_of(from_pretrained(folder, activations="float"), expected) < 1e-4
    model = from_pretrained(folder)
    assert {m.activations for m in model.modules() if isinstance(m, PackedLinear)} == {mode}
    assert error_of(model, expected) < (0.05 if mode else 1e-4)


@pytest.mark.parametrize("format", ["compressed-tensors", "ascend"])
def test_static_scales_are_applied_unless_another_mode_is_asked_for(converted, tmp_path, format):
    names = [layer.name for layer in converted("qwen2")[1].layers]
    errors = []
    for scale in (1 / 16, 1 / 1024):  # The second clips most inputs.
        scales = dict.fromkeys(names, InputScales(scale, scale, 3))
        file = tmp_path / f"{scale}.json"
        activation_scales.write(file, ActivationScales("a model", "minmax", 16, scales))
        folder, _, expected = converted("qwen2", "w8a8-static", calibration=file, format=format)
        assert error_of(from_pretrained(folder, activations="float"), expected) < 1e-4
        errors.append(error_of(from_pretrained(folder), expected))
    assert 2 * errors[0] < errors[1]


def test_the_rounding_of_inputs_to_fp8_is_imitated_on_request(converted):
    folder, _, expected = converted("llama", "fp8", torch.float32)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ours = from_pretrained(folder, activations="checkpoint")
    assert error_of(ours, theirs) < error_of(expected, theirs) / 2


@pytest.mark.parametrize("ignore", ["experts", "layers.1.*.experts"])
def test_float_experts_stay_in_16_bits(converted, ignore):
    folder, report, expected = converted("qwen3_moe", ignore=ignore)
    model = from_pretrained(folder, activations="float")
    assert any(isinstance(m, PackedExperts) for m in model.modules()) == (ignore != "experts")
    assert error_of(model, expected) < 1e-4
    assert weight_bytes(model) < 1.4 * report.output_bytes


def test_experts_and_attention_may_differ_in_scheme(converted):
    folder, _, expected = converted("qwen3_moe", "fp8", layers="experts=nvfp4a16")
    model = from_pretrained(folder, activations="float")
    formats = {m.format for m in model.modules() if isinstance(m, PackedMatrix)}
    assert formats == {"float8_e4m3fn", "float4_e2m1fn"}
    assert error_of(model, expected) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("family", ["gpt2", "llama4"])
def test_a_float_checkpoint_takes_what_its_files_do(tmp_path, family, dtype):
    kind = type(save_model(family, tmp_path, dtype))
    model = from_pretrained(tmp_path)
    assert error_of(model, kind.from_pretrained(tmp_path, dtype=torch.float32)) < 1e-4
    assert weight_bytes(model) < 1.15 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: 2 * nn.functional.linear(x, self.weight),
        lambda self, x: x @ self.weight.view(2, -1, x.shape[-1]).flip(0).flatten(0, 1).T,
    ],
    ids=["by a product", "by its values"],
)
def test_a_layer_with_its_own_forward_keeps_it(converted, monkeypatch, tmp_path, forward):
    folder, report, _ = converted("falcon")
    own = type("Own", (nn.Linear,), {"forward": forward})
    monkeypatch.setattr(sys.modules[transformers.FalconModel.__module__], "FalconLinear", own)
    expected = transformers.FalconForCausalLM.from_pretrained(folder.with_name("float"))
    model = from_pretrained(folder, activations="float")
    assert packed_weights(model) == sum(x.shape[0] * x.shape[1] for x in report.layers)
    assert error_of(model, expected) < 1e-4
    assert torch.equal(outputs(copy.deepcopy(model)), outputs(model))
    with pytest.raises(ValueError, match="in code of its own"):
        model.save_pretrained(tmp_path)


def test_a_tied_head_is_one_16_bit_matrix(converted):
    model = from_pretrained(converted("llama")[0])
    model.tie_weights()
    weight = model.lm_head.weight
    assert weight is model.get_input_embeddings().weight
    assert (weight.dtype, weight.nbytes) == (torch.float32, 2 * weight.numel())


@pytest.mark.parametrize("dtype", [torch.bfloat16, "float16", "auto"])
def test_another_dtype_keeps_the_rotary_table_in_float32(converted, dtype):
    folder, _, expected = converted("llama")
    model = from_pretrained(folder, dtype=dtype)
    wanted = torch.float16 if dtype == "float16" else torch.bfloat16
    assert model.dtype == model(IDS).logits.dtype == wanted
    assert torch.equal(model.model.rotary_emb.inv_freq, expected.model.rotary_emb.inv_freq)
    assert error_of(model, expected) < 0.05


@pytest.mark.parametrize("family", ["llama", "gemma3", "t5", "bart"])
def test_int8_embeddings_are_shared_with_their_head(converted, family):
    folder, _, expected = converted(family)
    model = from_pretrained(folder, embeddings="int8", activations="float")
    assert model.get_output_embeddings().quantized is model.get_input_embeddings().quantized
    assert weight_bytes(model) < weight_bytes(from_pretrained(folder))
    assert 1e-4 < error_of(model, expected) < 0.05


@pytest.mark.parametrize("family", ["llama", "llama4"])
def test_a_model_is_copied_pickled_and_cast(converted, family):
    folder, _, expected = converted(family)
    model, file = from_pretrained(folder, activations="float"), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert torch.equal(outputs(other), outputs(model))
        assert weight_bytes(other) == weight_bytes(model)
    assert model.to(torch.float16)(IDS).logits.dtype == torch.float16
    assert error_of(model.float(), expected) < 0.01


def test_gradients_reach_an_adapter(converted):
    folder, _, expected = converted("llama")
    gradients = []
    for model in (from_pretrained(folder, activations="float"), copy.deepcopy(expected)):
        model.requires_grad_(False)
        shift = nn.Parameter(torch.zeros(64))
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, y, shift=shift: y + shift)
        model(IDS, labels=IDS).loss.backward()
        gradients.append(shift.grad)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_tokens_can_be_added(converted):
    folder, _, expected = converted("llama")
    model = from_pretrained(folder, activations="float")
    model.resize_token_embeddings(100, mean_resizing=False)
    assert model(torch.tensor([[99]])).logits.shape == (1, 1, 100)
    torch.testing.assert_close(outputs(model)[..., :96], outputs(expected), rtol=1e-3, atol=1e-4)


def test_a_pipeline_takes_it(converted):
    folder, _, expected = converted("llama")
    options = {"max_new_tokens": 3, "do_sample": False}
    ours, theirs = (
        transformers.pipeline("text-generation", model, tokenizer=str(folder), device="cpu")
        for model in (from_pretrained(folder, activations="float"), expected)
    )
    assert ours("w1 w2", **options) == theirs("w1 w2", **options)


@pytest.mark.parametrize(("family", "scheme"), [("llama", "w4a16"), ("mixtral", "w8a8")])
def test_a_loaded_model_is_saved_as_it_was(converted, tmp_path, family, scheme):
    folder, report, _ = converted(family, scheme)
    model = from_pretrained(folder)
    model.save_pretrained(tmp_path)
    assert torch.equal(outputs(from_pretrained(tmp_path)), outputs(model))
    assert (tmp_path / "model.safetensors").stat().st_size < 1.2 * report.output_bytes


def test_a_loaded_float_model_is_quantized_as_the_converter_would(converted):
    folder, _, expected = converted("llama")
    model = from_pretrained(folder.with_name("source"))
    model = lowcast.torch.quantize_model(model, scheme="w4a16", activations="float")
    assert error_of(model, expected) < 1e-4


def test_a_smoothed_model_comes_back(tmp_path):
    model = save_model("llama", tmp_path / "source")
    model = lowcast.torch.quantize_model(model, calibration=[IDS], smooth=0.5)
    with pytest.warns(UserWarning, match="only lowcast"):
        model.save_pretrained(tmp_path / "saved")
    assert error_of(from_pretrained(tmp_path / "saved"), model) < 0.02
