"""The bytes that conversions write and read, with compressed-tensors and NumPy as the oracles."""

import json

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file, save_file

import lowcast
from checkpoint_files import (
    DOWN_PROJ,
    INDEX,
    Q_PROJ,
    SCHEMES,
    as_fp8,
    contents,
    fp8_settings,
    group_of,
    llama,
    projections,
    read_json,
    read_tensors,
    sqnr_db,
    weights,
    write_calibration,
    write_model,
)
from lowcast._files import safetensors
from lowcast.checkpoint import _plan, _streamed, dequantize, quantize
from support import FLOAT_TYPES, assert_same_bits, normal, to_torch

DESCRIPTION = "quant_model_description.json"
WEIGHT = f"{DOWN_PROJ}.weight"
# What rounding to the nearest code leaves of normally distributed weights, less a margin.
LEAST_SQNR = {"w8a8": 41, "fp8": 31, "fp8-block": 31, "w4a16": 18, "mxfp8": 31, "mxfp4": 18}
LEAST_SQNR["w8a8-static"] = LEAST_SQNR["w8a8"]


@pytest.fixture
def convert(tmp_path):
    """Quantizes tensors into the folder `out`, with a calibration file if the scheme needs one."""

    def run(tensors, scheme, config=None, shards=1, **options):
        source = write_model(tmp_path / "source", tensors, shards, **config or {})
        if scheme == "w8a8-static":
            ranges = dict.fromkeys(projections(tensors), (-1.1, 3.3))
            options.setdefault("calibration", write_calibration(tmp_path / "scales.json", ranges))
        return quantize(source, tmp_path / "out", scheme, **options)

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def decoded(folder, dtype=None):
    dequantize(folder, folder.with_name("float"), dtype, force=True)
    return read_tensors(folder.with_name("float"))


def layer(tensors, module):
    prefix = f"{module}."
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def layout(tensors, module):
    return {key: (x.dtype.name, x.shape) for key, x in layer(tensors, module).items()}


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("scheme", LEAST_SQNR)
def test_compressed_tensors_decodes_what_we_decode(convert, out, scheme, dtype):
    tensors = llama(hidden=256, inner=384, dtype=dtype)
    tensors[WEIGHT][:128, :128] = tensors[WEIGHT][200] = 0
    report = convert(tensors, scheme)
    config = QuantizationConfig.model_validate(read_json(out)["quantization_config"])
    assert config.quantization_status == "compressed"
    compressor = BaseCompressor.get_value_from_registry(config.format)
    stored, exact = load_file(out / "model.safetensors"), decoded(out, "float32")
    # It decodes MX to bfloat16, whatever the model's type.
    ours = decoded(out, "bfloat16" if scheme.startswith("mx") else None)
    assert {item.name for item in report.layers} == set(projections(tensors))
    for item in report.layers:
        name = f"{item.name}.weight"
        theirs = compressor.decompress(layer(stored, item.name), config.config_groups["group_0"])
        torch.testing.assert_close(theirs["weight"], to_torch(ours[name]), rtol=0, atol=0)
        assert item.sqnr_db == pytest.approx(sqnr_db(tensors[name], exact[name]), abs=0.01)
        assert item.sqnr_db > LEAST_SQNR[scheme]
    assert ours.keys() == tensors.keys()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_we_decode_what_compressed_tensors_encodes(convert, out, scheme):
    tensors = weights({WEIGHT: (256, 384)})
    convert(tensors, scheme)
    config = QuantizationConfig.model_validate(read_json(out)["quantization_config"])
    compressor = BaseCompressor.get_value_from_registry(config.format)
    group = config.config_groups["group_0"]
    stored = layer(load_file(out / "model.safetensors"), DOWN_PROJ)
    scale, divisor = stored["weight_scale"], stored.get("weight_global_scale")
    if scheme.startswith("mx"):
        scale = torch.exp2(scale.float() - 127)
    ours = decoded(out)[WEIGHT]
    # In float32, since its quotient would otherwise be rounded twice.
    state = {"weight": to_torch(tensors[WEIGHT]).float(), "weight_scale": scale.float()}
    if divisor is not None:
        state["weight_global_scale"] = divisor
    theirs = compressor.compress(state, group)
    save_file({f"{DOWN_PROJ}.{key}": x for key, x in theirs.items()}, out / "model.safetensors")
    np.testing.assert_array_equal(decoded(out)[WEIGHT], ours)


LAYOUTS = {
    "w8a8": {"weight": ("int8", (128, 256)), "weight_scale": ("bfloat16", (128, 1))},
    "w8a8-static": {
        "weight": ("int8", (128, 256)),
        "weight_scale": ("bfloat16", (128, 1)),
        "input_scale": ("bfloat16", (1,)),
    },
    "fp8": {"weight": ("float8_e4m3fn", (128, 256)), "weight_scale": ("bfloat16", (128, 1))},
    "fp8-block": {"weight": ("float8_e4m3fn", (128, 256)), "weight_scale": ("bfloat16", (1, 2))},
    "w4a16": {
        "weight_packed": ("int32", (128, 32)),
        "weight_scale": ("bfloat16", (128, 2)),
        "weight_shape": ("int64", (2,)),
    },
    "mxfp8": {"weight": ("float8_e4m3fn", (128, 256)), "weight_scale": ("uint8", (128, 8))},
    "mxfp4": {"weight_packed": ("uint8", (128, 128)), "weight_scale": ("uint8", (128, 8))},
}


@pytest.mark.parametrize("scheme", LAYOUTS)
def test_the_tensors_of_each_scheme(convert, out, scheme):
    tensors = llama()
    report = convert(tensors, scheme)
    stored = read_tensors(out)
    assert layout(stored, DOWN_PROJ) == LAYOUTS[scheme]
    for item in report.kept:
        assert_same_bits(stored[item.name], tensors[item.name])
    assert len(report.kept) + len(report.layers) == len(tensors)
    assert report.source_bytes == sum(x.nbytes for x in tensors.values())
    assert report.output_bytes == sum(x.nbytes for x in stored.values())


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_codes_come_from_the_rounded_scale_and_a_scale_of_0_is_1(convert, out, dtype):
    tensors = llama(dtype=dtype)
    tensors[WEIGHT][3] = 0
    convert(tensors, "w8a8")
    stored, weight = layer(read_tensors(out), DOWN_PROJ), tensors[WEIGHT].astype(np.float32)
    scale = (np.abs(weight).max(1, keepdims=True) / np.float32(127)).astype(dtype)
    scale[3] = 1
    assert_same_bits(stored["weight_scale"], scale)
    codes = np.clip(np.rint(weight / scale.astype(np.float32)), -128, 127)
    np.testing.assert_array_equal(stored["weight"], codes)


def test_int4_is_stored_plus_8_from_the_low_bits_up(convert, out):
    row = np.array([[-7, -3, -1, 0, 1, 2, 5, 7]], "bfloat16")
    convert({WEIGHT: row}, "w4a16", group_size=8)
    assert read_tensors(out)[f"{WEIGHT}_packed"].view(np.uint32).tolist() == [[0xFDA98751]]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_bytes_depend_on_neither_pieces_nor_threads(
    convert, out, scheme, monkeypatch, restored_settings
):
    tensors = llama(hidden=384)
    lowcast.set_num_threads(1)
    first, expected = convert(tensors, scheme), contents(out)
    floats = decoded(out)
    lowcast.set_num_threads(3)
    monkeypatch.setattr(_streamed.tensors, "_PIECE_ELEMENTS", 20_000)
    assert convert(tensors, scheme, force=True).sqnr_db == pytest.approx(first.sqnr_db)
    assert contents(out) == expected
    assert_same_bits(tuple(decoded(out).values()), tuple(floats.values()))


def test_the_index_is_rebuilt_and_only_needed_files_are_copied(tmp_path, convert, out):
    needed = ["tokenizer.json", "tokenizer.model", "generation_config.json", "chat_template.jinja"]
    needed += ["additional_chat_templates/tools.jinja", "1_Pooling/config.json", "modeling_x.py"]
    stale = ["pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors"]
    stale += ["params.json", "original/consolidated.pth"]
    for name in (*needed, *stale):
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_text(name)
    report = convert(llama(), "w8a8", {"rope_theta": 1e4, "note": "模型"}, shards=3)
    files, index = contents(out), read_json(out, INDEX)
    assert files.keys() == {*needed, *report.shards, INDEX, "config.json", "README.md"}
    assert all(files[name] == name.encode() for name in needed)
    assert set(report.skipped_files) == set(stale)
    shards = {file: load_file(out / file) for file in report.shards}
    assert index["weight_map"] == {name: file for file in shards for name in shards[file]}
    sizes = [x.nbytes for shard in shards.values() for x in shard.values()]
    assert index["metadata"] == {"total_size": sum(sizes)}
    assert read_json(out).items() >= {"rope_theta": 1e4, "note": "模型"}.items()


def test_a_large_shard_is_divided(convert, out, monkeypatch):
    monkeypatch.setattr(_plan, "_MAX_SHARD_BYTES", 70_000)
    report = convert(llama(), "w8a8")
    assert len(report.shards) == 3
    assert sqnr_db(llama()[WEIGHT], decoded(out)[WEIGHT]) > 40


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_as_windows_saves_them(tmp_path, convert, out, encoding):
    convert(llama(), "w8a8-static", {"note": "née"}, shards=2)
    for path in (*(tmp_path / "source").glob("*.json"), tmp_path / "scales.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_text(text, encoding, newline="\r\n")
    again = tmp_path / "again"
    quantize(tmp_path / "source", again, "w8a8-static", calibration=tmp_path / "scales.json")
    assert contents(again) == contents(out)


@pytest.mark.parametrize("shards", [1, 2])
def test_ascend_dynamic(convert, out, shards):
    tensors = llama()
    report = convert(tensors, "w8a8", shards=shards, format="ascend")
    files = {
        1: ["quant_model_weights.safetensors"],
        2: [f"quant_model_weights-0000{n}-of-00002.safetensors" for n in (1, 2)],
    }[shards]
    index = ["quant_model_weights.safetensors.index.json"] * (shards > 1)
    assert contents(out).keys() == {*files, *index, DESCRIPTION, "config.json", "README.md"}
    assert "quantization_config" not in read_json(out)
    stored, quantized = read_tensors(out), projections(tensors)
    labels = {
        name: "W8A8_DYNAMIC"
        if name.rpartition(".")[0] in quantized and not name.endswith("bias")
        else "FLOAT"
        for name in (*stored, "lm_head.weight")
    }
    head = {"version": "1.0.0", "model_quant_type": "W8A8_DYNAMIC", "group_size": 0}
    assert read_json(out, DESCRIPTION) == head | {"metadata": {}, "optional": {}} | labels
    column = ("float32", (128, 1))
    expected = {"weight": ("int8", (128, 256)), "weight_scale": column, "weight_offset": column}
    assert layout(stored, DOWN_PROJ) == expected
    assert not stored[f"{WEIGHT}_offset"].any()
    values = stored[WEIGHT] * stored[f"{WEIGHT}_scale"]
    assert sqnr_db(tensors[WEIGHT], values) > 41
    assert_same_bits(decoded(out, "float32")[WEIGHT], values)
    assert contents(out.with_name("float")).keys().isdisjoint([DESCRIPTION, *files, *index])
    assert [loader.name for loader in report.loaders[:3] if loader.loads] == ["vllm-ascend"]


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_ascend_static_computes_the_layer(convert, out, dtype, monkeypatch):
    monkeypatch.setattr(_streamed.tensors, "_PIECE_ELEMENTS", 5000)
    tensors = llama(dtype=dtype)
    report = convert(tensors, "w8a8-static", shards=2, format="ascend")
    stored, labels = read_tensors(out), read_json(out, DESCRIPTION)
    assert layout(stored, Q_PROJ) == {
        "weight": ("int8", (128, 128)),
        "bias": (dtype, (128,)),
        "input_scale": ("float32", (1,)),
        "input_offset": ("float32", (1,)),
        "deq_scale": ("int64" if dtype == "float16" else "float32", (128,)),
        "quant_bias": ("int32", (128,)),
    }
    parts = layer(stored, Q_PROJ)
    assert layer(labels, Q_PROJ) == dict.fromkeys(parts, "W8A8") | {"bias": "FLOAT"}
    assert labels["model_quant_type"] == "W8A8"
    scale, offset = parts["input_scale"], parts["input_offset"]
    loaded_as = "float16" if dtype == "float16" else "bfloat16"
    assert f"--dtype {loaded_as}" in report.loaders[2].note
    assert (scale, offset) == (np.array(4.4 / 255, loaded_as).astype(np.float32), -64)

    deq_scale = parts["deq_scale"]
    if dtype == "float16":
        deq_scale, high = deq_scale.view(np.float32).reshape(-1, 2).T
        assert not high.any()
    x = np.clip(1.1 + 0.7 * normal((16, 128)), -1.1, 3.3)
    codes = np.clip(np.rint(x / scale) + offset, -128, 127).astype(np.int64)
    result = (codes @ parts["weight"].T + parts["quant_bias"]) * deq_scale
    weight, bias = (tensors[f"{Q_PROJ}.{key}"].astype(np.float64) for key in ("weight", "bias"))
    assert sqnr_db(x @ weight.T + bias, result) > 38
    # With the same rounded operands, only the bias's own rounding is left.
    rounded = decoded(out, "float32")[f"{Q_PROJ}.weight"].astype(np.float64)
    assert (np.abs((codes - offset) * scale @ rounded.T + bias - result) < 0.501 * deq_scale).all()


@pytest.mark.parametrize("format", ["compressed-tensors", "ascend"])
def test_fused_layers_share_an_input_scale_that_covers_each(tmp_path, convert, out, format):
    tensors = llama()
    ranges = dict.fromkeys(projections(tensors), (-1, 1))
    ranges |= {Q_PROJ: (-4, 1), Q_PROJ.replace("q_", "v_"): (-1, 2)}
    calibration = write_calibration(tmp_path / "own.json", ranges)
    convert(tensors, "w8a8-static", shards=3, format=format, calibration=calibration)
    stored = read_tensors(out)
    scales = [float(stored[f"{module}.input_scale"][0]) for module in ranges]
    fused, other = (6 / 255, 2 / 255) if format == "ascend" else (4 / 127, 1 / 127)
    assert scales == pytest.approx([fused] * 3 + [other] * 4, rel=0.01)
    assert len(set(scales[:3])) == 1


@pytest.mark.parametrize("format", ["compressed-tensors", "ascend"])
def test_experts_stay_dynamic(tmp_path, convert, out, format):
    expert = "model.layers.0.mlp.experts.0.up_proj"
    tensors = weights({f"{Q_PROJ}.weight": (8, 8), f"{expert}.weight": (8, 8)})
    calibration = write_calibration(tmp_path / "own.json", {Q_PROJ: (-1, 1)})
    convert(tensors, "w8a8-static", format=format, calibration=calibration)
    assert [name for name in read_tensors(out) if "input_scale" in name] == [
        f"{Q_PROJ}.input_scale"
    ]
    if format == "ascend":
        labels = read_json(out, DESCRIPTION)
        assert [labels[name] for name in tensors] == ["W8A8", "W8A8_DYNAMIC"]
        return
    groups = [group_of(out, name) for name in (Q_PROJ, expert)]
    assert [group["input_activations"]["dynamic"] for group in groups] == [False, True]


@pytest.mark.parametrize(
    ("stored", "loaded"),
    [
        ("language_model.model.layers.0.mlp.up_proj", "model.language_model.layers.0.mlp.up_proj"),
        ("encoder.layer.0.output.dense", "bert.encoder.layer.0.output.dense"),
        ("bert.encoder.layer.0.output.dense", "encoder.layer.0.output.dense"),
    ],
)
def test_scales_are_found_under_the_names_of_the_loaded_model(tmp_path, out, stored, loaded):
    source = write_model(tmp_path / "source", weights({f"{stored}.weight": (8, 8)}))
    ranges = {loaded: (-127, 127), f"vision_tower.{stored}": (-1, 1)}
    quantize(source, out, "w8a8-static", calibration=write_calibration(tmp_path / "s", ranges))
    assert read_tensors(out)[f"{stored}.input_scale"] == 1


@pytest.mark.parametrize(
    ("layers", "high", "cause"),
    [
        (1, 1, "no scale for the layer model.layers.1.self_attn.q_proj and 6 more"),
        (3, 1, r"made for a model, which has 3 layers model.layers.\*.self_attn.q_proj"),
        (2, 1e9, "beyond float16's range"),
        (2, 1e-9, "beyond float16's range"),
    ],
)
def test_a_calibration_that_does_not_fit_is_refused(tmp_path, convert, out, layers, high, cause):
    ranges = dict.fromkeys(projections(llama(layers)), (0, high))
    calibration = write_calibration(tmp_path / "own.json", ranges)
    with pytest.raises(ValueError, match=f"own.json: .*{cause}"):
        convert(llama(2, dtype="float16"), "w8a8-static", calibration=calibration)
    assert not out.exists()


def test_a_bias_beyond_int32_is_refused(convert):
    tensors = llama()
    tensors[f"{Q_PROJ}.bias"][5] = 1e6
    with pytest.raises(ValueError, match=f"int32 cannot hold.*--ignore {Q_PROJ}"):
        convert(tensors, "w8a8-static", format="ascend")


@pytest.mark.parametrize("scale_dtype", ["float32", "float8_e8m0fnu"])
def test_fp8_with_partial_blocks_and_scales_in_another_shard(
    tmp_path, convert, out, scale_dtype, monkeypatch
):
    monkeypatch.setattr(_streamed.tensors, "_PIECE_ELEMENTS", 10_000)
    kept = "model.layers.0.self_attn.kv_b_proj.weight"
    original = weights({WEIGHT: (576, 200), kept: (130, 129), "model.norm.weight": (8,)})
    stored, values = as_fp8(original, [WEIGHT, kept], scale_dtype=scale_dtype)
    assert stored[f"{WEIGHT}_scale_inv"].shape == (5, 2)
    config = {"quantization_config": fp8_settings(), "torch_dtype": "bfloat16"}
    report = convert(stored, "w8a8", config, shards=2)
    result = read_tensors(out)
    assert result.keys() == {*original, f"{WEIGHT}_scale"}
    assert_same_bits(result[kept], values[kept].astype("bfloat16"))
    found = sqnr_db(values[WEIGHT], result[WEIGHT] * result[f"{WEIGHT}_scale"].astype(np.float32))
    assert report.sqnr_db == pytest.approx(found, abs=0.01)
    assert found > 41
    assert read_json(out)["quantization_config"]["quant_method"] == "compressed-tensors"

    for dtype in FLOAT_TYPES:
        plain = decoded(tmp_path / "source", dtype)
        assert plain.keys() == values.keys()
        for name, expected in values.items():
            assert_same_bits(plain[name], expected.astype(dtype))
        assert read_json(tmp_path / "float") == {"model_type": "llama", "torch_dtype": dtype}


def test_fp8_with_one_scale_and_static_activations(tmp_path):
    codes = normal((4, 6)).astype("float8_e4m3fn")
    scales = {f"{WEIGHT}_scale": np.float32(0.5), f"{DOWN_PROJ}.input_scale": np.float32(3)}
    tensors = {WEIGHT: codes} | {name: np.asarray(x) for name, x in scales.items()}
    source = write_model(tmp_path / "fp8", tensors, quantization_config={"quant_method": "fp8"})
    report = dequantize(source, tmp_path / "float", np.float32)
    (weight,) = read_tensors(tmp_path / "float").values()
    assert_same_bits(weight, codes.astype(np.float32) / 2)
    assert f"{DOWN_PROJ}.input_scale" in report.notes[0]


def test_deepseek_v4s_scales_and_fp4_experts(tmp_path):
    dense, expert = "layers.0.attn.wq_a", "layers.0.ffn.experts.0.w1"
    stored, values = as_fp8(weights({dense: (128, 256)}), [dense], scale_dtype="float8_e8m0fnu")
    pairs = np.arange(256, dtype=np.uint8).reshape(8, 32)
    exponents = np.arange(16).reshape(8, 2) - 8
    tensors = {
        f"{dense}.weight": stored[dense],
        f"{dense}.scale": stored[f"{dense}_scale_inv"],
        f"{expert}.weight": pairs.view(np.int8),
        f"{expert}.scale": np.exp2(exponents).astype("float8_e8m0fnu"),
    }
    config = {"model_type": "deepseek_v4", "quantization_config": fp8_settings()}
    plain = decoded(write_model(tmp_path / "v4", tensors, **config), "float32")
    assert plain.keys() == {f"{dense}.weight", f"{expert}.weight"}
    assert_same_bits(plain[f"{dense}.weight"], values[dense])
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(8, 64).view("float4_e2m1fn")
    expected = codes.astype(np.float32) * np.exp2(exponents).repeat(32, 1)
    np.testing.assert_array_equal(plain[f"{expert}.weight"], expected)


@pytest.mark.parametrize("shape", [(2,), (2, 1, 1)])
def test_a_stack_of_fp8_experts_with_a_scale_for_each(tmp_path, shape):
    name, codes = "model.layers.0.mlp.experts.down_proj", normal((2, 4, 6)).astype("float8_e4m3fn")
    scale = np.float32([0.5, 4]).reshape(shape)
    tensors = {name: codes, f"{name}_scale_inv": scale, f"{name}_activation_scale": scale}
    source = write_model(tmp_path / "fp8", tensors, quantization_config={"quant_method": "fp8"})
    (weight,) = decoded(source, "float32").values()
    assert_same_bits(weight, codes.astype(np.float32) * scale.reshape(2, 1, 1))


def test_what_a_16_bit_model_keeps_in_float32_stays_so(convert, out):
    bias = "model.layers.0.mlp.gate.e_score_correction_bias"
    convert(llama() | {bias: normal(8)}, "fp8", {"dtype": "bfloat16"})
    plain = decoded(out, "float16")
    assert_same_bits(plain.pop(bias), normal(8))
    assert {x.dtype.name for x in plain.values()} == {"float16"}


FP8_DAMAGE = {
    "its scale, or the config .* is missing": lambda t: t.pop(f"{WEIGHT}_scale_inv"),
    r"of \[1, 1, 2\] cannot be the scales": lambda t: t.update(
        {f"{WEIGHT}_scale_inv": np.ones((1, 1, 2), np.float32)}
    ),
    "is negative, NaN or Inf": lambda t: t[f"{WEIGHT}_scale_inv"].fill(np.nan),
    "holds NaN or Inf": lambda t: t[WEIGHT][-1].fill(np.nan),
}


@pytest.mark.parametrize("cause", FP8_DAMAGE)
def test_damaged_fp8_is_refused_by_tensor(tmp_path, out, cause):
    stored, _ = as_fp8(llama(), [WEIGHT])
    FP8_DAMAGE[cause](stored)
    source = write_model(tmp_path / "fp8", stored, quantization_config=fp8_settings())
    with pytest.raises(ValueError, match=f"{WEIGHT}.* {cause}"):
        quantize(source, out, "w8a8")
    with pytest.raises(ValueError, match=f"{WEIGHT}.* {cause}"):
        dequantize(source, out)
    assert list(tmp_path.iterdir()) == [source]


def test_values_that_the_new_type_cannot_hold_are_refused(convert, out):
    tensors = llama()
    tensors[WEIGHT][0, 0] = 1e6
    convert(tensors, "w8a8")
    with pytest.raises(ValueError, match=f"{WEIGHT}' holds values beyond the range of float16"):
        decoded(out, "float16")


@pytest.mark.parametrize(
    ("change", "extra", "cause"),
    [
        (lambda s, w: w.update(symmetric=False), {}, "asymmetric weights"),
        (lambda s, w: w.update(num_bits=8), {}, "does not fit 8 bits in groups"),
        (lambda s, w: s.update(transform_config={"a": 1}), {}, "a transform_config"),
        (lambda s, w: s.update(quant_method="hqq"), {}, "the method 'hqq'"),
        (lambda s, w: None, {"weight_g_idx": np.arange(256)}, "weight_g_idx"),
        (lambda s, w: None, {"weight_shape": np.array([128, 250])}, r"should hold \[128, 256\]"),
    ],
)
def test_what_we_would_decode_wrongly_is_refused(convert, out, change, extra, cause):
    convert(llama(), "w4a16")
    config = read_json(out)
    settings = config["quantization_config"]
    change(settings, settings["config_groups"]["group_0"]["weights"])
    (out / "config.json").write_text(json.dumps(config))
    extra = {f"{DOWN_PROJ}.{key}": x for key, x in extra.items()}
    safetensors.write(out / "model.safetensors", read_tensors(out) | extra)
    with pytest.raises(ValueError, match=cause):
        decoded(out)


def test_a_float_model_is_not_dequantized(tmp_path):
    with pytest.raises(ValueError, match="source: the model is not quantized"):
        decoded(write_model(tmp_path / "source", llama()))
