"""A QuantizedTensor's rows, against NumPy's indexing of its values."""

import pickle

import numpy as np
import pytest
import torch

import lowcast
from row_indices import QUANTIZERS, random_cases
from support import assert_same_bits, channels_last, normal

X = normal((6, 8))


def rebuilt(q):
    """The constructor checks that the codes, the scales and the granularity fit each other."""
    return pickle.loads(pickle.dumps(q))


@pytest.mark.parametrize("name", QUANTIZERS)
def test_rows_dequantize_as_the_rows_of_the_values(name):
    for q, indices in random_cases(name, count=25):
        values = q.dequantize()
        assert len(q) == len(values)
        for index in indices:
            rows = q[index]
            assert_same_bits(rows.dequantize(), values[index])
            assert_same_bits(rebuilt(rows).dequantize("bfloat16"), q.dequantize("bfloat16")[index])
            if rows.shape and len(rows):
                assert_same_bits(rows[-1].dequantize(), values[index][-1])
                assert_same_bits(rows[1:].dequantize(), values[index][1:])
        for row, expected in zip(q, values, strict=True):
            assert_same_bits(row.dequantize(), expected)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[1:3], [2, 0], 1])
def test_channels_last_codes(index):
    q = lowcast.quantize(channels_last(normal((3, 2, 4, 5))), "uint8", [0.1, 0.2], [9, 99], axis=1)
    assert_same_bits(q[index].dequantize(), q.dequantize()[index])


def test_rows_are_what_quantizing_them_alone_gives():
    assert_same_bits(lowcast.dynamic_quant(X)[1:4], lowcast.dynamic_quant(X[1:4]))
    assert lowcast.dynamic_quant(X)[[4, 1]].axis == 0
    assert lowcast.dynamic_quant(X)[2].qscheme == "per_tensor_affine"
    blocks = lowcast.block_quant(X, "int4", (2, 4))
    assert_same_bits(blocks[2:], lowcast.block_quant(X[2:], "int4", (2, 4)))
    assert (blocks[2:].block, blocks[1:].block) == ((2, 4), (1, 4))


@pytest.mark.parametrize(
    "index",
    [
        ...,
        (),
        np.s_[1, :],
        np.s_[1:, ...],
        np.int8(-2),
        np.array(3),
        range(1, 4),
        [],
        np.s_[:: 10**30],
        np.s_[-9::-1],
        np.array([5, 0], np.uint64),
        np.array([-1], np.int8),
        torch.tensor([3]),
        torch.tensor([[0, -1]]),
        torch.arange(6) > 3,
        [True, False] * 3,
    ],
    ids=repr,
)
def test_other_forms_of_an_index(index):
    q = lowcast.block_quant(X, "int8", (4, 4))
    as_numpy = index.numpy() if isinstance(index, torch.Tensor) else index
    assert_same_bits(q[index].dequantize(), q.dequantize()[as_numpy])


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (6, "index 6 is out of range for 6 rows"),
        (-7, "index -7 is out of range"),
        ([0, 6], "index 6 is out of range"),
        (np.array([2**64 - 1], np.uint64), "is out of range"),
        ([True, False], r"a mask must have shape \[6\], not \[2\]"),
        (True, "a mask must have shape"),
        (np.s_[:, 1], "only rows"),
        (np.s_[..., :4], "only rows"),
        (np.s_[1, :, :], "too many indices"),
        (1.0, "an index must be .*, not 1.0"),
        (None, "an index must be .*, not None"),
        ([0.5], "not an array of float64"),
        (np.zeros((1,) * 8, int), "rank 9, and the limit is 8"),
    ],
)
def test_a_bad_index_is_refused(index, cause):
    with pytest.raises(IndexError, match=f"^QuantizedTensor: .*{cause}"):
        lowcast.dynamic_quant(X)[index]


def test_a_4_bit_vector_stays_packed_only_in_whole_bytes():
    row = lowcast.dynamic_quant(X, "int4")[0]
    assert (row.format, row[2:6].format, row[1:5].format, row[3].format) == (
        "int4",
        "int4",
        "int8",
        "int8",
    )


def test_a_slice_is_a_view_and_an_index_array_gives_a_copy():
    for q in (lowcast.dynamic_quant(X), lowcast.quantize(X, "int8", 0.1)):
        for index, is_view in ((np.s_[::2], True), (1, True), ([1, 2], False)):
            assert np.shares_memory(q[index].codes, q.codes) == is_view
            assert np.shares_memory(q[index].scale, q.scale) == is_view


def test_rows_as_out_fill_the_whole_tensor():
    q = lowcast.block_quant(X * 9, "int8", (4, 4))
    for rows in (np.s_[:4], np.s_[4:]):
        lowcast.block_quant(X[rows], "int8", (4, 4), out=q[rows])
    assert_same_bits(q, lowcast.block_quant(X, "int8", (4, 4)))


@pytest.mark.parametrize(
    ("quantize", "rows"),
    [
        (lambda x, **out: lowcast.quantize(x, "int8", abs(x).max() / 127, **out), np.s_[:2]),
        (lambda x, **out: lowcast.dynamic_quant(x, mode="perchannel", **out), np.s_[:2]),
        (lambda x, **out: lowcast.block_quant(x, "int8", (4, 4), **out), np.s_[:2]),
        (lambda x, **out: lowcast.block_quant(x, "int8", (4, 4), **out), np.s_[1:2]),
    ],
)
def test_rows_as_out_cannot_change_the_scales_of_other_rows(quantize, rows):
    q = quantize(X)
    with pytest.raises(ValueError, match=r"out\.scale is read-only"):
        quantize(X[rows] * 9, out=q[rows])
    assert_same_bits(q, quantize(X))


def test_a_tensor_with_no_axes_has_no_rows():
    q = lowcast.quantize(1.5, "int8", 0.5)
    for use in (len, iter):
        with pytest.raises(TypeError, match="no axes"):
            use(q)
    with pytest.raises(IndexError, match="no axes"):
        q[0]


def test_it_is_true_whatever_its_length():
    assert lowcast.quantize(1.5, "int8", 0.5) and lowcast.dynamic_quant(X)[:0]


def test_numpy_does_not_take_it_for_nested_lists():
    q = lowcast.dynamic_quant(X)
    for use in (np.asarray, X.__matmul__, lambda q: lowcast.cast(q, "int8")):
        with pytest.raises(TypeError, match=r"\.dequantize\(\)"):
            use(q)
