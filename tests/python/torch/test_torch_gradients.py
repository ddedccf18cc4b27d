"""Pooling's gradients, and the refusal of all others."""

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.autograd import forward_ad

import lowcast.torch as lt
from torch_calls import CALLS, randn, tensors_of

X = randn(2, 3, 7, 8)
POOLS = (lt.adaptive_avg_pool2d, F.adaptive_avg_pool2d)
NOT_DIFFERENTIABLE = {
    "dynamic_quant": lambda x: lt.dynamic_quant(x, "float8_e4m3fn")[1],
    "quant_max": lambda x: lt.quant_max(x, 2, "float8_e4m3fn")[1],
    "grouped_quant_max": lambda x: CALLS["grouped_quant_max"](x)[1],
    "block_quant": lambda x: CALLS["block_quant"](x)[1],
    "nvfp4_quant": lambda x: lt.nvfp4_quant(x)[2],
    "ifmr": lambda x: lt.ifmr(x)[0],
    "squared_error": lambda x: CALLS["squared_error"](x)[1],
    "decode": lambda x: lt.decode(x.to(torch.float8_e5m2), "float8_e5m2"),
    "dequantize": lambda x: lt.dequantize(X.char(), "int8", x.abs().mean()),
    "scale_decode": lambda x: lt.scale_decode(X.char(), "int8", 2, x[0, 0, 0]),
    "matmul_epilogue": lambda x: lt.matmul_epilogue(X.int(), 2, bias=x[0, 0, 0]),
}


def leaf(x=X):
    return x.clone().requires_grad_()


@pytest.mark.parametrize("size", [1, (3, 5), (None, 2), (11, 20)])
@pytest.mark.parametrize(
    "x", [X, X[0], X.contiguous(memory_format=torch.channels_last), X.transpose(2, 3), X.double()]
)
def test_first_and_second_gradients_of_pooling_are_torchs(x, size):
    def gradients(pool):
        source = leaf(x)
        size_pair = size if isinstance(size, tuple) else (size, size)
        (first,) = torch.autograd.grad(
            pool(source, size_pair).pow(3).sum(), source, create_graph=True
        )
        return first, *torch.autograd.grad(first.square().sum(), source)

    torch.testing.assert_close(*map(gradients, POOLS), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_gradient_is_the_float32_one_rounded(dtype):
    narrow, wide, weights = leaf(X.to(dtype)), leaf(), randn(2, 3, 3, 5, dtype=dtype)
    lt.adaptive_avg_pool2d(narrow, (3, 5)).backward(weights)
    F.adaptive_avg_pool2d(wide, (3, 5)).backward(weights.float())
    torch.testing.assert_close(narrow.grad, wide.grad.to(dtype))


def test_an_empty_result_has_a_zero_gradient():
    x = leaf()
    lt.adaptive_avg_pool2d(x, (0, 2)).sum().backward()
    assert x.grad.equal(torch.zeros_like(X))


def test_pooling_in_forward_mode():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(X, X.cos())
        tangents = [forward_ad.unpack_dual(pool(dual, (3, 5))).tangent for pool in POOLS]
    torch.testing.assert_close(*tangents)


def test_pooling_under_torch_func():
    def transformed(pool):
        def loss(x):
            return pool(x, (3, 5)).pow(3).sum()

        def slope(function):
            return lambda x: torch.func.jvp(function, (x,), (x.cos(),))[1]

        grad = torch.func.grad
        return [
            f(X) for f in (grad(loss), slope(grad(loss)), grad(slope(loss)), slope(slope(loss)))
        ]

    torch.testing.assert_close(*map(transformed, POOLS))


def test_pooling_trains_when_compiled():
    torch.compiler.reset()
    compiled = torch.compile(POOLS[0], fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (X, randn(4, 5, 9, 6)):
        ours, theirs = leaf(x), leaf(x)
        compiled(ours, (None, 3)).square().sum().backward()
        F.adaptive_avg_pool2d(theirs, (None, 3)).square().sum().backward()
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_codes_carry_no_gradient(call):
    codes = [tensor for tensor in tensors_of(call(leaf())) if tensor.element_size() == 1]
    assert not any(tensor.requires_grad for tensor in codes)


@pytest.mark.parametrize(("name", "call"), NOT_DIFFERENTIABLE.items(), ids=NOT_DIFFERENTIABLE)
def test_other_gradients_are_refused(name, call):
    refused = pytest.raises(NotImplementedError, match=f"{name} is not differentiable")
    result = call(leaf())
    with refused:
        result.sum().backward()
    with refused, forward_ad.dual_level():
        call(forward_ad.make_dual(X, X))
    with refused:
        torch.func.grad(lambda x: call(x).sum())(X)


def test_a_compiled_graph_refuses_only_a_gradient_that_arrives():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(x):
        codes, scale = lt.dynamic_quant(x)
        rounded = lt.dequantize(codes, "int8", scale, block=x.shape[-1])
        return (x + (rounded - x).detach()).sum(), scale

    x = leaf()
    step(x)[0].backward()
    assert x.grad.equal(torch.ones_like(X))
    with pytest.raises(NotImplementedError, match="dynamic_quant is not differentiable"):
        step(x)[1].sum().backward()
