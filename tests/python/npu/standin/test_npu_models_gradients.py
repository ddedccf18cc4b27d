"""Five of the norm, activation, rotary and routing calls have gradients. The others say so."""

import pytest
import torch
import torch_npu

from npu_model_samples import MODEL_SAMPLES
from npu_samples import Model, as_tuple, inputs

IDS = torch.tensor([[2, 0], [0, 1], [2, 1]], dtype=torch.int32)
PLACE = torch.tensor([4, 0, 1, 2, 5, 3], dtype=torch.int32)
# The second token's first choice has no share, which still has a gradient.
SHARED = torch.tensor([[1, 1], [0, 1], [1, 1]])

# The shapes of a call's floats, the call, and the same in plain torch.
CASES = {
    "npu_rms_norm": (
        [(3, 2, 8), (2, 8)],
        lambda x, gamma: torch_npu.npu_rms_norm(x, gamma, 0.1)[0],
        lambda x, gamma: torch.nn.functional.rms_norm(x, (2, 8), gamma, 0.1),
    ),
    "npu_swiglu": (
        [(4, 3)],
        lambda x: torch_npu.npu_swiglu(x, 0),
        lambda x: torch.nn.functional.silu(x[:2]) * x[2:],
    ),
    "npu_rotary_mul": (
        [(2, 3, 2, 8), (1, 3, 1, 8), (1, 3, 1, 8)],
        torch_npu.npu_rotary_mul,
        lambda x, cos, sin: x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin,
    ),
    "npu_moe_token_permute": (
        [(3, 8)],
        lambda x: torch_npu.npu_moe_token_permute(x, IDS.npu(), 5)[0],
        lambda x: x[[0, 1, 1, 2, 0]],
    ),
    "npu_moe_token_unpermute": (
        [(6, 8), (3, 2)],
        lambda rows, probs: torch_npu.npu_moe_token_unpermute(rows, PLACE.npu(), probs),
        lambda rows, probs: (rows[PLACE].view(3, 2, 8) * probs[..., None]).sum(1),
    ),
}


def operands(shapes):
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(shape, generator=generator).bfloat16().double() for shape in shapes]
    return [x * SHARED if x.shape == SHARED.shape else x for x in drawn]


def gradients(function, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*leaves)
    return torch.autograd.grad(y, leaves, operands([y.shape])[0].to(y))


def assert_close(actual, expected, dtype):
    tolerance = max(torch.finfo(dtype).eps, 1e-5)
    for one, exact in zip(actual, expected, strict=True):
        assert one.is_npu and one.dtype == dtype
        torch.testing.assert_close(one.cpu().double(), exact, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_and_tangents_are_those_of_the_formula(name, dtype):
    shapes, call, formula = CASES[name]
    exact = tuple(operands(shapes))
    given = tuple(tensor.to("npu", dtype) for tensor in exact)
    assert_close(gradients(call, given), gradients(formula, exact), dtype)
    assert_close(torch.func.jvp(call, given, given), torch.func.jvp(formula, exact, exact), dtype)


def test_the_gradients_compile():
    def each(tensors, which):
        return sum(case[which](*tensors[name]).square().sum() for name, case in CASES.items())

    exact = {name: [x.requires_grad_() for x in operands(CASES[name][0])] for name in CASES}
    given = {
        name: [x.detach().float().npu().requires_grad_() for x in exact[name]] for name in CASES
    }
    torch.compiler.reset()
    torch.compile(each, backend="aot_eager", fullgraph=True)(given, 1).backward()
    each(exact, 2).backward()
    for name in CASES:
        assert_close([x.grad for x in given[name]], [x.grad for x in exact[name]], torch.float32)


def test_a_cpu_tensor_that_requires_a_gradient_is_refused_too():
    with pytest.raises(RuntimeError, match="'CPU' backend"):
        torch_npu.npu_swiglu(torch.ones(2, requires_grad=True))


@pytest.mark.parametrize(("name", "sample"), [row for row in MODEL_SAMPLES if row[0] not in CASES])
def test_a_backward_pass_through_any_other_raises(name, sample):
    leaves = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in inputs(sample(4))]
    for result in as_tuple(Model(name, sample(4))(leaves)):
        assert result.requires_grad == result.is_floating_point()
        if result.requires_grad and result.numel():
            with pytest.raises(NotImplementedError, match=f"{name} is not differentiable"):
                result.float().sum().backward(retain_graph=True)
