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

    def read(self, layer: PlannedLayer, start: int, stop: int) -> lowcast.QuantizedTensor:
        scheme = layer.scheme
        height, width = scheme.block_rows, scheme.block_columns or layer.weight.columns
        scale = self.scale.read_rows(start // height, -(-stop // height))
        codes = self.codes.read_rows(start, stop)
        return lowcast.QuantizedTensor(codes, scheme.format, scale, block=(height, width))

    def method(self, layer: PlannedLayer, start: int, rows: Array) -> lowcast.QuantizedTensor:
        return self.read(layer, start, start + len(rows))
