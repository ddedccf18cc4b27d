"""W8A8 layers against their formula in float64, and as modules."""

import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import lowcast.torch as lt
from lowcast.torch import W8A8Linear
from quantized_models import error_of, mlp

pytestmark = [pytest.mark.filterwarnings("error:quantize_model"), pytest.mark.usefixtures("seeded")]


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


def test_a_gradient_passes_as_though_the_input_were_not_rounded(quantize):
    x = torch.randn(4, 8)
    layer = quantize(nn.Linear(8, 8), x)
    y = layer(leaf := x.clone().requires_grad_())
    assert y.equal(layer(x))
    y.backward(upstream := torch.randn(4, 8))
    assert error_of(leaf.grad, upstream @ layer.weight) < 1e-5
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
