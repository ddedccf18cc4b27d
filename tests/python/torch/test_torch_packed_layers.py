"""Packed Linear layers and embeddings, against torch's own with the same values, and as modules."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from transformers.models.gemma3.modeling_gemma3 import Gemma3TextScaledWordEmbedding

import lowcast
import lowcast.torch as lt
from lowcast.checkpoint._activations import InputRounding
from quantized_models import error_of

pytestmark = pytest.mark.usefixtures("seeded")

WEIGHTS = {
    "int4": lambda w: lowcast.block_quant(w, "int4", (1, 32)),
    "asymmetric": lambda w: lowcast.block_quant(w, "int4", (1, 32), symmetric=False),
    "int8": lambda w: lowcast.dynamic_quant(w),
    "fp8": lambda w: lowcast.block_quant(w, "float8_e4m3fn", (16, 32)),
    "mxfp4": lambda w: lowcast.mx_quant(w, "float4_e2m1fn"),
    "nvfp4": lambda w: lowcast.nvfp4_quant(w),
}
FP8_TOKENS = InputRounding("float8_e4m3fn")


def codes(kind="int4", shape=(24, 64)):
    return WEIGHTS[kind](torch.randn(shape).numpy())


def values(q):
    return torch.from_numpy(q.dequantize())


def intricate(kind="int4"):
    """A layer with all that one can have."""
    return lt.PackedLinear(
        codes(kind),
        torch.randn(24),
        input_rounding=FP8_TOKENS,
        smooth_scales=torch.rand(64) + 0.5,
        column_order=torch.randperm(64),
    )


def tied():
    head = lt.PackedLinear(codes("int8", (30, 64)))
    scaled = Gemma3TextScaledWordEmbedding(30, 64, padding_idx=0, embed_scale=8.0)
    return nn.Sequential(lt.PackedEmbedding.replacing(scaled, head.quantized), head)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_layer_is_a_linear_layer_of_the_values(kind):
    q, bias, x = codes(kind), torch.randn(24), torch.randn(2, 5, 64)
    layer = lt.PackedLinear(q, bias)
    assert layer.weight.equal(values(q))
    assert error_of(layer(x), nn.functional.linear(x, values(q), bias)) < 1e-5
    assert layer(x[0, 0]).equal(layer(x)[0, 0])
    assert layer(x[:, :0]).shape == (2, 0, 24)
    assert lt.PackedLinear(lt.pack(q), bias)(x).equal(layer(x))


def test_the_input_is_smoothed_then_rounded_then_ordered():
    layer, x = intricate(), torch.randn(9, 64)
    smoothed = x * layer.smooth_scales
    scale = smoothed.abs().amax(1, keepdim=True) / 448
    rounded = (smoothed / scale).to(torch.float8_e4m3fn).float() * scale
    expected = rounded[:, layer.column_order] @ values(layer.quantized.unpack()).T + layer.bias
    assert error_of(layer(x), expected) < 1e-5
    assert 1e-3 < error_of(layer(x), nn.functional.linear(x, layer.weight, layer.bias)) < 0.06


@pytest.mark.parametrize("make", [lambda: lt.PackedLinear(codes(), torch.randn(24)), intricate])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes_and_autocast(make, dtype):
    before, x = make(), torch.randn(20, 64)
    after = copy.deepcopy(before).to(dtype)
    assert after(x.to(dtype)).dtype == after.weight.dtype == after.bias.dtype == dtype
    assert error_of(after(x.to(dtype)), before(x)) < 0.05
    assert after.float().weight.equal(before.weight)
    with torch.autocast("cpu"):
        assert before(x).dtype == torch.bfloat16


def test_the_weight_cannot_be_written_and_the_bias_can():
    layer, x = lt.PackedLinear(codes(), torch.zeros(24)), torch.randn(3, 64)
    before = layer(x)
    with pytest.raises(RuntimeError, match="cannot be changed"):
        layer.weight.data += 1
    with pytest.raises(AttributeError, match="cannot be changed"):
        layer.weight = lt.PackedLinear(codes()).weight
    layer.bias.add_(1)
    assert torch.allclose(layer(x), before + 1, atol=1e-5)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_state_holds_the_codes_and_loads_into_any_layer_of_its_shape(kind):
    saved, x = intricate(kind), torch.randn(5, 64)
    state = safetensors.torch.load(safetensors.torch.save(saved.state_dict()))
    expected = saved.quantized.unpack().codes.view(np.uint8)
    assert np.array_equal(state["quantized.codes"].view(torch.uint8), expected)
    assert not any("packed" in key for key in state)
    other = lt.PackedLinear(codes("int8"), torch.zeros(24), activations="int8")
    for loaded, assign in ((other, False), (copy.deepcopy(other).to("meta"), True)):
        loaded.load_state_dict(state, assign=assign)
        assert loaded(x).equal(saved(x))


def test_a_state_that_does_not_fit_is_refused_and_the_weight_stays():
    layer, x = lt.PackedLinear(codes()), torch.randn(5, 64)
    before = layer(x)
    with pytest.raises(RuntimeError, match=r"its shape is \[8, 64\], not \[24, 64\]"):
        layer.load_state_dict(lt.PackedLinear(codes(shape=(8, 64))).state_dict())
    with pytest.raises(RuntimeError, match=r"Missing key.*quantized\.codes"):
        layer.load_state_dict(nn.Linear(64, 24, bias=False).state_dict())
    assert layer(x).equal(before)


def test_an_embedding_keeps_its_subclass_and_shares_its_head():
    model, tokens = tied(), torch.tensor([[0, 29, 7]])
    table = model[1].weight.clone()
    assert model[0](tokens).equal(8 * table[tokens])
    assert model[0].padding_idx == 0 and isinstance(model[0], Gemma3TextScaledWordEmbedding)
    assert sum(each.nbytes for each in (*model.parameters(), *model.buffers())) < table.nbytes / 2
    assert model.bfloat16()[0](tokens).dtype == torch.bfloat16
    with pytest.raises((IndexError, ValueError), match="30"):
        model(torch.tensor([30]))


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, through_a_file])
def test_copies_keep_their_ties(copied):
    model, tokens = tied(), torch.arange(30)
    other = copied(model)
    assert other[0].quantized is other[1].quantized is not model[0].quantized
    assert other(tokens).equal(model(tokens))


def test_a_pickle_has_no_packed_bytes():
    layer = lt.PackedLinear(codes())
    stored = pickle.dumps(layer)
    assert layer.quantized.unpack().codes.tobytes() in stored
    assert layer.quantized.packed[-256:].numpy().tobytes() not in stored


def test_stored_models_and_states_open():
    stored = torch.load(
        Path(__file__).parents[1] / "stored/packed-modules-1.pt", weights_only=False
    )
    model, tokens, expected = stored["model"], stored["tokens"], stored["output"]
    assert error_of(model(tokens), expected) < 1e-4
    model.to("meta").load_state_dict(stored["state"], assign=True)
    assert error_of(model(tokens), expected) < 1e-4


def test_they_trace_as_one_graph():
    embedding = lt.PackedEmbedding(codes("int8", (30, 64)))
    model = nn.Sequential(embedding, lt.PackedLinear(codes(shape=(64, 64))), intricate())
    tokens = torch.randint(30, (3, 7))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    exported = torch.export.export(model, (tokens,), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    for batch in (tokens, tokens[:, :2].contiguous()):
        assert compiled(batch).equal(model(batch))
        assert exported.module()(batch).equal(model(batch))


def test_a_graph_decodes_only_the_rows_that_it_needs():
    model, tokens = tied(), torch.arange(5)
    exported = torch.export.export(model, (tokens,))
    assert exported.module()(tokens).equal(model(tokens))
    assert sum("weight_rows" in str(node.target) for node in exported.graph.nodes) == 1


def test_a_graph_may_read_the_weight_itself():
    class Reader(nn.ModuleList):
        def forward(self, x):
            weight = self[0].weight
            return x.to(weight.dtype) @ weight.T + nn.functional.linear(x, weight) + weight[:, 0]

    model, x = Reader([intricate()]), torch.randn(3, 64)
    torch.compiler.reset()
    assert torch.compile(model, backend="eager", fullgraph=True)(x).equal(model(x))
    assert torch.export.export(model, (x,)).module()(x).equal(model(x))


@pytest.mark.parametrize("activations", [None, "int8", "int8-blocks", "intricate"])
def test_gradients_are_those_of_the_float_layer(activations):
    plain = activations != "intricate"
    layer = (
        lt.PackedLinear(codes(), torch.randn(24), activations=activations) if plain else intricate()
    )
    x, upstream = torch.randn(6, 64, requires_grad=True), torch.randn(6, 24)
    layer.bias.requires_grad_()
    layer(x).backward(upstream)
    assert error_of(x.grad, upstream @ layer.weight) < 1e-5
    assert error_of(layer.bias.grad, upstream.sum(0)) < 1e-5


def test_a_move_to_a_gpu_is_refused():
    layer = lt.PackedLinear(codes())
    with torch._subclasses.FakeTensorMode(), pytest.raises(RuntimeError, match="only on the CPU"):
        layer._apply(lambda tensor: torch.empty(0, device="cuda"))


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: lt.PackedLinear(torch.ones(2, 2)), TypeError, "must be a QuantizedTensor"),
        (lambda: lt.PackedLinear(lowcast.pack(codes())), TypeError, "not lowcast.PackedWeight"),
        (lambda: lt.PackedLinear(codes(), torch.ones(3)), ValueError, r"bias must have shape \[24"),
        (lambda: lt.PackedLinear(codes(), activations="int4"), ValueError, "activations must be"),
        (lambda: lt.PackedLinear(codes())(torch.ones(2, 63)), ValueError, "63"),
        (lambda: intricate()(torch.ones(2, 63)), ValueError, "63"),
        (lambda: lt.PackedEmbedding.replacing(nn.Embedding(3, 64), codes()), ValueError, "shape"),
    ],
)
def test_bad_arguments_are_named(make, error, cause):
    with pytest.raises(error, match=cause):
        make()


def test_float_names_the_mode_with_no_rounding_as_it_does_for_linear():
    assert lt.PackedLinear(codes(), activations="float").activations is None
