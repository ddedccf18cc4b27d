"""ModelSlim's weight-only, int4 and MX types, decoded here as vllm-ascend's source describes."""

import ml_dtypes
import numpy as np
import pytest
import torch

import checkpoint_models
import lowcast.torch
from checkpoint_files import (
    DOWN_PROJ,
    Q_PROJ,
    llama,
    read_json,
    read_tensors,
    sqnr_db,
    weights,
    write_calibration,
    write_model,
)
from fitted_runs import write_narrow_text
from lowcast._files import safetensors
from lowcast._files.model_files import open_model
from lowcast.checkpoint import _streamed, dequantize, evaluate, quantize
from lowcast.checkpoint._activations import FP4, FP8, INT8, InputRounding
from lowcast.checkpoint._source import read_source
from support import assert_same_bits
from text_models import save_model

DESCRIPTION, SHARD = "quant_model_description.json", "quant_model_weights.safetensors"
EXPERT = "model.layers.1.mlp.experts.0"
LABELS = {"w8a16": "W8A16", "w4a8": "W4A8_DYNAMIC", "mxfp8": "W8A8_MXFP8", "mxfp4": "W4A4_MXFP4"}
# The tensors of a layer with 128 rows and 256 columns.
COLUMN = {"weight_scale": ("float32", (128, 1)), "weight_offset": ("float32", (128, 1))}
TENSORS = {
    "w8a16": {"weight": ("int8", (128, 256))} | COLUMN,
    "w4a8": {"weight": ("int8", (64, 256)), "scale_bias": ("float32", (128, 16))} | COLUMN,
    "mxfp8": {"weight": ("float8_e4m3fn", (128, 256)), "weight_scale": ("uint8", (128, 8))},
    "mxfp4": {"weight": ("uint8", (128, 128)), "weight_scale": ("uint8", (128, 8))},
}
LEAST_SQNR = {"w8a16": 40, "w4a8": 16, "mxfp8": 30, "mxfp4": 17}
ROUNDINGS = {
    "w8a16": None,
    "w4a8": InputRounding(INT8),
    "mxfp8": InputRounding(FP8, group_size=32, scale_rule="floor"),
    "mxfp4": InputRounding(FP4, group_size=32, scale_rule="floor", ties_away=True),
}


def with_experts():
    shapes = {"gate_proj": (64, 128), "up_proj": (64, 128), "down_proj": (128, 64)}
    return llama() | weights({f"{EXPERT}.{name}.weight": shape for name, shape in shapes.items()})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(tmp_path, out):
    def run(tensors, scheme, **options):
        source = write_model(tmp_path / "source", tensors)
        return quantize(source, out, scheme, format="ascend", **options)

    return run


def layer_of(folder, module):
    parts = ((*name.rpartition("."), x) for name, x in read_tensors(folder).items())
    return {key: x for owner, _, key, x in parts if owner == module and key != "bias"}


def decode(layer):
    codes, scale = layer["weight"], layer["weight_scale"]
    if "scale_bias" in layer:
        codes = np.stack([codes << 4 >> 4, codes >> 4], 1).reshape(len(scale), -1)
    elif codes.dtype == np.uint8:
        nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
        codes = nibbles.view(ml_dtypes.float4_e2m1fn)
    if scale.dtype == np.uint8:
        scale = np.exp2(scale.astype(np.float32) - 127).repeat(32, 1)
    return codes.astype(np.float32) * scale


@pytest.mark.parametrize("scheme", LABELS)
def test_each_type_is_written_and_read_back(convert, out, tmp_path, monkeypatch, scheme):
    # An odd number of rows, which cuts through the pairs of int4.
    monkeypatch.setattr(_streamed.StreamedTensor, "piece_elements", 7 * 256)
    tensors, name = llama(), f"{DOWN_PROJ}.weight"
    convert(tensors, scheme)
    layer, description = layer_of(out, DOWN_PROJ), read_json(out, DESCRIPTION)
    assert {key: (x.dtype.name, x.shape) for key, x in layer.items()} == TENSORS[scheme]
    assert {description[f"{DOWN_PROJ}.{key}"] for key in layer} == {LABELS[scheme]}
    assert description["group_size"] == (32 if "mx" in scheme else 0)
    assert not np.any(layer.get("weight_offset", 0))
    assert sqnr_db(tensors[name], decode(layer)) > LEAST_SQNR[scheme]

    dequantize(out, tmp_path / "float", "float32")
    decoded = read_tensors(tmp_path / "float")
    assert decoded.keys() == tensors.keys()
    assert_same_bits(decoded[name], decode(layer))
    model = read_source("out", open_model(str(out))).stored
    assert model.format.input_roundings(model).get(name) == ROUNDINGS[scheme]


@pytest.mark.parametrize(("module", "devices"), [(DOWN_PROJ, 1), (DOWN_PROJ, 16), (Q_PROJ, 1)])
def test_scale_bias_makes_up_for_the_shifted_input_on_each_device(convert, out, module, devices):
    convert(llama(), "w4a8")
    layer = layer_of(out, module)
    weight, sums = decode(layer).astype(np.float64), layer["scale_bias"]
    assert sums.shape[1] == (16 if module == DOWN_PROJ else 1)
    x = np.random.default_rng(0).integers(-128, 128, weight.shape[1])
    for own, inputs, bias in zip(
        *(np.split(a, devices, -1) for a in (weight, x, sums)), strict=True
    ):
        high, low = inputs >> 4, (inputs & 15) - 8
        np.testing.assert_allclose(
            16 * own @ high + own @ low + bias.sum(1), own @ inputs, atol=1e-3
        )


@pytest.mark.parametrize("scheme", LABELS)
def test_each_type_runs_packed(tmp_path, out, scheme):
    model = save_model("qwen3_moe", tmp_path / "source", num_hidden_layers=1)
    quantize(tmp_path / "source", out, scheme, format="ascend")
    dequantize(out, tmp_path / "float", "float32")
    decoded = checkpoint_models.load(tmp_path / "float", type(model), torch.float32)[0]
    packed = lowcast.torch.from_pretrained(out, activations="float")
    assert sqnr_db(*(checkpoint_models.logits("qwen3", each) for each in (decoded, packed))) > 60


def labels(folder):
    description = read_json(folder, DESCRIPTION)
    return [description[f"{module}.weight"] for module in (Q_PROJ, DOWN_PROJ, f"{EXPERT}.up_proj")]


@pytest.mark.parametrize(
    ("scheme", "layers", "expected", "note"),
    [
        ("w4a8", (), "W8A8_DYNAMIC W8A8_DYNAMIC W4A8_DYNAMIC", "Only the routed experts get w4a8"),
        ("w4a8", "mlp=w4a8", "W8A8_DYNAMIC W4A8_DYNAMIC W4A8_DYNAMIC", "a scale for each row"),
        ("w8a16", (), "W8A16 W8A16 W8A8_DYNAMIC", "takes no routed experts in w8a16"),
        ("mxfp8", "experts=mxfp4", "W8A8_MXFP8 W8A8_MXFP8 W4A4_MXFP4", "rounds the activations"),
    ],
)
def test_each_layer_gets_a_type_that_the_loader_has(convert, out, scheme, layers, expected, note):
    report = convert(with_experts(), scheme, layers=layers)
    assert labels(out) == expected.split()
    assert any(note in each for each in report.notes)


def test_with_both_mx_and_int4_each_is_left_to_assume_its_group_size(convert, out):
    convert(with_experts(), "mxfp8", layers="experts=w4a8")
    assert labels(out) == ["W8A8_MXFP8", "W8A8_MXFP8", "W4A8_DYNAMIC"]
    assert "group_size" not in read_json(out, DESCRIPTION)


def test_shapes_that_int4_does_not_fit_stay_in_float(convert):
    report = convert(llama(inner=136, keys=12), "w4a8")
    reasons = {kept.name: kept.reason for kept in report.kept}
    assert reasons[f"{DOWN_PROJ}.weight"] == "136 columns are not a multiple of 16"
    assert "12 rows are not a multiple of 8" in reasons[f"{Q_PROJ}.weight"]
    assert {kept.remedy for kept in report.kept} == {None, "--scheme w8a8"}


@pytest.mark.parametrize(
    ("scheme", "options", "words"),
    [
        ("w4a8", {"group_size": 128}, "no groups in w4a8"),
        ("w8a16", {"group_size": 64}, "not w8a16 in groups of 64"),
        ("w8a16", {"asymmetric": True}, "not asymmetric w8a16"),
        ("w8a8", {"layers": "o_proj=w4a16"}, "not w4a16"),
    ],
)
def test_what_it_has_no_type_for_is_refused(convert, scheme, options, words):
    with pytest.raises(ValueError, match=f"the format ascend has .*{words}"):
        convert(llama(), scheme, **options)


@pytest.mark.parametrize(
    ("key", "tensor", "words"),
    [
        ("weight", np.zeros((128, 256), np.int8), "one scale for each of 256 rows"),
        ("weight", np.zeros((64, 256), np.uint8), "is uint8, and its label means int8"),
        ("weight_scale_second", np.ones((128, 2), np.float32), "a second level of scales"),
        ("weight_offset", np.ones((128, 1), np.float32), "cannot decode the offsets"),
    ],
)
def test_other_forms_of_int4_are_refused(convert, out, tmp_path, key, tensor, words):
    convert(llama(), "w4a8")
    safetensors.write(out / SHARD, read_tensors(out) | {f"{DOWN_PROJ}.{key}": tensor})
    with pytest.raises(ValueError, match=words):
        dequantize(out, tmp_path / "float")


@pytest.mark.parametrize(("family", "scheme"), [("qwen3_moe", "w4a8"), ("llama", "mxfp4")])
def test_data_gives_a_nearer_model(tmp_path, family, scheme):
    source, folders = tmp_path / "source", [tmp_path / "fitted", tmp_path / "plain"]
    save_model(family, source, num_hidden_layers=1)
    text = write_narrow_text(tmp_path / "text.txt", 1300)
    quantize(source, folders[0], scheme, format="ascend", data=text, tokens=1024, length=64)
    quantize(source, folders[1], scheme, format="ascend")
    assert read_json(folders[0], DESCRIPTION) == read_json(folders[1], DESCRIPTION)
    other = write_narrow_text(tmp_path / "other.txt", 500, seed=1)
    fitted, plain = evaluate(source, folders, other, length=64).checkpoints
    assert 0 < fitted.quality.kl < plain.quality.kl


@pytest.mark.parametrize(
    ("scheme", "layers", "served_as"),
    [
        ("w8a16", [], "float16"),
        ("w8a8", [], "bfloat16"),
        ("w8a16", ["down_proj=w8a8"], "bfloat16"),
    ],
)
def test_float16_scales_never_reach_a_dynamic_int8_product(tmp_path, scheme, layers, served_as):
    source = write_model(tmp_path / "source", llama(dtype="float16"))
    report = quantize(source, tmp_path / "out", scheme, format="ascend", layers=layers)
    assert f"--dtype {served_as}" in report.loaders[2].note
    scale = read_tensors(tmp_path / "out")[f"{DOWN_PROJ}.weight_scale"]
    assert (scale == scale.astype(served_as)).all()


def test_static_layers_beside_dynamic_experts_are_for_bfloat16(tmp_path):
    tensors = weights({f"{Q_PROJ}.weight": (64, 64)} | expert_shapes(64), "float16")
    calibration = write_calibration(tmp_path / "scales.json", {Q_PROJ: (-1.1, 3.3)})
    source, out = write_model(tmp_path / "source", tensors), tmp_path / "out"
    quantize(source, out, "w8a8-static", format="ascend", calibration=calibration)
    stored = read_tensors(out)
    assert stored[f"{Q_PROJ}.deq_scale"].dtype == np.float32
    assert stored[f"{Q_PROJ}.input_scale"] == np.array(4.4 / 255, "bfloat16")


def expert_shapes(inner):
    shapes = {"gate_proj": (inner, 64), "up_proj": (inner, 64), "down_proj": (64, inner)}
    return {f"model.layers.0.mlp.experts.0.{name}.weight": shapes[name] for name in shapes}


def test_experts_take_mx_blocks_only_in_pairs(tmp_path):
    tensors = weights({f"{DOWN_PROJ}.weight": (64, 96)} | expert_shapes(96))
    source = write_model(tmp_path / "source", tensors)
    quantize(source, tmp_path / "out", "mxfp8", format="ascend")
    labels = read_json(tmp_path / "out", "quant_model_description.json")
    assert [labels[name] for name in tensors] == ["W8A8_MXFP8", "FLOAT", "FLOAT", "FLOAT"]
