"""How a loader rounds a layer's input, as data."""

from dataclasses import dataclass

import lowcast
from lowcast._files.activation_scales import InputScales
from lowcast.checkpoint._schemes import Scheme

INT8, FP8 = "int8", "float8_e4m3fn"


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

    @property
    def limits(self) -> tuple[float, float]:
        info = lowcast.format_info(self.format)
        return float(info.min), float(info.max)


def rounding_of(
    scheme: Scheme, scales: InputScales | None, *, with_offset: bool
) -> InputRounding | None:
    """That of a planned layer. `with_offset` stands for Ascend's arithmetic."""
    if scheme.activations is None:
        return None
    if scheme.activations == "static" and scales and not scales.per_token:
        if with_offset:
            return InputRounding(scheme.format, scales.scale, scales.offset)
        return InputRounding(scheme.format, scales.symmetric_scale)
    group_size = scheme.block_columns if scheme.activations == "group" else None
    return InputRounding(scheme.format, group_size=group_size, spans_all_codes=not with_offset)
