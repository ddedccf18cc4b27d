"""W8A8 layers against their formula in float64, and whole models against their float originals."""

import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import lowcast
import lowcast.torch as lt
from lowcast.torch import W8A8Linear, _int_mm, _linear_layers

pytestmark = pytest.mark.filterwarnings("error:quantize_model")

MODES = {
    "pertoken": {},
    "smoothed": {"method": "pertoken", "smooth": True},
    "static": {"method": "ifmr"},
    "static-symmetric": {"method": "minmax", "with_offset": False},
    "static-smoothed": {"method": "percentile", "smooth": 0.6},
}
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(_int_mm, "is_fast", lambda device: True)  # Whatever this CPU is.


@pytest.fixture(params=MODES)
def quantize(request):
    options = MODES[request.param]
    return lambda model, batch, **more: lt.quantize_model(
        model, [batch] if options else None, **options, **more
    )


def mlp(width=48):
    return nn.Sequential(nn.Linear(width, 40), nn.GELU(), nn.Linear(40, 9, bias=False))


def error_of(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def quantized_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, W8A8Linear)]


@pytest.mark.parametrize("width", [1, 37, 1024])
def test_a_layer_follows_its_formula(quantize, width):
    linear, x = nn.Linear(width, 21), torch.randn(50, width) + 1
    layer = quantize(linear, x)
    smooth = 1 if layer.smooth_scales is None else layer.smooth_scales
    if layer.input_scale is None:
        scale = (x * smooth).abs().amax(1, keepdim=True) * (1 / 127)
        levels = (x * smooth / scale).round()
    else:
        scale, offset = layer.input_scale, layer.input_offset
        levels = (x * (smooth / scale) + offset).round().clamp(-128, 127) - offset
    weight = layer.weight_codes.double() * layer.weight_scale[:, None]
    assert error_of(layer(x), (levels.double() * scale) @ weight.T + linear.bias) < 1e-6
    assert error_of(layer(x), linear(x)) < 0.02
    assert error_of(layer.weight, linear.weight) < 0.01


@pytest.mark.parametrize("method", ["ifmr", "minmax", "percentile"])
def test_static_scales_are_the_calibrators(method):
    model, batches = mlp(), [torch.randn(3000, 48) for _ in range(3)]
    quantized = lt.quantize_model(model, iter(batches), method=method)
    scale, offset = lowcast.Calibrator(method).update(torch.cat(batches)).result()
    assert (quantized[0].input_scale.item(), quantized[0].input_offset.item()) == (scale, offset)
    assert quantized[2].input_offset < -64  # GELU's outputs are nearly one-sided.


@pytest.mark.parametrize("method", ["pertoken", "ifmr"])
def test_smoothing_tames_outlier_channels(method):
    linear, x = nn.Linear(64, 64), torch.randn(600, 64)
    x[:, :2] *= 100
    x[:, 2] = 0
    linear.weight.data[:, :2] /= 100
    linear.weight.data[:, 3] = 0
    plain = lt.quantize_model(linear)
    smoothed = lt.quantize_model(linear, iter(x[:500].split(100)), method=method, smooth=True)
    exact = linear(x[500:])
    assert error_of(smoothed(x[500:]), exact) < 0.03 < 0.2 < error_of(plain(x[500:]), exact)


def test_any_batch_shape_gives_the_same_rows(quantize):
    x = torch.randn(24, 48)
    model = quantize(nn.Linear(48, 5), x)
    y = model(x)
    assert model(x[0]).equal(y[0])
    assert model(x[:1]).equal(y[:1])
    assert model(x.view(2, 3, 4, 48).transpose(0, 2)).equal(y.view(2, 3, 4, 5).transpose(0, 2))
    assert model(x.T.contiguous().T).equal(y)
    assert model(x.view(4, 6, 48)[:, :0]).shape == (4, 0, 5)
    with pytest.raises(ValueError, match=r"must have 48 values, but its shape is \[48, 24\]"):
        model(x.T)


def test_zero_rows_give_the_bias(quantize):
    linear, x = nn.Linear(8, 4), torch.randn(9, 8)
    linear.weight.data[1] = 0
    layer = quantize(linear, x)
    assert torch.allclose(layer(torch.zeros(8)), linear.bias, atol=1e-6)
    assert layer(x)[:, 1].equal(linear.bias[1].expand(9))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(quantize, dtype):
    model, x = mlp(), torch.randn(20, 48)
    model[2].weight.data *= 1e-2  # Its scales are subnormal in float16.
    before = quantize(model, x)
    after = copy.deepcopy(before).to(dtype)
    assert after[2].weight_scale.equal(before[2].weight_scale)
    for quantized in (after, quantize(copy.deepcopy(model).to(dtype), x.to(dtype))):
        assert quantized(x.to(dtype)).dtype == quantized[0].weight.dtype == dtype
        assert error_of(quantized(x.to(dtype)), model(x)) < 0.04
    with torch.autocast("cpu"):
        assert before(x).dtype == torch.bfloat16


def test_a_gradient_is_refused_and_never_dropped(quantize):
    x = torch.randn(4, 8)
    layer = quantize(nn.Linear(8, 8), x)
    y = layer(x.clone().requires_grad_())
    assert y.equal(layer(x))
    with pytest.raises(NotImplementedError, match="not differentiable"):
        y.sum().backward()
    with torch.inference_mode():
        assert layer(x).equal(y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_token_that_is_not_finite_gives_nan_and_no_other_does(quantize, bad, dtype):
    x = torch.randn(6, 48).to(dtype)
    layer = quantize(nn.Linear(48, 5).to(dtype), x)
    x[0] = 60000  # Its sum is beyond float16.
    expected = layer(x)
    x[3, 7] = bad
    actual = layer(x)
    assert actual[3].isnan().all()
    others = [0, 1, 2, 4, 5]
    assert actual[others].equal(expected[others])


WRITES = {
    "add_": lambda layer, name: getattr(layer, name).add_(1),
    "data.add_": lambda layer, name: getattr(layer, name).data.add_(1),
    "data =": lambda layer, name: setattr(getattr(layer, name), "data", getattr(layer, name) + 1),
    "copy_": lambda layer, name: getattr(layer, name).copy_(getattr(layer, name) + 1),
    "init": lambda layer, name: nn.init.constant_(getattr(layer, name), 1),
    "item": lambda layer, name: getattr(layer, name).__setitem__(0, 1),
    "view": lambda layer, name: getattr(layer, name).detach().t()[:2].fill_(1),
    "numpy": lambda layer, name: getattr(layer, name).detach().numpy().fill(1),
    "out": lambda layer, name: torch.neg(getattr(layer, name), out=getattr(layer, name)),
    "assign": lambda layer, name: setattr(layer, name, nn.Parameter(getattr(layer, name) + 1)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_the_bias_counts_and_one_to_the_weight_raises(quantize, write, mode):
    with mode():
        linear, x = nn.Linear(8, 4), torch.randn(20, 8) + 1
        layer = quantize(linear, x)
        before = layer(x)
        with pytest.raises(
            (RuntimeError, AttributeError, ValueError), match=r"cannot be ch|read-o"
        ):
            write(layer, "weight")
        assert layer(x).equal(before)
        expected = before - linear.bias
        write(linear, "bias")
        write(layer, "bias")
        assert torch.allclose(layer(x), expected + linear.bias, atol=1e-5)


def test_a_copy_of_the_weight_is_an_ordinary_tensor():
    layer = lt.quantize_model(nn.Linear(8, 4))
    for copied in (layer.weight.clone(), layer.weight.data.clone(), layer.weight.T.double().T):
        assert type(copied) is torch.Tensor
        assert copied.add_(1).float().equal(layer.weight + 1)
    assert nn.Linear(8, 4).weight.data.copy_(layer.weight).equal(layer.weight.data)


def test_a_write_to_the_codes_or_a_scale_counts(quantize):
    x = torch.randn(20, 8) + 1
    layer = quantize(nn.Linear(8, 4, bias=False), x)
    before = layer(x)
    layer.weight_codes.neg_()
    layer.weight_scale.data.mul_(2)
    assert layer(x).equal(-2 * before)


def test_the_widest_layer_does_not_overflow_and_a_wider_one_is_refused():
    width = 2**17 - 1
    codes, one = torch.full((2, width + 1), -128, dtype=torch.int8), torch.ones(1)
    layer = W8A8Linear(codes[:, 1:], torch.ones(2), input_scale=one, input_offset=-one)
    assert layer(torch.full((width,), -127.0)).tolist() == pytest.approx([128 * 127 * width] * 2)
    with pytest.raises(ValueError, match="131071 input features at most"):
        W8A8Linear(codes, torch.ones(2))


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


@pytest.mark.parametrize("width", [48, 1024])
def test_a_state_dict_loads_without_calibration(quantize, width, tmp_path):
    x = torch.randn(20, width)
    saved = quantize(mlp(width), x)
    safetensors.torch.save_file(saved.state_dict(), tmp_path / "model.safetensors")
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert state["0.weight_codes"].dtype == torch.int8

    with torch.device("meta"):
        skeleton = mlp(width)
    for loaded, assign in (
        (lt.quantize_model(mlp(width)), False),
        (lt.quantize_model(mlp(width), [x], method="ifmr", smooth=True), False),
        (lt.quantize_model(skeleton), True),
    ):
        loaded.load_state_dict(state, assign=assign)
        assert loaded(x).equal(saved(x))
        assert loaded[0].weight.equal(saved[0].weight)
        assert loaded[0].weight_codes.stride() == saved[0].weight_codes.stride()
    assert pickle.loads(pickle.dumps(saved))(x).equal(saved(x))
    with pytest.raises(RuntimeError, match="size mismatch"):
        lt.quantize_model(mlp(7)).load_state_dict(state)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_models_and_states_open(version):
    stored, x = Path(__file__).parents[1] / "stored", torch.randn(5, 64)
    state = torch.load(stored / "w8a8-state-1.pt")
    from_state = lt.quantize_model(nn.Sequential(nn.Linear(64, 8)))
    from_state.load_state_dict(state)
    pickled = torch.load(stored / f"w8a8-module-{version}.pt", weights_only=False)
    scale, offset = state["0.input_scale"], state["0.input_offset"]
    levels = (x * (state["0.smooth_scales"] / scale) + offset).round().clamp(-128, 127) - offset
    weight = state["0.weight_codes"].double() * state["0.weight_scale"][:, None]
    assert error_of(pickled(x), (levels.double() * scale) @ weight.T + state["0.bias"]) < 1e-6
    assert pickled(x).equal(from_state(x))


@pytest.mark.parametrize("quantize", ["pertoken", "static-smoothed"], indirect=True)
def test_it_traces_as_one_graph(quantize):
    x = torch.randn(3, 7, 1024)
    model = quantize(mlp(1024), x).append(nn.LayerNorm(9))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    exported = torch.export.export(model, (x,), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    for batch in (x, x[:, :2].contiguous()):
        assert compiled(batch).equal(model(batch))
        assert exported.module()(batch).equal(model(batch))


# Any other layer makes torch compile C++, which takes most of a minute.
@pytest.mark.parametrize(
    "first", [nn.Identity, pytest.param(nn.LayerNorm, marks=pytest.mark.large)]
)
def test_the_default_compiler_runs_it(first):
    x = torch.randn(7, 1024)
    model = nn.Sequential(
        first(1024),
        lt.quantize_model(nn.Linear(1024, 8), [x], method="ifmr", smooth=True),
        lt.quantize_model(nn.Linear(8, 8)),
    )
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True)
    for batch in (x, x[:1]):
        assert error_of(compiled(batch), model(batch)) < 0.01


def test_a_model_may_read_the_weight_itself(quantize):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

        def forward(self, x):
            weight = self.layer.weight
            return self.layer(x.to(weight.dtype)) + nn.functional.linear(x, weight=weight.float())

    model, x = Reader(), torch.randn(30, 8)
    quantized = quantize(model, x)
    assert error_of(quantized(x), model(x)) < 0.02
    torch.compiler.reset()
    assert torch.compile(quantized, backend="eager", fullgraph=True)(x).equal(quantized(x))

    quantized.layer._dequantized_weight = pytest.fail
    weight = quantized.layer.weight
    assert (weight.shape, weight.size(0), weight.device.type) == ((8, 8), 8, "cpu")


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


def test_a_layer_without_a_range_scales_per_token():
    model = mlp()
    model[1].spare = nn.Linear(3, 3)
    with pytest.warns(UserWarning, match=r"scale per token, .*: '0', '1.spare'$"):
        quantized = lt.quantize_model(model, [torch.zeros(5, 48)], method="ifmr", smooth=True)
    assert quantized[2].input_scale is not None
    x = torch.randn(5, 48)
    assert error_of(quantized[0](x), model[0](x)) < 0.02


def test_minute_inputs_get_a_static_scale_that_fits():
    linear, x = nn.Linear(48, 9, bias=False), 1e-9 * torch.randn(200, 48)
    layer = lt.quantize_model(linear, [x[:100]], method="IFMR")
    assert layer.input_scale < 1e-10
    assert error_of(layer(x[100:]), linear(x[100:])) < 0.03


@pytest.mark.parametrize("method", ["ifmr", "MinMax", "PERCENTILE"])
def test_a_layer_that_one_scale_would_ruin_scales_per_token_and_is_named(method):
    model = nn.Sequential(nn.Linear(48, 40), nn.Tanh(), nn.Linear(40, 9))
    seen, unseen = torch.randn(2, 4000, 48)
    seen[0, 0] = unseen[0, 0] = 3000
    with pytest.warns(UserWarning, match=r"1 of 2 layers scale per token, .* ruin .*: '0'$"):
        quantized = lt.quantize_model(model, [seen], method=method)
    assert quantized[0].input_scale is None and quantized[2].input_scale is not None
    assert error_of(quantized(unseen), model(unseen)) < 0.02


def test_a_percentile_that_was_asked_for_is_kept():
    layer = lt.quantize_model(
        nn.Linear(48, 9), [torch.randn(500, 48)], method="percentile", percentile=0.9
    )
    assert layer.input_scale.item() == pytest.approx(2 * 1.2816 / 255, rel=0.03)


def test_calibration_alone_smooths_and_scales_per_token():
    linear, x = nn.Linear(64, 64), torch.randn(600, 64)
    x[:, :2] *= 100
    linear.weight.data[:, :2] /= 100
    layer, exact = lt.quantize_model(linear, [x[:500]]), linear(x[500:])
    assert layer.input_scale is None
    assert 5 * error_of(layer(x[500:]), exact) < error_of(lt.quantize_model(linear)(x[500:]), exact)
    assert lt.quantize_model(linear, [x], smooth=True).input_scale is None
    assert (
        lt.quantize_model(linear, [x[:, 2:3].expand(-1, 64)], method="ifmr").smooth_scales is None
    )


@pytest.mark.parametrize("case", ["one row", "zeros", "silent channels", "uneven weights"])
def test_calibration_alone_makes_no_layer_worse(case):
    linear, seen, unseen = nn.Linear(64, 64), torch.randn(200, 64), torch.randn(500, 64)
    if case == "uneven weights":  # Smoothing would move their range into inputs that have none.
        linear.weight.data = linear.weight.sign() * torch.rand(64, 1)
        linear.weight.data[0, :2] *= 1000
        linear.weight.data[0, 2:] = 0
        linear.weight.data[0] /= 30
    seen = {
        "one row": seen[:1],
        "zeros": 0 * seen,
        "silent channels": seen * (torch.arange(64) > 7),
    }.get(case, seen)
    calibrated, plain = lt.quantize_model(linear, [seen]), lt.quantize_model(linear)
    exact = linear(unseen)
    assert error_of(calibrated(unseen), exact) < 1.05 * error_of(plain(unseen), exact)


@pytest.mark.parametrize("options", [{"smooth": False}, {"percentile": 0.999}])
def test_an_argument_that_only_static_scales_would_use_is_named(options):
    with pytest.warns(UserWarning, match="is not used, since .*method is not static"):
        assert lt.quantize_model(mlp(), [torch.randn(9, 48)], **options)[0].input_scale is None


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


def test_without_a_fast_product_it_is_right_and_says_so(monkeypatch):
    model, x = mlp(1024), torch.randn(40, 1024)
    expected = lt.quantize_model(model)(x)
    monkeypatch.undo()
    # This torch._int_mm is wrong, as it is with AVX2 alone, and it has not been tried yet.
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: (a.int() @ b.int()).clamp(max=2**15 - 1))
    monkeypatch.setattr(_int_mm, "_native_is_usable", _int_mm._native_is_usable.__wrapped__)
    with pytest.warns(UserWarning, match="will not be faster"):
        quantized = lt.quantize_model(model)
    assert quantized(x).equal(expected)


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
