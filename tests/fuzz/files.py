"""Fuzzes the readers of lowcast's files: each must give a usable result, or a ValueError.

Usage: files.py CORPUS [libFuzzer's options]. An input's first byte chooses the reader.
"""

import inspect
import sys
from pathlib import Path

import atheris
import checkpoints
import numpy as np

import lowcast
from lowcast._files import activation_scales, bounded_json, safetensors
from lowcast._ops import quantization, tensor_file
from lowcast.checkpoint import _formats, _source, _streamed

# Atheris's import hook does not see the modules of an editable install.
READING = tuple(package.__name__ for package in (_formats, _source, _streamed))
for module in (
    *(activation_scales, bounded_json, quantization, safetensors, tensor_file),
    *(module for name, module in list(sys.modules.items()) if name.startswith(READING)),
):
    classes = (each for _, each in inspect.getmembers(module, inspect.isclass))
    for owner in (module, *classes):
        for function in filter(inspect.isfunction, list(vars(owner).values())):
            if function.__module__ == module.__name__:
                atheris.instrument_func(function)


def use_safetensors(header, _):
    for tensor in header.tensors.values():
        assert tensor.as_bytes().read().size == tensor.nbytes
        if tensor.dtype not in safetensors.PACKED_BITS:
            assert tensor.read().shape == tensor.shape


def use_tensor(q, copy):
    q.save(copy)
    again = lowcast.QuantizedTensor.load(copy)
    assert q.dequantize().tobytes() == again.dequantize().tobytes()


def use_calibrator(calibrator, copy):
    assert sum(calibrator.bins()[1].tolist()) == calibrator.count
    calibrator.save(copy)
    assert lowcast.Calibrator.load(copy).count == calibrator.count
    if calibrator.count:
        scale, offset = calibrator.result()
        assert 0 < scale[0] < np.inf and np.isfinite(offset[0])


def use_scales(scales, copy):
    activation_scales.write(copy, scales)
    assert activation_scales.read(copy) == scales


def seed_tensors(path):
    x = np.linspace(-3, 5, 128, dtype=np.float32).reshape(2, 64)
    image = x.reshape(1, 4, 8, 4).transpose(0, 3, 1, 2)
    for q in (
        lowcast.quantize(image, "uint8", 0.1, 3),
        lowcast.quantize(x, "int4", [0.1, 0.2], axis=0),
        lowcast.dynamic_quant(x, symmetric=False),
        lowcast.block_quant(x, "hifloat8", (2, 16)),
        lowcast.mx_quant(x, "float4_e2m1fn"),
        lowcast.nvfp4_quant(x),
    ):
        yield q.save(path)


def seed_calibrators(path):
    for values in ([], [1.0, 1.5], [-0.1, 0.3]):
        yield lowcast.Calibrator().update(np.float32(values)).save(path)


def seed_scales(path):
    layers = {"layers.0.up": activation_scales.InputScales(0.03, 0.02, -12)}
    scales = activation_scales.ActivationScales("model", "ifmr", 64, layers)
    yield activation_scales.write(path, scales)


# How to read a file, how to use what it gave, and how to write good files one after another.
READERS = [
    (safetensors.read_header, use_safetensors, seed_tensors),
    (lowcast.QuantizedTensor.load, use_tensor, seed_tensors),
    (lowcast.Calibrator.load, use_calibrator, seed_calibrators),
    (activation_scales.read, use_scales, seed_scales),
    (checkpoints.read, checkpoints.use, checkpoints.seeds),
]


def main(corpus, scratch):
    path = scratch / "file"
    for kind, (_, _, seeds) in enumerate(READERS):
        for i, _ in enumerate(seeds(path)):
            (corpus / f"seed-{kind}-{i}").write_bytes(bytes([kind]) + path.read_bytes())

    def try_one(data):
        read, use, _ = READERS[sum(data[:1]) % len(READERS)]
        path.unlink()  # Overwriting would make the file system flush it.
        path.write_bytes(data[1:])
        try:
            contents = read(path)
        except ValueError as error:
            assert str(path) in str(error)
        else:
            use(contents, scratch / "copy")

    atheris.Setup(sys.argv, try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path.cwd())
