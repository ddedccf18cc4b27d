"""The rotary calls against float64 formulas."""

import numpy as np
import pytest

from npu_arrays import call, integers
from npu_model_formulas import D, assert_rounds, turned
from support import normal

each_dtype = pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
PAIRS = {
    "half": ([0, 1, 2, 3], [4, 5, 6, 7]),
    "interleave": ([0, 2, 4, 6], [1, 3, 5, 7]),
    "quarter": ([0, 1, 4, 5], [2, 3, 6, 7]),
}


@each_dtype
@pytest.mark.parametrize(("shape", "table"), [((2, 5, 3), (1, 5, 1)), ((5, 3), (5, 3))])
def test_rotary_mul(dtype, shape, table):
    x = normal((*shape, 8), dtype)
    cos, sin = (normal((*table, 8), dtype, seed) for seed in (1, 2))
    for mode, pairs in PAIRS.items():
        assert_rounds(call("npu_rotary_mul", x, cos, sin, mode), turned(x, *pairs, cos, sin), dtype)

    y = call("npu_rotary_mul", x, cos, sin, "interleave-half")
    assert_rounds(y, turned(x[..., [0, 2, 4, 6, 1, 3, 5, 7]], *PAIRS["half"], cos, sin), dtype)

    matrix = normal((8, 8), dtype, 3)
    exact = x.astype(D) * cos.astype(D) + x.astype(D) @ matrix.astype(D) * sin.astype(D)
    assert_rounds(call("npu_rotary_mul", x, cos, sin, rotate=matrix), exact, dtype)


@each_dtype
@pytest.mark.parametrize("mode", ["half", "interleaved"])
@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, None),
        ({"mrope_section": [0, 0, 0]}, None),
        ({"mrope_section": [4, 5, 7]}, [0] * 4 + [1] * 5 + [2] * 7),
        ({"mrope_section": [4, 4, 4, 4]}, [0] * 4 + [1] * 4 + [2] * 4 + [3] * 4),
        ({"mrope_section": [8, 4, 4], "cache_mode": "interleave"}, [0, 1, 2] * 4 + [0] * 4),
    ],
)
def test_mrope_turns_the_start_of_each_head(dtype, mode, options, rows):
    query, key, cache = (
        normal((5, 192), dtype),
        normal((5, 64), dtype, 1),
        normal((9, 32), dtype, 2),
    )
    positions = integers((max(rows) + 1, 5) if rows else 5, "int64", low=0, high=9)
    results = call("npu_mrope", positions, query, key, cache, 64, rotary_mode=mode, **options)

    firsts, seconds = (
        np.arange(32).reshape(2, 16) if mode == "half" else np.r_[:32].reshape(16, 2).T
    )
    cos, sin = np.zeros((2, 5, 1, 64))
    for token, j in np.ndindex(5, 16):
        entry = cache[positions[rows[j], token] if rows else positions[token]].astype(D)
        cos[token, 0, [firsts[j], seconds[j]]] = entry[j]
        sin[token, 0, [firsts[j], seconds[j]]] = entry[16 + j]
    for result, x in zip(results, (query, key), strict=True):
        exact = turned(x.reshape(5, -1, 64), firsts, seconds, cos, sin)
        assert_rounds(result, exact.reshape(x.shape), dtype)
