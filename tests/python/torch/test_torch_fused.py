"""RMS norm and SwiGLU beside torch's own, with their gradients."""

import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import lowcast.torch as lt
from torch_calls import E4M3, assert_same_tensors, randn

X, RESIDUAL = randn(2, 2, 3, 40)
WEIGHT, BIAS = randn(2, 40).cos()


def torch_add_norm(x, weight, bias, residual):
    total = x + residual
    rstd = (total.square().mean(-1, keepdim=True) + 0.1).rsqrt()
    return F.rms_norm(total, (40,), weight, 0.1) + bias, total, rstd


def torch_clipped(x):
    gates, ups = x[..., ::2].clamp(max=0.8), x[..., 1::2].clamp(-0.8, 0.8)
    return gates * torch.sigmoid(1.7 * gates) * (ups + 1)


# Ours, torch's, and the inputs.
PAIRS = {
    "norm": (lt.rms_norm, lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6), (X,)),
    "one row": (lt.rms_norm, lambda x, w: F.rms_norm(x, (40,), w, 1e-6), (X[0, 0], WEIGHT)),
    "add and norm": (
        lambda x, w, b, r: lt.rms_norm(x, w, b, residual=r, eps=0.1, return_rstd=True),
        torch_add_norm,
        (X, WEIGHT, BIAS, RESIDUAL),
    ),
    "left": (lt.swiglu, lambda x: F.silu(x[..., :20]) * x[..., 20:], (X,)),
    "right": (
        lambda x: lt.swiglu(x, gate="right"),
        lambda x: F.silu(x[..., 20:]) * x[..., :20],
        (X,),
    ),
    "clipped": (
        lambda x: lt.swiglu(x, gate="even", alpha=1.7, limit=0.8, up_bias=1.0),
        torch_clipped,
        (X,),
    ),
}
each_pair = pytest.mark.parametrize(("ours", "theirs", "inputs"), PAIRS.values(), ids=PAIRS)


def loss_of(function):
    def loss(*inputs):
        results = function(*inputs)
        return sum(y.float().sin().sum() for y in torch.utils._pytree.tree_leaves(results))

    return loss


def leaves(inputs):
    return [x.clone().requires_grad_() for x in inputs]


@each_pair
def test_values_are_torchs(ours, theirs, inputs):
    torch.testing.assert_close(ours(*inputs), theirs(*inputs))


def test_gates_at_the_ends_of_the_range_are_torchs():
    gates = torch.tensor([torch.inf, 3e38, 90, 1e-40, -0.0, -87, -90, -3e38, -torch.inf, torch.nan])
    y = lt.swiglu(torch.cat([gates, torch.ones(10)]))
    torch.testing.assert_close(y, F.silu(gates), rtol=2e-6, atol=1e-37, equal_nan=True)


@each_pair
def test_first_and_second_gradients_are_torchs(ours, theirs, inputs):
    def gradients(function):
        given = leaves(inputs)
        first = torch.autograd.grad(loss_of(function)(*given), given, create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), given)

    torch.testing.assert_close(gradients(ours), gradients(theirs), rtol=1e-3, atol=1e-3)


@each_pair
def test_forward_mode_to_the_second_order(ours, theirs, inputs):
    def slope(function):
        return lambda *given: torch.func.jvp(function, given, tuple(x.cos() for x in inputs))[1]

    for transform in (slope, lambda f: slope(slope(f)), lambda f: torch.func.grad(slope(f))):
        actual, expected = (transform(loss_of(f))(*inputs) for f in (ours, theirs))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_gradients_take_the_types_of_their_inputs():
    def gradients(x):
        given = leaves([x, WEIGHT])
        return torch.autograd.grad(lt.rms_norm(*given).sum() + lt.swiglu(given[0]).sum(), given)

    (of_x, of_weight), wide = gradients(X.bfloat16()), gradients(X.bfloat16().float())
    torch.testing.assert_close(of_x, wide[0].bfloat16(), rtol=0.03, atol=0.03)
    torch.testing.assert_close(of_weight, wide[1])


def test_a_block_trains_when_compiled():
    def block(x, weight, residual):
        y, total = lt.rms_norm(x, weight, residual=residual)
        return lt.swiglu(y, limit=2.0).sum() + total.square().sum()

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    given = leaves([X, WEIGHT, RESIDUAL])
    torch.testing.assert_close(*(torch.autograd.grad(f(*given), given) for f in (compiled, block)))


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("rms_norm", leaves([X, WEIGHT, BIAS, RESIDUAL]), {"return_rstd": True}),
        ("swiglu", leaves([X]), {"limit": 1.0}),
        ("rms_norm_quant", [X.bfloat16(), WEIGHT, None, RESIDUAL.bfloat16()], {"format": "int4"}),
        ("swiglu_quant", [X.int()], {"weight_scale": WEIGHT, "mode": "static", "scale": BIAS[:20]}),
    ],
)
def test_opcheck(name, arguments, options):
    op = getattr(torch.ops.lowcast, name).default
    rest = [options.get(each.name, each.default_value) for each in op._schema.arguments]
    torch.library.opcheck(op, (*arguments, *rest[len(arguments) :]))


def test_mx_results_are_traced():
    def both(x):
        mx = {"format": E4M3, "mode": "mx"}
        return *lt.rms_norm_quant(x, residual=x, return_rstd=True, **mx), *lt.swiglu_quant(x, **mx)

    assert [(y.shape, y.dtype) for y in both(X.to("meta"))] == [(y.shape, y.dtype) for y in both(X)]
    torch.compiler.reset()
    assert_same_tensors(torch.compile(both, fullgraph=True, backend="aot_eager")(X), both(X))


def test_the_quantizing_forms_refuse_a_gradient():
    codes, scale = lt.swiglu_quant(*leaves([X]), format=E4M3)
    assert not codes.requires_grad
    with pytest.raises(NotImplementedError, match="swiglu_quant is not differentiable"):
        scale.sum().backward()
