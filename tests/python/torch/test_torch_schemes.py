"""quantize_model with the converter's schemes, against the converter's own output."""

import copy

import pytest
import torch
from torch import nn

import lowcast.checkpoint
import lowcast.torch as lt
from lowcast.checkpoint._schemes import SCHEMES
from quantized_models import TOKENS, error_of, output_of, quantized_names, tiny

pytestmark = [pytest.mark.filterwarnings("error:quantize_model"), pytest.mark.usefixtures("seeded")]

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
WITHOUT_DATA = [name for name, scheme in SCHEMES.items() if not scheme.needs_data]


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 9))


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        *(("llama", WIDE, {"scheme": scheme}) for scheme in WITHOUT_DATA),
        ("llama", WIDE, {"scheme": "w4a16", "group_size": 32, "asymmetric": True}),
        ("qwen2", {}, {"scheme": "w4a16", "layers": {"down_proj": "fp8"}, "exclude": "0.*.q_proj"}),
        ("mixtral", {}, {"scheme": "w8a8", "layers": ["experts=nvfp4a16"]}),
        ("deepseek_v3", {}, {"scheme": "w4a16"}),
        ("gpt_oss", {}, {"scheme": "mxfp8"}),
        ("llama4", {}, {"scheme": "w8a16"}),
        ("llava", {}, {"scheme": "fp8"}),
        ("falcon", {}, {"scheme": "w4a16"}),
    ],
)
def test_the_layers_and_the_codes_are_the_converters(family, changes, options, tmp_path):
    model = tiny(family, torch.bfloat16, **changes)
    model.save_pretrained(tmp_path / "float")
    keywords = {key.replace("exclude", "ignore"): value for key, value in options.items()}
    lowcast.checkpoint.quantize(
        tmp_path / "float", tmp_path / "small", loader="lowcast", **keywords
    )
    converted = lt.from_pretrained(tmp_path / "small")
    quantized = lt.quantize_model(model, **options).float()
    assert quantized_names(quantized) == quantized_names(converted) != []
    for name in quantized_names(quantized):
        ours, theirs = quantized.get_submodule(name), converted.get_submodule(name)
        assert ours.weight.equal(theirs.weight) and ours.activations == theirs.activations
    assert quantized_names(model) == [] and not any(
        "experts.0" in key for key in model.state_dict()
    )


@pytest.mark.parametrize("scheme", ["w8a8-static", "nvfp4"])
def test_scales_of_activations_come_from_calibration_and_fused_layers_share_them(scheme):
    model = tiny("mixtral", num_hidden_layers=1)
    quantized = lt.quantize_model(model, [TOKENS], scheme=scheme, activations="checkpoint")
    assert 0 < error_of(output_of(quantized), output_of(model)) < 0.3
    attention, expert = (
        quantized.model.layers[0].self_attn,
        quantized.model.layers[0].mlp.experts[0],
    )
    if scheme == "nvfp4":
        scales = [each.input_rounding.global_scale for each in (attention.q_proj, attention.v_proj)]
        assert scales[0] == scales[1] > expert.down_proj.input_rounding.global_scale
    else:
        assert attention.q_proj.input_scale == attention.v_proj.input_scale
        assert attention.q_proj.input_offset is None and expert.up_proj.activations == "int8"
    with pytest.raises(ValueError, match=f"{scheme} needs calibration"):
        lt.quantize_model(model, scheme=scheme)


def test_a_float_model_from_our_loader_gets_the_codes_of_its_files(tmp_path):
    model = tiny("mixtral", torch.bfloat16, num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    options = {"scheme": "w4a16", "embeddings": "int8"}
    actual = lt.quantize_model(lt.from_pretrained(tmp_path), **options)
    assert output_of(actual).equal(output_of(lt.quantize_model(model, **options).float()))


def test_any_other_model_has_all_its_linear_layers_quantized():
    model, x = nn.ModuleDict({"gate": mlp(), "head": nn.Linear(64, 3)}), torch.randn(20, 64)
    quantized = lt.quantize_model(model, scheme="w4a16", layers="head=w8a16")
    assert quantized_names(quantized) == ["gate.0", "gate.2", "head"]
    assert quantized.gate[2].quantized.unpack().block == (1, 64)  # The largest that fits all.
    assert error_of(quantized.head(x), model.head(x)) < 0.01
    assert 0.01 < error_of(quantized.gate(x), model.gate(x)) < 0.2
    assert isinstance(lt.quantize_model(model.head, scheme="mxfp4"), lt.PackedLinear)


def test_w8a8_by_name_gives_the_bytes_of_the_w8a8_layer():
    model, x = mlp(), torch.randn(20, 64)
    assert lt.quantize_model(model, scheme="W8A8")(x).equal(lt.quantize_model(model)(x))


def test_calibration_smooths_int8():
    linear, x = nn.Linear(64, 64), torch.randn(600, 64)
    x[:, :2] *= 100
    linear.weight.data[:, :2] /= 100
    smoothed, plain = (lt.quantize_model(linear, each, scheme="w8a8") for each in ([x[:500]], None))
    exact = linear(x[500:])
    assert 3 * error_of(smoothed(x[500:]), exact) < error_of(plain(x[500:]), exact)
    with pytest.warns(UserWarning, match="calibration is not used, since w4a16 needs none"):
        assert lt.quantize_model(linear, [x], scheme="w4a16").smooth_scales is None


def test_conv1d_layers_are_grouped_along_their_inputs():
    model = tiny("gpt2")
    quantized = lt.quantize_model(model, scheme="w4a16", group_size=32)
    assert len(quantized_names(quantized)) == 12
    rows = model.transformer.h[0].mlp.c_fc.weight.detach().T.contiguous().numpy()
    expected = lowcast.block_quant(rows, "int4", (1, 32)).dequantize()
    assert quantized.transformer.h[0].mlp.c_fc.weight.equal(torch.from_numpy(expected))
    assert error_of(output_of(quantized), output_of(model)) < 0.2


@pytest.mark.parametrize("family", ["llama", "gemma3", "bart", "bert_masked", "qwen2"])
@pytest.mark.parametrize("scheme", [None, "w8a16"])
def test_int8_embeddings_share_their_rows_with_a_tied_head(family, scheme):
    model = tiny(family)
    quantized = lt.quantize_model(model, scheme=scheme, embeddings="int8")
    quantized.tie_weights()
    table, head = quantized.get_input_embeddings(), quantized.get_output_embeddings()
    assert isinstance(table, lt.PackedEmbedding)
    assert (getattr(head, "quantized", None) is table.quantized) == model.config.tie_word_embeddings
    assert error_of(output_of(quantized), output_of(model)) < 0.04
    assert not {*map(id, quantized.parameters())} & {*map(id, model.parameters())}


def test_an_excluded_head_keeps_its_embedding_in_float():
    with pytest.warns(UserWarning, match="no embedding in float to round"):
        quantized = lt.quantize_model(tiny("llama"), embeddings="int8", exclude="lm_head")
    assert quantized.lm_head.weight is quantized.model.embed_tokens.weight


def test_layers_that_share_a_weight_share_its_codes():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight = model[0].weight
    quantized = lt.quantize_model(model, scheme="w4a16")
    assert quantized[0].quantized is quantized[1].quantized


def test_a_state_loads_into_a_model_that_never_had_float_weights():
    options = {"scheme": "w4a16", "embeddings": "int8"}
    saved = lt.quantize_model(nn.Sequential(nn.Embedding(64, 64), mlp()), **options)
    with torch.device("meta"):
        skeleton = nn.Sequential(nn.Embedding(64, 64), mlp())
    loaded = lt.quantize_model(skeleton, **options)
    loaded.load_state_dict(saved.state_dict(), assign=True)
    assert loaded(TOKENS).equal(saved(TOKENS))


def test_a_failure_in_place_leaves_the_model_as_it_was():
    model = tiny("mixtral")
    model.model.layers[2].mlp.experts.down_proj.data[1, 0, 0] = torch.nan
    modules = list(model.modules())
    with pytest.raises(ValueError, match=r"'model.layers.2.mlp.experts.1.down_proj' holds a NaN"):
        lt.quantize_model(model, scheme="w4a16", embeddings="int8", inplace=True)
    assert list(model.modules()) == modules

    expected = output_of(lt.quantize_model(copy.deepcopy(model), scheme="fp8", exclude="layers.2"))
    assert lt.quantize_model(model, scheme="fp8", exclude="layers.2", inplace=True) is model
    kinds = [type(layer.mlp.experts).__name__ for layer in model.model.layers]
    assert kinds == ["PackedExperts", "PackedExperts", "MixtralExperts"]
    assert torch.allclose(output_of(model), expected, equal_nan=True)


def test_a_layer_that_does_not_fit_stays_and_is_named_with_the_cure():
    model = nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 8))
    with pytest.warns(UserWarning, match=r"48 columns .* \(try group_size=16\): '1'$"):
        assert quantized_names(lt.quantize_model(model, scheme="w4a16")) == ["0"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scheme": "w3"}, "scheme.*w4a16"),
        ({"group_size": 32}, "need a scheme"),
        ({"scheme": "fp8", "asymmetric": True}, ": asymmetric is for the scheme w4a16"),
        ({"scheme": "w4a16", "group_size": 256}, "nothing can be quantized.*try group_size="),
        ({"scheme": "w4a16", "layers": "mpl=fp8"}, "'mpl' matches no module"),
        ({"scheme": "w4a16", "exclude": "mpl"}, "exclude 'mpl' matches no module"),
        ({"scheme": "w4a16", "layers": "q_proj=fp8"}, "loaders fuse them into one matrix"),
        ({"scheme": "w4a16", "smooth": True}, "smooth has no use with w4a16"),
        ({"scheme": "w8a8", "method": "ifmr"}, "does not fit a scheme that has no static"),
        ({"scheme": "w8a8", "activations": "int4"}, "mode of activations"),
        ({"embeddings": "int4"}, "embeddings must be 'int8'"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(ValueError, match=f"^quantize_model.*{cause}"):
        lt.quantize_model(tiny("llama", num_hidden_layers=1), **options)
