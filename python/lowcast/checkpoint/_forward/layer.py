"""A stored matrix, and the watcher through which every product with one goes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lowcast.checkpoint._forward.reading import read_rows, read_whole
from lowcast.checkpoint._streamed import StreamedTensor

# Few enough to stay in the cache between being read and being used.
_HEAD_SLICE_ROWS = 512


@dataclass(eq=False)
class BlockLayer:
    """One matrix of the checkpoint, whatever transformers joins it with or splits it into.

    Attributes:
        name: The module's name in the checkpoint. A tied head has its own.
        bias: What the product adds. It is None where the model adds its bias afterwards.
        is_head: It gives the logits. The product then never holds its weight whole.
    """

    name: str
    stored: StreamedTensor = field(repr=False)
    dtype: torch.dtype
    device: torch.device
    # Gives what the function reads, and may keep it for the next time.
    keep: Callable[["BlockLayer", Callable[[], Tensor]], Tensor] = field(repr=False)
    bias: Tensor | None = field(default=None, repr=False)
    is_conv1d: bool = False
    is_expert: bool = False
    is_head: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        """`(N, K)`."""
        rows, columns = self.stored.shape
        return (columns, rows) if self.is_conv1d else (rows, columns)

    @property
    def weight(self) -> Tensor:
        """The source's values as `[N, K]`, read at the first need. Do not change them."""
        matrix = self.keep(self, lambda: read_whole(self.stored, self.dtype).to(self.device))
        return matrix.T if self.is_conv1d else matrix

    def multiply(self, x: Tensor) -> Tensor:
        """The float model's product."""
        if not self.is_head or self.is_conv1d:
            return functional.linear(x, self.weight.to(x.dtype), self.bias)
        rows = self.shape[0]
        result = x.new_empty(*x.shape[:-1], rows)
        for start in range(0, rows, _HEAD_SLICE_ROWS):
            stop = min(start + _HEAD_SLICE_ROWS, rows)
            weight = read_rows(self.stored, start, stop, self.dtype).to(x)
            bias = None if self.bias is None else self.bias[start:stop]
            result[..., start:stop] = functional.linear(x, weight, bias)
        return result

    def multiply_back(self, gradient: Tensor) -> Tensor:
        """From the gradient of the product to that of its input."""
        if not self.is_head or self.is_conv1d:
            return gradient @ self.weight.to(gradient.dtype)
        rows, result = self.shape[0], gradient.new_zeros(*gradient.shape[:-1], self.shape[1])
        for start in range(0, rows, _HEAD_SLICE_ROWS):
            stop = min(start + _HEAD_SLICE_ROWS, rows)
            weight = read_rows(self.stored, start, stop, self.dtype).to(gradient)
            result += gradient[..., start:stop] @ weight
        return result


class Watcher:
    """Sees a pass through the model, and may change it. This one runs the float model."""

    def product(self, layer: BlockLayer, x: Tensor) -> Tensor:
        """From `[..., K]` to `[..., N]`, with the layer's bias. An expert gets its own tokens."""
        return layer.multiply(x)

    def bypass(self, layer: BlockLayer, x: Tensor) -> None:
        """The input of a block's Linear layer whose own code does something else than a product."""

    def cache(self, attention: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """What an attention stores, and then attends to. `BlockModel.watch_caches` turns it on."""
        return keys, values

    def route(self, router: str, output: Any) -> Any:
        """A router's output. To give back that of another pass is to repeat its routing."""
        return output
