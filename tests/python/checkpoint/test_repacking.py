"""Conversions that keep a quantized source's own codes and scales."""

import json

import numpy as np
import pytest

from checkpoint_files import (
    DOWN_PROJ,
    Q_PROJ,
    as_fp8,
    fp8_settings,
    llama,
    projections,
    read_json,
    read_tensors,
    sqnr_db,
    weights,
    write_calibration,
    write_model,
)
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
from lowcast import _cli
from lowcast.checkpoint import _streamed, quantize

ATTENTION = "model.layers.0.self_attn"
EXACT = "repacked exactly, with no second rounding"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def assert_exact(report, out, values):
    assert all(layer.repacked and layer.sqnr_db == np.inf for layer in report.layers)
    assert any(EXACT in note for note in report.notes)
    assert not any("--data" in note for note in report.notes)
    assert_holds(out, values)


def assert_same_tensors(*folders):
    first, second = ({k: x.tobytes() for k, x in read_tensors(each).items()} for each in folders)
    assert first == second


def rounded(report):
    return {layer.name.rpartition(".")[2] for layer in report.layers if not layer.repacked}


@pytest.mark.parametrize(
    ("layout", "scheme", "options", "result"),
    [
        (gptq(), "w4a16", {}, "w4a16 in groups of 32"),
        (gptq(sym=False, less="words"), "w4a16", {}, "asymmetric w4a16 in groups of 32"),
        (gptq(group=-1), "w4a16", {}, "w4a16"),
        (gptq(group=96), "w4a16", {}, "w4a16 in groups of 32"),
        (gptq(3, 64), "w4a16", {}, "w4a16 in groups of 64"),
        (gptq(signed=True), "w4a16", {}, "asymmetric w4a16 in groups of 32"),
        (gptq(), "w4a16", {"asymmetric": True}, "asymmetric w4a16 in groups of 32"),
        (gptq(), "w4a8", {}, "w4a8 in groups of 32"),
        (gptq(8, 64, sym=False), "w8a16", {}, "asymmetric w8a16 in groups of 64"),
        (gptq(), "w8a16", {"group_size": 32}, "w8a16 in groups of 32"),
        (awq(64), "w8a16", {}, "asymmetric w8a16 in groups of 64"),
        (gptq(8, -1), "w8a8", {"format": "ascend"}, "w8a8"),
        (awq(64), "w4a16", {}, "asymmetric w4a16 in groups of 64"),
        (awq(64), "w4a16", {"group_size": 32}, "asymmetric w4a16 in groups of 32"),
        (compressed_integers(packed=False), "w4a16", {}, "w4a16 in groups of 32"),
        (modelopt_nvfp4(), "nvfp4a16", {}, "nvfp4a16"),
        (compressed_nvfp4(input_scale=0.5), "nvfp4", {}, "nvfp4"),
        (modelopt_fp8("FP8"), "fp8", {}, "fp8"),
        (modelopt_fp8("FP8"), "fp8-block", {}, "fp8-block"),
        (modelopt_fp8("FP8_PB_WO"), "fp8-block", {"format": "fp8"}, "fp8-block"),
    ],
)
def test_codes_and_scales_are_kept(source, out, layout, scheme, options, result, monkeypatch):
    for module in (_streamed.tensors, _streamed.column_major):
        monkeypatch.setattr(module, "_PIECE_ELEMENTS", 11_000)
    values = write_foreign(source, layout, shards=2)
    report = quantize(source, out, scheme, **options)
    assert [str(use) for use in report.schemes] == [result]
    assert_exact(report, out, values)


def test_the_plan_and_the_card_say_so(source, out, capsys):
    write_foreign(source, gptq())
    assert not _cli.main(["quantize", str(source), str(out), "--scheme", "w4a16"])
    printed = " ".join("".join(capsys.readouterr()).split())
    assert EXACT in printed
    assert "Worst layers" not in printed
    assert "keep the codes and scales of the source" in (out / "README.md").read_text()


def test_the_error_is_that_of_the_layers_that_are_rounded(source, out, capsys):
    name = f"{DOWN_PROJ}.weight"
    values = write_foreign(source, gptq())
    options = ["--scheme", "w4a16", "--layers", "down_proj=fp8"]
    assert not _cli.main(["quantize", str(source), str(out), *options])
    table = capsys.readouterr().out.partition("Worst layers")[2]
    assert DOWN_PROJ in table and Q_PROJ not in table
    printed = float(table.partition("All rounded layers")[2].split()[0])
    assert printed == pytest.approx(sqnr_db(values[name], decoded(out)[name]), abs=0.1)


@pytest.mark.parametrize("byte", [0x7F, 0xFF])
def test_a_code_that_is_nan_is_not_repacked(source, out, byte):
    layer, settings = modelopt_fp8("FP8")
    stored, _ = encoded(layer)
    stored[f"{Q_PROJ}.weight"].view(np.uint8)[3, 5] = byte
    write_model(source, stored, quantization_config=settings)
    with pytest.raises(ValueError, match=rf"{Q_PROJ}\.weight' holds NaN or Inf"):
        quantize(source, out, "fp8")


def test_float16_scales_stay_so_in_a_bfloat16_model(source, out):
    write_foreign(source, gptq())
    quantize(source, out, "w4a16")
    assert read_json(out)["dtype"] == "bfloat16"
    scale = read_tensors(out)[f"{Q_PROJ}.weight_scale"]
    assert scale.tobytes() == read_tensors(source)[f"{Q_PROJ}.scales"].T.tobytes()


def test_a_group_of_positive_weights_and_one_whose_scale_is_zero(source, out):
    layer, settings = gptq(sym=False, less=None)
    stored, values = encoded(layer)
    stored[f"{Q_PROJ}.qzeros"][0] = 0
    stored[f"{Q_PROJ}.scales"][1] = 0
    before = decoded(write_model(source, stored, quantization_config=settings))
    weight = before[f"{Q_PROJ}.weight"]
    assert (weight[:, :32] >= 0).all() and weight[:, :32].any() and not weight[:, 32:64].any()
    assert_exact(quantize(source, out, "w4a16"), out, values | {f"{Q_PROJ}.weight": weight})


@pytest.mark.parametrize(
    ("layout", "scheme", "options", "cause"),
    [
        (gptq(shuffled=True), "w4a16", {}, "act-order"),
        (gptq(), "w4a16", {"group_size": 64}, "their blocks of 1x32"),
        (awq(), "w4a16", {"asymmetric": False}, "they have zero points"),
        (gptq(8), "w4a16", {}, "their codes are int8"),
        (modelopt_nvfp4(), "mxfp4", {}, "scales are of another kind"),
        (modelopt_fp8("FP8_PB_WO"), "mxfp8", {}, "scales are of another kind"),
    ],
)
def test_a_second_rounding_has_its_cause(source, out, layout, scheme, options, cause):
    values = write_foreign(source, layout)
    report = quantize(source, out, scheme, **options)
    assert len(rounded(report)) == 7
    (note,) = [note for note in report.notes if "rounded a second time" in note]
    assert note.startswith("7 layers") and cause in note
    name = f"{DOWN_PROJ}.weight"
    assert 12 < sqnr_db(values[name], decoded(out)[name]) < 40


def test_what_the_source_has_in_float_stays_so_unless_a_rule_names_it(source, out):
    modules = [name for name in projections(llama()) if "mlp" in name]
    values = write_foreign(source, awq(), modules=modules)
    assert_exact(report := quantize(source, out, "w4a16"), out, values)
    assert sum(kept.reason == "in float in the source" for kept in report.kept) == 4

    report = quantize(source, out, "w4a16", layers="self_attn=fp8", force=True)
    assert rounded(report) == {"q_proj", "k_proj", "v_proj", "o_proj"}


@pytest.mark.parametrize(("factor", "again"), [(2, set()), (3, {"gate_proj", "up_proj"})])
def test_a_fused_set_gets_one_global_scale(source, out, factor, again):
    layout = modelopt_nvfp4(lambda name: 3e-5 * (factor if "up_proj" in name else 1))
    values = write_foreign(source, layout, shards=5)
    report = quantize(source, out, "nvfp4a16")
    assert rounded(report) == again
    assert any("the source's differ" in note for note in report.notes) == bool(again)
    stored = read_tensors(out)
    gate, up = (stored[f"model.layers.0.mlp.{x}_proj.weight_global_scale"] for x in ("gate", "up"))
    assert gate == up
    if not again:
        assert_holds(out, values, rtol=1e-6)  # The global scale is stored as its inverse.


def test_scales_too_small_to_halve_are_not_halved(source, out):
    layer, settings = modelopt_nvfp4(lambda name: 2.0 ** (-14 if "up_proj" in name else -15))
    stored, _ = encoded(layer)
    stored["model.layers.0.mlp.gate_proj.weight_scale"][-1, -1] = 3 * 2**-9
    report = quantize(write_model(source, stored, quantization_config=settings), out, "nvfp4a16")
    assert rounded(report) == {"gate_proj", "up_proj"}


def test_the_scales_of_inputs_and_of_the_cache_are_carried_over(source, out):
    layer, settings = modelopt_nvfp4()
    stored, values = encoded(layer)
    stored[f"{Q_PROJ}.input_scale"] = np.array(2**-6, np.float32)
    for name, scale in (("k", 0.25), ("v", 0.125)):
        stored[f"{ATTENTION}.{name}_proj.{name}_scale"] = np.array(scale, np.float32)
    write_model(source, stored, dtype="bfloat16")
    settings = {"quantization": settings | {"kv_cache_quant_algo": "FP8"}}
    (source / "hf_quant_config.json").write_text(json.dumps(settings))

    report = quantize(source, out, "nvfp4", loader="vllm")
    assert_exact(report, out, values)
    assert not any("dropped" in note for note in report.notes)
    result = read_tensors(out)
    assert (result[f"{ATTENTION}.k_scale"], result[f"{ATTENTION}.v_scale"]) == (0.25, 0.125)
    assert read_json(out)["quantization_config"]["kv_cache_scheme"]["type"] == "float"
    assert result[f"{ATTENTION}.v_proj.input_global_scale"] == 2**6  # The largest of its set.
    assert result[f"{DOWN_PROJ}.input_global_scale"] == 2**8


@pytest.mark.parametrize(
    ("layout", "scheme", "options", "words"),
    [
        (modelopt_nvfp4(input_scale=None), "nvfp4", {}, "nvfp4 needs --data"),
        (modelopt_fp8("FP8"), "nvfp4", {}, "nvfp4 needs --data"),
        (modelopt_fp8("FP8"), "w8a8-static", {}, "needs --calibration"),
        (modelopt_nvfp4(), "nvfp4", {"kv_cache": "fp8"}, "--kv-cache needs --data"),
    ],
)
def test_scales_that_the_source_lacks_still_need_data(source, out, layout, scheme, options, words):
    write_foreign(source, layout)
    with pytest.raises(ValueError, match=words):
        quantize(source, out, scheme, **options)


def test_native_fp8_goes_to_compressed_tensors_and_back(source, out, tmp_path):
    stored, values = as_fp8(llama(), [f"{name}.weight" for name in projections(llama())])
    write_model(source, stored, dtype="bfloat16", quantization_config=fp8_settings())
    assert_exact(quantize(source, out, "fp8-block"), out, values)
    quantize(out, tmp_path / "back", "fp8-block", format="fp8")
    assert_same_tensors(tmp_path / "back", source)


@pytest.mark.parametrize("scheme", ["w8a8", "w8a8-static", "mxfp8"])
def test_compressed_tensors_goes_to_modelslim_and_back(source, out, tmp_path, scheme):
    write_model(plain := tmp_path / "plain", llama(), dtype="bfloat16")
    ranges = dict.fromkeys(projections(llama()), (-3, 2))
    scales = write_calibration(tmp_path / "scales.json", ranges) if "static" in scheme else None
    quantize(plain, source, scheme, calibration=scales)
    values = decoded(source)
    assert_exact(quantize(source, out, scheme, format="ascend"), out, values)
    assert_exact(quantize(out, back := tmp_path / "back", scheme), back, values)
    if scales:
        name = f"{DOWN_PROJ}.input_scale"
        assert read_tensors(back)[name] == read_tensors(out)[name] == read_tensors(source)[name]


def test_gpt_oss_goes_to_compressed_tensors_and_back(source, out, tmp_path):
    shapes = {"gate_up_proj": (2, 64, 192), "down_proj": (2, 96, 64)}
    shapes |= {"gate_up_proj_bias": (2, 192), "down_proj_bias": (2, 64)}
    tensors = weights({f"model.layers.0.mlp.experts.{k}": x for k, x in shapes.items()})
    tensors |= weights({f"{ATTENTION}.o_proj.weight": (64, 64)})
    config = {"model_type": "gpt_oss", "hidden_size": 64, "num_local_experts": 2}
    quantize(write_model(tmp_path / "plain", tensors, **config), source, "mxfp4")
    options = {"format": "compressed-tensors", "loader": "lowcast"}
    assert_exact(quantize(source, out, "mxfp4", **options), out, decoded(source))
    quantize(out, tmp_path / "back", "mxfp4")
    assert_same_tensors(tmp_path / "back", source)


def test_zero_points_that_a_loader_would_misread_are_given_up(source, out):
    shapes = {"gate_proj": (64, 128), "up_proj": (64, 128), "down_proj": (128, 64)}
    experts = "model.layers.0.mlp.experts"
    tensors = weights({f"{experts}.{n}.{k}.weight": x for n in (0, 1) for k, x in shapes.items()})
    values = write_foreign(source, awq(), tensors, model_type="qwen3_moe", num_experts=2)
    report = quantize(source, out, "w4a16")
    assert [str(use) for use in report.schemes] == ["w4a16 in groups of 32"]
    assert any("not follow the source in asymmetric w4a16" in note for note in report.notes)
    assert_exact(quantize(source, out, "w4a16", loader="vllm", force=True), out, values)


@pytest.mark.parametrize("scheme", ["w4a16", "nvfp4a16", "fp8-block", "mxfp4"])
def test_our_own_output_is_repacked_to_the_same_files(source, out, tmp_path, scheme):
    quantize(write_model(tmp_path / "plain", llama()), source, scheme)
    assert all(layer.repacked for layer in quantize(source, out, scheme).layers)
    assert read_json(out) == read_json(source)
    assert_same_tensors(out, source)
