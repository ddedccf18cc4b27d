"""Whole models in other tools' layouts: measured, loaded, repacked, and run in transformers."""

import shutil

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import foreign_checkpoints as foreign
import lowcast.torch
from checkpoint_files import DOWN_PROJ, read_tensors, write_model
from foreign_checkpoints import assert_holds, awq, decoded, gptq, modelopt_fp8, modelopt_nvfp4
from lowcast.checkpoint import evaluate, quantize
from text_models import save_model
from whole_measures import TOKENS, assert_agrees, load, measures, outputs, write_records

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
EXPERT_SIZES = SIZES | {"moe_intermediate_size": 128}
LAYOUTS = {
    "gptq": gptq(sym=False, shuffled=True, signed=True),
    "awq": awq(),
    "modelopt": modelopt_nvfp4(input_scale=None),
}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign-models")
    save_model("llama", folder / "plain", torch.bfloat16, **SIZES)
    write_records(folder / "text.jsonl")
    return folder


@pytest.fixture
def in_layout(work, tmp_path):
    """The model in a layout, and its values as a float model."""

    def make(layout):
        folder = shutil.copytree(work / "plain", tmp_path / "source")
        assert_holds(folder, foreign.quantize_in_place(folder, layout))
        return folder, tmp_path / "source-float"

    return make


def distance(model, expected):
    with torch.no_grad():
        found = model(TOKENS).logits.float()
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_is_measured_and_loaded_as_its_values(work, in_layout, name):
    folder, plain = in_layout(LAYOUTS[name])
    expected = outputs(load(plain))
    (found,) = evaluate(work / "plain", folder, work / "text.jsonl").checkpoints
    assert_agrees(found, measures(outputs(load(work / "plain")), expected))
    model = lowcast.torch.from_pretrained(folder, dtype=torch.float32, activations="float")
    assert distance(model, expected.logits) < 1e-3


@pytest.mark.parametrize(
    ("layout", "scheme", "limit"),
    [(awq(), "w4a16", 0.04), (modelopt_fp8("FP8_PB_WO"), "fp8-block", 0.15)],
)
def test_transformers_takes_scales_of_another_type(in_layout, tmp_path, layout, scheme, limit):
    folder, plain = in_layout(layout)
    assert all(layer.repacked for layer in quantize(folder, tmp_path / "out", scheme).layers)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.dtype == torch.bfloat16
    assert distance(model, outputs(load(plain)).logits) < limit


def test_transformers_takes_experts_with_scales_of_another_type(tmp_path):
    save_model("qwen3_moe", folder := tmp_path / "source", torch.bfloat16, **EXPERT_SIZES)
    assert_holds(folder, foreign.quantize_in_place(folder, gptq()))
    assert all(layer.repacked for layer in quantize(folder, tmp_path / "out", "w4a16").layers)
    expected = outputs(load(tmp_path / "source-float")).logits
    assert distance(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), expected) < 0.15
    model = lowcast.torch.from_pretrained(folder, dtype=torch.float32, activations="float")
    assert distance(model, expected) < 1e-3


def test_data_is_not_used_where_it_could_only_harm(work, in_layout, tmp_path):
    folder, plain = in_layout(awq())
    report = quantize(folder, tmp_path / "out", "w4a16", data=work / "text.jsonl")
    assert report.fitting is None
    assert any("The data is not used" in note for note in report.notes)
    assert_holds(tmp_path / "out", read_tensors(plain))
    with pytest.raises(ValueError, match="leave out --size"):
        quantize(folder, tmp_path / "sized", "w4a16", data=work / "text.jsonl", size="1GB")


def test_data_gives_input_scales_and_leaves_the_codes(work, in_layout, tmp_path):
    folder, plain = in_layout(modelopt_nvfp4(input_scale=None))
    report = quantize(folder, out := tmp_path / "out", "nvfp4", data=work / "text.jsonl")
    assert report.fitting and all(layer.repacked and not layer.fitted for layer in report.layers)
    assert read_tensors(out)[f"{DOWN_PROJ}.input_global_scale"] != 1
    assert_holds(out, read_tensors(plain))


def test_data_fits_only_the_layers_that_must_be_rounded(work, in_layout, tmp_path):
    folder, plain = in_layout(awq())
    options = {"data": work / "text.jsonl", "layers": "mlp=mxfp4", "loader": "lowcast"}
    report = quantize(folder, out := tmp_path / "out", "w4a16", **options)
    assert all(layer.fitted == ("mlp" in layer.name) != layer.repacked for layer in report.layers)
    before, after = read_tensors(plain), decoded(out)
    assert all((after[name] == before[name]).all() == ("mlp" not in name) for name in before)


def group(bits, kind="int", size=32, **more):
    return {"num_bits": bits, "type": kind, "strategy": "group", "group_size": size} | more


@pytest.mark.parametrize(
    ("format", "arguments"),
    [
        *(("pack-quantized", group(bits, symmetric=False)) for bits in (2, 3, 4, 5, 8)),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("int-quantized", group(4)),
        ("naive-quantized", {"num_bits": 8, "strategy": "tensor", "symmetric": False}),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "tensor"}),
        ("mxfp8-quantized", group(8, "float", scale_dtype="torch.uint8")),
        ("mxfp4-pack-quantized", group(4, "float", scale_dtype="torch.uint8")),
        ("mxfp6-pack-quantized", group(6, "float", scale_dtype="torch.uint8")),
        (
            "nvfp4-pack-quantized",
            group(4, "float", 16, strategy="tensor_group", scale_dtype="torch.float8_e4m3fn"),
        ),
    ],
)
def test_what_compressed_tensors_itself_packs(tmp_path, format, arguments):
    weight = torch.randn(44, 128, generator=torch.Generator().manual_seed(0)) + 0.3
    args = QuantizationArgs(**arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    blocks = weight.reshape(44, -1, args.group_size or 128)
    low, high = weight.aminmax() if args.strategy == "tensor" else blocks.aminmax(dim=-1)
    overall = generate_gparam(*weight.aminmax()) if args.strategy == "tensor_group" else None
    scale, zeros = calculate_qparams(low, high, args, global_scale=overall)
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zeros}
    state |= {} if overall is None else {"weight_global_scale": overall}
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, scheme)

    folder = write_model(
        tmp_path / "source", {}, quantization_config=foreign.compressed(format, **arguments)
    )
    named = {f"{DOWN_PROJ}.{key}": part.contiguous() for key, part in stored.items()}
    save_file(named, folder / "model.safetensors")
    expected = compressor.decompress(stored, scheme)["weight"]
    rtol = 2**-7 if expected.dtype == torch.bfloat16 else 1e-6
    assert_holds(folder, {f"{DOWN_PROJ}.weight": expected.float().numpy()}, rtol)
