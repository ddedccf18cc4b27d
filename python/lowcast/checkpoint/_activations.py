"""How a loader rounds a layer's input, as data."""

from dataclasses import dataclass, replace
from typing import Literal

import lowcast
from lowcast._files.activation_scales import InputScales
from lowcast._models import roles
from lowcast.checkpoint._schemes import Scheme

INT8, FP8, FP4 = "int8", "float8_e4m3fn", "float4_e2m1fn"


@dataclass(frozen=True)
class InputRounding:
    """The codes are `x / scale + offset`, clamped and rounded."""

    format: str
    # Given if it is static. Otherwise each token has its own, or each group of its columns.
    scale: float | None = None
    offset: int = 0
    group_size: int | None = None
    # If false, each scale that is found as the model runs comes with an offset.
    symmetric: bool = True
    # The largest magnitude maps to half of int8's range, 127.5, as in compressed-tensors.
    spans_all_codes: bool = False
    # NVFP4's: each group's scale is an 8-bit float times this. compressed-tensors has its inverse.
    global_scale: float | None = None
    # Each group's scale is a power of two, by this rule of `mx_quant`.
    scale_rule: Literal["floor", "even", "ceil"] | None = None
    # With such scales, a tie goes away from zero, and not to the even code.
    ties_away: bool = False

    @property
    def limits(self) -> tuple[float, float]:
        info = lowcast.format_info(self.format)
        return float(info.min), float(info.max)


def rounding_of(
    scheme: Scheme,
    scales: InputScales | None = None,
    global_scale: float | None = None,
    *,
    with_offset: bool,
    module: str = "",
) -> InputRounding | None:
    """That of a planned layer, given its input's scales. `with_offset` is Ascend's arithmetic."""
    if (format := scheme.input_format) is None:
        return None
    if scheme.activations == "static" and scales and not scales.per_token:
        if with_offset:
            return InputRounding(format, scales.scale, scales.offset)
        return InputRounding(format, scales.symmetric_scale)
    if scheme.activations == "local":
        return InputRounding(format, group_size=scheme.block_columns, global_scale=global_scale)
    if scheme.microscaling:
        rounding = InputRounding(format, group_size=scheme.block_columns, scale_rule="floor")
        return _as_in_vllm_ascend(rounding, module) if with_offset else rounding
    group_size = scheme.block_columns if scheme.activations == "group" else None
    return InputRounding(format, group_size=group_size, spans_all_codes=not with_offset)


def _as_in_vllm_ascend(rounding: InputRounding, module: str) -> InputRounding:
    """It asks for FP4's ties in dense layers alone, and its routing call rounds FP8's scales up."""
    if not roles.ROUTED_EXPERT.match(module):
        return replace(rounding, ties_away=rounding.format == FP4)
    reads_routed_rows = roles.last_part(module) not in roles.SPLIT_BY_COLUMNS
    is_ceiled = reads_routed_rows and rounding.format == FP8
    return replace(rounding, scale_rule="ceil") if is_ceiled else rounding
