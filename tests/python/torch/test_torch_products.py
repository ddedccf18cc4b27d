"""Packed weights and their products in torch: results, errors, autocast and tracing."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import lowcast
import lowcast.torch as lt
from packed_weights import E4M3, FP4, KINDS, MODES, uneven, weight
from support import FLOAT_TYPES, assert_same_bits, to_torch
from torch_calls import WITH_A_FIXED_WEIGHT, assert_same_tensors, randn

ops = torch.ops.lowcast
Q = weight("int4 groups", 19, 70)
W, OTHER = lt.pack(Q), lt.pack(weight("int4 groups", 19, 70, seed=2))
X, BIAS = randn(2, 3, 70), randn(19)
HALF = randn(19, 70, dtype=torch.bfloat16)
ARGUMENTS = {
    "linear": (X, W.data, 19, BIAS, "int8-blocks"),
    "grouped_linear": (X, [W.data, OTHER.data], 19, torch.tensor([2, 6]), randn(2, 19), None),
    "half_linear": (X, HALF, BIAS),
    "weight_rows": (W.data, 70, torch.tensor([[3, 18]]), torch.float16),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("kind", KINDS)
def test_the_bytes_are_numpys(kind):
    q = weight(kind, 19, 70)
    ours, numpys = lt.pack(q), lowcast.pack(q)
    assert (ours.shape, ours.format, ours.nbytes) == (numpys.shape, numpys.format, numpys.nbytes)
    assert_same_bits(ours.unpack(), q)
    for mode, dtype in zip(MODES, FLOAT_TYPES, strict=True):
        x = uneven((2, 3, 70), dtype)
        expected = lowcast.linear(x, numpys, BIAS, activations=mode)
        y = lt.linear(to_torch(x).mT.contiguous().mT, ours, BIAS, activations=mode)
        assert_same_tensors(y, to_torch(expected))
        rows = ours.rows(torch.tensor([[18], [0]]), getattr(torch, dtype))
        assert_same_tensors(rows, to_torch(q.dequantize(dtype)[[[18], [0]]]))


def test_it_packs_what_the_quantizers_return():
    values = torch.nn.Parameter(randn(19, 64))
    codes, scale, zero_point = lt.dynamic_quant(values, symmetric=False)
    expected = lt.dequantize(codes, "int8", scale, zero_point, axis=0)
    assert lt.pack(codes, "int8", scale, zero_point, axis=0).rows(range(19)).equal(expected)
    for format, block, (codes, scale) in [
        (E4M3, (8, 32), lt.block_quant(values, E4M3, (8, 32))),
        (FP4, 32, lt.mx_quant(values, FP4)),
    ]:
        expected = lt.dequantize(codes, format, scale, block=block)
        assert lt.pack(codes, format, scale, block=block).rows(range(19)).equal(expected)
    codes, scale, global_scale = lt.nvfp4_quant(values)
    packed = lt.pack(codes, FP4, scale, block=16, global_scale=global_scale)
    assert_same_bits(packed.unpack().dequantize(), lowcast.nvfp4_quant(values).dequantize())


def test_int8_codes_give_the_sums_of_int64():
    generator = torch.Generator().manual_seed(0)
    x, codes = torch.randint(-128, 128, (2, 33, 515), dtype=torch.int8, generator=generator)
    x[0], codes[0] = -128, -128
    y = lt.linear(x, lt.pack(codes, "int8", 1), token_scale=[1] * 33)
    assert y.long().equal(x.long() @ codes.long().T)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tokens", [1, 5, 20])
def test_a_16_bit_weight_has_float32_sums(dtype, tokens):
    x, matrix = randn(tokens, 70), HALF.to(dtype)
    exact = F.linear(x.double(), matrix.double(), BIAS.double())
    torch.testing.assert_close(ops.half_linear(x, matrix, BIAS), exact.float(), atol=1e-4, rtol=0)


def test_a_saved_weight_holds_the_tensor_and_not_the_layout():
    file = io.BytesIO()
    torch.save(W, file)
    assert W.data[:8].numpy().tobytes() not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for again in (loaded, copy.deepcopy(W), lt.PackedWeight.from_data(W.data.clone())):
        assert lt.linear(X, again).equal(lt.linear(X, W))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_the_dtypes_of_torchs_linear(dtype):
    x = X.clone().requires_grad_()
    with torch.autocast("cpu", dtype):
        y, grouped = lt.linear(x, W, BIAS), lt.grouped_linear(x, [W], [6], BIAS[None])
        assert y.dtype == F.linear(x, HALF).dtype == dtype
        assert lt.linear(X.double(), W).dtype == torch.float32
    assert y.equal(lt.linear(X.to(dtype), W, BIAS)) and grouped.equal(y)
    y.sum().backward()
    assert x.grad.dtype == torch.float32


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lt.pack(randn(4, 4)), TypeError, "pack: give .* format and scale"),
        (lambda: lt.pack(lt.dynamic_quant(randn(4, 4))), TypeError, "pack: give"),
        (lambda: lt.pack(Q, "int4"), TypeError, "pack: give a QuantizedTensor alone"),
        (lambda: lt.pack(X[0].char(), "int8", [1, 2], axis=0), ValueError, "pack: scale"),
        (lambda: lt.linear(X, lowcast.pack(Q)), TypeError, "linear: .* not lowcast.PackedWeight"),
        (lambda: lt.linear(X[..., :8], W), ValueError, "linear: .* must have 70 values"),
        (lambda: lt.linear(X.long(), W), TypeError, "linear: x must be"),
        (lambda: lt.linear(X, W, activations="fp8"), ValueError, "linear: .*'fp8'"),
        (lambda: lt.linear(X, W, dtype=torch.half), ValueError, "linear: dtype is only"),
        (lambda: lt.linear(X.to("meta"), W), ValueError, "linear: .* not cpu and meta"),
        (lambda: lt.grouped_linear(X, [], []), ValueError, "grouped_linear: weights must not"),
        (lambda: W.rows([19]), ValueError, "weight_rows: .* has 19 rows"),
        (lambda: ops.linear(X, W.data, 20, None, None), ValueError, "linear: out_features is 20"),
        (lambda: ops.linear(X, W.data[:-1], 19, None, None), ValueError, "PackedWeight: .* takes"),
        (
            lambda: lt.PackedWeight.from_data(W.data * 0),
            ValueError,
            "PackedWeight: pack did not write",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call()


@pytest.mark.parametrize("name", WITH_A_FIXED_WEIGHT)
def test_opcheck(name):
    arguments = [
        each.clone().requires_grad_()
        if torch.is_tensor(each) and each.is_floating_point()
        else each
        for each in ARGUMENTS[name]
    ]
    torch.library.opcheck(getattr(ops, name).default, arguments)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.weights = W, [W, OTHER]

    def forward(self, tokens):
        x = self.embedding.rows(tokens)
        count = tokens.numel()
        ends = torch.arange(1, 3) * count // 2
        codes, scale = lt.dynamic_quant(x)
        return [
            *(lt.linear(x, self.weights[1], BIAS, activations=mode) for mode in MODES),
            lt.linear(codes, W, token_scale=scale, dtype=torch.bfloat16),
            lt.grouped_linear(x, self.weights, ends, activations="int8"),
            ops.half_linear(x, HALF, None),
        ]


TOKENS, MORE_TOKENS = torch.arange(6).view(2, 3) * 3, torch.arange(20).view(4, 5) % 19


def test_one_compiled_graph_serves_every_shape():
    model = Model()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_tensors(compiled(TOKENS), model(TOKENS))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_tensors(compiled(MORE_TOKENS), model(MORE_TOKENS))


def test_the_default_compiler_serves_every_weight_with_one_graph():
    compiled = torch.compile(lt.linear, fullgraph=True, dynamic=True)
    assert compiled(X, W).equal(lt.linear(X, W))
    x, other = randn(4, 5, 64), lt.pack(weight("MXFP4", 33, 64))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(x, other).equal(lt.linear(x, other))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_runs_at_other_shapes(strict):
    dynamic, file = torch.export.Dim.DYNAMIC, io.BytesIO()
    shapes = ({0: dynamic, 1: dynamic},)
    torch.export.save(
        torch.export.export(Model(), (TOKENS,), dynamic_shapes=shapes, strict=strict), file
    )
    assert_same_tensors(torch.export.load(file).module()(MORE_TOKENS), Model()(MORE_TOKENS))
