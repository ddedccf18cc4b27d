"""Checkpoints in other tools' layouts, from encoders that share no code with lowcast's readers.

An encoder takes a layer's name and shape. It draws codes and scales, and returns the layer's
tensors with the values that they stand for.
"""

import json
import zlib
from functools import partial

import numpy as np

from checkpoint_files import llama, projections, read_tensors, write_model
from lowcast.checkpoint import dequantize

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = "float8_e4m3fn"
GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:5.0.0"]}}


def random(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def words(fields, bits, dtype=np.int32):
    """Each row as one long number, its first field lowest, cut into words."""
    digits = (np.asarray(fields, np.int64)[..., None] >> np.arange(bits)) & 1
    digits = digits.reshape(len(fields), -1)
    digits = np.pad(digits, ((0, 0), (0, -digits.shape[1] % (8 * np.dtype(dtype).itemsize))))
    return np.ascontiguousarray(np.packbits(digits, 1, bitorder="little")).view(dtype)


def integers(name, shape, bits, group, symmetric, *, shuffled=False, signed=False, dtype="float16"):
    """Unsigned codes and zero points, scales, each column's group, and the values."""
    rng, (rows, columns) = random(name), shape
    groups = np.arange(columns) // (columns if group == -1 else group)
    grid = (rows, groups[-1] + 1)
    codes = rng.integers(0, 2**bits, shape)
    scale = (rng.uniform(0.5, 1.5, grid) * 0.1 / 2**bits).astype(dtype)
    zeros = np.full(grid, 2 ** (bits - 1)) if symmetric else rng.integers(0, 2**bits, grid)
    if signed:
        scale = np.where(rng.random(grid) < 0.5, scale, -scale)
    if shuffled:
        groups = rng.permutation(groups)
    values = (codes - zeros[:, groups]).astype(np.float32) * scale.astype(np.float32)[:, groups]
    return codes, zeros, scale, groups, values


def gptq_layer(name, shape, bits=4, group=32, sym=True, less="fields", word=np.int32, **more):
    """`less` says from what the first version takes its ones: fields, whole words, or nothing."""
    codes, zeros, scale, groups, values = integers(name, shape, bits, group, sym, **more)
    stored = words(zeros.T - (less == "fields"), bits, word)
    if less == "words":
        stored = stored - words(np.ones_like(zeros.T), bits, word)
    tensors = {"qweight": words(codes, bits, word).T, "qzeros": stored, "scales": scale.T}
    return tensors | {"g_idx": groups.astype(np.int32)}, values


def gptq(bits=4, group=32, sym=True, shuffled=False, less="fields", **more):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    settings |= {"desc_act": shuffled, "checkpoint_format": "gptq" if less else "gptq_v2"}
    options = {"bits": bits, "group": group, "sym": sym, "shuffled": shuffled, "less": less}
    return partial(gptq_layer, **options, **more), settings | (GPTQMODEL if less == "words" else {})


def awq(group=32):
    def across(fields):
        return words(fields.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(fields.shape), 4)

    def layer(name, shape):
        codes, zeros, scale, _, values = integers(name, shape, 4, group, False)
        return {"qweight": across(codes.T), "qzeros": across(zeros.T), "scales": scale.T}, values

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    return layer, settings | {"version": "gemm"}


def compressed(format, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    settings = {"quant_method": "compressed-tensors", "format": format, "ignore": ["lm_head"]}
    return settings | {"quantization_status": "compressed", "config_groups": {"group_0": group}}


def compressed_integers(bits=4, group=32, symmetric=True, packed=True, **more):
    def layer(name, shape):
        codes, zeros, scale, groups, values = integers(
            name, shape, bits, group, symmetric, dtype="bfloat16", **more
        )
        half, tensors = 2 ** (bits - 1), {"weight_scale": scale}
        if packed:
            tensors |= {"weight_packed": words(codes, bits), "weight_shape": np.array(shape)}
        else:
            tensors["weight"] = (codes - half).astype(np.int8)
        if not symmetric:
            plain = (zeros - half).astype(np.int8)
            tensors["weight_zero_point"] = words(zeros.T, bits).T if packed else plain
        if more.get("shuffled"):
            tensors["weight_g_idx"] = groups.astype(np.int32)
        return tensors, values

    sizes = {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    format = "pack-quantized" if packed else "int-quantized"
    return layer, compressed(format, num_bits=bits, type="int", symmetric=symmetric, **sizes)


def fp4_blocks(name, shape, overall):
    """Packed codes, their FP8 scales, and the values under a global scale that multiplies."""
    rng = random(name)
    codes = rng.integers(0, 16, shape)
    scale = rng.uniform(20, 448, (shape[0], shape[1] // 16)).astype(FP8)
    values = E2M1[codes] * (scale.astype(np.float32) * np.float32(overall)).repeat(16, 1)
    return words(codes, 4, np.uint8), scale, values


def compressed_nvfp4(overall=lambda name: 2**-15, input_scale=None):
    def layer(name, shape):
        codes, scale, values = fp4_blocks(name, shape, overall(name))
        tensors = {"weight_packed": codes, "weight_scale": scale}
        tensors["weight_global_scale"] = np.float32([1 / overall(name)])
        if input_scale:
            tensors["input_global_scale"] = np.float32([1 / input_scale])
        return tensors, values

    weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    inputs = weights | {"dynamic": "local"} if input_scale else None
    return layer, compressed("nvfp4-pack-quantized", inputs, **weights)


def modelopt_nvfp4(overall=lambda name: 2**-15, input_scale=2**-8):
    def layer(name, shape):
        codes, scale, values = fp4_blocks(name, shape, overall(name))
        tensors = {"weight": codes, "weight_scale": scale}
        tensors["weight_scale_2"] = np.array(overall(name), np.float32)
        if input_scale:
            tensors["input_scale"] = np.array(input_scale, np.float32)
        return tensors, values

    algorithm = "NVFP4" if input_scale else "W4A16_NVFP4"
    return layer, {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16}


def fp8_layer(name, shape, block):
    """A side of the block that is None stands for the whole matrix's."""
    rng, sides = random(name), [side or size for side, size in zip(block, shape, strict=True)]
    codes = (100 * rng.standard_normal(shape)).clip(-448, 448).astype(FP8)
    grid = [-(-size // side) for size, side in zip(shape, sides, strict=True)]
    scale = rng.uniform(1e-4, 3e-4, grid).astype(np.float32)
    spread = scale.repeat(sides[0], 0).repeat(sides[1], 1)[: shape[0], : shape[1]]
    return {"weight": codes, "weight_scale": scale}, codes.astype(np.float32) * spread


def modelopt_fp8(algorithm):
    block = {"FP8": (None, None), "FP8_PB_WO": (128, 128)}.get(algorithm, (1, None))

    def layer(name, shape):
        tensors, values = fp8_layer(name, shape, block)
        scale = tensors["weight_scale"]
        stored = {"FP8": scale.squeeze(), "FP8_PB_WO": scale[:, None, :, None]}
        tensors["weight_scale"] = stored.get(algorithm, scale.ravel())
        if algorithm == "FP8":
            tensors["input_scale"] = np.array(0.02, np.float32)
        return tensors, values

    return layer, {"quant_method": "modelopt", "quant_algo": algorithm}


def encoded(layer, tensors=None, modules=None):
    """A model's tensors with its projections in a layout, and the value of each float tensor."""
    tensors = llama() if tensors is None else tensors
    stored, values = dict(tensors), dict(tensors)
    for module in projections(tensors) if modules is None else modules:
        parts, values[f"{module}.weight"] = layer(module, stored.pop(f"{module}.weight").shape)
        stored |= {f"{module}.{key}": np.array(part, order="C") for key, part in parts.items()}
    return stored, values


def write_foreign(folder, layout, tensors=None, modules=None, shards=1, **config):
    """Returns the value of each tensor of the float model."""
    layer, settings = layout
    stored, values = encoded(layer, tensors, modules)
    config = {"dtype": "bfloat16", "quantization_config": settings} | config
    write_model(folder, stored, shards, **config)
    return values


def quantize_in_place(folder, layout):
    """Turns a saved float model into that layout."""
    tensors, config = read_tensors(folder), json.loads((folder / "config.json").read_text())
    return write_foreign(folder, layout, tensors, **config)


def decoded(folder):
    dequantize(folder, plain := folder.with_name(f"{folder.name}-float"), "float32", force=True)
    return read_tensors(plain)


def assert_holds(folder, values, rtol=0):
    found = decoded(folder)
    assert found.keys() == values.keys()
    for name, expected in values.items():
        np.testing.assert_allclose(found[name], expected.astype(np.float32), rtol, err_msg=name)
