"""Finds a ModelSlim layer's tensors, by the type that the description gives it."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from lowcast._files.safetensors import DTYPES, Tensor
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint._formats.modelslim_packing import transposed_nibbles
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._streamed import FLOAT32, Array, Coding, DecodedTensor, RowMajorTensor
from lowcast.checkpoint._streamed.decoded import check_matrix, fault_in

# By the number format.
_STORED_AS = {
    "int8": DTYPES["I8"],
    "int4": DTYPES["I8"],
    "float8_e4m3fn": DTYPES["F8_E4M3"],
    "float4_e2m1fn": DTYPES["U8"],
}
# A layer's tensors besides its weight. The first is the one that holds the scales.
_STATIC_PARTS = ("deq_scale", "input_scale", "input_offset", "quant_bias")
_SCALE_AND_OFFSET = ("weight_scale", "weight_offset")


def take_layer(source: str, name: str, scheme: Scheme, tensors: dict[str, Tensor]) -> DecodedTensor:
    module, codes = name.removesuffix(WEIGHT), tensors[name]
    if codes.dtype != (dtype := _STORED_AS[scheme.format]):
        raise fault_in(codes, f"is {codes.dtype.name}, and its label means {dtype.name}")
    if second := tensors.get(f"{module}.weight_scale_second"):
        raise fault_in(second, "holds a second level of scales, which lowcast cannot decode")
    needed = _needed_parts(scheme)
    if missing := [key for key in needed if f"{module}.{key}" not in tensors]:
        raise ValueError(f"{source}: tensor '{module}.{missing[0]}' is missing")
    keys = ("weight", *needed, *_SCALE_AND_OFFSET, "scale_bias")
    parts = {key: part for key in keys if (part := tensors.pop(f"{module}.{key}", None))}
    ordered, offset = list(parts.values()), parts.get("weight_offset")
    if scheme.microscaling:
        return RowMajorTensor(name, ordered, scheme.format)
    if scheme.bits == 4:
        return _RowsInPairs(name, ordered, offset)
    adjust = partial(_weight_scale, offset, parts.get("input_scale"))
    return RowMajorTensor(name, ordered, scheme.format, adjust=adjust)


def _needed_parts(scheme: Scheme) -> Sequence[str]:
    if scheme.activations == "static":
        return _STATIC_PARTS
    return _SCALE_AND_OFFSET[: 1 if scheme.microscaling else 2]


class _RowsInPairs(DecodedTensor):
    """int4 with a scale for each row, where a byte holds one column of two rows."""

    __slots__ = ("_offset",)

    def __init__(self, name: str, parts: Sequence[Tensor], offset: Tensor | None) -> None:
        codes, scale = parts[:2]
        check_matrix(codes)
        rows, columns = 2 * codes.shape[0], codes.shape[-1]
        if len(codes.shape) != 2 or columns % 2:
            raise fault_in(codes, "must be a matrix with an even number of columns")
        if scale.shape not in ((rows, 1), (rows,)):
            raise fault_in(
                scale, f"of {list(scale.shape)} must hold one scale for each of {rows} rows"
            )
        super().__init__(name, (rows, columns), parts, Coding("int4", (1, columns), scale.dtype))
        self._offset = offset

    def _codes(self, start: int, stop: int) -> Array:
        pairs = self.origin.read_rows(start // 2, -(-stop // 2)).view(np.uint8)
        rows = np.stack(transposed_nibbles(pairs[:, 0::2], pairs[:, 1::2]), axis=1)
        return rows.reshape(2 * len(pairs), -1)[start % 2 :][: stop - start]

    def _scales(self, start: int, stop: int) -> Array:
        scale = self._scale.read_elements(start, stop).reshape(-1, 1)
        return _weight_scale(self._offset, None, scale, slice(start, stop))


def _weight_scale(
    offset: Tensor | None, input_scale: Tensor | None, scale: Array, rows: slice
) -> Array:
    if offset and rows.start == 0 and offset.read().any():
        raise ValueError(f"{offset.path}: lowcast cannot decode the offsets in {offset.name!r}")
    if scale.dtype == np.int64:
        scale = scale.astype(np.uint32).view(FLOAT32)
    if input_scale is None:
        return scale
    with np.errstate(all="ignore"):  # The caller refuses a scale that is not finite.
        result: Array = scale / input_scale.read_elements(0, 1).astype(FLOAT32)
    return result
