"""torch_npu's dtype arguments, and how it stores formats that torch has no dtype for."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lowcast._ascend.dtype_numbers import name_of

from . import rules

# Each of these maps the name of a dtype to that of lowcast's format.
INT8 = {"int8": "int8"}
INT4 = {"quint4x2": "int4", "int4": "int4"}
FLOAT8 = {"float8_e5m2": "float8_e5m2", "float8_e4m3fn": "float8_e4m3fn"}
HIFLOAT8 = {"hifloat8": "hifloat8"}
FLOAT4 = {"float4_e2m1fn_x2": "float4_e2m1fn", "float4_e1m2fn_x2": "float4_e1m2fn"}


def format_of(argument: str, code: int, formats: Mapping[str, str], where: str = "") -> str:
    return formats[rules.one_of(argument, name_of(code), list(formats), where)]


def torch_dtype(argument: str, code: int, allowed: Sequence[str], where: str = "") -> torch.dtype:
    return getattr(torch, rules.one_of(argument, name_of(code), allowed, where))


def typed(argument: str, tensor: Tensor, code: int | None) -> tuple[Tensor, str]:
    """Returns the tensor as ``lowcast.torch`` takes it, and the name of the dtype that it holds.

    ``code``, the value of ``argument``, may say what a tensor of plain bytes stands for.
    """
    stored = rules.dtype_name(tensor.dtype)
    name = stored if code is None else name_of(code)
    if name != stored and not (stored in ("uint8", "int8") and name in _BYTE_STORAGE):
        raise ValueError(f"{argument} is {name}, which a tensor of {stored} cannot hold")
    return tensor.view(_BYTE_STORAGE.get(name, tensor.dtype)), name


_BYTE_STORAGE = {
    **dict.fromkeys([*INT4, *HIFLOAT8, *FLOAT4], torch.uint8),
    **{name: getattr(torch, name) for name in [*FLOAT8, "float8_e8m0fnu"]},
}


def check_packable(name: str, x: Tensor, format: str) -> None:
    if format == "int4" and (x.dim() == 0 or x.shape[-1] % 8 != 0):
        raise ValueError(
            f"{name}'s last axis must be divisible by 8 for int4, but its shape is {list(x.shape)}"
        )


def packed(codes: Tensor, format: str) -> Tensor:
    """The quantizers return int4 eight to an int32, where lowcast has two to a byte."""
    if format != "int4":
        return codes
    words = codes.unflatten(-1, (codes.shape[-1] // 4, 4)).contiguous()
    return words.view(torch.int32).squeeze(-1)


def unpacked(words: Tensor) -> Tensor:
    return words.unsqueeze(-1).view(torch.uint8).flatten(-2)
