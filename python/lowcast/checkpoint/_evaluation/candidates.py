"""The models that are measured: checkpoints, and the source with other weights."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from lowcast import QuantizedTensor
from lowcast.checkpoint._activations import InputRounding, rounding_of
from lowcast.checkpoint._forward.block import BlockLayer, Watcher
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._forward.rounding import dequantized, round_cached, round_input
from lowcast.checkpoint._kv_cache import Caches
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._methods.nearest import nearest
from lowcast.checkpoint._streamed import FLOAT32

# A block's codes are kept up to this many bytes. The others are asked for at each product.
_CODES_BUDGET = 256 << 20

Weights = Callable[[PlannedLayer], QuantizedTensor]


class Candidate(NamedTuple):
    model: BlockModel
    # Each block gets its own, so that what one keeps goes with the block.
    new_watcher: Callable[[], Watcher] = Watcher


def as_stored(
    model: BlockModel, roundings: Mapping[str, InputRounding], caches: Caches
) -> Candidate:
    """A checkpoint, with its inputs and caches rounded. `roundings` are by the layers' names."""
    return Candidate(model, lambda: _Rounded(roundings, caches))


def replacing(
    model: BlockModel,
    layers: Iterable[PlannedLayer],
    weights: Weights | None = None,
    *,
    with_offset: bool,
    caches: Caches | None = None,
) -> Candidate:
    """The model as it would run with these layers quantized: by `weights`, or else to nearest."""
    planned = {layer.module: layer for layer in layers}
    roundings = {
        name: rounding_of(
            x.scheme, x.input_scales, x.input_global_scale, with_offset=with_offset, module=name
        )
        for name, x in planned.items()
    }
    codes = weights or plainly_rounded
    return Candidate(model, lambda: _Replaced(roundings, caches or {}, planned, codes))


def plainly_rounded(layer: PlannedLayer) -> QuantizedTensor:
    return nearest(layer.weight.read(0, layer.weight.rows, FLOAT32), layer.scheme, layer.dtype)


class _Rounded(Watcher):
    def __init__(self, roundings: Mapping[str, InputRounding | None], caches: Caches) -> None:
        self._roundings = roundings
        self._caches = caches

    def cache(self, attention: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if (scales := self._caches.get(attention)) is None:
            return keys, values
        return round_cached(keys, scales.keys), round_cached(values, scales.values)

    def product(self, layer: BlockLayer, x: Tensor) -> Tensor:
        return self._multiply(layer, round_input(self._roundings.get(layer.name), x))

    def _multiply(self, layer: BlockLayer, x: Tensor) -> Tensor:
        return layer.multiply(x)


class _Replaced(_Rounded):
    def __init__(
        self,
        roundings: Mapping[str, InputRounding | None],
        caches: Caches,
        layers: Mapping[str, PlannedLayer],
        weights: Weights,
    ) -> None:
        super().__init__(roundings, caches)
        self._layers = layers
        self._weights = weights
        self._kept: dict[str, QuantizedTensor] = {}
        self._room = _CODES_BUDGET

    def _multiply(self, layer: BlockLayer, x: Tensor) -> Tensor:
        if layer.name not in self._layers:
            return layer.multiply(x)
        weight = dequantized(self._quantized(layer.name))
        return functional.linear(x, weight.to(x), layer.bias)

    def _quantized(self, name: str) -> QuantizedTensor:
        if name in self._kept:
            return self._kept[name]
        quantized = self._weights(self._layers[name])
        if quantized.nbytes <= self._room:
            self._room -= quantized.nbytes
            self._kept[name] = quantized
        return quantized
