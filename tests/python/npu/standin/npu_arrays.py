"""Calling torch_npu with NumPy arrays, so that its results meet the NumPy oracles."""

import numpy as np
import torch
import torch_npu

from support import to_torch

FLOAT8_CODES = {"float8_e5m2": 291, "float8_e4m3fn": 292, "hifloat8": 290}


def to_npu(value):
    return to_torch(value.copy()).npu() if isinstance(value, np.ndarray) else value


def to_numpy(tensor):
    assert tensor.is_npu and tensor.is_contiguous()
    raw = tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()
    return raw.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)


def call(name, *args, **kwargs):
    result = getattr(torch_npu, name)(
        *map(to_npu, args), **{key: to_npu(value) for key, value in kwargs.items()}
    )
    return tuple(map(to_numpy, result)) if isinstance(result, tuple) else to_numpy(result)


def stored(codes, format):
    """The oracles' codes as the quantizers return them: int4 is eight to an int32."""
    return np.ascontiguousarray(codes).view("<i4") if format == "int4" else codes


def integers(shape, dtype="int8", seed=0, low=-128, high=128):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)
