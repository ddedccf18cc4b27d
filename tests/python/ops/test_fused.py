"""RMS norm and SwiGLU against their formulas in float64, and against two separate calls."""

import numpy as np
import pytest

import lowcast
from support import FLOAT_TYPES, assert_same_bits, every_value, normal, uniform

E4M3, E2M1 = "float8_e4m3fn", "float4_e2m1fn"
# Half a step of each type, and a few of float32.
TOLERANCES = {"float32": 2.0**-21, "float16": 2.0**-11 + 2.0**-21, "bfloat16": 2.0**-8 + 2.0**-21}
X = normal((2, 3, 140))
ENDS = [2, 2, 6]
EXPERT_OF_ROW = np.array([[0, 0, 2], [2, 2, 2]])


def exact_norm(x, weight=1, eps=1e-6):
    x = x.astype(np.float64)
    rstd = 1 / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)
    return x * rstd * weight, rstd


def exact_swiglu(gates, ups, alpha=1, limit=np.inf, up_bias=0):
    gates = np.minimum(gates.astype(np.float64), limit)
    ups = np.clip(ups.astype(np.float64), -limit, limit)
    return gates * np.exp(-np.logaddexp(0, -alpha * gates)) * (ups + up_bias)


def assert_rounded(actual, exact, dtype, atol=0.0):
    assert (actual.dtype.name, actual.shape) == (dtype, exact.shape)
    atol += 2.0**-25 if dtype == "float16" else 1e-36
    np.testing.assert_allclose(actual.astype(np.float64), exact, TOLERANCES[dtype], atol)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("columns", [1, 77, 70_001])
def test_rms_norm_follows_its_formula(dtype, columns, target):
    x, residual = normal((2, 2, columns), dtype)
    weight, bias = uniform(-2, 2, (2, columns))
    y, total, rstd = lowcast.rms_norm(x, weight, bias, residual=residual, return_rstd=True)
    unrounded = x.astype(np.float32) + residual.astype(np.float32)
    exact, exact_rstd = exact_norm(unrounded, weight)
    assert_rounded(y, exact + bias, dtype, atol=2e-6)
    assert_rounded(rstd, exact_rstd, "float32")
    assert_same_bits(total, unrounded.astype(dtype))


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_norm_does_not_depend_on_the_size_of_its_rows(size):
    x = X * np.float32(size)
    assert_rounded(lowcast.rms_norm(x, eps=0), exact_norm(x, eps=0)[0], "float32")


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("options", [{}, {"alpha": 1.75, "limit": 1.5, "up_bias": 1}], ids=repr)
def test_swiglu_follows_its_formula(dtype, options, target):
    x = X.astype(dtype)
    left, right = np.split(x, 2, -1)
    halves = {"left": (left, right), "right": (right, left), "even": (x[..., ::2], x[..., 1::2])}
    for gate, pair in halves.items():
        y = lowcast.swiglu(x, gate=gate, **options)
        assert_rounded(y, exact_swiglu(*pair, **options), dtype, atol=1e-7)


def test_swiglu_of_every_finite_gate(target):
    gates = every_value("bfloat16").astype(np.float32)
    gates = gates[np.isfinite(gates)]
    ones = np.ones_like(gates)
    assert_rounded(lowcast.swiglu(np.hstack([gates, ones])), exact_swiglu(gates, ones), "float32")


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("round_first", [False, True])
@pytest.mark.parametrize("name", ["rms_norm", "swiglu"])
def test_each_mode_is_its_quantizer_on_the_rows(name, round_first, dtype):
    x = X.astype(dtype)
    rows = getattr(lowcast, name)(x if round_first else x.astype(np.float32))
    factors = uniform(0.5, 30, (3, rows.shape[-1]))

    def fused(**options):
        return getattr(lowcast, f"{name}_quant")(x, round_first=round_first, **options)

    assert_same_bits(fused(), lowcast.dynamic_quant(rows))
    experts = {"format": "int4", "smooth_scales": factors, "group_index": ENDS}
    assert_same_bits(fused(**experts), lowcast.dynamic_quant(rows, **experts))
    static = {"format": E4M3, "scale": factors[0], "offset": 0.5, "divide": True}
    assert_same_bits(fused(mode="static", **static), lowcast.scale_cast(rows, **static))
    assert_same_bits(
        fused(mode="static", scale=factors, group_index=ENDS).reshape(6, -1),
        lowcast.grouped_scale_cast(rows.reshape(6, -1), "int8", factors, ENDS),
    )
    for mx in ({"format": E4M3, "scale_rule": "ceil"}, {"format": E2M1, "rounding": "floor"}):
        actual, expected = fused(mode="mx", **mx), lowcast.mx_quant(rows, **mx)
        assert_same_bits(actual, expected)
        assert_same_bits(actual.dequantize(), expected.dequantize())


def test_an_int32_product_is_scaled_first():
    x, bias = (X * 1e5).astype(np.int32), np.arange(140, dtype=np.int32) * 300
    weight_scale, token_scale = uniform(1e-5, 2e-5, (3, 140)), uniform(0.5, 2, (2, 3))
    q = lowcast.swiglu_quant(
        x, bias=bias, weight_scale=weight_scale, token_scale=token_scale, group_index=ENDS
    )
    exact = exact_swiglu(
        *np.split((x + bias) * weight_scale[EXPERT_OF_ROW] * token_scale[..., None], 2, -1)
    )
    np.testing.assert_allclose(q.scale, np.abs(exact).max(-1) / 127, 1e-5)
    assert np.abs(q.codes - exact / q.scale[..., None]).max() < 0.51


def test_every_result_of_a_norm_may_go_into_out():
    options = {"residual": X[::-1], "return_rstd": True}
    out = lowcast.rms_norm_quant(X * 3, **options)
    assert lowcast.rms_norm_quant(X, **options, out=out) is out
    assert_same_bits(out, lowcast.rms_norm_quant(X, **options))
    assert_same_bits(out[1:], lowcast.rms_norm(X, **options)[1:])


def test_zero_tokens_and_a_row_of_zeros():
    assert lowcast.swiglu_quant(X[:0], group_index=[0, 0]).shape == (0, 3, 70)
    q = lowcast.rms_norm_quant(np.zeros((1, 40)))
    assert not q.codes.any()
    assert q.scale.tolist() == [0]


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("rms_norm", {"weight": np.ones(3)}, ValueError, r"weight must have shape \[140\]"),
        ("rms_norm", {"residual": X.astype("f2")}, TypeError, "residual, like x, must be float32"),
        ("rms_norm", {"residual": X, "out": X}, TypeError, r"out must be a tuple, \(result, sum\)"),
        ("rms_norm", {"eps": np.nan}, ValueError, "eps must be finite"),
        ("rms_norm_quant", {"mode": "row"}, ValueError, "mode must be pertoken, static or mx"),
        ("rms_norm_quant", {"scale": 2}, ValueError, "scale needs the mode static, not pertoken"),
        ("rms_norm_quant", {"smooth_scales": X[0]}, ValueError, "smooth.* without group_index"),
        ("rms_norm_quant", {"format": E2M1}, ValueError, "format must be .* in mode pertoken"),
        ("swiglu", {"gate": "odd"}, ValueError, "gate must be left, right or even, not 'odd'"),
        ("swiglu", {"limit": 0}, ValueError, "limit must be positive"),
        ("swiglu_quant", {"weight_scale": 1}, ValueError, ".* need an x of int32, not float32"),
        ("swiglu_quant", {"group_index": [2, 4]}, ValueError, "group_index .* row count 6"),
    ],
)
def test_bad_arguments_are_named(name, options, error, message):
    with pytest.raises(error, match=f"^{name}: {message}"):
        getattr(lowcast, name)(X, **options)
