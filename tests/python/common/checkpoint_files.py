"""Small checkpoints that need no model's code, and what is in the folders that hold them."""

import json
import math
import os
import zlib

import numpy as np

from lowcast._files import activation_scales, safetensors
from lowcast._files.activation_scales import ActivationScales, InputScales
from lowcast._files.model_files import open_model
from support import normal

SCHEMES = ["w8a8", "fp8", "fp8-block", "w4a16", "mxfp8", "mxfp4", "nvfp4a16", "w8a16"]
INDEX = "model.safetensors.index.json"
Q_PROJ, DOWN_PROJ = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"


def weights(shapes, dtype="bfloat16"):
    """Random, with rows of unlike sizes, so that a scale in the wrong place shows."""

    def draw(name, shape):
        seed = zlib.crc32(name.encode())
        sizes = np.exp(0.5 * normal((*shape[:-1], 1), seed=seed + 1))
        return (0.02 * normal(shape, seed=seed) * sizes).astype(dtype)

    return {name: draw(name, shape) for name, shape in shapes.items()}


def llama(layers=1, hidden=128, inner=256, keys=128, dtype="bfloat16"):
    block = {
        "input_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (hidden, hidden),
        "self_attn.q_proj.bias": (hidden,),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, hidden),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    shapes = {f"model.layers.{n}.{k}": shape for n in range(layers) for k, shape in block.items()}
    return weights({"model.embed_tokens.weight": (40, hidden)} | shapes, dtype)


def projections(tensors):
    return [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]


def write_model(folder, tensors, shards=1, **config):
    """Tensors are dealt out in turn, so that those of one layer are in different shards."""
    folder.mkdir(parents=True, exist_ok=True)
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    weight_map = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        safetensors.write(
            folder / file, {k: x for k, x in tensors.items() if weight_map[k] == file}
        )
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    return folder


def write_zeros(folder, shards, **config):
    """A bfloat16 model of any size in sparse files, given each shard's shapes."""
    folder.mkdir()
    for number, shapes in enumerate(shards):
        entries, end = {}, 0
        for name, shape in shapes.items():
            start, end = end, end + 2 * math.prod(shape)
            entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        header, path = json.dumps(entries).encode(), folder / f"{number:03}.safetensors"
        path.write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(path, 8 + len(header) + end)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    return folder


def write_calibration(path, ranges):
    """Min-max scales for each module's least and greatest input."""
    layers = {}
    for name, (low, high) in ranges.items():
        low, high = min(low, 0), max(high, 0)
        scale = (high - low) / 255
        layers[name] = InputScales(max(-low, high) / 127, scale, -128 - round(low / scale))
    activation_scales.write(path, ActivationScales("a model", "minmax", 16, layers))
    return path


def as_fp8(tensors, names, block=(128, 128), scale_dtype="float32"):
    """DeepSeek's form of the named weights, and every tensor's value in that form."""
    stored, values = dict(tensors), dict(tensors)
    for name in names:
        weight = tensors[name].astype(np.float32)
        rows, columns = (
            np.arange(0, size, step) for size, step in zip(weight.shape, block, strict=True)
        )
        amax = np.maximum.reduceat(np.maximum.reduceat(np.abs(weight), rows, 0), columns, 1)
        scale = amax / 448 if scale_dtype == "float32" else 2 ** np.ceil(np.log2(amax / 448))
        spread = np.kron(scale, np.ones(block, np.float32))[: len(weight), : weight.shape[1]]
        stored[name] = (weight / spread).astype("float8_e4m3fn")
        stored[f"{name}_scale_inv"] = scale.astype(scale_dtype)
        values[name] = stored[name].astype(np.float32) * spread
    return stored, values


def fp8_settings(block=(128, 128)):
    return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}


def read_tensors(folder):
    return {tensor.name: tensor.read() for tensor in open_model(str(folder)).tensors}


def read_json(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def group_of(folder, module):
    """The config group that compressed-tensors gives a Linear of this name, or None for float."""
    import torch
    from compressed_tensors.utils.match import is_match

    settings, layer = read_json(folder)["quantization_config"], torch.nn.Linear(1, 1)
    groups = settings["config_groups"].values()
    matching = [g for g in groups if is_match(module, layer, g["targets"], settings["ignore"])]
    assert len(matching) <= 1, "loaders differ in which of several groups they take"
    return matching[0] if matching else None


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def sqnr_db(exact, near):
    exact, near = (np.asarray(x).astype(np.float64) for x in (exact, near))
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.sum(exact**2) / np.sum((exact - near) ** 2))
