"""NVFP4, zero points, W4A8 and mixed schemes with data, as transformers runs them."""

import pytest
import torch

from checkpoint_files import read_tensors
from fitted_runs import narrow_tokens, write_narrow_text
from lowcast.checkpoint import dequantize, quantize
from text_models import save_model
from whole_measures import InFloat32, load

TOKENS = torch.from_numpy(narrow_tokens((8, 64), seed=1)).index_fill(1, torch.tensor(0), 1)
WIDE = {"hidden_size": 128, "head_dim": 64, "num_hidden_layers": 2}


@pytest.fixture
def fit(tmp_path):
    def run(model, scheme, **options):
        model.save_pretrained(tmp_path / "source")
        data = {"data": write_narrow_text(tmp_path / "text.txt", 1300), "length": 64}
        return quantize(tmp_path / "source", tmp_path / "out", scheme, **data, **options)

    return run


@torch.no_grad()
def distance(model, folder):
    with InFloat32():
        return (model(TOKENS).logits - load(folder)(TOKENS).logits).square().sum().item()


def scales(folder, kind, *modules):
    tensors = read_tensors(folder)
    return [tensors[f"model.layers.0.{name}.{kind}_global_scale"].item() for name in modules]


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("w8a16", {"asymmetric": True, "group_size": 32}),
        ("w4a16", {"asymmetric": True}),
        ("w4a8", {}),
        ("w4a8-fp8", {}),
        ("nvfp4a16", {"layers": {"self_attn": "w8a16", "down_proj": "w4a16"}}),
    ],
)
def test_it_is_nearer_to_the_float_model_than_without_data(fit, tmp_path, scheme, options):
    model = save_model("llama", tmp_path / "source", **WIDE)
    report = fit(model, scheme, **options)
    plain = quantize(tmp_path / "source", tmp_path / "plain", scheme, **options)
    assert (report.schemes, report.output_bytes) == (plain.schemes, plain.output_bytes)
    assert all(layer.fitted for layer in report.layers)
    assert report.held_out.kl < report.held_out.plain_kl
    assert distance(model, tmp_path / "out") < 0.8 * distance(model, tmp_path / "plain")


def test_layers_that_share_an_input_may_differ_in_scheme(fit, tmp_path):
    """Cohere gives one tensor to its attention and its MLP."""
    model, rules = save_model("cohere", tmp_path / "source"), {"mlp": "w8a8"}
    fit(model, "w4a16", layers=rules)
    quantize(tmp_path / "source", tmp_path / "plain", "w4a16", layers=rules)
    assert distance(model, tmp_path / "out") < 0.8 * distance(model, tmp_path / "plain")


def test_a_fused_set_shares_its_global_scales_and_clips_no_input(fit, tmp_path):
    model = save_model("llama", tmp_path / "source", **WIDE)
    first = model.model.layers[0]
    first.mlp.up_proj.weight.data.mul_(8)
    first.self_attn.k_proj.weight.data.mul_(8)
    report = fit(model, "nvfp4")
    assert report.fitting.is_rescaled
    assert report.held_out.kl < report.held_out.plain_kl
    sets = [[f"self_attn.{x}_proj" for x in "qkv"], ["mlp.gate_proj", "mlp.up_proj"]]
    for kind in ("weight", "input"):
        assert [len(set(scales(tmp_path / "out", kind, *each))) for each in sets] == [1, 1]

    dequantize(tmp_path / "out", tmp_path / "float")
    decoded, peaks = load(tmp_path / "float"), {}
    for name in ("self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"):
        decoded.model.layers[0].get_submodule(name).register_forward_pre_hook(
            lambda _, args, name=name: peaks.update({name: args[0].abs().max().item()})
        )
    decoded(TOKENS)
    for peak, scale in zip(peaks.values(), scales(tmp_path / "out", "input", *peaks), strict=True):
        assert 448 * 6 / 8 < peak * scale < 448 * 6


def test_a_fused_set_with_two_inputs_shares_its_global_scales(fit, tmp_path):
    model = save_model("bart", tmp_path / "source")
    model.model.decoder.layers[0].encoder_attn.k_proj.weight.data.mul_(8)
    fit(model, "nvfp4", loader="lowcast")
    tensors = read_tensors(tmp_path / "out")
    for kind in ("weight", "input"):
        names = (f"model.decoder.layers.0.encoder_attn.{x}_proj.{kind}_global_scale" for x in "qkv")
        assert len({tensors[name].item() for name in names}) == 1


def test_an_expert_that_saw_no_token_gets_the_input_scales_of_the_others(fit, tmp_path):
    model = save_model("qwen3_moe", tmp_path / "source", num_hidden_layers=1)
    with torch.no_grad():
        # Every token has this feature, which turns the router away from the last expert.
        model.model.embed_tokens.weight[:, 0], model.model.layers[0].mlp.gate.weight[3, 0] = 1, -50
        model.model.layers[0].mlp.experts.gate_up_proj[1] *= 16
    report = fit(model, "nvfp4", loader="lowcast")
    assert {layer.tokens for layer in report.layers if ".experts.3." in layer.name} == {0}
    for kinds in (["gate", "up"], ["down"]):
        names = [f"mlp.experts.{number}.{kind}_proj" for number in range(4) for kind in kinds]
        assert len(set(scales(tmp_path / "out", "input", *names))) == 1
    names = [f"mlp.experts.{number}.{kind}_proj" for number in (1, 3) for kind in ("gate", "up")]
    large, large_up, unseen, unseen_up = scales(tmp_path / "out", "weight", *names)
    assert large == large_up < unseen == unseen_up
