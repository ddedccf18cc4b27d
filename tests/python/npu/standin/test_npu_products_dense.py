"""The modes of the dense products, FlatQuant's quantizer and the weight calls."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_npu

import format_oracles
import npu_product_cases as cases
from lowcast.npu._calls.products import product
from npu_arrays import call, integers, to_npu, to_numpy
from npu_product_cases import E4M3, FP4, PAIRS, WEIGHTS_ONLY, K, N, assert_close, run, wide
from support import assert_same_bits, normal, uniform

RENAMED = {
    **{"x_dtype": "x1_dtype", "weight_dtype": "x2_dtype", "antiquant_scale": "scale"},
    **{"per_token_scale": "pertoken_scale", "per_token_scale_dtype": "pertoken_scale_dtype"},
}


@pytest.fixture(autouse=True)
def _several_panels(monkeypatch):
    monkeypatch.setattr(product, "_PANEL_VALUES", 1)


def first_expert(case):
    return {
        name: value[0] if isinstance(value, torch.Tensor) and name != "per_token_scale" else value
        for name, value in case.options.items()
    }


def dense(mode, m=5):
    """npu_quant_matmul's arguments, and its result."""
    case = PAIRS[mode](m)
    arguments = {RENAMED.get(name, name): value for name, value in first_expert(case).items()}
    arguments |= {"x1": case.x, "x2": case.weight[0], "output_dtype": torch.bfloat16}
    expected = case.expected[0]
    if "mx" in mode:
        arguments |= {"group_sizes": [1, 1, 32], "scale_dtype": cases.E8M0}
    elif "blocks" in mode:
        arguments["group_sizes"] = [1, 128, 128]
    elif mode == "a8w4":
        arguments |= {"offset": arguments.pop("bias"), "group_sizes": [0, 0, 256]}
    elif mode == "int4 groups":
        scale = to_numpy(arguments["scale"].int()).view(np.float32)
        offset = normal(scale.shape, "float16")
        tokens = arguments["pertoken_scale"].cpu().numpy()[:, None]
        x = cases.matrix("int4", (m, K), 1)[1]
        expected = expected - x @ cases.spread(wide(offset) * scale, 256, K, 0) * tokens
        arguments |= {"scale": to_npu(scale), "offset": to_npu(offset), "group_sizes": [1, 1, 256]}
        arguments["pertoken_scale"] = to_npu(tokens)
    return arguments, expected


@pytest.mark.parametrize("m", [0, 5])
@pytest.mark.parametrize("mode", PAIRS)
def test_quant_matmul(mode, m):
    arguments, expected = dense(mode, m)
    for result in run(torch_npu.npu_quant_matmul, arguments):
        assert_close(result, expected, float16_sums=mode == "a8w4")


def test_blocks_of_rows_and_sizes_that_follow_from_the_shapes():
    for m, k, sizes in [(130, K - 40, [128, 128, 128]), (256, K, None)]:
        case = cases.blocks(m, (E4M3, E4M3), k, block_rows=128)
        result = torch_npu.npu_quant_matmul(
            *(case.x, case.weight[0], case.options["scale"][0]),
            pertoken_scale=case.options["per_token_scale"],
            group_sizes=sizes,
            output_dtype=torch.float32,
        )
        assert_close(result, case.expected[0])


@pytest.mark.parametrize("mode", ["int4, transposed", "mxfp4, transposed", "fp8 blocks"])
def test_a_batch_of_weights(mode):
    case, (arguments, _) = PAIRS[mode](5), dense(mode)
    arguments |= {"x2": case.weight, "bias": None}
    if "int4" in mode:
        alone = [{"x2": weight} for weight in case.weight]
    else:
        arguments["scale"] = case.options["scale"]
        alone = [{"x2": case.weight[i], "scale": arguments["scale"][i]} for i in range(cases.E)]
    arguments["output_dtype"] = torch.int32 if "int4" in mode else torch.float32
    if "int4" in mode:
        del arguments["pertoken_scale"]
    expected = torch.stack([torch_npu.npu_quant_matmul(**arguments | one) for one in alone])
    torch.testing.assert_close(torch_npu.npu_quant_matmul(**arguments).cpu(), expected.cpu())


def test_a8w4_rounds_each_halfs_sum_to_float16():
    x, weight = np.zeros((1, 256), np.int8), np.zeros((256, 1), np.int32)
    x[0, :2], weight[:2] = (16 + 8, 16 + 8), 1  # High halves of 1 and low halves of 0.
    scale = cases.as_words(np.full((1, 8), 1 + 2**-12, np.float32))
    options = {"pertoken_scale": np.float32([1]), "offset": np.full(8, -32, np.float32)}
    result = call("npu_quant_matmul", x, weight, scale, output_dtype=torch.float16, **options)
    assert result[0, 0] == 0


def weight_only(case, group=0):
    options = first_expert(case)
    return {"x": case.x, "weight": case.weight[0], "antiquant_group_size": group, **options}


@pytest.mark.parametrize("m", [0, 5])
@pytest.mark.parametrize("mode", WEIGHTS_ONLY)
def test_weight_quant_batchmatmul(mode, m):
    case = WEIGHTS_ONLY[mode](m)
    scale = case.options["antiquant_scale"]
    arguments = weight_only(case, K // scale.shape[1] if scale.dim() == 3 else 0)
    for result in run(torch_npu.npu_weight_quant_batchmatmul, arguments):
        assert result.dtype == case.x.dtype
        assert_close(result, case.expected[0])


def test_a_short_last_group_and_a_batch_of_tokens():
    case = cases.weight_only(6, "int4", group=96)
    arguments = weight_only(case, 96) | {"x": case.x.view(2, 3, K)}
    result = torch_npu.npu_weight_quant_batchmatmul(**arguments)
    assert_close(result, case.expected[0].reshape(2, 3, N))


def test_one_antiquant_scale_and_an_int8_result():
    x, weight = integers((4, 64), "float16", 0, -3, 4), integers((64, 8), "int8", 1, -9, 9)
    scale, offset = uniform(0.5, 2, 8), np.full(8, 2.4, np.float32)
    cut = (scale.view(np.uint32) & 0xFFFFE000).view(np.float32)
    expected = np.clip(np.rint(wide(x) @ weight / 2 * cut).clip(-256, 255) + 2, -128, 127)
    start = ("npu_weight_quant_batchmatmul", x, weight, np.float16([0.5]), None)
    assert_same_bits(call(*start, scale, offset), expected.astype(np.int8))
    words = call("npu_trans_quant_param", scale, offset)
    assert_same_bits(call(*start, words), expected.astype(np.int8))


def kronecker(tokens):
    """Whole numbers, so that each product is exact in float32 before it is rounded to bfloat16."""
    x = integers((tokens, 6, 16), "bfloat16", 0, -99, 99)
    x[:1] = 0
    left, right = (integers((side, side), "bfloat16", side, -9, 9) for side in (6, 16))
    mixed = wide((wide(left) @ wide((wide(x) @ wide(right)).astype("bfloat16"))).astype("bfloat16"))
    return {"x": to_npu(x), "kronecker_p1": to_npu(left), "kronecker_p2": to_npu(right)}, mixed


@pytest.mark.parametrize("tokens", [0, 4])
def test_kronecker_quant_to_int4(tokens):
    arguments, mixed = kronecker(tokens)
    scale = np.abs(mixed).max((1, 2)) * 0.75 / 7
    steps = (mixed / np.where(scale, scale, 1)[:, None, None]).clip(-8, 7)
    for codes, scales in run(torch_npu.npu_kronecker_quant, arguments | {"clip_ratio": 0.75}):
        assert (codes.dtype, codes.shape) == (torch.int32, (tokens, 6, 2))
        np.testing.assert_allclose(to_numpy(scales), scale, rtol=1e-6)
        values = format_oracles.decode(to_numpy(codes).view(np.uint8), "int4")
        np.testing.assert_allclose(values, steps, atol=0.5 + 2**-8)


@pytest.mark.parametrize("tokens", [0, 4])
def test_kronecker_quant_to_mxfp4(tokens):
    arguments, mixed = kronecker(tokens)
    expected = call("npu_dynamic_mx_quant", mixed.reshape(tokens, 96).astype("bfloat16"))
    for results in run(torch_npu.npu_kronecker_quant, arguments | {"dst_dtype": 296}):
        assert_same_bits(tuple(map(to_numpy, results)), expected)


def test_int4pack_keeps_the_low_four_bits():
    weight = integers((3, 4096, 88), "int32", low=-300, high=300)  # More than one piece.
    expected = ((weight.reshape(3, 4096, 11, 8) & 15).astype(np.int64) << 4 * np.arange(8)).sum(-1)
    result = call("npu_convert_weight_to_int4pack", weight, inner_k_tiles=1)
    assert_same_bits(result, expected.astype(np.int32))


def test_int4pack_rounds_no_float():
    exact = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    inexact = [0.25, 0.75, 1.49, 2.9, 5.9, 8, np.nan, -np.inf]
    weight = np.float32([exact, np.negative(np.float32(exact)), inexact])
    result = call("npu_convert_weight_to_int4pack", weight)
    assert result.dtype == np.float32
    assert result.view(np.uint32).tolist() == [[0x76543210], [0xFEDCBA98], [0x00064200]]


def test_a_layout_is_remembered_by_the_memory():
    weight = torch.ones(2, 8, 16).npu()
    assert torch_npu.get_npu_format(weight) == torch_npu.Format.ND
    cast = torch_npu.npu_format_cast(weight.mT, 29, customize_dtype=torch.bfloat16)
    assert cast.is_contiguous() and torch.equal(cast, weight.mT)
    parameter = torch.nn.Parameter(weight.clone())
    parameter.data = torch_npu.npu_convert_weight_to_int4pack(cast).view(2, 16)
    assert torch_npu.get_npu_format(parameter) == 29
    assert torch_npu.get_npu_format(torch_npu.npu_format_cast(cast, 2)) == 2
    assert torch_npu.get_npu_format(weight) == 2
    codes = to_npu(integers((4, 8), "uint8"))
    assert torch.equal(torch_npu.npu_format_cast(codes, 29, torch.float8_e4m3fn, 296), codes)


@pytest.mark.parametrize(("allowed", "option"), [(True, b"enable"), (False, b"disable")])
def test_the_option_for_internal_formats(monkeypatch, allowed, option):
    monkeypatch.setattr(torch.npu.config, "allow_internal_format", allowed)
    assert torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == option


def test_the_manuals_example_runs():
    page = Path(__file__).parents[4] / "docs/reference/torch-npu-products.md"
    names = {}
    exec(page.read_text(encoding="utf-8").split("```")[1].removeprefix("text"), names)
    weight = wide(to_numpy(names["codes"] * names["scale"][0]))
    assert_close(names["y"], wide(to_numpy(names["x"])) @ weight)


def refused(text):
    return pytest.raises(RuntimeError, match=re.escape(text))


@pytest.mark.parametrize(
    ("mode", "name", "change", "text"),
    [
        ("int4, transposed", "x2", torch.Tensor.contiguous, "Only a transposed view is packed"),
        ("mxfp8, transposed", "scale", torch.Tensor.contiguous, "both be transposed views"),
        ("fp8 blocks", "x2", lambda t: t.mT.contiguous().mT, "both be transposed views"),
        ("mixed mx", "x2", lambda _: cases.matrix(FP4, (K - 40, N), 0)[0], "a transposed view"),
        ("mixed mx", "output_dtype", lambda _: torch.float32, "float16 or bfloat16"),
        ("mxfp8", "scale", lambda t: t[1:], "scale must have shape [8, 256, 2]"),
        ("mxfp8", "pertoken_scale_dtype", lambda _: None, "must be float8_e8m0fnu"),
        ("mxfp8", "group_sizes", lambda _: [1, 1, 64], "must be [1, 1, 32]"),
        ("mxfp8", "group_sizes", lambda _: [1, 1, 65536], "from 0 to 65535"),
        ("fp8 blocks", "group_sizes", lambda _: None, "no such size follows"),
        ("a8w4", "offset", lambda _: None, "offset is required"),
        ("int4 groups", "offset", torch.Tensor.float, "must be float16"),
    ],
)
def test_the_rules_of_quant_matmul(mode, name, change, text):
    arguments, _ = dense(mode)
    with refused(text):
        torch_npu.npu_quant_matmul(**arguments | {name: change(arguments[name])})


def test_the_rules_of_the_other_calls():
    valid = weight_only(cases.weight_only(2, "int8"))
    for changes, text in [
        ({"antiquant_group_size": K}, "a multiple of 32 below k = 512"),
        ({"antiquant_group_size": 64}, "antiquant_scale must have shape [8, 256]"),
        ({"antiquant_scale": valid["antiquant_scale"].float()}, "not float32"),
        ({"antiquant_offset": valid["antiquant_offset"][:1]}, "must have shape [256]"),
        ({"quant_offset": valid["bias"].float()}, "without quant_scale"),
        ({"inner_precise": 2}, "inner_precise must be 0 or 1"),
    ]:
        with refused(text):
            torch_npu.npu_weight_quant_batchmatmul(**valid | changes)
    valid, _ = kronecker(1)
    for changes, text in [
        ({"clip_ratio": 0.0}, "clip_ratio must be above 0"),
        ({"kronecker_p1": valid["kronecker_p2"]}, "kronecker_p1 must have shape [6, 6]"),
    ]:
        with refused(text):
            torch_npu.npu_kronecker_quant(**valid | changes)
    weight = torch.ones(8, 8, dtype=torch.int32).npu()
    for bad, text in [(weight.mT, "contiguous"), (weight[:0], "empty"), (weight.char(), "int8")]:
        with refused(text):
            torch_npu.npu_convert_weight_to_int4pack(bad)
