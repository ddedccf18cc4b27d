"""DLPack's numbers for devices and element types, and which tensors it describes truly."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

HOST_DEVICES = (1, 3)  # The CPU, and host memory that CUDA has pinned.
CUDA = 2
CUDA_DEVICES = (CUDA, 13)  # The second is CUDA's managed memory.

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_TYPES = {
    6: "bool",
    10: ml_dtypes.float8_e4m3fn.__name__,
    11: ml_dtypes.float8_e4m3fnuz.__name__,
    12: ml_dtypes.float8_e5m2.__name__,
    13: ml_dtypes.float8_e5m2fnuz.__name__,
    14: ml_dtypes.float8_e8m0fnu.__name__,
}
# torch's float4_e2m1fn_x2: two codes to a byte, as ours are.
_PACKED_FLOAT4 = 17
_CODES = {name: code for code, name in (_KINDS | _TYPES).items()}


def dtype_of(tensor: object, code: int, bits: int) -> np.dtype[Any]:
    name = f"{_KINDS[code]}{bits}" if code in _KINDS else _TYPES.get(code)
    if code == _PACKED_FLOAT4 and bits == 8:
        name = "uint8"
    if name is None:
        raise TypeError(f"its dtype {getattr(tensor, 'dtype', code)} is not supported")
    dtype: np.dtype[Any] = np.dtype(name)
    return dtype


def code_of(dtype: np.dtype[Any]) -> int:
    for name in (dtype.name, dtype.name.rstrip("0123456789")):
        if name in _CODES:
            return _CODES[name]
    raise BufferError(f"DLPack has no type for {dtype.name}")


def exportable(tensor: Any) -> Any:
    """A tensor whose memory holds these values. torch exports an address even where none does."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return tensor
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ValueError("this subclass computes its own values; convert it to a plain tensor")
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.is_nested:
        raise ValueError("it is a nested tensor")
    if tensor.layout == torch.strided and tensor.numel() and not tensor.is_meta:
        _check_storage(tensor)
    return tensor.detach().resolve_neg()  # torch exports no parameter, and drops a lazy negation.


def lazy_form(tensor: Any) -> str | None:
    """What it is, if ``exportable`` would give a copy of it."""
    if hasattr(tensor, "is_neg") and tensor.is_neg():
        return "a negated view"
    if hasattr(tensor, "_is_zerotensor") and tensor._is_zerotensor():
        return "a lazy zero tensor"
    return None


def _check_storage(tensor: Any) -> None:
    """FSDP frees a storage under its tensors, and functionalization wraps ones that have none."""
    size = tensor.element_size()
    start = tensor.storage_offset() * size
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    has_memory = tensor.data_ptr() not in (0, start)
    if not has_memory or tensor.untyped_storage().nbytes() < start + (reach + 1) * size:
        raise ValueError("it has no memory for its elements")
