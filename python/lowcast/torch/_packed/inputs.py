"""What a packed layer does to its input: the mode of its product, and a checkpoint's rounding."""

import functools
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lowcast import format_info

from .. import _autograd
from .._library import library, ops

if TYPE_CHECKING:
    from lowcast.checkpoint._activations import InputRounding

MODES = (None, "int8", "int8-blocks")


def default_activations(weight_format: str, rounding: "InputRounding | None") -> str | None:
    """The fastest mode of ``linear`` that adds next to nothing to the layer's error."""
    info = format_info(weight_format)
    if is_int8_per_token(rounding) and weight_format.startswith("int"):
        return "int8"
    # Beside the small error of 8-bit weights, that of int8 blocks would show.
    is_coarse = info.bits < 8 or (rounding is not None and weight_format == "int8")
    return "int8-blocks" if is_coarse else None


def is_int8_per_token(rounding: "InputRounding | None") -> bool:
    """Whether it is what the mode ``int8`` does by itself."""
    if rounding is None or rounding.format != "int8":
        return False
    return rounding.symmetric and rounding.scale is None and rounding.group_size is None


def describe(rounding: "InputRounding | None") -> str | None:
    """As text, which an exported graph and a pickle can hold."""
    return None if rounding is None else json.dumps(asdict(rounding), default=float)


@functools.lru_cache(maxsize=1 << 14)
def described(text: str) -> "InputRounding":
    from lowcast.checkpoint._activations import InputRounding  # It imports the converter.

    return InputRounding(**json.loads(text))


def _round_input(x: Tensor, rounding: str) -> Tensor:
    from lowcast.checkpoint._forward.rounding import round_input

    return round_input(described(rounding), x).contiguous() if x.numel() else _like(x, rounding)


def _like(x: Tensor, _rounding: str) -> Tensor:
    return x.new_empty(x.shape)


class _StraightThrough(_autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(_ctx: Any, call: _autograd.Call, x: Tensor, rounding: str) -> Tensor:
        return call(x, rounding)

    @staticmethod
    def backward(_ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, gradient, None

    @staticmethod
    def jvp(_ctx: Any, _call: None, tangent: Tensor, _rounding: None) -> Tensor:
        return tangent


library.define("_round_input(Tensor x, str rounding) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
library.impl("_round_input", _round_input, "CompositeExplicitAutograd")
torch.library.register_fake("lowcast::_round_input", _like, lib=library)
_autograd._differentiate(ops._round_input.default, _StraightThrough)
