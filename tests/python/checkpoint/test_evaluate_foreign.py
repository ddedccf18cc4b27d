"""`evaluate` on checkpoints as other tools write them: what it applies, and what it refuses."""

import re
import shutil

import pytest
import torch

from checkpoint_files import read_tensors
from lowcast import checkpoint
from lowcast.checkpoint._evaluation import measure
from text_models import save_model
from whole_measures import (
    assert_agrees,
    edit_settings,
    edit_tensors,
    load,
    measures,
    outputs,
    write_records,
)

SIZES = {"hidden_size": 128, "head_dim": 64, "num_hidden_layers": 2}
DESCRIPTION = "quant_model_description.json"
LAYER = "model.layers.0.mlp.up_proj"
STATIC = {"strategy": "tensor", "dynamic": False}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign")
    source, scales = folder / "source", folder / "scales.json"
    save_model("llama", source, **SIZES)
    checkpoint.calibrate(source, write_records(folder / "text.jsonl"), output=scales)
    for scheme in ("w8a8", "fp8", "fp8-block", "w4a16"):
        checkpoint.quantize(source, folder / scheme, scheme)
    checkpoint.quantize(source, folder / "ascend", "w8a8", format="ascend")
    checkpoint.quantize(
        source, folder / "ascend-static", "w8a8-static", format="ascend", calibration=scales
    )
    return folder


@pytest.fixture
def copy_of(work, tmp_path):
    return lambda name: shutil.copytree(work / name, tmp_path / name)


@pytest.fixture
def refusal(work, monkeypatch):
    monkeypatch.setattr(measure, "measure", lambda *_, **__: pytest.fail("the work began"))

    def check(folder, words):
        with pytest.raises(ValueError, match=f"^{re.escape(str(folder))}: .*{re.escape(words)}"):
            checkpoint.evaluate(work / "source", [work / "w8a8", folder], work / "text.jsonl")

    return check


def measured(work, folder):
    return checkpoint.evaluate(work / "source", folder, work / "text.jsonl").checkpoints[0]


def check_against(work, folder, model):
    assert_agrees(measured(work, folder), measures(outputs(load(work / "source")), outputs(model)))


def set_groups(folder, *changes):
    """Each group is the checkpoint's first, for the class Linear, with these changes."""

    def edit(settings):
        first = settings["config_groups"]["group_0"] | {"targets": ["Linear"]}
        settings["config_groups"] = {
            f"group_{number}": first
            | change
            | {"input_activations": inputs and first["input_activations"] | inputs}
            for number, change in enumerate(changes)
            for inputs in [change.get("input_activations", first["input_activations"])]
        }

    edit_settings(folder, edit)


def add_to_layers(folder, pattern=".*", **tensors):
    def edit(stored):
        for name in [name for name in stored if re.fullmatch(rf"{pattern}\.weight_scale", name)]:
            for key, tensor in tensors.items():
                stored[name.replace("weight_scale", key)] = tensor.clone()

    edit_tensors(folder, edit)


def test_smoothed_norms_and_dynamic_offsets(work, copy_of):
    def smooth(tensors):
        tensors["model.layers.0.post_attention_layernorm.weight"] *= 1.05

    folder = copy_of("w8a8")
    edit_tensors(folder, smooth)
    set_groups(folder, {"input_activations": {"symmetric": False}})
    check_against(work, folder, load(folder))


def test_a_mix_by_name_by_pattern_and_by_class(work, copy_of):
    folder = copy_of("w8a8")
    set_groups(
        folder,
        {"input_activations": {"strategy": "group", "group_size": 32}},
        {"targets": ["re:.*mlp"], "input_activations": STATIC | {"symmetric": False}},
        {"targets": [LAYER], "input_activations": None},
    )
    scales = {"input_scale": torch.tensor([0.03]), "input_zero_point": torch.tensor([-40]).char()}
    add_to_layers(folder, f"(?!{LAYER}).*mlp.*", **scales)
    check_against(work, folder, load(folder))


@pytest.mark.parametrize(
    ("scheme", "block", "activations"),
    [("fp8-block", [128, 128], "dynamic"), ("fp8", None, "dynamic"), ("fp8", None, "static")],
)
def test_the_fp8_method_measures_as_the_same_model_in_compressed_tensors(
    scheme, block, activations, work, copy_of
):
    def relabel(settings):
        settings.clear()
        settings.update(quant_method="fp8", weight_block_size=block, activation_scheme=activations)

    folder = copy_of(scheme)
    if activations == "static":
        set_groups(folder, {"input_activations": STATIC})
        add_to_layers(folder, input_scale=torch.tensor([0.005]))
    model = load(folder)
    edit_settings(folder, relabel)
    check_against(work, folder, model)


@pytest.mark.parametrize("name", ["ascend", "ascend-static"])
def test_modelslim_rounds_as_the_npu_does(name, work, tmp_path):
    checkpoint.dequantize(work / name, tmp_path / "decoded", "float32")
    model, stored = load(tmp_path / "decoded"), read_tensors(work / name)
    for path, module in model.named_modules():

        def rounded(_, inputs, path=path):
            (x,), offset = inputs, stored.get(f"{path}.input_offset", torch.zeros(1)).item()
            static = stored.get(f"{path}.input_scale")
            scale = x.abs().amax(-1, keepdim=True) / 127 if static is None else static.item()
            return (((x / scale).round() + offset).clamp(-128, 127) - offset) * scale

        if path.endswith("_proj"):
            module.register_forward_pre_hook(rounded)
    assert (f"{LAYER}.input_offset" in stored) == (name == "ascend-static")
    check_against(work, work / name, model)


def test_a_quantized_head_has_its_input_rounded(work, copy_of):
    def add_head(tensors):
        weight = tensors["model.embed_tokens.weight"]
        scale = tensors["lm_head.weight_scale"] = weight.abs().amax(1, keepdim=True) / 127
        tensors["lm_head.weight"] = (weight / scale).round().char()

    folder = copy_of("w8a8")
    edit_tensors(folder, add_head)
    set_groups(folder, {})
    edit_settings(folder, lambda settings: settings.update(ignore=[]))
    config = folder / "config.json"
    config.write_text(config.read_text().replace('embeddings": true', 'embeddings": false'))
    check_against(work, folder, load(folder))


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ([{"output_activations": {"num_bits": 8}}], "the output_activations of group_0"),
        ([{}, {"weights": None}], "the input_activations of group_1, which has no weights"),
        ([{"input_activations": {"num_bits": 4}}], "int4 in the input_activations"),
        ([{"input_activations": {"type": "float", "symmetric": False}}], "asymmetric float8"),
        ([{"input_activations": {"scale_dtype": "torch.uint8"}}], "the scale_dtype torch.uint8"),
        ([{"input_activations": {"strategy": "tensor"}}], "dynamic scales by tensor"),
        ([{"input_activations": STATIC}], "input_scale' is missing"),
        ([{"targets": ["re:("]}], "the target 're:(' of group_0"),
        ([{"targets": [LAYER]}, {"targets": [], "input_activations": None}], "no config group"),
        ([{}, {"targets": ["re:renamed"], "input_activations": None}], "group_1 match no layer"),
    ],
)
def test_a_group_that_would_be_measured_wrongly_is_refused(groups, words, copy_of, refusal):
    set_groups(folder := copy_of("w8a8"), *groups)
    refusal(folder, words)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("w4a16", {"kv_cache_scheme": {"num_bits": 8}}, "the kv_cache_scheme"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "a transform_config"),
        ("fp8", {"quant_method": "fp8", "scale_fmt": "ue5m3"}, "the scale_fmt 'ue5m3'"),
        ("fp8", {"quant_method": "fp8", "kv_cache_scheme": "dynamic"}, "the kv_cache_scheme"),
        ("ascend", {"kv_cache_type": "C8"}, f"kv_cache_type in its {DESCRIPTION}"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused(name, settings, words, copy_of, refusal):
    file = DESCRIPTION if name == "ascend" else "config.json"
    edit_settings(folder := copy_of(name), lambda own: own.update(settings), file)
    refusal(folder, words)


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("model.norm.bias", [0.5] * 128, "the added tensor 'model.norm.bias'"),
        (f"{LAYER}.div.mul_scale", [2.0] * 128, "the added tensor"),
        (f"{LAYER}.input_scale", [0.1, 0.2], "more than one value in"),
        (f"{LAYER}.input_scale", [0.0], "must be a positive number"),
        (f"{LAYER}.input_offset", [300.0], "must be an int8 number"),
    ],
)
def test_a_tensor_that_is_not_applied_is_refused(name, values, words, copy_of, refusal):
    edit_tensors(
        folder := copy_of("ascend-static"), lambda t: t.update({name: torch.tensor(values)})
    )
    refusal(folder, words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"vocab_size": 100}, "its vocabulary's size is 100, and the source's is 96"),
        ({"num_hidden_layers": 3}, "its number of blocks is 3"),
        ({"intermediate_size": 64}, "the shape of model.layers.0.mlp.gate_proj is [64, 128]"),
    ],
)
def test_another_model_is_refused(changes, words, tmp_path, refusal):
    save_model("llama", tmp_path / "other", **SIZES | changes)
    refusal(tmp_path / "other", words)
