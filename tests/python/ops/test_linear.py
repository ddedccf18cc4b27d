"""linear and grouped_linear, against NumPy's products in float64 and int64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lowcast
from packed_weights import KINDS, MODES, assert_product, uneven, weight
from support import FLOAT_TYPES, assert_same_bits, normal, to_torch, uniform

each_kind = pytest.mark.parametrize("kind", KINDS)
each_mode = pytest.mark.parametrize("mode", MODES)
INTEGER_SUMS = [kind for kind in KINDS if kind.startswith("int") or kind.endswith("FP4")]

Q = weight("int8 per row", 5, 6)
W = lowcast.pack(Q)
X = normal((3, 6))


@each_kind
@each_mode
def test_every_weight_and_mode(kind, mode, target):
    q, bias = weight(kind, 37, 302), normal(37)
    packed = lowcast.pack(q)
    for tokens, dtype in zip((1, 7, 18), FLOAT_TYPES, strict=True):
        x = uneven((tokens, 302), dtype)
        y = lowcast.linear(x, packed, bias, activations=mode)
        assert y.dtype == x.dtype
        assert_product(y, x, q, bias, mode)


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(KINDS)),
    st.sampled_from(MODES),
    st.lists(st.integers(1, 6), max_size=2),
    st.integers(1, 70),
    st.integers(2, 150),
    st.integers(0, 99),
)
def test_any_shape(kind, mode, batch, rows, pairs, seed):
    columns = 2 * pairs - (seed % 2 if "4" not in kind else 0)
    q, x = weight(kind, rows, columns, seed), uneven((*batch, columns), seed=seed + 1)
    assert_product(lowcast.linear(x, lowcast.pack(q), activations=mode), x, q, None, mode)


@each_mode
@pytest.mark.parametrize("kind", ["int4 groups", "int8 per row", "FP8 blocks", "NVFP4"])
def test_a_token_depends_on_neither_the_batch_nor_the_threads(kind, mode, restored_settings):
    q, x = weight(kind, 200, 520), uneven((1200, 520))
    packed = lowcast.pack(q)
    lowcast.set_num_threads(3)
    together = lowcast.linear(x, packed, activations=mode)
    assert_product(together, x, q, None, mode)
    lowcast.set_num_threads(1)
    for rows in (slice(0, 1), slice(5, 8), slice(1150, 1200)):
        assert_same_bits(lowcast.linear(x[rows], packed, activations=mode), together[rows])


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("kind", INTEGER_SUMS)
def test_integer_sums_give_the_same_bytes_on_every_instruction_set(kind, mode, restored_settings):
    packed, x = lowcast.pack(weight(kind, 19, 302)), uneven((5, 302))
    lowcast.set_target("reference")
    expected = lowcast.linear(x, packed, normal(19), activations=mode)
    for name in lowcast.targets():
        lowcast.set_target(name)
        assert_same_bits(lowcast.linear(x, packed, normal(19), activations=mode), expected)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_int8_per_token_gives_the_bytes_of_the_three_steps(dtype, target):
    q, x, bias = weight("int8 per row", 21, 131), uneven((6, 131), dtype), normal(21, dtype)
    qx, packed = lowcast.dynamic_quant(x), lowcast.pack(q)
    sums = qx.codes.astype(np.int64) @ q.codes.astype(np.int64).T
    expected = sums.astype(np.float32) * q.scale * qx.scale[:, None] + bias.astype(np.float32)
    for y in (
        lowcast.linear(x, packed, bias, activations="int8"),
        lowcast.linear(qx.codes, packed, bias, token_scale=qx.scale, dtype=dtype),
    ):
        assert_same_bits(y, expected.astype(dtype))


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("zero_point", [None, "least", "most"])
def test_the_extreme_codes_do_not_saturate(format, zero_point, target):
    info, rng = lowcast.format_info(format), np.random.default_rng(0)
    zero = {None: None, "least": int(info.min), "most": int(info.max)}[zero_point]
    levels = rng.choice([info.min, info.max], (18, 256))
    x = rng.choice(np.int8([-128, 127]), (6, 256))
    levels[:2], x[:2] = [[info.min], [info.max]], [[-128], [127]]
    packed = lowcast.pack(lowcast.QuantizedTensor(lowcast.cast(levels, format), format, 1, zero))
    exact = x @ (levels.astype(np.int64) - (zero or 0)).T
    for tokens in (1, 6):
        y = lowcast.linear(x[:tokens], packed, token_scale=np.ones(tokens))
        assert y.tolist() == exact[:tokens].tolist()


def test_a_sum_of_codes_may_pass_int32(target):
    codes = np.full((1, 2**17 + 2**16), -128, np.int8)
    packed = lowcast.pack(lowcast.QuantizedTensor(codes, "int8", 1))
    assert lowcast.linear(codes, packed, token_scale=[1]).item() == 2**31 + 2**30


@each_kind
@each_mode
def test_a_token_that_is_not_finite_spoils_no_other(kind, mode, target):
    values, x = uneven((18, 70)), uneven((7, 70))
    values[:, 69] = 0  # A weight of 0 does not hide it.
    x[0] = 0
    packed = lowcast.pack(KINDS[kind](values))
    clean = lowcast.linear(x, packed, activations=mode)
    x[1, 0], x[3, 69], x[6, 40] = np.nan, np.inf, -np.inf
    y = lowcast.linear(x, packed, activations=mode)
    assert np.isnan(y[[1, 3, 6]]).all()
    assert_same_bits(y[[0, 2, 4, 5]], clean[[0, 2, 4, 5]])
    assert not y[0].any()


@each_mode
@pytest.mark.parametrize("shape", [(0, 4, 6), (3, 0, 6), (3, 4, 0)])
def test_an_empty_axis(shape, mode):
    tokens, rows, columns = shape
    q = lowcast.QuantizedTensor(np.ones((rows, columns), np.int8), "int8", 1)
    y = lowcast.linear(normal((tokens, columns)), lowcast.pack(q), normal(rows), activations=mode)
    assert_same_bits(y, np.tile(normal(rows), (tokens, 1)))


def test_any_form_of_the_bias():
    bias = np.float32([1, -2, 3, 0, 5])
    forms = [[1, -2, 3, 0, 5], to_torch(bias).bfloat16(), bias.astype(">f8"), bias.repeat(2)[::2]]
    for form in forms:
        assert_same_bits(lowcast.linear(X, W, form), lowcast.linear(X, W, bias))


@each_mode
@pytest.mark.parametrize("kind", ["int4 zero points", "MXFP4", "FP8 per row"])
def test_each_group_is_multiplied_by_its_own_weight(kind, mode, target):
    weights = [weight(kind, 19, 70, seed) for seed in range(5)]
    x, bias, ends = uneven((2, 6, 70)), normal((5, 19)), [0, 1, 1, 12, 12]
    y = lowcast.grouped_linear(x, [*map(lowcast.pack, weights)], ends, bias, activations=mode)
    assert y.shape == (2, 6, 19)
    for q, its_bias, start, stop in zip(weights, bias, [0, *ends], ends, strict=False):
        tokens = x.reshape(12, 70)[start:stop]
        assert_product(y.reshape(12, 19)[start:stop], tokens, q, its_bias, mode)


def test_each_expert_has_its_own_global_scale():
    values, x = uneven((8, 32)), uneven((2, 32))
    weights = [lowcast.nvfp4_quant(values, global_scale=scale) for scale in (0.01, 0.3)]
    y = lowcast.grouped_linear(x, [*map(lowcast.pack, weights)], [1, 2])
    for token, q in enumerate(weights):
        assert_product(y[token], x[token], q)


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"x": normal((3, 7))}, ValueError, r"\[5, 6\].* 6 values.* \[3, 7\]"),
        ({"x": 1.0}, ValueError, "x must have rank"),
        ({"x": Q.codes}, TypeError, "no token_scale"),
        ({"weight": Q}, TypeError, "what lowcast.pack returns, not lowcast.QuantizedTensor"),
        ({"weight": normal((5, 6))}, TypeError, "not numpy.ndarray"),
        ({"bias": normal(6)}, ValueError, r"bias must have shape \[5\], not \[6\]"),
        ({"activations": "int4"}, ValueError, "int8-blocks.*'int4'"),
        ({"activations": True}, TypeError, "activations must be a string"),
        ({"dtype": "float16"}, ValueError, "dtype is only for an x of codes"),
        ({"token_scale": uniform(1, 2, 3)}, TypeError, "token_scale must be int8"),
        ({"x": Q.codes, "token_scale": [1, 2]}, ValueError, "each of x's 5 rows"),
        ({"x": Q.codes, "token_scale": Q.scale, "dtype": "int8"}, TypeError, "dtype must be"),
        ({"x": Q.codes, "token_scale": Q.scale, "activations": "int8-blocks"}, ValueError, "not"),
        ({"out": np.empty((3, 5), np.float16)}, TypeError, "out must be float32"),
    ],
)
def test_linear_names_a_bad_argument(changes, error, cause):
    with pytest.raises(error, match=f"^linear: .*{cause}"):
        lowcast.linear(**{"x": X, "weight": W} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"weights": []}, ValueError, "weights must not be empty"),
        ({"weights": W}, TypeError, "weights must be a list, not PackedWeight"),
        ({"weights": [W, Q]}, TypeError, "each weight must be what lowcast.pack returns"),
        ({"weights": [W, lowcast.pack(weight("MXFP4", 5, 6))]}, ValueError, "weight 1.* differs"),
        ({"group_index": [3]}, ValueError, "an end for each of the 2 weights"),
        ({"group_index": [1, 2]}, ValueError, "group_index.* 3"),
        ({"bias": normal(5)}, ValueError, r"bias must have shape \[2, 5\]"),
    ],
)
def test_grouped_linear_names_a_bad_argument(changes, error, cause):
    with pytest.raises(error, match=f"^grouped_linear: .*{cause}"):
        lowcast.grouped_linear(**{"x": X, "weights": [W, W], "group_index": [1, 3]} | changes)
