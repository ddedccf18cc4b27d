"""A gradient that reaches a call passes through it, or raises. None is dropped."""

import pytest
import torch
import torch_npu
from torch.autograd import forward_ad

from npu_model_samples import MODEL_SAMPLES
from npu_samples import SAMPLES, Model, as_tuple, assert_same, floats, halves, inputs

CASTS = {
    "npu_dtype_cast": lambda x: torch_npu.npu_dtype_cast(x, torch.float16),
    "npu_dtype_cast to FP8": lambda x: torch_npu.npu_dtype_cast(x, torch.float8_e4m3fn),
    "npu_format_cast": lambda x: torch_npu.npu_format_cast(x, 29),
}
# Results that are floats, from the calls whose usual samples give only integers.
TO_FLOAT8 = {
    "npu_quantize": lambda m: {"self": halves(m), "scales": floats(1), "zero_points": None,
                               "dtype": torch.float8_e5m2},
    "npu_dynamic_mx_quant": lambda m: {"input": halves(m), "dst_type": torch.float8_e4m3fn},
    "npu_anti_mx_quant": lambda m: {"x": halves(m).to(torch.float8_e4m3fn),
                                    "mxscale": torch.full((m, 2, 2), 127).byte().npu()},
}  # fmt: skip
# test_npu_models_gradients.py has the others.
ELSEWHERE = {*CASTS, *dict(MODEL_SAMPLES)}
QUANTIZING = [*(row for row in SAMPLES if row[0] not in ELSEWHERE), *TO_FLOAT8.items()]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


each_mode = pytest.mark.parametrize("mode", [lambda f: f, compiled], ids=["eager", "compiled"])


def requiring_gradients(tensors):
    return [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors]


@each_mode
@pytest.mark.parametrize(("name", "sample"), QUANTIZING, ids=[name for name, _ in QUANTIZING])
def test_inference_works_and_a_backward_pass_raises(mode, name, sample):
    model, tensors = Model(name, sample(4)), inputs(sample(4))
    leaves = requiring_gradients(tensors)
    call = mode(model)
    assert_same(call(leaves), model(tensors))
    if not any(leaf.requires_grad for leaf in leaves):
        return
    for index, result in enumerate(as_tuple(call(leaves))):
        assert result.requires_grad == result.is_floating_point()
        if result.requires_grad:
            with pytest.raises(NotImplementedError, match=f"{name} is not differentiable"):
                as_tuple(call(leaves))[index].float().sum().backward()


@pytest.mark.parametrize("keyword", ["pertoken_scale", "bias"])
def test_a_tensor_that_is_given_by_keyword_counts(keyword):
    codes, one = torch.ones(4, 4, dtype=torch.int8).npu(), floats(4)

    def call(tensor):
        return torch_npu.npu_quant_matmul(
            codes, codes, one, output_dtype=torch.bfloat16, **{keyword: tensor}
        )

    refused = pytest.raises(NotImplementedError, match="npu_quant_matmul is not differentiable")
    with refused:
        call(floats(4).requires_grad_()).sum().backward()
    with refused, forward_ad.dual_level():
        call(forward_ad.make_dual(one, one))
    with refused:
        torch.func.grad(lambda tensor: call(tensor).sum())(one)


@each_mode
def test_a_straight_through_estimate_trains(mode):
    def loss(x):
        codes, scale = torch_npu.npu_dynamic_quant(x)
        return (x + (codes * scale[:, None] - x).detach()).sum(), scale

    x = halves(4).requires_grad_()
    mode(loss)(x)[0].backward()
    assert x.grad.equal(torch.ones_like(x))


@each_mode
@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_a_cast_has_its_gradient(mode, cast):
    x = torch.tensor([1.0, -2.5], device="npu", requires_grad=True)
    mode(lambda x: cast(x).float().square().sum())(x).backward()
    assert (x.grad.dtype, x.grad.tolist()) == (torch.float32, [2, -5])


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_a_cast_has_its_tangent(cast):
    x = torch.tensor([1.0, -2.5], device="npu")
    _, tangent = torch.func.jvp(lambda x: cast(x).float().square(), (x,), (torch.ones_like(x),))
    assert tangent.tolist() == [2, -5]


def test_a_cast_to_integers_carries_neither():
    x = floats(2).requires_grad_()
    with forward_ad.dual_level():
        codes = torch_npu.npu_dtype_cast(forward_ad.make_dual(x, floats(2)), torch.int8)
        assert forward_ad.unpack_dual(codes).tangent is None
    assert not codes.requires_grad
