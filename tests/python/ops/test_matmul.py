"""int_mm and matmul_epilogue, against NumPy's own arithmetic."""

import numpy as np
import pytest

import lowcast
from support import assert_same_bits, uniform


def codes(*shape):
    return np.random.default_rng(0).integers(-128, 128, shape, np.int8)


@pytest.mark.parametrize("shape", [(3, 5, 4), (1030, 3, 1025), (2, 2500, 3), (0, 2, 3), (2, 0, 3)])
def test_int_mm_is_exact(shape):
    a, b = codes(*shape[:2]), codes(shape[2], shape[1]).T
    expected = a.astype(np.int32) @ b.astype(np.int32)
    assert_same_bits(lowcast.int_mm(a, b), expected)
    out = np.empty(expected.shape, np.int32, order="F")
    assert lowcast.int_mm(a, b, out=out) is out
    assert_same_bits(out, expected)


def test_int_mm_keeps_odd_sums_past_float32s_precision():
    a = np.full((1, 2049), 127, np.int8)
    assert lowcast.int_mm(a, a.T).item() == 127 * 127 * 2049


def test_int_mm_refuses_a_sum_past_int32_and_leaves_out_alone():
    a, out = np.full((1, 2**17), -128, np.int8), np.full((1, 1), 7, np.int32)
    assert lowcast.int_mm(a[:, 1:], a.T[1:]).item() == 2**31 - 2**14
    with pytest.raises(ValueError, match="is 2147483648, which int32 cannot hold"):
        lowcast.int_mm(a, a.T, out=out)
    assert out.item() == 7


@pytest.mark.parametrize(
    ("b", "out", "error", "cause"),
    [
        (codes(3, 2).view(np.uint8), None, TypeError, "b must be int8, not uint8"),
        (codes(2, 2), None, ValueError, r"not \[2, 3\] and \[2, 2\]"),
        (codes(3, 2), np.empty((2, 2), np.int64), TypeError, "out must be int32"),
        (codes(3, 2), np.empty((1, 2, 2), np.int32), ValueError, "out must have shape"),
        (codes(3, 2), np.broadcast_to(np.int32(0), (2, 2)), ValueError, "out is read-only"),
    ],
)
def test_int_mm_refuses(b, out, error, cause):
    with pytest.raises(error, match=f"^int_mm: .*{cause}"):
        lowcast.int_mm(codes(2, 3), b, out=out)


def test_the_epilogue_adds_integers_before_the_scales_and_floats_after():
    product, scale, rows = codes(2, 3).astype(np.int64), uniform(1, 2, 3), uniform(3, 4, 2)
    assert_same_bits(
        lowcast.matmul_epilogue(product, scale, bias=[1, 2, 3]),
        np.float32(product + np.array([1, 2, 3])) * scale,
    )
    assert_same_bits(
        lowcast.matmul_epilogue(product, scale, pertoken_scale=rows, bias=[1.0, 2, 3]),
        np.float32(product) * scale * rows[:, None] + np.float32([1, 2, 3]),
    )


def test_the_epilogue_refuses_what_it_cannot_hold():
    with pytest.raises(ValueError, match="product must hold whole numbers that fit int32"):
        lowcast.matmul_epilogue([2**31], 1)
    for dtype in ("uint8", "no type"):
        with pytest.raises(TypeError, match=r"dtype must be float32, .*, int32 or int8, not"):
            lowcast.matmul_epilogue([1], 1, dtype=dtype)
