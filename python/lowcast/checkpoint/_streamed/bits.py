"""Integers that are narrower than a byte, packed with their lowest bits first."""

import numpy as np

from lowcast.checkpoint._streamed.tensors import Array


def holding_format(bits: int, columns: int) -> str:
    """That of a `QuantizedTensor` for rows of such integers."""
    return "int4" if bits <= 4 and columns % 2 == 0 else "int8"


def unpack(packed: Array, bits: int) -> Array:
    """Each row's fields as bytes, with those that only fill its last word."""
    rows = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return rows
    words: Array = rows
    if 8 % bits:  # Eight fields fill `bits` bytes.
        runs = np.pad(rows, ((0, 0), (0, -rows.shape[1] % bits))).reshape(len(rows), -1, bits)
        words = np.pad(runs, ((0, 0), (0, 0), (0, 8 - bits))).view(np.uint64)[..., 0]
    fields = np.empty((*words.shape, 8 // bits if words is rows else 8), np.uint8)
    for place in range(fields.shape[-1]):
        fields[..., place] = words >> words.dtype.type(place * bits)
    return fields.reshape(len(rows), -1) & np.uint8((1 << bits) - 1)


def centered(fields: Array, bits: int) -> Array:
    """Signed integers from ones that are stored plus half their range."""
    return (fields - np.uint8(1 << bits - 1)).view(np.int8)


def as_codes(values: Array, format: str) -> Array:
    """Bytes that each hold one code, as a `QuantizedTensor` of that format takes them."""
    if format != "int4":
        return np.ascontiguousarray(values).view(np.int8)
    pairs = np.ascontiguousarray(values).view(np.uint16)
    joined: Array = pairs & np.uint16(0x0F) | pairs >> np.uint16(4) & np.uint16(0xF0)
    return joined.astype(np.uint8)


def from_codes(codes: Array, format: str) -> Array:
    """The reverse of `as_codes`."""
    if format != "int4":
        return codes.view(np.int8)
    return centered(unpack(codes ^ np.uint8(0x88), 4), 4)


def offset_codes(packed: Array, bits: int, columns: int) -> Array:
    """Codes from rows of integers that are stored plus half their range."""
    format = holding_format(bits, columns)
    if (bits, format) == (4, "int4"):
        return packed.view(np.uint8)[:, : columns // 2] ^ np.uint8(0x88)
    return as_codes(centered(unpack(packed, bits)[:, :columns], bits), format)
