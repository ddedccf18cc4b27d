"""What the driver promises beyond a family's outputs: repeatability, bounds and refusals."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers.models.llama import modeling_llama

from block_runs import finish, open_source, outputs_of, whole_outputs
from lowcast import checkpoint
from lowcast._files.safetensors import Tensor
from lowcast.checkpoint._forward import layer, layer_inputs, outputs, weights
from lowcast.checkpoint._forward.block import Watcher
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._forward.store import Store
from lowcast.checkpoint._forward.windows import batches
from text_models import random_batches, save_model, write_text

BATCHES = random_batches((2, 19), (1, 7))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")

    def saved(family):
        if not (root / family).exists():
            save_model(family, root / family)
        return root / family

    return saved


@pytest.fixture
def reads(monkeypatch):
    """The name and the size of each read from a safetensors file."""
    seen, read = [], Tensor._read

    def spy(tensor, offset, shape):
        seen.append((tensor.name, int(np.prod(shape))))
        return read(tensor, offset, shape)

    monkeypatch.setattr(Tensor, "_read", spy)
    return seen


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_is_whole_model(model, whole, folder):
    expected = [whole_outputs(whole, batch) for batch in BATCHES]
    torch.testing.assert_close(outputs_of(model, BATCHES, folder), expected, rtol=1e-4, atol=2e-5)


def test_batches_have_windows_of_one_length():
    windows = [np.full(size, number) for number, size in enumerate([400, 9, 400, 400, 2000, 9])]
    assert [batch[:, 0].tolist() for batch in batches(windows)] == [[0, 2], [1, 5], [3], [4]]


def test_a_store_spills_beyond_its_budget_and_gives_copies(tmp_path):
    store, x = Store(tmp_path / "store", 100), torch.arange(20.0).view(4, 5)
    tensors = {"kept": x.T, "spilled": x.bfloat16(), "mask": x > 3, "scalar": x[1, 1]}
    for key, tensor in tensors.items():
        store.put(key, tensor)
        store.get(key).zero_()
    assert_same({key: store.get(key) for key in tensors}, tensors)
    assert len(list((tmp_path / "store").iterdir())) == 2
    for key in tensors:
        store.discard(key)
    store.put("again", x)
    assert not list((tmp_path / "store").iterdir())


@pytest.mark.parametrize("family", ["gemma3n", "t5", "mixtral"])
def test_no_budget_or_restart_changes_a_bit(saved, tmp_path, monkeypatch, family):
    model = BlockModel(open_source(saved(family)))
    expected = outputs_of(model, BATCHES, tmp_path)
    monkeypatch.setattr(weights, "EXPERT_BUDGET", 0)
    stream = model.start(BATCHES, Store(tmp_path / "first", 0)).copy()
    for index in range(model.block_count):
        with model.block(index) as block:
            block.advance(stream, Watcher())
        stream.save(tmp_path / "saved")
        stream = model.restore(BATCHES, Store(tmp_path / str(index), 9000), tmp_path / "saved")
    assert_same(finish(model, stream, Watcher()), expected)
    with pytest.raises(ValueError, match="another text"):
        model.restore(BATCHES[1:], Store(tmp_path, 0), tmp_path / "saved")


def test_a_stream_takes_the_same_room_at_every_block(saved, tmp_path):
    model = BlockModel(open_source(saved("llama")))
    stream, sizes = model.start(BATCHES, Store(tmp_path, 0)), set()
    for index in range(model.block_count):
        sizes.add(sum(file.stat().st_size for file in tmp_path.iterdir()))
        with model.block(index) as block:
            block.advance(stream, Watcher())
    assert len(sizes) == 1
    stream.close()
    assert not list(tmp_path.iterdir())


def test_a_run_leaves_the_stream_as_it_was(saved, tmp_path):
    class Spoiler(Watcher):
        def product(self, layer, x):
            x.zero_()
            raise StopIteration

    model = BlockModel(open_source(saved("opt")))
    stream = model.start(BATCHES, Store(tmp_path, 1 << 30))
    with model.block(0) as block:
        calls = []
        block.module.register_forward_hook(lambda *_: calls.append(None))
        expected = block.run(stream, 0, Watcher())
        with pytest.raises(StopIteration):
            block.run(stream, 0, Spoiler())
        assert_same(block.run(stream, 0, Watcher()), expected)
        block.advance(stream, Watcher())
        assert_same(stream.hidden(0), expected)
        assert len(calls) == 2 + len(BATCHES)
        with pytest.raises(ValueError, match="before block 1, not 0"):
            block.run(stream, 0, Watcher())


def test_gradients_pass_through_a_block(saved, tmp_path):
    name = "model.layers.0.self_attn.v_proj"
    whole = transformers.AutoModelForCausalLM.from_pretrained(saved("mixtral"))
    states = whole(torch.tensor(BATCHES[0]).long(), output_hidden_states=True).hidden_states
    (expected,) = torch.autograd.grad(states[1].square().sum(), whole.get_submodule(name).weight)
    trained = whole.get_submodule(name).weight.detach().clone().requires_grad_()

    class Trainer(Watcher):
        def product(self, layer, x):
            return x @ trained.T if layer.name == name else super().product(layer, x)

    model = BlockModel(open_source(saved("mixtral")))
    with model.block(0) as block:
        block.run(model.start(BATCHES, Store(tmp_path, 0)), 0, Trainer()).square().sum().backward()
    torch.testing.assert_close(trained.grad, expected, rtol=1e-3, atol=1e-5)


def test_only_what_is_used_is_read(saved, tmp_path, reads):
    class OwnWeights(Watcher):
        def product(self, layer, x):
            return x.new_zeros(*x.shape[:-1], layer.shape[0])

    model = BlockModel(open_source(saved("llava")))
    assert reads == []
    outputs_of(model, BATCHES, tmp_path, OwnWeights())
    assert {name.split(".")[-2].rpartition("_")[2] for name, _ in reads} == {
        *("tokens", "layernorm", "norm")
    }
    assert not any("vision" in name for name, _ in reads)


def test_logits_and_the_head_come_in_pieces(saved, tmp_path, monkeypatch, reads):
    monkeypatch.setattr(outputs, "PIECE_ELEMENTS", 96 * 16)
    monkeypatch.setattr(layer, "_HEAD_SLICE_ROWS", 40)
    model = BlockModel(open_source(saved("gemma2")))
    whole = transformers.AutoModelForCausalLM.from_pretrained(saved("gemma2"))
    assert_is_whole_model(model, whole, tmp_path)
    stream = model.start(BATCHES, Store(tmp_path, 0))
    finish(model, stream, Watcher())
    reads.clear()
    pieces = list(model.outputs(stream, 0))
    assert [len(piece.values) for piece in pieces] == [16, 16, 6]
    assert max(size for _, size in reads) == 64 * 40
    targets = torch.cat([piece.targets for piece in pieces]).view(2, -1)
    assert targets.tolist() == [[*window[1:], -1] for window in BATCHES[0]]


def test_layers_outside_the_blocks_see_each_token_once(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "PIECE_ELEMENTS", 96 * 16)
    model = BlockModel(open_source(saved("opt")))
    tokens = dict.fromkeys(model.layers, 0)

    class Counter(Watcher):
        def product(self, layer, x):
            tokens[layer.name] += x[..., 0].numel()
            return super().product(layer, x)

    outputs_of(model, BATCHES, tmp_path, Counter())
    assert {"model.decoder.project_in", "model.decoder.project_out", "lm_head"} < tokens.keys()
    assert set(tokens.values()) == {45}


def test_what_kind_of_model_it_is(saved):
    albert, masked = (BlockModel(open_source(saved(name))) for name in ("albert", "bert_masked"))
    assert (albert.is_encoder, albert.block_count, albert.hidden_size) == (True, 3, 64)
    assert albert.shared_layers == set(albert.layer_names(2))
    assert (masked.is_encoder, masked.shared_layers) == (False, set())


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("llama", "fp8"), ("mixtral", "w4a16"), ("gpt_oss", "mxfp4"), ("llama4", "w8a8")],
)
def test_a_quantized_checkpoint_is_the_model_that_it_decodes_to(saved, tmp_path, family, scheme):
    checkpoint.quantize(saved(family), tmp_path / "small", scheme, loader="lowcast")
    checkpoint.dequantize(tmp_path / "small", tmp_path / "float")
    model = BlockModel(open_source(tmp_path / "small"))
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    assert_is_whole_model(model, whole, tmp_path)
    assert model.layers.keys() == BlockModel(open_source(saved(family))).layers.keys()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.norm.weight", "lack 1 of the model's tensors, such as model.norm.weight"),
        ("model.layers.2.block_sparse_moe.experts.3.w2.weight", r"\[3, 64, 128\], and the conf"),
        ("model.layers.2.block_sparse_moe.experts.3.w1.weight", "such as .*2.mlp.experts.gate_up"),
    ],
)
def test_a_missing_tensor_is_refused(saved, tmp_path, name, cause):
    folder = shutil.copytree(saved("mixtral"), tmp_path / "model")
    tensors = safetensors.torch.load_file(saved("mixtral") / "model.safetensors")
    del tensors[name]
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=cause):
        BlockModel(open_source(folder))


def test_an_encoder_needs_no_pooler(saved, tmp_path):
    whole = transformers.BertModel.from_pretrained(saved("bert"), add_pooling_layer=False)
    whole.save_pretrained(tmp_path / "model")
    assert_is_whole_model(BlockModel(open_source(tmp_path / "model")), whole, tmp_path)


def test_a_classifier_gives_its_hidden_states(saved, tmp_path):
    kind = transformers.LlamaForSequenceClassification
    whole = kind.from_pretrained(saved("llama"), pad_token_id=None)
    whole.save_pretrained(tmp_path / "model")
    assert_is_whole_model(BlockModel(open_source(tmp_path / "model")), whole.model, tmp_path)


def test_a_configuration_of_other_sizes_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved("llama"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 32}))
    with pytest.raises(
        ValueError, match=r"as \[64, 128\], and the configuration makes it \[64, 32"
    ):
        BlockModel(open_source(folder))


def change_blocks(monkeypatch, change):
    forward = modeling_llama.LlamaDecoderLayer.forward

    def changed(block, hidden, **options):
        return change(block, forward(block, hidden, **options), options)

    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", changed)


def by_a_side_door(block, output, options, seen=[]):  # noqa: B006
    seen[:] = [*(seen if block.self_attn.layer_idx else ()), output]
    return sum(seen)


def through_a_shared_table(block, output, options):
    options["position_embeddings"][0].mul_(output.mean().cos())
    return output


def with_a_changed_weight(block, output, options):
    block.input_layernorm.weight.mul_(1)
    return output


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (by_a_side_door, "layers.1 takes state that is not among its arguments"),
        (through_a_shared_table, "a block leaves state behind"),
        (with_a_changed_weight, "changes its own weight"),
        (lambda block, output, options: (output, object()), "a block takes or gives an? object"),
    ],
)
def test_hidden_state_is_refused(saved, monkeypatch, change, cause):
    change_blocks(monkeypatch, change)
    with pytest.raises(ValueError, match=f"LlamaForCausalLM a block at a time: .*{cause}"):
        BlockModel(open_source(saved("llama")))


def test_a_head_with_several_rows_for_a_token_is_refused(tmp_path):
    sizes = {"vocab_size": 96, "hidden_size": 32, "decoder_ffn_dim": 32, "num_decoder_layers": 1}
    config = transformers.ProphetNetConfig(**sizes)
    transformers.ProphetNetForCausalLM(config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="one row of logits for each token"):
        BlockModel(open_source(tmp_path))


def test_calibrate_runs_such_a_model_whole(saved, tmp_path, monkeypatch):
    def scales():
        report = checkpoint.calibrate(saved("llama"), text, output=None, length=30)
        return {each.name: each.scales for each in report.layers}

    text = write_text(tmp_path / "text.txt", 100)
    monkeypatch.setattr(layer_inputs, "ACTIVATION_BUDGET", 0)
    expected = scales()
    change_blocks(monkeypatch, with_a_changed_weight)
    assert scales() == expected


def test_calibrate_counts_a_layer_that_is_no_plain_product(saved, tmp_path, monkeypatch):
    class Grouped(torch.nn.Linear):
        def forward(self, x):
            return torch.einsum("btk,gnk->btgn", x, self.weight.view(2, 32, -1)).flatten(2)

    def build(mlp, config):
        plain(mlp, config)
        mlp.down_proj = Grouped(128, 64, bias=False)

    def peaks():
        report = checkpoint.calibrate(saved("llama"), text, output=None)
        return {each.name: each.peak for each in report.layers}

    text, plain = write_text(tmp_path / "text.txt", 100), modeling_llama.LlamaMLP.__init__
    expected = peaks()
    monkeypatch.setattr(modeling_llama.LlamaMLP, "__init__", build)
    assert peaks() == pytest.approx(expected, rel=1e-4)
    assert len(BlockModel(open_source(saved("llama"))).layer_names(0)) == 6


def test_calibrate_takes_an_fp8_model(saved, tmp_path):
    text = write_text(tmp_path / "text.txt", 100)
    checkpoint.quantize(saved("llama"), tmp_path / "fp8", "fp8")
    checkpoint.dequantize(tmp_path / "fp8", tmp_path / "float")
    ours, expected = (
        checkpoint.calibrate(tmp_path / name, text, output=tmp_path / f"{name}.json").layers
        for name in ("fp8", "float")
    )
    assert [each.scales for each in ours] == [each.scales for each in expected]
    for name in ("fp8", "float"):
        options = {"calibration": tmp_path / "fp8.json"}
        checkpoint.quantize(tmp_path / name, tmp_path / f"{name}-static", "w8a8-static", **options)
