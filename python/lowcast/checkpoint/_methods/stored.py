"""Reads back the codes that were fitted to data, a few rows at a time."""

from dataclasses import dataclass

import lowcast
from lowcast._files.activation_scales import InputScales
from lowcast._files.safetensors import Tensor
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._streamed import Array


@dataclass(frozen=True, slots=True)
class StoredLayer:
    """A `FittedLayer` whose codes and scales are in a file."""

    codes: Tensor
    scale: Tensor
    tokens: int
    is_nearest: bool
    input_scales: InputScales | None
    is_rescaled: bool
    input_global_scale: float | None
    zero_point: Tensor | None
    global_scale: float | None

    def read(self, layer: PlannedLayer, start: int, stop: int) -> lowcast.QuantizedTensor:
        scheme = layer.scheme
        height, width = scheme.block_rows, scheme.block_columns or layer.weight.columns
        blocks = start // height, -(-stop // height)
        return lowcast.QuantizedTensor(
            self.codes.read_rows(start, stop),
            scheme.format,
            self.scale.read_rows(*blocks),
            None if self.zero_point is None else self.zero_point.read_rows(*blocks),
            block=(height, width),
            global_scale=self.global_scale,
        )

    def method(self, layer: PlannedLayer, start: int, rows: Array) -> lowcast.QuantizedTensor:
        return self.read(layer, start, start + len(rows))
