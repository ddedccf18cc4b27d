"""NVFP4, w8a16, w4a8 and zero points as files, with compressed-tensors as the oracle."""

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file

import lowcast
from checkpoint_files import (
    DOWN_PROJ,
    contents,
    group_of,
    llama,
    projections,
    read_tensors,
    sqnr_db,
    weights,
    write_model,
)
from lowcast.checkpoint import _global_scales, _jobs, quantize
from lowcast.checkpoint._formats.compressed_tensors import config_group
from lowcast.checkpoint._schemes import find_scheme
from lowcast.checkpoint._streamed import tensors as streamed
from support import to_torch

WEIGHT = f"{DOWN_PROJ}.weight"
MLP = "model.layers.0.mlp"
# The keywords of `quantize`, and the least SQNR on normally distributed weights.
CASES = {
    "nvfp4a16": ({"scheme": "nvfp4a16"}, 21),
    "w8a16": ({"scheme": "w8a16"}, 40),
    "w8a16 in groups": ({"scheme": "w8a16", "group_size": 64}, 42),
    "w4a8": ({"scheme": "w4a8"}, 18),
    "w4a8-fp8": ({"scheme": "w4a8-fp8"}, 18),
    "asymmetric w4a16": ({"scheme": "w4a16", "asymmetric": True}, 19),
    "asymmetric w8a16": ({"scheme": "w8a16", "asymmetric": True}, 41),
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(tmp_path, out):
    def run(tensors, scheme, shards=1, **options):
        return quantize(write_model(tmp_path / "source", tensors, shards), out, scheme, **options)

    return run


def stored_layer(folder, module):
    """Its tensors, its scheme and its compressor, as compressed-tensors has them."""
    tensors = {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}
    own = {k.rpartition(".")[2]: x for k, x in tensors.items() if k.startswith(f"{module}.")}
    scheme = QuantizationScheme.model_validate(group_of(folder, module))
    return own, scheme, BaseCompressor.get_value_from_registry(scheme.format)


def their_values(folder, module):
    own, scheme, compressor = stored_layer(folder, module)
    if own["weight_scale"].itemsize > 1:  # Or it would round each product to that type.
        own["weight_scale"] = own["weight_scale"].float()
    return compressor.decompress(own, scheme)["weight"].float().numpy()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("case", CASES)
def test_compressed_tensors_finds_the_error_that_we_report(convert, out, case, dtype):
    options, least = CASES[case]
    tensors = llama(hidden=256, inner=384, dtype=dtype)
    tensors[WEIGHT][:128, :128] = tensors[WEIGHT][200] = 0
    report = convert(tensors, **options)
    assert [layer.name for layer in report.layers] == sorted(projections(tensors))
    for layer in report.layers:
        found = sqnr_db(tensors[f"{layer.name}.weight"], their_values(out, layer.name))
        assert least < found == pytest.approx(layer.sqnr_db, abs=0.01)
    assert not their_values(out, DOWN_PROJ)[200].any()


@pytest.mark.parametrize("rows", [64, 37])
@pytest.mark.parametrize("case", CASES)
def test_its_compressor_writes_our_tensors(convert, out, monkeypatch, case, rows):
    """From our scales, in pieces of a few rows. 37 rows leave a word of zero points part empty."""
    monkeypatch.setattr(streamed, "_PIECE_ELEMENTS", 3 * 256)
    tensors = weights({WEIGHT: (rows, 256)}, "float32")
    convert(tensors, **CASES[case][0])
    ours, scheme, compressor = stored_layer(out, DOWN_PROJ)
    state = compressor.decompress(ours, scheme) | {"weight": to_torch(tensors[WEIGHT])}
    theirs = compressor.compress(state | {"weight_scale": ours["weight_scale"].float()}, scheme)
    assert ours.keys() == theirs.keys() == set(compressor.compression_param_names(scheme))
    for key, tensor in ours.items():
        assert (tensor.dtype, tensor.shape) == (theirs[key].dtype, theirs[key].shape)
        assert torch.equal(tensor.double(), theirs[key].double()), key


@pytest.mark.parametrize("scheme", ["w4a16", "w8a16"])
def test_zero_points_follow_its_rule(convert, out, scheme):
    tensors = weights({WEIGHT: (16, 256)}, "float32")
    tensors[WEIGHT][3], tensors[WEIGHT][4] = abs(tensors[WEIGHT][3]), -abs(tensors[WEIGHT][4])
    convert(tensors, scheme, asymmetric=True, group_size=64)
    ours, group, compressor = stored_layer(out, DOWN_PROJ)
    low, high = to_torch(tensors[WEIGHT]).view(16, 4, 64).aminmax(dim=-1)
    scale, zero_point = calculate_qparams(low, high, group.weights)
    torch.testing.assert_close(ours["weight_scale"], scale)
    assert torch.equal(compressor.decompress(ours, group)["weight_zero_point"], zero_point)


@pytest.mark.parametrize(
    ("preset", "scheme"),
    [
        ("NVFP4A16", find_scheme("nvfp4a16")),
        ("NVFP4", find_scheme("nvfp4")),
        ("W8A16", find_scheme("w8a16", 128)),
        ("W4A16_ASYM", find_scheme("w4a16", asymmetric=True)),
        ("W4A8", find_scheme("w4a8")),
        ("W4AFP8", find_scheme("w4a8-fp8")),
    ],
)
def test_the_config_says_what_its_presets_do(preset, scheme):
    def settings(group):
        ignored = {"observer", "zp_dtype"}
        parts = (group.weights, group.input_activations)
        return [part and part.model_dump(exclude=ignored) for part in parts]

    ours = QuantizationScheme.model_validate(config_group(scheme, ["Linear"]))
    assert settings(ours) == settings(preset_name_to_scheme(preset, ["Linear"]))


def global_scales(folder):
    suffix = ".weight_global_scale"
    found = read_tensors(folder).items()
    return {name.removesuffix(suffix): x.item() for name, x in found if name.endswith(suffix)}


def test_a_fused_set_has_one_global_scale_across_shards(convert, out):
    tensors = llama()
    tensors[f"{MLP}.up_proj.weight"] = 2 * tensors[f"{MLP}.gate_proj.weight"]
    tensors["model.layers.0.self_attn.v_proj.weight"] *= 64
    report = convert(tensors, "nvfp4a16", shards=3)
    scales = {name.rpartition(".")[2]: x for name, x in global_scales(out).items()}
    assert scales["gate_proj"] == scales["up_proj"]
    assert scales["q_proj"] == scales["k_proj"] == scales["v_proj"] < scales["o_proj"]
    assert min(layer.sqnr_db for layer in report.layers) > 21


def test_each_expert_has_its_own(convert, out):
    names = [f"{MLP}.experts.{e}.{name}" for e in (0, 1) for name in ("w1", "w3", "w2")]
    tensors = weights({f"{name}.weight": (32, 32) for name in names})
    tensors[f"{names[1]}.weight"] *= 64
    convert(tensors, "nvfp4a16", shards=2, loader="vllm")
    gate, up, down, next_gate, next_up, _ = map(global_scales(out).get, names)
    assert gate == up < min(down, next_gate)
    assert next_gate == next_up


@pytest.mark.parametrize("size", [1e-6, 1e-30, 0])
def test_a_block_of_zeros_among_tiny_weights(convert, out, size):
    weight = weights({WEIGHT: (8, 64)}, "float32")[WEIGHT] * np.float32(size)
    weight[2, 16:32] = 0
    weight[3, :16] *= 1e-9
    convert({WEIGHT: weight}, "nvfp4a16")
    own, _, _ = stored_layer(out, DOWN_PROJ)
    assert (own["weight_scale"].float() > 0).all()
    assert 0 < own["weight_global_scale"].item() < np.inf
    values = their_values(out, DOWN_PROJ)
    assert not values[2, 16:32].any()
    assert sqnr_db(weight, values) > 18 if size else not values.any()


def test_the_scales_are_searched(convert):
    tensors = weights({WEIGHT: (64, 256)})
    plain = lowcast.nvfp4_quant(tensors[WEIGHT]).dequantize()
    assert convert(tensors, "nvfp4a16").sqnr_db > sqnr_db(tensors[WEIGHT], plain) + 0.5


def test_a_dry_run_measures_nothing(convert, monkeypatch):
    monkeypatch.delattr(_jobs.Quantize, "largest_magnitude")
    assert len(convert(llama(), "nvfp4a16", dry_run=True).layers) == 7


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_is_named(convert, value):
    tensors = llama()
    tensors[f"{MLP}.up_proj.weight"][5, 5] = value
    with pytest.raises(ValueError, match=r"up_proj.* holds NaN or Inf"):
        convert(tensors, "nvfp4a16", shards=2)


def test_a_resumed_run_finds_the_same_global_scales(tmp_path, out):
    tensors = llama()
    tensors[f"{MLP}.gate_proj.weight"] *= 16
    tensors["model.layers.0.self_attn.k_proj.weight"] *= 16
    source = write_model(tmp_path / "source", tensors, 2)
    quantize(source, tmp_path / "whole", "nvfp4a16")

    def stop(done, total):
        if done > 0.95 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize(source, out, "nvfp4a16", on_progress=stop)
    assert quantize(source, out, "nvfp4a16").resumed_shards == 1
    assert contents(out) == contents(tmp_path / "whole")


def test_an_input_that_no_token_reached_takes_the_scale_of_its_like():
    found = {
        "a.0.attn.q_proj": 2.0,
        "a.0.attn.k_proj": 4.0,
        "a.0.experts.0.w1": 1.0,
        "a.0.experts.0.w2": 8.0,
        "a.0.experts.1.w3": None,
        "a.0.experts.1.w2": None,
        "a.1.experts.0.w2": 16.0,
        "a.2.experts.0.w2": None,
        "a.2.attn.o_proj": None,
    }
    assert list(_global_scales.of_inputs(found).values()) == [4, 4, 1, 8, 1, 8, 16, 16, 16]
