"""What `quantize` writes with data: the layout that it has without, and a nearer model."""

import json
from functools import cache

import pytest
import torch

from checkpoint_files import SCHEMES, as_fp8, fp8_settings, read_json, read_tensors
from fitted_runs import narrow_tokens, write_narrow_text
from lowcast._files import activation_scales, safetensors
from lowcast._files.activation_scales import ActivationScales, InputScales
from lowcast.checkpoint import dequantize, quantize
from text_models import save_model

STATIC = "w8a8-static"
SIZES = {"llama": {"hidden_size": 128, "head_dim": 64, "num_hidden_layers": 2}}
SIZES |= {name: {"num_hidden_layers": 1} for name in ("qwen3_moe", "mixtral")}
SIZES |= {"jamba": {"num_hidden_layers": 2}, "t5": {"num_layers": 1}}
OTHER_TOKENS = torch.from_numpy(narrow_tokens((8, 64), seed=1)).index_fill(1, torch.tensor(0), 1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, save_model(family, folder, **SIZES.get(family, {}))

    return save


@pytest.fixture
def convert(tmp_path):
    def run(source, scheme, **options):
        """Writes `fitted` and `plain`, which must have one layout, and gives the first's report."""
        data = write_narrow_text(tmp_path / "text.txt", 1300)
        fitted, plain = tmp_path / "fitted", tmp_path / "plain"
        report = quantize(source, fitted, scheme, data=data, tokens=1024, length=64, **options)
        if scheme == STATIC:
            options["calibration"] = write_scales(tmp_path / "scales.json", report)
        without = quantize(source, plain, scheme, **options)
        assert layout(fitted) == layout(plain)
        assert (report.loaders, report.output_bytes) == (without.loaders, without.output_bytes)
        return report

    return run


def write_scales(path, report):
    layers = {
        layer.name: InputScales(1, 1, 0, per_token=layer.scheme != STATIC)
        for layer in report.layers
    }
    activation_scales.write(path, ActivationScales("a model", "minmax", 16, layers))
    return path


def layout(folder):
    files = {path.name: path for path in folder.iterdir()}
    tensors = {
        name: {t.name: (t.dtype, t.shape) for t in safetensors.read_header(path).tensors.values()}
        for name, path in files.items()
        if path.suffix == ".safetensors"
    }
    documents = {name: path.read_bytes() for name, path in files.items() if path.suffix == ".json"}
    return sorted(files), tensors, documents


@torch.no_grad()
def distance(model, folder, dtype=torch.float32):
    """The squared error of the outputs that transformers gives for the folder."""
    loaded, info = type(model).from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(info.values())
    exact, near = (each(input_ids=OTHER_TOKENS)[0].float() for each in (model, loaded))
    return (exact - near).square().sum().item()


def gain(model, tmp_path, **options):
    fitted, plain = (distance(model, tmp_path / name, **options) for name in ("fitted", "plain"))
    return plain / fitted


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_is_nearer_to_the_float_model(saved, convert, tmp_path, scheme):
    source, model = saved("llama")
    report = convert(source, scheme)
    dtype = torch.bfloat16 if scheme.startswith(("mx", "nv")) else torch.float32
    assert gain(model, tmp_path, dtype=dtype) > 1.1
    assert all(layer.fitted and layer.tokens == 1024 for layer in report.layers)
    assert report.held_out.kl < report.held_out.plain_kl
    assert (report.held_out.is_worse, report.held_out.tokens) == (False, 128)


def test_static_scales_come_from_the_same_run(saved, convert, tmp_path):
    source, model = saved("llama")
    report = convert(source, STATIC)
    assert {layer.scheme for layer in report.layers} == {STATIC}
    quantize(source, tmp_path / "per-token", "w8a8")
    assert distance(model, tmp_path / "fitted") < 2 * distance(model, tmp_path / "per-token")
    tensors = read_tensors(tmp_path / "fitted")
    q, v, o = (tensors[f"model.layers.1.self_attn.{x}_proj.input_scale"] for x in "qvo")
    assert q == v != o


def test_a_layer_that_one_scale_would_ruin_keeps_one_per_token(tmp_path):
    model = save_model("llama", tmp_path / "source")
    with torch.no_grad():
        # Only the first token of each input has this feature, which the MLP then makes huge.
        embeddings, mlp = model.model.embed_tokens.weight, model.model.layers[0].mlp
        model.model.layers[0].self_attn.o_proj.weight[0] = embeddings[:, 0] = 0
        embeddings[1, 0], mlp.gate_proj.weight[0, 0], mlp.up_proj.weight[0, 0] = 1, 2, 2
    model.save_pretrained(tmp_path / "source")
    data = write_narrow_text(tmp_path / "text.txt", 4096)
    report = quantize(tmp_path / "source", tmp_path / "out", STATIC, data=data, length=512)
    ruined = "model.layers.0.mlp.down_proj"
    assert {layer.name: layer.scheme for layer in report.layers}[ruined] == "w8a8"
    assert any(note.startswith("One scale would ruin") and ruined in note for note in report.notes)
    assert f"{ruined}.input_scale" not in read_tensors(tmp_path / "out")


@pytest.mark.parametrize("scheme", ["w8a8", STATIC])
def test_the_ascend_format(saved, convert, tmp_path, scheme):
    source, model = saved("llama")
    report = convert(source, scheme, format="ascend")
    assert report.held_out.kl < report.held_out.plain_kl
    for name in ("fitted", "plain"):
        dequantize(tmp_path / name, tmp_path / "float" / name, "float32")
    assert gain(model, tmp_path / "float") > 1.1


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "jamba", "llava", "t5"])
def test_each_kind_of_model(saved, convert, tmp_path, family):
    source, model = saved(family)
    report = convert(source, "w4a16", loader="transformers")
    assert report.held_out.kl < report.held_out.plain_kl
    if not model.config.is_encoder_decoder:
        assert gain(model, tmp_path) > 1.5


def test_an_encoder_is_measured_by_its_cosine(saved, convert, tmp_path):
    source, model = saved("bert")
    held_out = convert(source, "w4a16").held_out
    assert (held_out.kl, held_out.top1) == (None, None)
    assert held_out.plain_cosine < held_out.cosine <= 1
    assert gain(model, tmp_path) > 1.5
    assert "| Cosine of the outputs |" in (tmp_path / "fitted/README.md").read_text()


def test_an_fp8_source(convert, tmp_path):
    source = tmp_path / "source"
    model = save_model("llama", source, **SIZES["llama"])
    tensors = read_tensors(source)
    stored, values = as_fp8(tensors, [name for name in tensors if name.endswith("_proj.weight")])
    safetensors.write(source / "model.safetensors", stored)
    config = read_json(source) | {"quantization_config": fp8_settings()}
    (source / "config.json").write_text(json.dumps(config))
    model.load_state_dict({name: torch.from_numpy(x) for name, x in values.items()}, strict=False)
    convert(source, "w4a16")
    assert gain(model, tmp_path) > 1.5


def test_experts_that_get_no_token_are_rounded_and_named(convert, tmp_path):
    model = save_model("deepseek_v3", tmp_path / "source", num_hidden_layers=2)
    model.model.layers[1].mlp.gate.e_score_correction_bias[3] = -100
    model.save_pretrained(tmp_path / "source")
    report = convert(tmp_path / "source", "w4a16")
    expert = "model.layers.1.mlp.experts.3"
    own = [layer for layer in report.layers if layer.name.startswith(expert)]
    assert [(layer.tokens, layer.fitted) for layer in own] == 3 * [(0, False)]
    assert f"No token reached 1 expert, rounded as without data: {expert}." in report.notes
    fitted, plain = (read_tensors(tmp_path / name) for name in ("fitted", "plain"))
    assert all((fitted[name] == plain[name]).all() for name in plain if name.startswith(expert))


def test_layers_that_blocks_share_are_rounded_and_named(saved, convert):
    report = convert(saved("zamba2")[0], "w8a8", loader="lowcast")
    shared = [layer.name for layer in report.layers if not layer.fitted]
    assert 0 < len(shared) < len(report.layers)
    assert any("shared by several" in note and shared[0] in note for note in report.notes)


@torch.no_grad()
def test_the_figures_are_those_of_transformers_on_the_held_out_text(saved, convert, tmp_path):
    source, model = saved("llama")
    held_out = convert(source, "w4a16").held_out
    # Sixteen windows are fitted on, each with 63 words. The next two are held out.
    words = torch.from_numpy(narrow_tokens(1300, seed=0)[16 * 63 : 18 * 63]).view(2, 63)
    ids = torch.nn.functional.pad(words, (1, 0), value=1)
    exact = model(ids).logits.log_softmax(-1)
    for name, kl in (("fitted", held_out.kl), ("plain", held_out.plain_kl)):
        near = type(model).from_pretrained(tmp_path / name)(ids).logits.log_softmax(-1)
        assert (exact.exp() * (exact - near)).sum(-1).mean() == pytest.approx(kl, rel=0.02)
