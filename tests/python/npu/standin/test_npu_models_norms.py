"""The norm and activation calls against float64 formulas."""

import numpy as np
import pytest
import torch

from npu_arrays import FLOAT8_CODES, call, integers
from npu_model_formulas import D, assert_codes, assert_per_token, assert_rounds, rms_norm, swiglu
from support import assert_same_bits, normal, uniform
from test_npu_calls_mx import mx_quant, paired

FLOATS = ["float16", "bfloat16", "float32"]
BYTES = {"int8": None} | FLOAT8_CODES
X1, X2 = (normal((2, 5, 96), "bfloat16", seed) for seed in (0, 1))
GAMMA, BETA, SMOOTH = (normal(96, "bfloat16", seed) for seed in (2, 3, 4))
SUM = X1.astype(D) + X2.astype(D)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduced", [(40,), (3, 40), (2, 3, 40)])
def test_rms_norm(dtype, reduced):
    x1, x2 = (normal((2, 3, 40), dtype, seed) for seed in (0, 1))
    gamma = normal(reduced, dtype, 2)
    y, rstd = call("npu_rms_norm", x1, gamma, 0.1)
    exact, exact_rstd = rms_norm(x1, gamma, epsilon=0.1)
    assert_rounds(y, exact, dtype)
    assert_rounds(rstd, exact_rstd, "float32")

    y, rstd, x = call("npu_add_rms_norm", x1, x2, gamma.astype("float32"))
    total = x1.astype(D) + x2.astype(D)
    exact, exact_rstd = rms_norm(total, gamma)
    assert_rounds(y, exact, dtype)
    assert_rounds(rstd, exact_rstd, "float32")
    assert_rounds(x, total, dtype)


@pytest.mark.parametrize(("format", "code"), [*BYTES.items(), ("int4", torch.quint4x2)])
def test_rms_norm_quant_multiplies(format, code):
    scale, offset = np.array([3.5], "bfloat16"), np.array([-2], "int8")
    y = call("npu_rms_norm_quant", X1, GAMMA[None], BETA[None], scale, offset, 0.1, dst_dtype=code)
    assert_codes(y, rms_norm(X1, GAMMA, BETA, 0.1)[0] * 3.5 - 2, format)


@pytest.mark.parametrize("format", BYTES)
@pytest.mark.parametrize("div_mode", [True, False])
def test_add_rms_norm_quant(format, div_mode):
    gamma, beta = (normal((5, 96), "bfloat16", seed) for seed in (2, 3))
    first, second = (uniform(0.02, 30, (5, 96), seed).astype("float32") for seed in (0, 1))
    zero_points = integers((5, 96), "int32", low=-9, high=9)
    arguments = (X1, X2, gamma, first, zero_points, beta)
    options = {"div_mode": div_mode, "dst_type": BYTES[format], "epsilon": 0.1}
    y1, y2, x = call("npu_add_rms_norm_quant", *arguments, second, **options)
    exact, scaled = rms_norm(SUM, gamma, beta, 0.1)[0], np.divide if div_mode else np.multiply
    assert_codes(y1, scaled(exact, first) + zero_points, format)
    assert_codes(y2, scaled(exact, second), format)
    assert_rounds(x, SUM, "bfloat16")
    assert_same_bits(
        call("npu_add_rms_norm_quant", *arguments, **options), (y1, np.zeros_like(y1), x)
    )


@pytest.mark.parametrize(("format", "code"), [*BYTES.items(), ("int4", torch.quint4x2)])
@pytest.mark.parametrize(
    ("options", "branches"),
    [
        ({}, [1, None]),
        ({"smooth_scale1": SMOOTH}, [SMOOTH, None]),
        ({"smooth_scale1": SMOOTH, "smooth_scale2": GAMMA}, [SMOOTH, GAMMA]),
        ({"smooth_scale2": SMOOTH, "output_mask": [False, True]}, [None, SMOOTH]),
        ({"output_mask": [True, True]}, [1, 1]),
    ],
)
def test_add_rms_norm_dynamic_quant(format, code, options, branches):
    y1, y2, x, *scales = call(
        "npu_add_rms_norm_dynamic_quant", X1, X2, GAMMA, beta=BETA, y_dtype=code, **options
    )
    assert_rounds(x, SUM, "bfloat16")
    for y, scale, smooth in zip((y1, y2), scales, branches, strict=True):
        if smooth is None:
            assert y.shape == scale.shape == ()
        else:
            exact = rms_norm(SUM, GAMMA, BETA)[0] * np.asarray(smooth, D)
            assert_per_token(y, scale, exact, format)


@pytest.mark.parametrize(
    ("format", "options", "ceil_at"),
    [
        ("float4_e2m1fn", {}, None),
        ("float4_e1m2fn", {"dst_type": 297}, None),
        ("float8_e5m2", {"dst_type": 291}, None),
        ("float8_e4m3fn", {"dst_type": 292, "scale_alg": 1}, 448),
    ],
)
def test_the_mx_norms_round_to_the_inputs_dtype_first(format, options, ceil_at):
    def check(y, scale, total):
        rounded = rms_norm(total, GAMMA, BETA)[0].astype("bfloat16")
        codes, exponents = mx_quant(rounded, format, ceil_at=ceil_at)
        assert_same_bits((y, scale), (codes, paired(exponents)))

    y, scale, rstd = call("npu_rms_norm_dynamic_mx_quant", X1, GAMMA, beta=BETA, **options)
    check(y, scale, X1)
    y, x, scale, _ = call("npu_add_rms_norm_dynamic_mx_quant", X1, X2, GAMMA, beta=BETA, **options)
    check(y, scale, SUM)
    assert_rounds(x, SUM, "bfloat16")
    assert rstd.shape == (0,)


def test_the_mx_norms_take_a_rounding_and_give_rstd_for_training():
    x = torch.from_numpy(X1.astype("float32")).bfloat16().npu().requires_grad_()
    y, _, rstd = call("npu_rms_norm_dynamic_mx_quant", x, GAMMA, round_mode="floor")
    exact, exact_rstd = rms_norm(X1, GAMMA)
    assert_rounds(rstd, exact_rstd, "float32")
    assert_same_bits(y, call("npu_dynamic_mx_quant", exact.astype(X1.dtype), round_mode="floor")[0])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("dim", [-1, 0, 1])
def test_swiglu(dtype, dim):
    x = (4 * normal((4, 6, 10))).astype(dtype)
    assert_rounds(call("npu_swiglu", x, dim), swiglu(*np.split(x, 2, dim)), dtype)

    y = call("npu_clipped_swiglu", x, dim=dim)
    gate, up = (x.take(range(start, x.shape[dim], 2), dim) for start in (0, 1))
    assert_rounds(y, swiglu(gate, up, 1.702, 7, 1), dtype)

    y = call("npu_clipped_swiglu", x, dim=dim, alpha=0.5, limit=2.0, bias=-1.0, interleaved=False)
    assert_rounds(y, swiglu(*np.split(x, 2, dim), 0.5, 2, -1), dtype)


@pytest.mark.parametrize(("dim", "rows"), [(-1, 24), (1, 4)])
def test_clipped_swiglu_leaves_the_rows_after_its_groups(dim, rows):
    x = normal((4, 6, 10))
    expected = call("npu_clipped_swiglu", x, dim=dim).copy()
    expected.reshape(rows, -1)[3:] = 0
    y = call("npu_clipped_swiglu", x, dim=dim, group_index=np.array([2, 0, 1]))
    assert_same_bits(y, expected)


SUMS = integers((9, 32), "int32", low=-3000, high=3000)
TOKEN_SCALE = uniform(0.01, 0.1, (9, 1)).astype("float32")
CLIP = {"clamp_limit": 3.0, "glu_alpha": 1.5, "glu_bias": 0.5}


@pytest.mark.parametrize("quant_mode", [0, 1])
@pytest.mark.parametrize(
    ("options", "gate", "up"),
    [
        ({}, slice(16, 32), slice(16)),
        ({"activate_left": True}, slice(16), slice(16, 32)),
        ({"swiglu_mode": 1}, slice(0, 32, 2), slice(1, 32, 2)),
        ({"swiglu_mode": 2}, slice(16, 32), slice(16)),
        ({"swiglu_mode": 2, "activate_left": True}, slice(16), slice(16, 32)),
    ],
)
def test_dequant_swiglu_quant_by_groups(quant_mode, options, gate, up):
    counts = np.array([3, 0, 4, 0])
    weight_scale = uniform(0.01, 0.1, (4, 32)).astype("float32")
    quant_scale = uniform(0.05, 2, (4, 16)).astype("float32")
    tensors = {"weight_scale": weight_scale, "activation_scale": TOKEN_SCALE}
    tensors |= {"quant_scale": quant_scale, "group_index": counts}
    y, scale = call(
        "npu_dequant_swiglu_quant", SUMS, quant_mode=quant_mode, **tensors, **options, **CLIP
    )
    x = SUMS[:7].astype(D) * weight_scale.repeat(counts, 0) * TOKEN_SCALE[:7]
    exact = swiglu(x[:, gate], x[:, up], *((1.5, 3, 0.5) if "swiglu_mode" in options else ()))
    if quant_mode:
        assert_per_token(y[:7], scale[:7], exact * quant_scale.repeat(counts, 0))
    else:
        assert_codes(y[:7], exact / quant_scale.repeat(counts, 0), "int8")
    assert (y.shape, scale.shape) == ((9, 16), (9,))
    assert not y[7:].any() and not scale[7:].any()


def test_dequant_swiglu_quant_of_one_group():
    bias, weight_scale = SUMS[0], uniform(0.01, 0.1, 32).astype("float32")
    static = {"quant_scale": np.array([0.5], "float32"), "quant_offset": normal(16)}
    tensors = {"weight_scale": weight_scale, "activation_scale": TOKEN_SCALE[:, 0], "bias": bias}
    y, _ = call("npu_dequant_swiglu_quant", SUMS, **tensors, **static)
    up, gate = np.split((SUMS + bias).astype(D) * weight_scale * TOKEN_SCALE, 2, -1)
    assert_codes(y, swiglu(gate, up) / 0.5 + static["quant_offset"], "int8")


@pytest.mark.parametrize("counts", [None, np.array([4, 0, 6])])
def test_dequant_swiglu_quant_of_floats(counts):
    y, scale = call("npu_dequant_swiglu_quant", X1, group_index=counts, quant_mode=1)
    assert_per_token(y, scale, swiglu(X1[..., 48:], X1[..., :48]))
