"""Each format's encoding and decoding, as standard operators."""

import numpy as np
from onnx import TensorProto

import lowcast
from lowcast._ascend.dtype_numbers import CODES_PER_WORD, AscendType

from ._builder import Builder

_NIBBLE_WEIGHTS = 16 ** np.arange(CODES_PER_WORD)
_GREATEST_FLOAT_IN_INT32 = float(2**31 - 128)


def encode(b: Builder, value: str, to: AscendType) -> str:
    """The operators' saturating cast from float32: NaN gives code 0."""
    info = lowcast.format_info(to.name)
    value = b("Where", b("IsNaN", value), 0.0, value)
    if to == AscendType.int32:
        codes = b("Round", b("Clip", value, float(info.min), _GREATEST_FLOAT_IN_INT32))
        is_over = b("Greater", value, _GREATEST_FLOAT_IN_INT32)
        return b("Where", is_over, np.int32(info.max), b.cast(codes, to.element))
    value = b("Clip", value, float(info.min), float(info.max))
    if to == AscendType.hifloat8:
        return _encode_hifloat8(b, value)
    if to in (AscendType.float8_e4m3fn, AscendType.float8_e5m2):
        return b.cast(value, to.element)
    codes = b.cast(b("Round", value), to.element)
    return _pack_int4(b, codes) if to == AscendType.int4 else codes


def decode(b: Builder, codes: str, source: AscendType) -> str:
    """To float32."""
    if source == AscendType.hifloat8:
        table = lowcast.decode(np.arange(256, dtype=np.uint8), "hifloat8")
        return b("Gather", table, b.cast(codes, TensorProto.INT32))
    if source == AscendType.int4:
        codes = _unpack_int4(b, codes)
    return b.cast(codes, TensorProto.FLOAT)


def _encode_hifloat8(b: Builder, value: str) -> str:
    """ONNX has no such type, so this searches the format's 127 finite magnitudes by halves."""
    magnitudes = np.sort(lowcast.decode(np.arange(128, dtype=np.uint8), "hifloat8"))
    # Ties go away from zero. The last magnitude is Inf, and so is its lower bound.
    lower_bounds = b("Identity", np.append(np.float32(0), (magnitudes[:-1] + magnitudes[1:]) / 2))
    magnitude = b("Abs", value)
    found = b("Identity", np.int32(0))
    for step in (64, 32, 16, 8, 4, 2, 1):
        further = b("Add", found, np.int32(step))
        found = b("Where", b("Less", magnitude, b("Gather", lower_bounds, further)), found, further)
    found = b("Where", b("Less", value, 0.0), b("Add", found, np.int32(128)), found)
    return b("Gather", lowcast.cast(np.append(magnitudes, -magnitudes), "hifloat8"), found)


def _pack_int4(b: Builder, codes: str) -> str:
    words = b("Div", b.extents(codes, -1), [CODES_PER_WORD])
    grouped = b.reshape(codes, b.extents(codes, 0, -1), words, [CODES_PER_WORD])
    # Two's complement, but for the top nibble, whose sign is the word's.
    wrap = np.array([16] * (CODES_PER_WORD - 1) + [0], np.int32)
    nibbles = b("Where", b("Less", grouped, np.int32(0)), b("Add", grouped, wrap), grouped)
    return b.reduce("ReduceSum", b("Mul", nibbles, _NIBBLE_WEIGHTS.astype(np.int32)), [-1])


def _unpack_int4(b: Builder, words: str) -> str:
    unsigned = b("Add", b.cast(b.unsqueeze(words, -1), TensorProto.INT64), np.int64(2**32))
    shifted = b("Div", unsigned, _NIBBLE_WEIGHTS.astype(np.int64))
    codes = b("Sub", b("Mod", b("Add", shifted, np.int64(8)), np.int64(16)), np.int64(8))
    width = b("Mul", b.extents(words, -1), [CODES_PER_WORD])
    return b.reshape(codes, b.extents(words, 0, -1), width)
