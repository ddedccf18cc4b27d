"""The tensors in which compressed-tensors stores one layer."""

import numpy as np

import lowcast
from lowcast._files.safetensors import DTYPES, Spec
from lowcast.checkpoint._formats.format import Packing, nonzero_scale
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._streamed import FLOAT32, Array, DType

_WORD, _BYTE, _FP8 = DTYPES["I32"], DTYPES["U8"], DTYPES["F8_E4M3"]
_ZERO_POINT = "weight_zero_point"
# For each layout, the tensor that holds the codes.
_CODES = {
    "int-quantized": ("weight", DTYPES["I8"]),
    "float-quantized": ("weight", _FP8),
    "pack-quantized": ("weight_packed", _WORD),
    "mxfp8-quantized": ("weight", _FP8),
    "mxfp4-pack-quantized": ("weight_packed", _BYTE),
    "nvfp4-pack-quantized": ("weight_packed", _BYTE),
}


def layout_of(scheme: Scheme) -> str:
    """What a config calls the `format`."""
    if scheme.has_global_scale:
        return "nvfp4-pack-quantized"
    if scheme.microscaling:
        return "mxfp4-pack-quantized" if scheme.is_packed else "mxfp8-quantized"
    if scheme.is_packed:
        return "pack-quantized"
    return "int-quantized" if scheme.is_integer else "float-quantized"


class CompressedLinear(Packing):
    __slots__ = ()

    def specs(self) -> dict[str, Spec]:
        scheme, shape = self.layer.scheme, self.layer.weight.shape
        (rows, columns), (key, dtype) = shape, _CODES[layout_of(scheme)]
        scale_shape = scheme.scale_shape(shape)
        specs = {
            key: Spec(dtype, (rows, columns * scheme.bits // (8 * dtype.itemsize))),
            "weight_scale": Spec(self._scale_dtype, scale_shape),
        }
        if not scheme.symmetric:
            specs[_ZERO_POINT] = Spec(_WORD, (-(-rows // scheme.codes_per_word), scale_shape[1]))
        if scheme.has_global_scale:
            specs["weight_global_scale"] = Spec(FLOAT32, (1,))
        return specs

    def encode(self, quantized: lowcast.QuantizedTensor, start: int) -> dict[str, Array]:
        scheme, codes = self.layer.scheme, quantized.codes
        key, dtype = _CODES[layout_of(scheme)]
        if dtype == _WORD:
            # From two's complement to a count from the least code.
            codes = codes.view(_BYTE) ^ np.uint8(0x88 if scheme.bits == 4 else 0x80)
        if self._scale_dtype.itemsize == 1:
            scale = quantized.scale.view(self._scale_dtype)
        else:
            scale = nonzero_scale(quantized).astype(self._scale_dtype)
        parts = {key: codes.view(dtype), "weight_scale": scale}
        if not scheme.symmetric:
            given = 0 if quantized.zero_point is None else quantized.zero_point
            parts[_ZERO_POINT] = _words_down_columns(np.broadcast_to(given, scale.shape), scheme)
        if scheme.has_global_scale and start == 0:
            parts["weight_global_scale"] = _divisor(quantized.global_scale)
        return parts

    @property
    def row_multiple(self) -> int:
        return self.layer.scheme.row_multiple

    def position(self, key: str, start: int) -> int:
        if key == _ZERO_POINT:  # Its last row may be partly padding.
            return start // self.row_multiple * self.specs()[key].shape[1]
        return super().position(key, start)

    def constants(self) -> dict[str, Array]:
        layer = self.layer
        if layer.scheme.is_packed and layer.scheme.is_integer:
            return {"weight_shape": np.array(layer.weight.shape, np.int64)}
        if layer.scheme.activations == "local":
            return {"input_global_scale": _divisor(layer.input_global_scale)}
        if scales := layer.input_scales:
            return {"input_scale": np.array([scales.symmetric_scale], layer.dtype)}
        return {}

    @property
    def _scale_dtype(self) -> DType:
        scheme = self.layer.scheme
        if scheme.has_global_scale:
            return _FP8
        if scheme.microscaling:
            return _BYTE
        return self.layer.repacking.scale_dtype if self.layer.repacking else self.layer.dtype


def _divisor(global_scale: Array | float | None) -> Array:
    """lowcast's global scales multiply, and this format's divide."""
    assert global_scale is not None
    return np.array([1 / np.float32(global_scale)], FLOAT32)


def _words_down_columns(zero_points: Array, scheme: Scheme) -> Array:
    """Each word holds the zero points of consecutive rows, the first in its lowest bits."""
    count = scheme.codes_per_word
    unsigned = (zero_points + (1 << scheme.bits - 1)).astype(np.uint32)
    padded = np.pad(unsigned, ((0, -len(unsigned) % count), (0, 0)))
    shifts = np.arange(0, 32, scheme.bits, dtype=np.uint32)[:, None]
    fields = padded.reshape(-1, count, padded.shape[1]) << shifts
    words: Array = np.bitwise_or.reduce(fields, axis=1).view(_WORD)
    return words
