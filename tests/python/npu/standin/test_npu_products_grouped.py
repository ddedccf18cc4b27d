"""npu_grouped_matmul, and the calls that follow it with SwiGLU and a quantizer."""

import re

import numpy as np
import pytest
import torch
import torch_npu
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import format_oracles
import lowcast.torch
import npu_product_cases as cases
from npu_arrays import integers, to_npu, to_numpy
from npu_product_cases import E4M3, FP4, PAIRS, WEIGHTS_ONLY, E, K, N, assert_close, run, wide
from support import normal, uniform

MODES = {
    **PAIRS,
    **WEIGHTS_ONLY,
    "a8w4 per channel": lambda m: cases.int4_groups(m, ("int8", "int4"), groups=1),
    "bfloat16": lambda m: cases.unquantized(m, "bfloat16"),
    "float32": lambda m: cases.unquantized(m, "float32"),
}
# The second expert has no token, and the last row has no expert.
M, COUNTS = 7, [2, 0, 4]


def numbers(values):
    return torch.tensor(values).npu()


def by_group(results, counts=COUNTS):
    expected = np.zeros(results.shape[1:])
    for row, expert in enumerate(np.repeat(range(E), counts)):
        expected[row] = results[expert, row]
    return expected


def grouped(case, counts=COUNTS):
    lists = {k: [v] if isinstance(v, torch.Tensor) else v for k, v in case.options.items()}
    if "per_token_scale" in lists:
        lists["output_dtype"] = torch.bfloat16
    layout = {"group_list": numbers(counts), "group_list_type": 1, "group_type": 0, "split_item": 2}
    return {"x": [case.x], "weight": [case.weight], **lists, **layout}


def one_by_one(arguments):
    stacked = ("weight", "bias", "scale", "antiquant_scale", "antiquant_offset")
    return arguments | {name: list(arguments[name][0]) for name in stacked if name in arguments}


@pytest.mark.parametrize("mode", MODES)
def test_each_mode(mode):
    case = MODES[mode](M)
    arguments = grouped(case)
    from_lists = torch_npu.npu_grouped_matmul(**one_by_one(arguments))
    for (result,) in (*run(torch_npu.npu_grouped_matmul, arguments), from_lists):
        assert_close(result, by_group(case.expected), float16_sums="a8w4" in mode)
        assert not result[-1].any()

    arguments["group_list"] = numbers([0] * E)
    assert not torch_npu.npu_grouped_matmul(**arguments)[0].any()
    for name in {"x", "per_token_scale"} & set(arguments):
        arguments[name] = [arguments[name][0][:0]]
    assert [y.shape for y in torch_npu.npu_grouped_matmul(**arguments)] == [(0, N)]


@pytest.fixture(scope="module")
def int8():
    return PAIRS["int8"](M)


def test_each_kind_of_group_list(int8):
    for list_type, groups in [(0, [2, 2, 6]), (2, [[0, 2], [2, 4], [0, 0], [0, 0]])]:
        changes = {"group_list": numbers(groups), "group_list_type": list_type}
        (result,) = torch_npu.npu_grouped_matmul(**grouped(int8) | changes)
        assert_close(result, by_group(int8.expected))


def test_only_experts_with_tokens_are_multiplied(int8, monkeypatch):
    seen, int_mm = [], lowcast.torch.int_mm
    monkeypatch.setattr(lowcast.torch, "int_mm", lambda a, b: seen.append(b) or int_mm(a, b))
    torch_npu.npu_grouped_matmul(**grouped(int8))
    assert [b.data_ptr() for b in seen] == [int8.weight[i].data_ptr() for i in (0, 2)]


def test_int32_results_need_no_scale():
    x, weight, bias = integers((M, K)), integers((E, K, N), seed=1), integers((E, N), "int32")
    arguments = grouped(cases.Case(to_npu(x), to_npu(weight), {"bias": to_npu(bias)}, None))
    (result,) = torch_npu.npu_grouped_matmul(**arguments, output_dtype=torch.int32)
    assert (to_numpy(result) == by_group(wide(x) @ wide(weight) + bias[:, None])).all()


def test_lists_of_inputs_and_of_results():
    case = cases.unquantized(6, "float16")
    weights, bias = list(case.weight), list(case.options["bias"])
    parts, whole = list(case.x.split(COUNTS)), by_group(case.expected)
    for x, options in [
        (parts, {"group_type": -1}),
        (parts, {"group_list": [2, 2, 6]}),
        ([case.x], {"group_list": [2, 2, 6], "output_dtype": torch.float16}),
        ([case.x], {"group_list": numbers([2, 2, 6]), "group_type": 0}),
    ]:
        results = torch_npu.npu_grouped_matmul(x, weights, bias=bias, **options)
        assert [len(result) for result in results] == COUNTS
        assert_close(torch.cat(results), whole)
        (joined,) = torch_npu.npu_grouped_matmul(x, weights, bias=bias, split_item=3, **options)
        assert_close(joined, whole)


def test_pairs_may_differ_in_every_extent():
    x = [normal((2, 3, 8)), normal((1, 5, 4))]
    weight = [normal((8, 6), seed=1), normal((4, 2), seed=2)]
    arguments = {"x": [*map(to_npu, x)], "weight": [*map(to_npu, weight)], "group_type": -1}
    for results in run(torch_npu.npu_grouped_matmul, arguments):
        for result, a, b in zip(results, x, weight, strict=True):
            assert_close(result, wide(a) @ wide(b))


def test_a_trace_leaves_the_size_of_each_groups_result_open(int8):
    mode = torch._subclasses.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    arguments = grouped(int8) | {"split_item": 0}
    with mode:
        results = torch_npu.npu_grouped_matmul(**arguments)
    assert [(type(y.shape[0]), y.shape[1]) for y in results] == [(torch.SymInt, N)] * E


@pytest.mark.parametrize("format", ["bfloat16", E4M3])
def test_groups_along_k(format):
    x, weight = normal((7, 5)).astype(format), normal((7, 8), seed=1).astype(format)
    options, factor = {}, np.ones((E, 1, 1))
    if format == E4M3:
        scale, tokens = uniform(1, 2, (E, 8)), uniform(1, 2, (E, 5), seed=1)
        options = {"scale": [to_npu(scale)], "per_token_scale": [to_npu(tokens)]}
        factor = wide(scale)[:, None] * tokens[..., None]
    arguments = grouped(cases.Case(to_npu(x).mT, to_npu(weight), {}, None))
    arguments |= {"group_type": 2, "output_dtype": torch.bfloat16, **options}
    runs = [slice(0, 2), slice(2, 2), slice(2, 6)]
    expected = np.stack([wide(x[run]).T @ wide(weight[run]) for run in runs]) * factor
    for (result,) in run(torch_npu.npu_grouped_matmul, arguments):
        assert_close(result, expected)


@pytest.mark.parametrize(
    ("name", "change", "text"),
    [
        ("group_type", lambda _: None, "group_type must be -1, 0 or 2, not None"),
        ("group_list", lambda _: None, "group_list is required"),
        ("group_list", lambda t: t.int(), "group_list's dtype must be int64"),
        ("group_list", lambda t: t[:2], "group_list must have shape [3]"),
        ("group_list", lambda t: 2 * t, "add up to 12, but x has only 7"),
        ("group_list_type", lambda _: 0, "gives expert 1 a size of -2"),
        ("scale", lambda _: None, "scale is required"),
        ("scale", lambda s: [s[0][:2]], "scale must have a first axis of 3"),
        ("scale", lambda s: list(s[0]), "scale must hold as many tensors as weight"),
        ("scale", lambda s: [s[0].cpu()], "scale is on cpu"),
        ("per_token_scale", lambda s: [s[0][1:]], "per_token_scale must have a first axis of 7"),
        ("weight", lambda w: [w[0].mT], "not [7, 512] and [256, 512]"),
        ("x", lambda _: [], "empty list"),
    ],
)
def test_the_rules(int8, name, change, text):
    arguments = grouped(int8)
    with pytest.raises(RuntimeError, match=f"^npu_grouped_matmul: .*{re.escape(text)}"):
        torch_npu.npu_grouped_matmul(**arguments | {name: change(arguments[name])})


@pytest.mark.parametrize("name", ["act_type", "offset", "activation_input"])
def test_what_is_lacking_is_named(int8, name):
    with pytest.raises(NotImplementedError, match=f"lacks the argument {name}"):
        torch_npu.npu_grouped_matmul(**grouped(int8), **{name: 1 if "type" in name else [int8.x]})


def without_bias(case):
    """The case as the SwiGLU calls take it, and the values that they quantize."""
    options = dict(case.options)
    arguments = {"x": case.x, "weight": [case.weight], "group_list": numbers([2, 2, 6])}
    arguments["weight_scale"] = [options.pop("scale" if "scale" in options else "antiquant_scale")]
    arguments["x_scale"] = options.pop("per_token_scale")
    product, bias = case.expected, options.pop("bias", None)
    if (case.x.dtype, case.weight.dtype) == (torch.int8, torch.int32):
        arguments["weight_assist_matrix"] = [bias]
    elif bias is not None:
        product = product - wide(to_numpy(bias))[:, None]
    if options.pop("per_token_scale_dtype", None):
        options.pop("scale_dtype", None)
        options |= {"weight_scale_dtype": cases.E8M0, "x_scale_dtype": cases.E8M0}
        options |= {"dequant_mode": 2, "quant_mode": 2, "dequant_dtype": torch.float32}
    gate, up = np.split(by_group(product), 2, axis=1)
    return arguments | options, gate / (1 + np.exp(-gate)) * up


def assert_per_token(codes, scale, values, format="int8", tolerance=1e-4):
    largest = {"int8": 127, E4M3: 448}[format]
    expected = np.abs(values).max(1) / largest
    np.testing.assert_allclose(to_numpy(scale), expected, rtol=tolerance)
    steps = values / np.where(expected, expected, 1)[:, None]
    bounds = {"rtol": 0 if format == "int8" else 2**-4, "atol": 0.5 + largest * tolerance}
    np.testing.assert_allclose(format_oracles.decode(to_numpy(codes), format), steps, **bounds)


@pytest.mark.parametrize("mode", ["int8", "fp8", "int4 groups", "a8w4"])
def test_swiglu_quant_per_token(mode):
    arguments, values = without_bias(MODES[mode](M))
    format = E4M3 if mode == "fp8" else "int8"
    arguments |= {"quant_dtype": getattr(torch, format), "dequant_mode": int("4" in mode)}
    for codes, scale in run(torch_npu.npu_grouped_matmul_swiglu_quant_v2, arguments):
        assert_per_token(codes, scale, values, format, 1e-2 if mode == "a8w4" else 1e-4)

    arguments |= {name: arguments[name][:0] for name in ("x", "x_scale")}
    arguments["group_list"] = numbers([0] * E)
    codes, scale = torch_npu.npu_grouped_matmul_swiglu_quant_v2(**arguments)
    assert (codes.shape, scale.shape) == ((0, N // 2), (0,))


def test_a_16_bit_dequant_dtype_rounds_the_product():
    case = MODES["int8"](M)
    arguments, _ = without_bias(case)
    (product,) = torch_npu.npu_grouped_matmul(**grouped(case) | {"bias": None})
    gate, up = np.split(wide(to_numpy(product)), 2, axis=1)
    results = torch_npu.npu_grouped_matmul_swiglu_quant_v2(**arguments, dequant_dtype=product.dtype)
    assert_per_token(*results, gate / (1 + np.exp(-gate)) * up)


@pytest.mark.parametrize("shape", [(E, N // 2), (E,)])
def test_swiglu_quant_smooths_int4_pairs(shape):
    arguments, values = without_bias(MODES["int4"](M))
    smooth = uniform(0.5, 2, shape)
    values[:6] *= np.repeat(smooth.reshape(E, -1), COUNTS, axis=0)
    changes = {"smooth_scale": to_npu(smooth), "group_list": numbers(COUNTS), "group_list_type": 1}
    for codes, scale in run(torch_npu.npu_grouped_matmul_swiglu_quant_v2, arguments | changes):
        assert_per_token(codes, scale, values)


@pytest.mark.parametrize(("mode", "format"), [("mxfp8", E4M3), ("mxfp4, transposed", FP4)])
def test_swiglu_quant_to_mx(mode, format):
    arguments, values = without_bias(MODES[mode](M))
    arguments["quant_dtype"] = cases.DTYPE_CODES.get(format, torch.float8_e4m3fn)
    amax = np.abs(values).reshape(M, -1, 32).max(-1)
    exponents = np.floor(np.log2(amax + 2.0**-200)) - (8 if format == E4M3 else 2)
    exponents = exponents.clip(-127)
    steps = (values / np.repeat(2**exponents, 32, 1)).astype(np.float32)
    expected = format_oracles.decode(format_oracles.cast(steps, format), format)
    for codes, scale in run(torch_npu.npu_grouped_matmul_swiglu_quant_v2, arguments):
        assert to_numpy(scale).tolist() == (exponents + 127).reshape(M, 2, 2).tolist()
        # Sums in another order may carry a value across a tie.
        assert (format_oracles.decode(to_numpy(codes), format) != expected).mean() < 0.02


@pytest.mark.parametrize("mode", ["int8", "a8w4 per channel"])
def test_the_first_swiglu_quant_call(mode):
    given, values = without_bias(MODES[mode](M))
    arguments = {name: given[name] for name in ("x", "x_scale", "group_list")}
    arguments["weight"] = given["weight"][0].view(E, -1, K // 16, 16, 8)
    arguments["weight_scale"] = given["weight_scale"][0].view(E, N)
    arguments["bias"] = given.get("weight_assist_matrix", [None])[0]
    for codes, scale, offset in run(torch_npu.npu_grouped_matmul_swiglu_quant, arguments):
        assert_per_token(codes, scale, values, tolerance=1e-4 if mode == "int8" else 1e-2)
        assert (offset.shape, offset.dtype, offset.item()) == ((), torch.float32, 0)
