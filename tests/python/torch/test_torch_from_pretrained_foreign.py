"""`from_pretrained` on other tools' checkpoints, against the values that were encoded in them."""

import json

import numpy as np
import pytest
import torch

import foreign_checkpoints as foreign
from checkpoint_files import read_tensors, write_model
from lowcast import checkpoint
from lowcast.torch import PackedEmbedding, PackedExperts, PackedLinear, from_pretrained
from quantized_models import error_of, output_of
from text_models import save_model

LAYOUTS = {
    "GPTQ, shuffled": foreign.gptq(sym=False, shuffled=True),
    "GPTQ, 3 bits": foreign.gptq(bits=3),
    "AWQ": foreign.awq(),
    "compressed-tensors, shuffled": foreign.compressed_integers(8, symmetric=False, shuffled=True),
    # Each layer has a global scale of its own, so an expert's gate and up cannot be one matrix.
    "NVFP4": foreign.compressed_nvfp4(lambda name: 2**-15 * (1 + len(name) % 3), 2**-8),
    "ModelOpt NVFP4": foreign.modelopt_nvfp4(),
    "ModelOpt FP8": foreign.modelopt_fp8("FP8"),
}


def float_model(kind, folder, values, config):
    tensors = {name: x.astype(np.float32) for name, x in values.items()}
    return kind.from_pretrained(write_model(folder, tensors, **config))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_stays_packed(tmp_path, layout, family):
    folder = tmp_path / "model"
    kind = type(save_model(family, folder, num_hidden_layers=1))
    config = json.loads((folder / "config.json").read_text())
    values = foreign.quantize_in_place(folder, LAYOUTS[layout])
    expected = output_of(float_model(kind, tmp_path / "float", values, config))
    model = from_pretrained(folder, activations="float")
    block = model.model.layers[0]
    assert not [x for x in block.self_attn.parameters() if x.ndim > 1]
    assert family == "llama" or isinstance(block.mlp.experts, PackedExperts)
    assert error_of(output_of(model), expected) < 1e-4
    assert error_of(output_of(from_pretrained(folder)), expected) < 0.1


def test_gpt2s_transposed_layers_stay_packed(tmp_path):
    kind = type(save_model("gpt2", tmp_path / "source", num_hidden_layers=1))
    config = json.loads((tmp_path / "source/config.json").read_text())
    tensors = read_tensors(tmp_path / "source")
    names = [name for name, x in tensors.items() if ".h." in name and x.ndim == 2]
    tensors |= {name: tensors[name].T for name in names}
    modules = [name.removesuffix(".weight") for name in names]
    layout = foreign.gptq(shuffled=True)
    values = foreign.write_foreign(tmp_path / "model", layout, tensors, modules, **config)
    values |= {name: np.ascontiguousarray(values[name].T) for name in names}
    model = from_pretrained(tmp_path / "model", activations="float")
    assert sum(isinstance(module, PackedLinear) for module in model.modules()) == 4
    expected = float_model(kind, tmp_path / "float", values, config)
    assert error_of(output_of(model), output_of(expected)) < 1e-4


def test_a_quantized_embedding_serves_its_tied_head(tmp_path):
    kind = type(save_model("llama", tmp_path / "source", num_hidden_layers=1))
    config = json.loads((tmp_path / "source/config.json").read_text())
    tensors, layout = read_tensors(tmp_path / "source"), foreign.compressed_integers()
    modules = ["model.embed_tokens"]
    values = foreign.write_foreign(tmp_path / "model", layout, tensors, modules, **config)
    model = from_pretrained(tmp_path / "model", activations="float")
    assert isinstance(model.model.embed_tokens, PackedEmbedding)
    assert model.lm_head.quantized is model.model.embed_tokens.quantized
    expected = float_model(kind, tmp_path / "float", values, config)
    assert error_of(output_of(model), output_of(expected)) < 1e-4


@pytest.mark.parametrize(
    ("family", "scheme", "format"),
    [
        ("gpt_oss", "mxfp4", "gpt-oss"),
        ("qwen3_moe", "fp8-block", "fp8"),
        ("mixtral", "w4a8", "ascend"),
    ],
)
def test_the_experts_of_each_written_format_stay_packed(tmp_path, family, scheme, format):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 256}
    kind = type(save_model(family, tmp_path / "source", torch.bfloat16, **sizes))
    checkpoint.quantize(
        tmp_path / "source", tmp_path / "out", scheme, format=format, loader="lowcast"
    )
    checkpoint.dequantize(tmp_path / "out", tmp_path / "float", "float32")
    model = from_pretrained(tmp_path / "out", activations="float")
    experts = model.model.layers[0].mlp.experts
    assert isinstance(experts[1].up_proj, PackedLinear)
    assert error_of(output_of(model), output_of(kind.from_pretrained(tmp_path / "float"))) < 1e-4
