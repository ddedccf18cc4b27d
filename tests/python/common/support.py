"""Test data, layouts and exact comparison."""

import os
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np

import lowcast

FLOAT_TYPES = ["float32", "float16", "bfloat16"]
FLOAT8_FORMATS = ["float8_e4m3fn", "float8_e5m2", "hifloat8"]
DYNAMIC_FORMATS = ["int8", "int4", *FLOAT8_FORMATS]
ENCODABLE_FORMATS = [name for name in lowcast.formats() if lowcast.format_info(name).roundings]


def normal(shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def uniform(low, high, shape, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


def every_value(dtype):
    """Each bit pattern of an 8-bit or a 16-bit type."""
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


def channels_last(array):
    axis = 0 if array.ndim == 3 else 1
    return np.moveaxis(np.moveaxis(array, axis, -1).copy(), -1, axis)


def is_channels_last(array):
    return np.moveaxis(array, 0 if array.ndim == 3 else 1, -1).flags.c_contiguous


def at_byte_offset(array, offset):
    """A copy that starts this many bytes past a 64-byte boundary."""
    memory = np.zeros(array.nbytes + 64 + offset, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    moved = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def to_torch(array):
    import torch

    if array.dtype == ml_dtypes.bfloat16 or array.dtype.name.startswith("float8"):
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def arrays_of(result):
    """The arrays in any operator's result."""
    if isinstance(result, lowcast.QuantizedTensor):
        result = (result.codes, result.scale, result.zero_point, result.global_scale)
    if not isinstance(result, tuple):
        return [] if result is None else [np.asarray(result)]
    return [array for part in result for array in arrays_of(part)]


def assert_same_bits(actual, expected):
    """Compares arrays or whole results. Unlike ==, it tells zeros and NaNs apart by their bits."""
    for got, wanted in zip(arrays_of(actual), arrays_of(expected), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if got.tobytes() != wanted.tobytes():
            np.testing.assert_array_equal(
                got.view(f"u{got.itemsize}"), wanted.view(f"u{got.itemsize}")
            )


def run_python(source, **variables):
    """Runs a new interpreter that sees no LOWCAST_ variable but these."""
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("LOWCAST_")}
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=inherited | variables,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


def output_of(source, **variables):
    process = run_python(source, **variables)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()
