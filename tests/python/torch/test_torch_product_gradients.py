"""The products' gradients, against those of torch's linear on the dequantized weight."""

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import lowcast.torch as lt
from lowcast.torch import _backward_products
from packed_weights import KINDS, MODES, weight
from torch_calls import ramp, randn

X, BIAS, OUTER = randn(2, 3, 70), randn(19), randn(2, 3, 19).cos()
WEIGHTS = [weight("int4 groups", 19, 70, seed) for seed in range(3)]
PACKED = [lt.pack(q) for q in WEIGHTS]
VALUES = [torch.from_numpy(q.dequantize()) for q in WEIGHTS]
HALF = VALUES[0].bfloat16()


def grouped_in_torch(x, bias):
    groups = zip(x.flatten(0, 1).split([2, 0, 4]), VALUES, bias, strict=True)
    return torch.cat([F.linear(*group) for group in groups]).view(2, 3, 19)


# Ours, torch's, and the bias.
PAIRS = {
    "linear": (
        lambda x, bias: lt.linear(x, PACKED[0], bias),
        lambda x, bias: F.linear(x, VALUES[0], bias),
        BIAS,
    ),
    "grouped": (
        lambda x, bias: lt.grouped_linear(x, PACKED, [2, 2, 6], bias),
        grouped_in_torch,
        randn(3, 19),
    ),
}
each_pair = pytest.mark.parametrize(("ours", "torchs", "bias"), PAIRS.values(), ids=PAIRS)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(_backward_products, "_PIECE_ELEMENTS", 8 * 70)


def gradients(function, *inputs):
    leaves = [each.clone().requires_grad_() for each in inputs]
    y = function(*leaves)
    return torch.autograd.grad(y, leaves, OUTER.flatten()[: y.numel()].view_as(y).to(y.dtype))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_pass_straight_through_the_rounding(kind):
    q = weight(kind, 19, 70)
    packed, values = lt.pack(q), torch.from_numpy(q.dequantize())
    for mode, x in zip(MODES, (X, X[0], X[0, 0]), strict=True):
        assert_close(
            gradients(lambda x, b, mode=mode: lt.linear(x, packed, b, activations=mode), x, BIAS),
            gradients(lambda x, b: F.linear(x, values, b), x, BIAS),
        )


@each_pair
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_each_gradient_has_its_inputs_dtype(ours, torchs, bias, dtype):
    expected = [each.to(dtype) for each in gradients(torchs, X, bias)]
    actual = gradients(ours, X.to(dtype), bias.to(dtype))
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.1)


@each_pair
def test_both_modes_and_second_orders_under_torch_func(ours, torchs, bias):
    def transformed(function):
        def loss(x):
            return function(x, bias * x.mean()).sin().sum()

        def slope(inner):
            return lambda x: torch.func.jvp(inner, (x,), (x.cos(),))[1]

        grad = torch.func.grad
        twice = grad(lambda x: grad(loss)(x).square().sum())
        return [f(X) for f in (grad(loss), slope(loss), slope(grad(loss)), twice)]

    torch.testing.assert_close(transformed(ours), transformed(torchs), rtol=0.01, atol=0.1)


def test_a_tangent_of_the_bias_alone():
    with forward_ad.dual_level():
        y = lt.linear(X, PACKED[0], forward_ad.make_dual(BIAS, BIAS.cos()))
        assert forward_ad.unpack_dual(y).tangent.equal(BIAS.cos().expand_as(y))


@each_pair
def test_it_trains_when_compiled(ours, torchs, bias):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(gradients(compiled, X, bias), gradients(torchs, X, bias))


def test_a_weight_that_was_packed_for_inference_trains_too():
    with torch.inference_mode():
        packed = lt.pack(WEIGHTS[0])
    compiled = torch.compile(lambda x: lt.linear(x, packed), fullgraph=True, backend="aot_eager")
    assert_close(gradients(compiled, X), (OUTER @ VALUES[0],))


def test_the_backward_pass_never_holds_the_whole_weight():
    sizes = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            sizes.append(result.numel())
            return result

    with Watcher():
        result = _backward_products._linear_backward(OUTER, [PACKED[0].data], 70, None)
    assert max(sizes) == 8 * 70
    assert_close(result, OUTER @ VALUES[0])


def test_a_16_bit_weight_gets_a_gradient_too():
    torch.testing.assert_close(
        gradients(torch.ops.lowcast.half_linear, X, HALF, BIAS),
        gradients(lambda x, w, b: F.linear(x, w.float(), b), X, HALF, BIAS),
    )


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("smooth", [False, True])
def test_gradients_pass_through_a_w8a8_layer(static, smooth):
    layer = lt.W8A8Linear(
        *lt.dynamic_quant(VALUES[0]),
        smooth_scales=ramp(70, X) if smooth else None,
        input_scale=torch.tensor([0.05]) if static else None,
        input_offset=torch.tensor([3.0]) if static else None,
        bias=BIAS,
    )
    assert_close(
        gradients(lambda x, b: torch.func.functional_call(layer, {"bias": b}, x), X, BIAS),
        gradients(lambda x, b: F.linear(x, layer.weight, b), X, BIAS),
    )


def test_the_gradient_of_a_scale_is_refused():
    codes, scale = lt.dynamic_quant(X)
    with pytest.raises(NotImplementedError, match="for its token_scale, linear is not differ"):
        gradients(lambda scale: lt.linear(codes, PACKED[0], token_scale=scale), scale)
    of_bias = gradients(lambda bias: lt.linear(codes, PACKED[0], bias, token_scale=scale), BIAS)
    assert_close(of_bias, (OUTER.sum((0, 1)),))
