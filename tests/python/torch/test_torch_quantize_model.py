"""Which layers quantize_model replaces, and whole models against their float originals."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import lowcast
import lowcast.torch as lt
from lowcast.torch import W8A8Linear, _linear_layers
from quantized_models import error_of, mlp, quantized_names

pytestmark = [pytest.mark.filterwarnings("error:quantize_model"), pytest.mark.usefixtures("seeded")]
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}


def test_the_original_changes_only_in_place():
    model, x = mlp().append(nn.BatchNorm1d(9)).append(nn.Dropout()), torch.randn(9, 48)
    saved = copy.deepcopy(model.state_dict())
    assert quantized_names(lt.quantize_model(model, [x])) == ["0", "2"]
    assert quantized_names(model) == []
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())
    torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)

    with pytest.raises(ValueError, match="batch 2, the input of 0 holds a NaN"):
        lt.quantize_model(model, [x, x / 0], inplace=True)
    assert quantized_names(model) == []
    assert lt.quantize_model(model, inplace=True) is model
    assert quantized_names(model) == ["0", "2"]


@pytest.mark.parametrize(
    ("exclude", "left"),
    [
        ("head", ["body.0", "body.2", "bighead"]),
        (["body"], ["head", "bighead"]),
        (["2", "*head"], ["body.0"]),
        (["body.?"], ["head", "bighead"]),
    ],
)
def test_layers_are_left_out_by_name(exclude, left):
    model = nn.ModuleDict({"body": mlp(), "head": nn.Linear(2, 2), "bighead": nn.Linear(2, 2)})
    assert quantized_names(lt.quantize_model(model, exclude=exclude)) == left


@pytest.mark.parametrize("inplace", [False, True])
def test_ties_survive(quantize, inplace):
    first, second, head = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 30)
    model = nn.Sequential(nn.Embedding(30, 16), first, second, first, head)
    second.weight, head.weight = first.weight, model[0].weight
    tokens = torch.arange(30)
    exact = model(tokens)
    quantized = quantize(model, tokens, inplace=inplace)
    assert quantized[4].weight is quantized[0].weight
    assert isinstance(quantized[1], W8A8Linear) and quantized[1] is quantized[3]
    assert quantized[1].weight_codes is quantized[2].weight_codes
    assert error_of(quantized(tokens), exact) < 0.03


def test_torchs_own_encoder_calls_the_layers(quantize):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    kept = torch.arange(6) < torch.tensor([[6], [4]])
    batch = {"src": torch.randn(2, 6, 16), "src_key_padding_mask": ~kept}
    quantized = quantize(model, batch)
    assert len(quantized_names(quantized)) == 4
    with torch.no_grad(), torch.profiler.profile() as profile:
        assert error_of(quantized(**batch)[kept], model(**batch)[kept]) < 0.02
    assert sum(event.name == "lowcast::int_mm" for event in profile.events()) == 4


def llama():
    config = transformers.LlamaConfig(**TINY, intermediate_size=48, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).eval()


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**TINY, n_positions=40)).eval()


@pytest.mark.parametrize(("make", "layers"), [(llama, 14), (gpt2, 8)])
def test_language_models_generate(quantize, make, layers):
    model, tokens = make(), torch.randint(99, (4, 30))
    quantized = quantize(model, {"input_ids": tokens})
    assert len(quantized_names(quantized)) == layers
    quantized.tie_weights()
    assert 0 < error_of(quantized(tokens).logits, model(tokens).logits) < 0.03
    assert quantized.generate(tokens[:1], min_new_tokens=3, max_new_tokens=3).shape == (1, 33)


def test_layers_that_would_change_their_meaning_stay_and_are_named():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    hooked, normed = nn.Linear(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    hooked.register_forward_hook(lambda *arguments: -arguments[2])
    model = nn.Sequential(Doubled(4, 4), hooked, normed, nn.Linear(4, 2**17), nn.Linear(2**17, 3))
    with pytest.warns(UserWarning, match="stay in float") as caught:
        quantized = lt.quantize_model(model)
    assert [str(warning.message).rpartition(": ")[2] for warning in caught] == ["'0'", "'1'", "'4'"]
    x = torch.randn(5, 4)
    assert quantized_names(quantized) == ["2", "3"]
    assert error_of(quantized(x), model(x)) < 0.02
    with pytest.warns(UserWarning, match="no Linear layer"):
        lt.quantize_model(nn.ReLU())


def test_fused_experts_are_not_passed_over_in_silence():
    experts = nn.ParameterDict({"gate_up_proj": torch.randn(2, 256, 128)})
    model = nn.ModuleDict({"mlp": nn.ModuleDict({"experts": experts}), "head": nn.Linear(2, 2)})
    with pytest.warns(UserWarning, match="stay in float, .* fused experts.*: 'mlp.experts'$"):
        lt.quantize_model(model)
    assert quantized_names(lt.quantize_model(model, exclude="experts")) == ["head"]


@pytest.mark.parametrize(
    ("device", "cause"),
    [("meta", "no values"), ("cuda", "lowcast cannot run: "), ("xpu", "the CPU and on NVIDIA")],
)
def test_a_device_that_cannot_work_is_refused_before_calibration(monkeypatch, device, cause):
    if device == "cuda" and lowcast.cuda_status().devices:
        pytest.skip("there is a GPU")
    model = mlp()
    with FakeTensorMode():
        model[2].weight = nn.Parameter(torch.empty(9, 40, device=device))
    monkeypatch.setattr(_linear_layers, "_obstacle", lambda layer: None)  # It passes fakes over.
    with pytest.raises(ValueError, match=f"^quantize_model: '2' is on {device}.*{cause}"):
        lt.quantize_model(model, map(pytest.fail, ["a batch was read"]))


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"method": "kl"}, ValueError, "method must be one of pertoken, ifmr"),
        ({"method": "ifmr"}, ValueError, "static scales need calibration"),
        ({"smooth": True}, ValueError, "smooth needs calibration"),
        ({"smooth": 2, "calibration": [0]}, ValueError, "from 0 to 1, not 2"),
        ({"percentile": 0.9}, ValueError, "these are per token"),
        ({"percentile": 99, "method": "ifmr"}, ValueError, "at most 1, not 99"),
        ({"calibration": torch.ones(2, 48)}, TypeError, "put a single batch in a list"),
        ({"calibration": []}, ValueError, "no calibration batches"),
        ({"calibration": [torch.ones(48) / 0], "smooth": True}, ValueError, "batch 1, .* an Inf"),
        ({"exclude": ["lm_haed"]}, ValueError, "'lm_haed', which matches no module"),
        ({"exclude": [nn.Linear]}, TypeError, "must hold names"),
        ({"model": {}}, TypeError, "must be a torch.nn.Module, not dict"),
    ],
)
def test_bad_arguments_are_named(options, error, cause):
    with pytest.raises(error, match=cause):
        lt.quantize_model(**{"model": mlp()} | options)


def test_a_weight_that_is_not_finite_is_named():
    model = mlp()
    model[2].weight.data[3, 3] = torch.inf
    with pytest.raises(ValueError, match="the weight of '2' holds a NaN or an Inf"):
        lt.quantize_model(model)
