"""How ModelSlim stores a layer of each of its types."""

import numpy as np

import lowcast
from lowcast._files.activation_scales import InputScales
from lowcast._files.safetensors import DTYPES, Spec
from lowcast._models import roles
from lowcast.checkpoint._formats.format import Packing, nonzero_scale
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._streamed import FLOAT32, Array

# Where devices share a layer's columns, it has a sum for each of this many runs of them.
MOST_DEVICES = 16
# The NPU splits an input code into two int4, the lower one less this. `scale_bias` makes up for it.
_INPUT_SHIFT = 8


def packing_of(layer: PlannedLayer) -> Packing:
    if layer.input_scales is not None:
        return _Static(layer, layer.input_scales)
    if layer.scheme.microscaling:
        return _Microscaled(layer)
    return _Int4(layer) if layer.scheme.bits == 4 else _Int8(layer)


def column_runs(module: str) -> int:
    """Those that `scale_bias` has a sum for."""
    return MOST_DEVICES if roles.last_part(module) in roles.SPLIT_BY_COLUMNS else 1


def transposed_nibbles(first: Array, second: Array) -> tuple[Array, Array]:
    """Two bytes hold a 2x2 matrix of int4: as its rows if they held its columns, and back."""
    return (first & 0x0F) | (second << 4), (first >> 4) | (second & 0xF0)


class _Int8(Packing):
    __slots__ = ()

    def specs(self) -> dict[str, Spec]:
        column = Spec(FLOAT32, (self.layer.weight.rows, 1))
        weight = Spec(DTYPES["I8"], self.layer.weight.shape)
        return {"weight": weight, "weight_scale": column, "weight_offset": column}

    def encode(self, quantized: lowcast.QuantizedTensor, start: int) -> dict[str, Array]:
        scale = nonzero_scale(quantized)
        offset = np.zeros_like(scale)
        return {"weight": quantized.codes, "weight_scale": scale, "weight_offset": offset}


class _Int4(_Int8):
    """A byte holds one column of two rows, with the even row in its low half."""

    __slots__ = ()

    @property
    def row_multiple(self) -> int:
        return 2

    def specs(self) -> dict[str, Spec]:
        rows, columns = self.layer.weight.shape
        return super().specs() | {
            "weight": Spec(DTYPES["I8"], (rows // 2, columns)),
            "scale_bias": Spec(FLOAT32, (rows, column_runs(self.layer.module))),
        }

    def encode(self, quantized: lowcast.QuantizedTensor, start: int) -> dict[str, Array]:
        codes = quantized.codes.view(np.uint8)
        pairs = np.stack(transposed_nibbles(codes[0::2], codes[1::2]), axis=-1)
        runs = quantized.dequantize().reshape(len(codes), column_runs(self.layer.module), -1)
        return super().encode(quantized, start) | {
            "weight": pairs.view(np.int8),
            "scale_bias": _INPUT_SHIFT * runs.sum(-1),
        }


class _Microscaled(Packing):
    __slots__ = ()

    def specs(self) -> dict[str, Spec]:
        scheme, (rows, columns) = self.layer.scheme, self.layer.weight.shape
        dtype = DTYPES["F8_E4M3" if scheme.bits == 8 else "U8"]
        return {
            "weight": Spec(dtype, (rows, columns * scheme.bits // 8)),
            "weight_scale": Spec(DTYPES["U8"], scheme.scale_shape((rows, columns))),
        }

    def encode(self, quantized: lowcast.QuantizedTensor, start: int) -> dict[str, Array]:
        codes = quantized.codes.view(self.specs()["weight"].dtype)
        return {"weight": codes, "weight_scale": quantized.scale.view(np.uint8)}


class _Static(Packing):
    """The NPU computes `(input codes @ weight.T + quant_bias) * deq_scale`."""

    __slots__ = ("_input",)

    def __init__(self, layer: PlannedLayer, input_scales: InputScales) -> None:
        super().__init__(layer)
        weight, bias = layer.weight, layer.bias
        if bias is not None and bias.shape != (weight.rows,):
            raise weight.refusal(f"has {weight.rows} rows, but a bias of {list(bias.shape)}")
        self._input = input_scales

    def specs(self) -> dict[str, Spec]:
        rows = (self.layer.weight.rows,)
        return {
            "weight": Spec(DTYPES["I8"], self.layer.weight.shape),
            "deq_scale": Spec(DTYPES["I64"] if self.layer.dtype == np.float16 else FLOAT32, rows),
            "quant_bias": Spec(DTYPES["I32"], rows),
        }

    def encode(self, quantized: lowcast.QuantizedTensor, start: int) -> dict[str, Array]:
        layer, codes = self.layer, quantized.codes
        bias = np.zeros(len(codes))
        if layer.bias is not None:
            whole = layer.bias.read(0, layer.bias.rows, DTYPES["F64"])
            bias = whole.ravel()[start : start + len(codes)]
        with np.errstate(all="ignore"):  # What went wrong shows in the result.
            scale = np.float32(self._input.scale) * nonzero_scale(quantized).ravel()
            shift = np.rint(
                bias / scale - self._input.offset * codes.sum(1, np.int32).astype(float)
            )
        if not (np.isfinite(scale).all() and (np.abs(shift) < 2**31).all()):
            raise layer.weight.refusal(
                f"has a bias that int32 cannot hold at the input scale {self._input.scale:.3g}; "
                f"--ignore {layer.module} leaves the layer in float",
            )
        if layer.dtype == np.float16:
            scale = scale.view(np.uint32).astype(np.int64)
        return {"weight": codes, "deq_scale": scale, "quant_bias": shift.astype(np.int32)}

    def constants(self) -> dict[str, Array]:
        return {
            "input_scale": np.array([self._input.scale], FLOAT32),
            "input_offset": np.array([self._input.offset], FLOAT32),
        }
