"""Checkpoints that their makers' own code writes on a CPU, which `make test-makers` installs."""

import copy
import importlib
import importlib.util
import json
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from checkpoint_files import DOWN_PROJ, write_model
from foreign_checkpoints import GPTQMODEL, assert_holds, decoded, integers
from lowcast.checkpoint import quantize

ROWS, COLUMNS, GROUP = 64, 128, 32
WEIGHT = f"{DOWN_PROJ}.weight"


def submodule(name):
    """Without the package's `__init__`, which needs an older transformers."""
    package = name.partition(".")[0]
    sys.modules.setdefault(
        package, importlib.util.module_from_spec(importlib.util.find_spec(package))
    )
    return importlib.import_module(name)


def rounded_layer(bits, symmetric, shuffled=False, least_zero=0):
    """A Linear whose weights are on a grid already, with its scales, zero points and groups."""
    codes, zeros, scale, groups, _ = integers(
        "layer", (ROWS, COLUMNS), bits, GROUP, symmetric, shuffled=shuffled
    )
    zeros, scale = zeros.clip(least_zero), scale.astype(np.float32)
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    linear.weight.data = torch.tensor((codes - zeros[:, groups]) * scale[:, groups]).float()
    return linear, torch.tensor(scale), torch.tensor(zeros).float(), torch.tensor(groups).int()


def check(folder, packed, linear, settings):
    write_model(folder, {}, quantization_config=settings | {"group_size": GROUP})
    state = {f"{DOWN_PROJ}.{key}": x.contiguous() for key, x in packed.state_dict().items()}
    save_file(state, folder / "model.safetensors")
    assert_holds(folder, {WEIGHT: linear.weight.detach().numpy()})


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
def test_autogptq(tmp_path, bits, symmetric):
    # It has no way to store a zero point of 0.
    linear, *parts = rounded_layer(bits, symmetric, shuffled=True, least_zero=1)
    layer = submodule("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    packed = layer(bits, GROUP, COLUMNS, ROWS, bias=False)
    packed.pack(linear, *parts)
    settings = {"quant_method": "gptq", "bits": bits, "sym": symmetric, "desc_act": True}
    check(tmp_path / "source", packed, linear, settings)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("format", ["gptq", "gptq_v2"])
def test_gptqmodel(tmp_path, bits, symmetric, format):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    linear, *parts = rounded_layer(bits, symmetric, shuffled=True)
    stated = {"bits": bits, "group_size": GROUP, "sym": symmetric, "desc_act": True}
    packed = TorchLinear(**stated, in_features=COLUMNS, out_features=ROWS, bias=False)
    packed.pack_original(linear, *parts)
    if format == "gptq":
        convert_gptq_v2_to_v1_format_module(packed, QuantizeConfig(**stated))
    settings = stated | GPTQMODEL | {"quant_method": "gptq", "checkpoint_format": format}
    check(tmp_path / "source", packed, linear, settings)


def test_autoawq(tmp_path):
    linear, scale, zeros, _ = rounded_layer(4, symmetric=False)
    layer = submodule("awq.modules.linear.gemm").WQLinear_GEMM
    packed = layer.from_linear(linear, 4, GROUP, scales=scale.T, zeros=zeros.T)
    check(tmp_path / "source", packed, linear, {"quant_method": "awq", "bits": 4})


@pytest.mark.parametrize(
    ("recipe", "scheme", "least_db"),
    [
        ("FP8_DEFAULT_CFG", "fp8", 28),
        ("FP8_PER_CHANNEL_PER_TOKEN_CFG", "fp8", 28),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "fp8-block", 28),
        ("INT8_WEIGHT_ONLY_CFG", "w8a16", 38),
        ("NVFP4_DEFAULT_CFG", "nvfp4", 18),
        ("W4A16_NVFP4_CFG", "nvfp4a16", 18),
        ("MXFP8_DEFAULT_CFG", "mxfp8", 28),
        ("MXFP4_DEFAULT_CFG", "mxfp4", 16),
    ],
)
def test_modelopt(tmp_path, monkeypatch, recipe, scheme, least_db):
    # It compiles a helper with this, which torch no longer has.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    config.architectures = ["LlamaForCausalLM"]
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    original = {name: x.float().numpy().copy() for name, x in model.state_dict().items()}
    mtq.quantize(model, copy.deepcopy(getattr(mtq, recipe)), lambda m: m(torch.arange(64)[None]))
    export_hf_checkpoint(model, export_dir=(source := tmp_path / "source"))
    assert json.loads((source / "hf_quant_config.json").read_text())["quantization"]["quant_algo"]

    values = decoded(source)
    assert values.keys() == original.keys()
    for name, value in values.items():
        noise = np.sum((value - original[name]) ** 2)
        assert noise <= np.sum(value**2) * 10 ** (-least_db / 10), name
    report = quantize(source, tmp_path / "out", scheme)
    assert all(layer.repacked for layer in report.layers)
    assert_holds(tmp_path / "out", values, rtol=1e-6)
