"""A small quantized checkpoint as one input of the fuzzer: settings, a line break, and a shard."""

import json

import numpy as np

import foreign_checkpoints as foreign
from checkpoint_files import DOWN_PROJ, weights
from lowcast._files.model_files import open_model
from lowcast.checkpoint._source import read_source
from lowcast.checkpoint._streamed import FLOAT32

_LAYOUTS = (
    foreign.gptq(3, 16, sym=False, shuffled=True),
    foreign.gptq(group=16, less="words", signed=True),
    foreign.awq(16),
    foreign.compressed_integers(group=16, symmetric=False, shuffled=True),
    foreign.compressed_integers(5, -1, symmetric=False, packed=False),
    foreign.compressed_nvfp4(input_scale=0.5),
    foreign.modelopt_nvfp4(),
    foreign.modelopt_fp8("FP8_PB_WO"),
)


def read(path):
    """Some faults show only once the weights or the scales of the inputs are read."""
    settings, _, shard = path.read_bytes().partition(b"\n")
    folder = path.with_name(f"{path.name}-model")
    folder.mkdir(exist_ok=True)
    files = {"config.json": b'{"quantization_config": %s}' % settings, "model.safetensors": shard}
    for name, content in files.items():
        (folder / name).unlink(missing_ok=True)
        (folder / name).write_bytes(content)
    source = read_source(str(folder), open_model(str(folder)))
    if stored := source.stored:
        stored.format.input_roundings(stored)
    decoded = [tensor for tensor in source.tensors if tensor.is_decoded]
    return [(tensor, tensor.read(0, tensor.rows, FLOAT32)) for tensor in decoded]


def use(contents, _):
    for tensor, values in contents:
        assert values.shape == (tensor.rows, tensor.columns)
        if tensor.coding and tensor.smooth_scales() is None:
            order = tensor.column_order()
            last = tensor.read_codes(tensor.rows - 1, tensor.rows).dequantize()
            np.testing.assert_array_equal(
                last, values[-1:] if order is None else values[-1:, order]
            )


def seeds(path):
    folder = path.with_name("seed")
    for layout in _LAYOUTS:
        foreign.write_foreign(folder, layout, weights({f"{DOWN_PROJ}.weight": (8, 32)}))
        shard = (folder / "model.safetensors").read_bytes()
        yield path.write_bytes(json.dumps(layout[1]).encode() + b"\n" + shard)
