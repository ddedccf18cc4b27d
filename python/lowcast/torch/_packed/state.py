"""Quantized matrices and settings as the plain tensors of a ``state_dict``."""

import json
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from lowcast import QuantizedTensor
from lowcast._arrays import Array

from .._narrow_weight import NarrowWeight

REQUIRED_PARTS = ("layout", "codes", "scale")
OPTIONAL_PARTS = ("zero_point", "global_scale")


def as_tensor(array: Array) -> Tensor:
    """torch takes bfloat16 and the 8-bit floats from NumPy only as bytes."""
    raw = np.array(array, order="C").reshape(-1).view(np.uint8)
    return torch.from_numpy(raw).view(getattr(torch, array.dtype.name)).reshape(array.shape)


def as_array(tensor: Tensor) -> Array:
    """It shares the memory of a contiguous tensor on the CPU."""
    tensor = tensor.stored if isinstance(tensor, NarrowWeight) else tensor
    raw = tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy(force=True)
    array: Array = raw.view(numpy_dtype(tensor.dtype)).reshape(tensor.shape)
    return array


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def settings_tensor(settings: Mapping[str, Any]) -> Tensor:
    """JSON in bytes, since safetensors takes nothing but tensors."""
    return torch.frombuffer(bytearray(json.dumps(settings).encode()), dtype=torch.uint8)


def read_settings(tensor: Tensor) -> Any:
    return json.loads(bytes(tensor.tolist()))


def matrix_state(matrix: QuantizedTensor) -> dict[str, Tensor]:
    layout: dict[str, Any] = {"format": matrix.format, "axis": matrix.axis}
    if matrix.qscheme == "per_block_affine":
        layout["block"] = matrix.block
    parts = {name: getattr(matrix, name) for name in ("codes", "scale", *OPTIONAL_PARTS)}
    tensors = {name: as_tensor(part) for name, part in parts.items() if part is not None}
    if matrix.scale.dtype == ml_dtypes.float8_e8m0fnu:  # Not every reader of files has that type.
        tensors["scale"] = tensors["scale"].view(torch.uint8)
    return {"layout": settings_tensor(layout), **tensors}


def read_matrix(state: Mapping[str, Tensor]) -> QuantizedTensor:
    parts: dict[str, Any] = {
        name: as_array(tensor) for name, tensor in state.items() if name != "layout"
    }
    if parts["scale"].dtype == np.uint8:
        parts["scale"] = parts["scale"].view(ml_dtypes.float8_e8m0fnu)
    return QuantizedTensor(**parts, **read_settings(state["layout"]))
