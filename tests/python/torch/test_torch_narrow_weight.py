"""A 16-bit matrix in a float32 model acts as the widened matrix would."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from lowcast.torch._narrow_weight import NarrowWeight, frozen_parameter, keep_narrow_in_state

USES = {
    "one token": lambda w, x: functional.linear(x[0, :1], w),
    "many tokens": lambda w, x: functional.linear(x, w, torch.ones(len(w))),
    "transposed": lambda w, x: x @ w[:40, :40],
    "a stack": lambda w, x: torch.bmm(x, w[:16].view(2, 8, 40).mT),
    "a lookup": lambda w, _: functional.embedding(torch.tensor([[3, 6999]]), w),
    "arithmetic": lambda w, x: x + w[:9] * 1.001,
    "a cast": lambda w, _: w.to(torch.float64) / 3,
    "to NumPy": lambda w, _: torch.from_numpy(w.detach()[5].numpy()),
}


@pytest.fixture(params=[torch.bfloat16, torch.float16])
def stored(request):
    """Larger than one slice of a product."""
    return torch.randn(7000, 40, generator=torch.Generator().manual_seed(0)).to(request.param)


@pytest.fixture
def x():
    return torch.randn(2, 9, 40, generator=torch.Generator().manual_seed(1))


def layer_of(stored):
    layer = nn.Linear(40, 7000, bias=False, device="meta")
    layer.weight = frozen_parameter(stored, torch.float32)
    keep_narrow_in_state(layer)
    return layer


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES)
def test_it_gives_what_the_widened_matrix_does(stored, x, use, mode):
    weight = frozen_parameter(stored, torch.float32)
    with mode():
        result = USES[use](weight, x)
    assert type(result) is torch.Tensor
    torch.testing.assert_close(result, USES[use](stored.float(), x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("use", ["one token", "many tokens", "a stack", "a lookup"])
def test_products_and_lookups_do_not_widen_it_whole(stored, x, use, mode, monkeypatch):
    monkeypatch.setattr(NarrowWeight, "widened", lambda _: pytest.fail("it was widened"))
    weight = frozen_parameter(stored, torch.float32)
    with mode():
        assert USES[use](weight, x).dtype == torch.float32


def test_writes_reach_the_stored_values(stored):
    layer = layer_of(stored.clone())
    layer.load_state_dict({"weight": 2 * stored.float()})
    layer.weight[3] = 1
    torch._foreach_mul_([layer.weight], 4)
    expected = 8 * stored
    expected[3] = 4
    assert torch.equal(layer.state_dict()["weight"], expected)


@pytest.mark.parametrize(
    "unfreeze",
    [
        lambda layer: layer.requires_grad_(),
        lambda layer: setattr(layer.weight, "requires_grad", True),
    ],
    ids=["method", "attribute"],
)
def test_once_it_is_trained_it_keeps_the_smallest_steps(stored, x, unfreeze):
    layer, plain = layer_of(stored), nn.Linear(40, 7000, bias=False)
    plain.weight.data = stored.float()
    unfreeze(layer)
    layer = copy.deepcopy(layer)
    for each in (layer, plain):
        each(x).sum().backward()
        torch.optim.Adam(each.parameters(), lr=1e-5).step()
    torch.testing.assert_close(layer.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)


def test_it_is_compiled_in_one_graph(stored, x):
    layer = layer_of(stored)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x[0, :1]), layer(x[0, :1]))
