"""A packed weight holds exactly its quantized tensor, in about as many bytes."""

import copy
import pickle

import numpy as np
import pytest
import torch

import lowcast
from packed_weights import E4M3, KINDS, weight
from support import FLOAT_TYPES, assert_same_bits, at_byte_offset, normal

each_kind = pytest.mark.parametrize("kind", KINDS)


def assert_same_tensor(actual, expected):
    assert repr(actual) == repr(expected)
    assert actual.global_scale == expected.global_scale
    assert_same_bits(actual, expected)


@each_kind
@pytest.mark.parametrize("shape", [(1, 2), (37, 302), (48, 256)])
def test_it_unpacks_to_the_same_tensor(kind, shape, target):
    q = weight(kind, *shape)
    packed = lowcast.pack(q)
    assert (packed.shape, packed.format) == (shape, q.format)
    assert_same_tensor(packed.unpack(), q)


@each_kind
def test_rows_are_those_of_the_dequantized_tensor(kind, target):
    q, indices = weight(kind, 37, 302), np.array([[36, 0, 17], [17, 16, 24]])
    for dtype in FLOAT_TYPES:
        assert_same_bits(lowcast.pack(q).rows(indices, dtype), q.dequantize(dtype)[indices])


@pytest.mark.parametrize(
    "indices", [3, [], [4, 4], np.uint8([1, 0]), np.arange(5)[::-2], torch.tensor([[2]]).int()]
)
def test_any_form_of_indices(indices):
    q = weight("int4 groups", 5, 6)
    expected = q.dequantize()[np.asarray(indices).astype(int)]
    out = np.empty_like(expected)
    assert lowcast.pack(q).rows(indices, out=out) is out
    assert_same_bits(out, expected)


@pytest.mark.parametrize(
    ("indices", "error", "cause"),
    [
        ([0, 5], ValueError, "element 1 of indices is 5, but the weight has 5 rows"),
        ([-1], ValueError, "is -1"),
        ([0.5], ValueError, "whole numbers"),
        ([True, False], TypeError, "bool"),
    ],
)
def test_a_bad_index_is_named(indices, error, cause):
    with pytest.raises(error, match=f"^weight_rows: .*{cause}"):
        lowcast.pack(weight("int8 per row", 5, 6)).rows(indices)


@each_kind
def test_it_takes_about_the_bytes_of_its_codes_and_scales(kind):
    q = weight(kind, 256, 1024)
    assert q.codes.nbytes < lowcast.pack(q).nbytes < 1.05 * q.nbytes


@pytest.mark.parametrize(("rows", "boundary"), [(3, 64), (1100, 2**21)])
def test_its_bytes_start_on_a_cache_line_or_a_huge_page(rows, boundary):
    q = lowcast.QuantizedTensor(np.ones((rows, 2048), np.int8), "int8", 1)
    assert [lowcast.pack(q)._data.ctypes.data % boundary for _ in range(4)] == [0] * 4


def test_it_shares_no_memory_and_reads_any_strides():
    q = weight("int8 zero points", 20, 70)
    parts = (q.codes.copy(order="F"), at_byte_offset(q.scale, 1), q.zero_point[::-1].copy()[::-1])
    strided = lowcast.QuantizedTensor(parts[0], "int8", *parts[1:], block=(1, 32))
    packed = lowcast.pack(strided)
    for part in (*parts, packed.unpack().codes):
        part[...] = 0
    assert_same_tensor(packed.unpack(), q)


@each_kind
def test_a_pickle_holds_the_tensor_and_not_the_layout(kind):
    q = weight(kind, 20, 70)
    packed = lowcast.pack(q)
    stored = pickle.dumps(packed)
    assert packed._data[:8].tobytes() not in stored
    assert b"lowcast._" not in stored
    for again in (pickle.loads(stored), copy.deepcopy(packed)):
        assert_same_tensor(again.unpack(), q)


@pytest.mark.parametrize(
    ("q", "error", "cause"),
    [
        (normal((4, 32)), TypeError, "q must be a QuantizedTensor, not ndarray"),
        (lowcast.dynamic_quant(normal((2, 4, 32))), ValueError, "rank 2"),
        (lowcast.dynamic_quant(normal((4, 32)), "hifloat8"), ValueError, "hifloat8"),
        (lowcast.quantize(normal((4, 32)), "uint8", 1), ValueError, "uint8"),
        (lowcast.dynamic_quant(normal((4, 32)), mode="perchannel"), ValueError, r"\[4, 1\]"),
        (lowcast.dynamic_quant(normal((4, 32)), E4M3, symmetric=False), ValueError, "zero points"),
        (lowcast.dynamic_quant([[1, np.inf]]), ValueError, "NaN or Inf"),
        (lowcast.QuantizedTensor([[0x7F]], E4M3, 1), ValueError, "NaN or Inf"),
    ],
)
def test_what_cannot_be_packed_is_named(q, error, cause):
    with pytest.raises(error, match=f"^pack: .*{cause}"):
        lowcast.pack(q)


def test_it_does_not_pass_for_an_array():
    with pytest.raises(TypeError, match="a PackedWeight is not an array"):
        np.asarray(lowcast.pack(weight("MXFP4", 4, 32)))
