"""The device on torch's own samples for every operator, and on a tensor of over 2^31 elements."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("ignore")]

DIFFERENT = {
    "nn.functional.adaptive_avg_pool1d",  # Our kernel, as the next two.
    "nn.functional.adaptive_avg_pool2d",
    "nn.functional.interpolate.area",
    "sparse.mm.reduce",  # Sparse tensors are lacking.
    "tensor_split",  # Its indices must stay on the CPU.
}


def results(operator, sample, device):
    """The outputs, the gradients, and an `out` that had to grow."""

    def moved(value):
        if isinstance(value, torch.Tensor):
            return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
        return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value

    def tensors(tree):
        return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]

    args, kwargs = tree_map(moved, ((sample.input, *sample.args), sample.kwargs))
    torch.manual_seed(0)
    found = tensors(operator(*args, **kwargs))
    inputs, outputs = ([t for t in tensors(x) if t.requires_grad] for x in ((args, kwargs), found))
    if operator.supports_out and len(found) == 1:
        with torch.no_grad():
            found.append(operator(*args, **kwargs, out=found[0].new_empty(0)))
    if inputs and outputs:
        ones = [torch.ones_like(output) for output in outputs]
        found += tensors(torch.autograd.grad(outputs, inputs, ones, allow_unused=True))
    return found


def test_every_operator_gives_the_cpus_bits():
    pytest.importorskip("expecttest", reason="torch's operator samples import expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    compared = set()
    for operator in op_db:
        name = operator.full_name
        if "empty" in name or name in DIFFERENT or torch.float32 not in operator.dtypes:
            continue
        samples = operator.sample_inputs("cpu", torch.float32, operator.supports_autograd)
        for sample in itertools.islice(samples, 0, 40, 3):
            try:
                expected = results(operator, sample, "cpu")
            except (AssertionError, RuntimeError, TypeError):
                continue  # The CPU has no such form either.
            actual = results(operator, sample, "npu")
            assert all(tensor.is_npu for tensor in actual), name
            torch.testing.assert_close(
                {name: [tensor.cpu() for tensor in actual]},
                {name: expected},
                rtol=0,
                atol=0,
                equal_nan=True,
            )
            compared.add(name)
    assert len(compared) > 550


def test_over_two_billion_elements():
    x = torch.zeros(524289, 4096, dtype=torch.bfloat16, device="npu")
    x[-1] = 1
    codes = torch.ops.lowcast.dynamic_quant(x)[0]
    assert codes[-2:].tolist() == [[0] * 4096, [127] * 4096]
