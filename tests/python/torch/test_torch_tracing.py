"""The operators under opcheck, fake tensors, torch.compile and torch.export."""

import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import lowcast.torch as lt
from torch_calls import CALLS, WITH_A_FIXED_WEIGHT, assert_same_tensors, randn, tensors_of

X = randn(2, 3, 5, 8)
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "lowcast":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def operator_calls(call, x):
    with Recorder() as recorder:
        call(x)
    return recorder.calls


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def everything(x):
    return [tensor for call in CALLS.values() for tensor in tensors_of(call(x))]


def described(result):
    return [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors_of(result)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_the_calls_reach_every_operator():
    registered = [name for name in torch._C._dispatch_get_all_op_names() if "lowcast::" in name]
    reached = {op.name() for op, _ in operator_calls(everything, X)}
    # A packed weight cannot be made to fit a traced shape, so test_torch_products.py has these.
    reached |= {f"lowcast::{name}" for name in WITH_A_FIXED_WEIGHT}
    assert reached == {name for name in registered if "::_" not in name}


@each_call
def test_opcheck(call):
    op, args = operator_calls(call, channels_last(X))[-1]
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # test_schema multiplies the inputs, which torch cannot do in 8-bit floats.
    if not any("float8" in str(getattr(arg, "dtype", "")) for arg in args):
        checks.append("test_schema")
    torch.library.opcheck(op, args, test_utils=checks)


def test_opcheck_of_int_mm():
    torch.library.opcheck(torch.ops.lowcast.int_mm, (X[0, 0].char(), X[0, 1].char().T))


@pytest.mark.parametrize("name", ["adaptive_avg_pool2d", "adaptive_avg_pool2d_backward"])
def test_opcheck_with_gradients(name):
    torch.library.opcheck(getattr(torch.ops.lowcast, name), (X.clone().requires_grad_(), (3, 4)))


@st.composite
def tensors(draw, ranks):
    """Dense in any order of its axes, or sliced. The last axis is even."""
    rank = draw(st.sampled_from(ranks))
    shape = [*draw(st.lists(st.integers(1, 3), min_size=rank - 1, max_size=rank - 1)), 4]
    shape[-1] = draw(st.sampled_from([2, 6]))
    channels = 0 if rank <= 3 else 1
    last = [*range(channels), *range(channels + 1, rank), channels]
    order = draw(st.just(last) | st.permutations(range(rank)))
    dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64]))
    x = torch.empty_permuted(shape, order, dtype=dtype).copy_(randn(*shape))
    return x[..., :2] if draw(st.booleans()) else x


def on_meta(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def assert_fakes_agree(call, x):
    for op, args in operator_calls(call, x):
        fakes = [on_meta(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        assert described(op(*fakes)) == described(op(*args)), op


@settings(max_examples=40)
@given(tensors(ranks=[4]))
def test_fake_kernels_agree_with_the_core(x):
    assert_fakes_agree(everything, x)


@given(tensors(ranks=[1, 2, 3, 5, 6]))
def test_fake_kernels_agree_at_other_ranks(x):
    names = ["cast", "decode", "decode 4 bits", "dequantize", "scale_decode", "mx round trip"]
    names += ["pertoken", "pertensor", "quant_max", "grouped_quant_max", "int8 epilogue"]
    names += ["perchannel", "block_quant", "scale_cast", "mx_quant"] if x.ndim > 1 else []
    names += ["pool", "pool backward"] if x.ndim == 3 else []
    for name in names:
        assert_fakes_agree(CALLS[name], x)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "ifmr"])
def test_fake_kernels_agree_on_empty_input(name):
    assert_fakes_agree(CALLS[name], randn(0, 3, 5, 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lt.scale_cast(X, "int8", x[0, 0, 0]), "scale_cast: .* not cpu and meta"),
        (lambda x: lt.int_mm(X[0, 0].char(), x[0, 0].char().T), "int_mm: .* not cpu and meta"),
        (lambda x: lt.cast(x, "int7"), "cast: format .* not 'int7'"),
        (lambda x: lt.cast(x[..., :3], "int4"), "cast: .* must be even"),
        (lambda x: lt.dynamic_quant(x, mode="row"), "dynamic_quant: mode .* not 'row'"),
        (lambda x: lt.block_quant(x, "int8", (0, 4)), "block_quant: .* positive"),
        (lambda x: lt.mx_quant(x, "float8_e5m2", axis=4), "mx_quant: axis 4"),
        (lambda x: lt.adaptive_avg_pool2d(x[0, 0], 1), "adaptive_avg_pool2d: x must have rank"),
        (lambda x: lt.adaptive_avg_pool2d(x, -1), "adaptive_avg_pool2d: .* negative"),
    ],
)
def test_fake_kernels_refuse_what_has_no_shape(call, message):
    with pytest.raises(ValueError, match=message):
        call(on_meta(X))


def test_one_compiled_graph_serves_every_shape():
    compiled = torch.compile(everything, fullgraph=True, dynamic=True)
    first, second = channels_last(randn(4, 3, 5, 10)), channels_last(randn(6, 7, 9, 14))
    assert_same_tensors(compiled(first), everything(first))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_tensors(compiled(second), everything(second))


def test_sizes_that_depend_on_the_data():
    def selected(x):
        chosen = x[x[:, 0, 0, 0] > 0]
        return everything(chosen) + everything(chosen.mT.contiguous().mT)

    x = randn(8, 3, 5, 8)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(selected, fullgraph=True, backend="aot_eager")
        assert_same_tensors(compiled(x), selected(x))


def exported(function):
    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    dynamic = torch.export.Dim.DYNAMIC
    return torch.export.export(Model(), (X,), dynamic_shapes=({0: dynamic, 2: dynamic},))


def test_an_exported_program_runs_at_other_shapes():
    other = randn(6, 3, 7, 8)
    program = exported(everything).run_decompositions()
    assert_same_tensors(program.module()(other), everything(other))


def test_an_exported_program_is_saved_and_loaded():
    def without_mx(x):  # torch 2.10 cannot save a graph with float8_e8m0fnu in it.
        results = [call(x) for name, call in CALLS.items() if "mx" not in name]
        return [tensor for result in results for tensor in tensors_of(result)]

    file = io.BytesIO()
    torch.export.save(exported(without_mx), file)
    assert_same_tensors(torch.export.load(file).module()(X), without_mx(X))
