"""gpt-oss's own layout, with transformers' MXFP4 code as the oracle."""

import numpy as np
import pytest
import torch
from transformers import GptOssForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers import quantizer_mxfp4

import checkpoint_models
import lowcast.torch
from checkpoint_files import contents, llama, read_json, read_tensors, sqnr_db, write_model
from fitted_runs import write_narrow_text
from lowcast._cli import main
from lowcast.checkpoint import _streamed, compare, dequantize, evaluate, quantize
from support import assert_same_bits
from text_models import save_model

EXPERTS = "model.layers.0.mlp.experts"
STACKS = (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj")
SIZES = {"intermediate_size": 96, "num_hidden_layers": 2, "layer_types": 2 * ["full_attention"]}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt-oss")
    save_model("gpt_oss", folder, torch.bfloat16, **SIZES)
    return folder


@pytest.fixture
def load(monkeypatch):
    # With that package, transformers would download kernels.
    monkeypatch.setattr(quantizer_mxfp4, "is_kernels_available", lambda: False)

    def state(folder):
        model, faults = checkpoint_models.load(folder, GptOssForCausalLM)
        assert not faults
        return model.state_dict()

    return state


@pytest.fixture
def release(source, tmp_path):
    """Writes a checkpoint as OpenAI does, of random codes, with each stack's parts apart."""

    def write(shards=3, **changes):
        generator, tensors = np.random.default_rng(0), {}
        for name, tensor in read_tensors(source).items():
            if tensor.ndim < 3:
                tensors[name] = tensor
                continue
            count, columns, rows = tensor.shape
            grid = (count, rows, columns // 32)
            tensors[f"{name}_blocks"] = generator.integers(0, 256, (*grid, 16), np.uint8)
            tensors[f"{name}_scales"] = generator.integers(117, 123, grid, np.uint8)
        tensors = {k: x for k, x in (tensors | changes).items() if x is not None}
        config = read_json(source) | {"quantization_config": {"quant_method": "mxfp4"}}
        return write_model(tmp_path / "release", tensors, shards, **config)

    return write


def test_mxfp4_alone_gives_what_transformers_loads(source, tmp_path, load):
    assert main(["quantize", str(source), str(tmp_path / "out"), "--scheme", "mxfp4"]) == 0
    dequantize(tmp_path / "out", tmp_path / "float")
    original, theirs, ours = map(load, (source, tmp_path / "out", tmp_path / "float"))
    for name, tensor in original.items():
        assert torch.equal(theirs[name], ours[name]), name
        if tensor.ndim == 3:
            assert 17 < sqnr_db(tensor.float(), theirs[name].float()) < 21, name
        else:
            assert torch.equal(theirs[name], tensor), name


def test_the_report_and_the_card(source, tmp_path):
    report = quantize(source, tmp_path / "out", "mxfp4")
    assert report.format == "gpt-oss"
    assert [loader.loads for loader in report.loaders[:3]] == [True, True, False]
    assert len(report.layers) == 2 * 4 * 3
    assert all(17 < layer.sqnr_db < 21 for layer in report.layers)
    assert report.output_bytes == sum(x.nbytes for x in read_tensors(tmp_path / "out").values())
    assert "in the format gpt-oss" in (tmp_path / "out/README.md").read_text()


def test_small_pieces_give_the_same_bytes(source, tmp_path, monkeypatch):
    quantize(source, tmp_path / "whole", "mxfp4")
    monkeypatch.setattr(_streamed.PartOfStack, "piece_elements", 7 * 96)
    quantize(source, tmp_path / "pieces", "mxfp4")
    assert contents(tmp_path / "pieces") == contents(tmp_path / "whole")


def test_a_release_is_decoded_as_by_transformers(release, tmp_path, load):
    folder = release()
    dequantize(folder, tmp_path / "float")
    stored, decoded = read_tensors(folder), load(tmp_path / "float")
    for name in STACKS:
        parts = (torch.from_numpy(stored[f"{name}_{key}"]) for key in ("blocks", "scales"))
        assert torch.equal(decoded[name], convert_moe_packed_tensors(*parts))
    assert "quantization_config" not in read_json(tmp_path / "float")


def test_a_release_keeps_its_bytes_through_compressed_tensors(release, tmp_path):
    folder, apart, back = release(), tmp_path / "apart", tmp_path / "back"
    only_experts = {"ignore": "self_attn", "loader": "lowcast"}
    assert quantize(folder, apart, "mxfp4", **only_experts).format == "compressed-tensors"
    quantize(apart, back, "mxfp4")
    expected, found = read_tensors(folder), read_tensors(back)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same_bits(found[name], tensor)


def test_a_release_is_compared(release):
    schemes = compare(release()).to_dict()["schemes"]
    assert schemes["w8a8"]["sqnr_db"] > schemes["w4a16"]["sqnr_db"] > 10


def test_a_release_runs_packed(release, monkeypatch):
    monkeypatch.setattr(quantizer_mxfp4, "is_kernels_available", lambda: False)
    folder = release(shards=1)
    theirs = checkpoint_models.load(folder, GptOssForCausalLM, torch.float32)[0]
    ours = lowcast.torch.from_pretrained(folder, activations="float")
    assert sqnr_db(*(checkpoint_models.logits("gpt_oss", each) for each in (theirs, ours))) > 60


def test_an_interrupted_conversion_goes_on(release, tmp_path):
    def interrupt(done, total):
        if done > 0.9 * total:
            raise KeyboardInterrupt

    folder = release()
    with pytest.raises(KeyboardInterrupt):
        quantize(folder, tmp_path / "resumed", "mxfp4", on_progress=interrupt)
    resumed = quantize(folder, tmp_path / "resumed", "mxfp4")
    whole = quantize(folder, tmp_path / "whole", "mxfp4")
    assert resumed.resumed_shards > 0
    assert resumed.layers == whole.layers
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")


@pytest.mark.parametrize(
    ("key", "tensor", "words"),
    [
        ("scales", None, "down_proj_scales' is missing"),
        ("blocks", None, "down_proj_blocks' is missing"),
        ("blocks", np.zeros((4, 64, 2, 16), np.uint8), r"must be uint8 \[4, 64, 3, 16\]"),
        ("scales", np.ones((4, 64, 3), np.float32), "must be uint8"),
        ("scales", np.full((4, 64, 3), 255, np.uint8), "NaN"),
    ],
)
def test_a_broken_release_is_refused(release, tmp_path, key, tensor, words):
    with pytest.raises(ValueError, match=words):
        dequantize(release(**{f"{STACKS[1]}_{key}": tensor}), tmp_path / "float")
    assert not (tmp_path / "float").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "w8a8"},
        {"scheme": "w4a16"},
        {"scheme": "mxfp4", "format": "compressed-tensors"},
        {"scheme": "w8a8", "layers": "experts=mxfp4"},
    ],
)
def test_other_ways_to_quantize_the_experts_name_the_cure(source, tmp_path, options):
    with pytest.raises(ValueError, match="it takes --scheme mxfp4 --format gpt-oss"):
        quantize(source, tmp_path / "out", **options)


def test_without_its_experts_it_is_quantized_like_any_model(source, tmp_path):
    report = quantize(source, tmp_path / "out", "mxfp4", ignore="experts")
    assert (report.format, len(report.layers)) == ("compressed-tensors", 2 * 4)


def test_some_experts_in_float_are_for_transformers(source, tmp_path, load):
    quantize(source, tmp_path / "out", "mxfp4", ignore="layers.0", loader="transformers")
    assert EXPERTS in read_json(tmp_path / "out")["quantization_config"]["modules_to_not_convert"]
    assert torch.equal(load(tmp_path / "out")[STACKS[0]], load(source)[STACKS[0]])


def test_the_layout_is_refused_for_another_family(tmp_path):
    with pytest.raises(ValueError, match="the format gpt-oss is only for the model type gpt_oss"):
        quantize(write_model(tmp_path / "in", llama()), tmp_path / "out", "mxfp4", format="gpt-oss")


def test_data_gives_the_same_layout_and_a_nearer_model(source, tmp_path):
    text = write_narrow_text(tmp_path / "text.txt", 1300)
    folders = [tmp_path / "fitted", tmp_path / "plain"]
    quantize(source, folders[0], "mxfp4", data=text, tokens=1024, length=64)
    quantize(source, folders[1], "mxfp4")
    shapes = ({k: (x.dtype, x.shape) for k, x in read_tensors(each).items()} for each in folders)
    assert next(shapes) == next(shapes)
    other = write_narrow_text(tmp_path / "other.txt", 500, seed=1)
    fitted, plain = evaluate(source, folders, other, length=64).checkpoints
    assert 0 < fitted.quality.kl < plain.quality.kl
