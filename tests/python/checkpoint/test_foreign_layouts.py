"""Reading GPTQ, AWQ, ModelOpt and every layout of compressed-tensors."""

import json

import numpy as np
import pytest

import foreign_checkpoints as foreign
from checkpoint_files import DOWN_PROJ, Q_PROJ, fp8_settings, llama, read_json, weights, write_model
from foreign_checkpoints import (
    assert_holds,
    awq,
    compressed_integers,
    compressed_nvfp4,
    decoded,
    encoded,
    gptq,
    modelopt_fp8,
    modelopt_nvfp4,
    write_foreign,
)
from lowcast._files.model_files import open_model
from lowcast.checkpoint import _streamed, compare, quantize
from lowcast.checkpoint._source import read_source

LAYOUTS = {
    **{f"gptq, {bits} bits": gptq(bits, sym=False) for bits in (2, 3, 4, 8)},
    **{f"gptqmodel, {bits} bits": gptq(bits, sym=False, less="words") for bits in (2, 4, 8)},
    "gptq, symmetric": gptq(),
    "gptq_v2": gptq(sym=False, less=None),
    "gptq, whole rows": gptq(group=-1),
    "gptq, a partial group": gptq(group=96),
    "gptq, shuffled": gptq(sym=False, shuffled=True),
    "gptq, shuffled, 8 bits, a partial group": gptq(8, 96, shuffled=True),
    "gptq, negative scales": gptq(signed=True),
    "gptq, negative scales, 8 bits, shuffled": gptq(8, sym=False, shuffled=True, signed=True),
    "gptq, 16-bit words": gptq(sym=False, less="words", word=np.int16),
    "awq": awq(),
    "awq, whole rows": awq(-1),
    **{f"packed, {bits} bits": compressed_integers(bits, symmetric=False) for bits in range(1, 9)},
    "packed, whole rows": compressed_integers(8, -1),
    "packed, act-order": compressed_integers(shuffled=True),
    "packed, negative scales": compressed_integers(signed=True),
    "packed, a partial group": compressed_integers(group=96, symmetric=False),
    "unpacked int4": compressed_integers(packed=False),
    "unpacked int8, asymmetric": compressed_integers(8, -1, symmetric=False, packed=False),
    "nvfp4": compressed_nvfp4(input_scale=0.25),
    "modelopt nvfp4": modelopt_nvfp4(lambda name: 3e-5),
    "modelopt nvfp4, float inputs": modelopt_nvfp4(input_scale=None),
    **{name: modelopt_fp8(name) for name in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")},
}
EXPERTS = "model.layers.0.feed_forward.experts"


def source_of(folder):
    return read_source(folder.name, open_model(str(folder)))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "source"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_and_codes(folder, layout):
    values = write_foreign(folder, LAYOUTS[layout], llama(keys=72), shards=3)
    assert_holds(folder, values)

    weight = next(each for each in source_of(folder).tensors if "k_proj" in each.name)
    order = weight.column_order()
    assert (order is not None) == weight.coding.is_reordered
    for start, stop in ((0, 1), (5, 39), (33, 72)):
        expected = values[weight.name][start:stop, slice(None) if order is None else order]
        np.testing.assert_array_equal(weight.read_codes(start, stop).dequantize(), expected)


@pytest.mark.parametrize("layout", ["gptq, 3 bits", "awq"])
def test_a_piece_of_a_wide_transposed_matrix_reads_only_its_own_bytes(folder, layout, monkeypatch):
    name = f"{DOWN_PROJ}.weight"
    values = write_foreign(folder, LAYOUTS[layout], weights({name: (20_000, 32)}))
    (weight,) = source_of(folder).tensors
    weight.needs_zero_points()  # It reads all the scales, once.
    whole_rows = weight.origin.__class__.read_elements

    def only_small(tensor, start, stop):
        assert tensor is not weight.origin
        return whole_rows(tensor, start, stop)

    monkeypatch.setattr(weight.origin.__class__, "read_elements", only_small)
    found = weight.read(10_003, 10_100, np.dtype("float32"))
    np.testing.assert_array_equal(found, values[name][10_003:10_100])


def test_both_versions_of_gptq_give_the_same_values(tmp_path):
    for name, less, word in (("gptq", "fields", 0x77777777), ("gptq_v2", None, -0x77777778)):
        write_foreign(tmp_path / name, gptq(less=less))
        assert (foreign.read_tensors(tmp_path / name)[f"{Q_PROJ}.qzeros"] == word).all()
    assert_holds(tmp_path / "gptq", decoded(tmp_path / "gptq_v2"))


def test_one_matrix_in_both_layouts_of_nvfp4(tmp_path):
    write_foreign(tmp_path / "multiplies", modelopt_nvfp4(lambda name: 3e-5))
    write_foreign(tmp_path / "divides", compressed_nvfp4(lambda name: 3e-5))
    assert_holds(tmp_path / "multiplies", decoded(tmp_path / "divides"), rtol=1e-6)


@pytest.mark.parametrize(
    ("layout", "file", "settings"),
    [
        (gptq(), "quantize_config.json", {"bits": 4, "group_size": 32, "sym": True}),
        (awq(), "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        (modelopt_nvfp4(), "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
@pytest.mark.parametrize("in_config_too", [False, True])
def test_settings_in_a_file_of_their_own(folder, layout, file, settings, in_config_too):
    values = write_foreign(folder, layout, quantization_config=layout[1] if in_config_too else None)
    (folder / file).write_text(json.dumps(settings))
    assert_holds(folder, values)
    plain = folder.with_name("source-float")
    assert not (plain / file).exists()
    assert "quantization_config" not in read_json(plain)

    (plain / file).write_text(json.dumps(settings))
    assert source_of(plain).stored is None


def by_module(special, usual, pattern="down_proj"):
    return lambda name, shape: (special if pattern in name else usual)[0](name, shape)


def test_gptq_with_rules_for_some_modules(folder):
    rules = {r"+:.*down_proj": {"bits": 8, "group_size": 64, "sym": False}, "-:.*o_proj": {}}
    layout = by_module(gptq(8, 64, sym=False), gptq()), gptq()[1] | {"dynamic": rules}
    modules = [name for name in foreign.projections(llama()) if "o_proj" not in name]
    assert_holds(folder, write_foreign(folder, layout, modules=modules))


def test_mixed_precision_whose_shapes_do_not_tell_the_bits(folder):
    special, usual = compressed_integers(8, 64), compressed_integers(4, 128)
    group = special[1]["config_groups"]["group_0"] | {"targets": ["re:.*down_proj"]}
    groups = usual[1]["config_groups"] | {"group_1": group}
    settings = usual[1] | {"format": "mixed-precision", "config_groups": groups}
    assert_holds(folder, write_foreign(folder, (by_module(special, usual), settings)))


def test_modelopt_with_mixed_precision_and_scales_of_the_cache(folder):
    layers = {"model.layers.0.self_attn": "FP8", "model.layers.0.mlp": "NVFP4"}
    table = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    stored, values = encoded(by_module(modelopt_fp8("FP8"), modelopt_nvfp4(), "attn"))
    stored["model.layers.0.self_attn.k_proj.k_scale"] = np.array(0.1, np.float32)
    write_model(folder, stored, quantization_config=settings | {"quantized_layers": table})
    assert_holds(folder, values)

    model = source_of(folder).stored
    roundings = model.format.input_roundings(model)
    attention, mlp = roundings[f"{Q_PROJ}.weight"], roundings[f"{DOWN_PROJ}.weight"]
    assert (attention.format, attention.scale) == ("float8_e4m3fn", pytest.approx(0.02))
    assert (mlp.format, mlp.group_size, mlp.global_scale) == ("float4_e2m1fn", 16, 2**-8)


@pytest.mark.parametrize(
    ("layout", "name", "power"),
    [
        (modelopt_nvfp4(), f"{DOWN_PROJ}.pre_quant_scale", 1),
        (compressed_integers(), f"{DOWN_PROJ}.smooth_scales", 1),
        (awq(), "model.layers.0.mlp.act.scales", -1),
    ],
)
def test_factors_on_the_input_are_folded_in(folder, layout, name, power):
    stored, values = encoded(layout[0])
    factors = foreign.random(name).uniform(0.5, 2, 256).astype(np.float32)
    write_model(folder, stored | {name: factors}, quantization_config=layout[1])
    values[f"{DOWN_PROJ}.weight"] *= factors**power
    assert_holds(folder, values, rtol=1e-6)


def test_modelopts_stacks_of_experts_are_transposed(folder, tmp_path):
    stored, values = {}, {}
    for name, shape in (("gate_up_proj", (128, 32)), ("down_proj", (32, 64))):
        experts = [foreign.fp4_blocks(f"{name}{n}", shape, 2**-15) for n in range(3)]
        codes, scale, value = (np.stack([x.T for x in each]) for each in zip(*experts, strict=True))
        values[f"{EXPERTS}.{name}"] = value
        stored[f"{EXPERTS}.{name}"] = np.ascontiguousarray(codes)
        stored[f"{EXPERTS}.{name}_weight_scale"] = np.ascontiguousarray(scale)
        stored[f"{EXPERTS}.{name}_weight_scale_2"] = np.array(2**-15, np.float32)
    config = {"model_type": "llama4_text", "hidden_size": 32, "num_local_experts": 3}
    write_model(folder, stored, quantization_config=modelopt_nvfp4(input_scale=None)[1], **config)
    assert_holds(folder, values)

    report = quantize(folder, tmp_path / "out", "nvfp4a16", loader="lowcast")
    assert [layer.repacked for layer in report.layers] == [True] * 9
    assert_holds(tmp_path / "out", values)


@pytest.mark.parametrize(
    ("block", "scheme"), [((128, 128), "fp8-block"), ((None, 1), "fp8"), ((None, None), "fp8")]
)
def test_transposed_stacks_of_fp8_keep_their_codes(folder, tmp_path, monkeypatch, block, scheme):
    monkeypatch.setattr(_streamed.stacks, "_TRANSPOSED_BAND_ELEMENTS", 25_000)
    stored, values = {}, {}
    for name, shape in (("gate_up_proj", (384, 512)), ("down_proj", (256, 384))):
        layers, each = zip(*(foreign.fp8_layer(f"{n}", shape, block) for n in (0, 1)), strict=True)
        values[f"{EXPERTS}.{name}"] = np.stack(each)
        for key, end in (("weight", ""), ("weight_scale", "_scale_inv")):
            stored[f"{EXPERTS}.{name}{end}"] = np.stack([layer[key] for layer in layers])
    config = {"model_type": "llama4_text", "hidden_size": 384, "num_local_experts": 2}
    write_model(folder, stored, quantization_config=fp8_settings(), **config)
    report = quantize(folder, tmp_path / "out", scheme, loader="lowcast")
    assert [layer.repacked for layer in report.layers] == [True] * 6
    assert_holds(tmp_path / "out", values)


def test_six_bit_floats(folder):
    rng, name = foreign.random("fp6"), f"{DOWN_PROJ}.weight"
    codes, exponents = rng.integers(0, 64, (8, 64)), rng.integers(120, 130, (8, 2))
    power, fraction = codes >> 3 & 3, (codes & 7) / 8
    sizes = np.where(power == 0, fraction, (1 + fraction) * 2.0 ** (power - 1))
    values = np.where(codes & 32, -sizes, sizes) * (2.0 ** (exponents - 127)).repeat(32, 1)
    stored = {f"{name}_packed": foreign.words(codes, 6, np.uint8)}
    stored[f"{name}_scale"] = exponents.astype(np.uint8)
    settings = foreign.compressed("mxfp6-pack-quantized", num_bits=6, type="float", group_size=32)
    assert_holds(write_model(folder, stored, quantization_config=settings), {name: values})


def test_the_zero_biases_that_autogptq_adds_are_dropped(folder):
    stored, values = encoded(gptq()[0])
    for module in foreign.projections(values):
        stored.setdefault(f"{module}.bias", np.zeros(len(values[f"{module}.weight"]), np.float16))
    assert_holds(write_model(folder, stored, quantization_config=gptq()[1]), values)


def test_gptq_of_conv1d_layers_is_decoded_the_way_round_that_gpt2_has_them(folder):
    module = "transformer.h.0.mlp.c_fc"
    tensors = weights({f"{module}.weight": (64, 32)})
    values = write_foreign(folder, gptq(), tensors, [module], model_type="gpt2")
    assert_holds(folder, {name: value.T for name, value in values.items()})


def test_small_pieces_give_the_same_values(folder, monkeypatch):
    monkeypatch.setattr(_streamed.column_major, "_PIECE_ELEMENTS", 3000)
    monkeypatch.setattr(_streamed.column_major, "_BAND_BYTES", 1000)
    assert_holds(folder, write_foreign(folder, awq()))


def test_compare_knows_what_would_be_repacked(folder):
    write_foreign(folder, awq())
    comparison = compare(folder)
    assert comparison.total("w4a16").sqnr_db == np.inf
    assert 35 < comparison.total("w8a8").sqnr_db < 50
