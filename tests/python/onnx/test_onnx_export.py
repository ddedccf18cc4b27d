"""torch.onnx.export of lowcast.torch. An export takes seconds, so each holds many calls."""

import warnings

import pytest
import torch

import lowcast.torch as ops
from onnx_exports import assert_same_results, export, npu_nodes
from support import normal, output_of, to_torch, uniform

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

X, ROW = to_torch(normal((6, 16))), to_torch(uniform(0.5, 2, 16))
BOTH_EXPORTERS = pytest.mark.parametrize(
    "options", [{}, {"dynamo": False}], ids=["default", "older"]
)


@BOTH_EXPORTERS
def test_each_operator_writes_its_node(tmp_path, options):
    def calls(x, row, table, ends, low, high, cumsum):
        codes = ops.scale_cast(x, "int8", row, 0.5, divide=True)
        return (
            *ops.dynamic_quant(x.half(), smooth_scales=row),
            *ops.dynamic_quant(x, symmetric=False, smooth_scales=table, group_index=ends),
            codes,
            ops.scale_decode(codes, "int8", row, 1.0),
            ops.grouped_scale_cast(x, "int8", table, [2, 6], 0.5),
            *ops.ifmr(x, low, high, cumsum, max_percentile=0.9),
        )

    cumsum = torch.histc(X, 64).cumsum(0).int()
    tensors = [X, ROW, torch.stack([ROW, 9 * ROW]), torch.tensor([2, 6]), X.min(), X.max(), cumsum]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Ascend's parser")
        model = export(calls, tensors, tmp_path / "model.onnx", **options)
    assert sorted(npu_nodes(model)) == [
        "NPUAntiQuant",
        "NPUDynamicQuant",
        "NPUDynamicQuantV2",
        "NPUGroupQuant",
        "NPUIfmr",
        "NPUQuantize",
    ]
    assert_same_results(model, calls, tensors)


def test_other_formats_and_modes_with_a_dynamic_batch(tmp_path):
    def calls(x, row):
        pairs = ops.scale_cast(x, "int4", row)
        return (
            *ops.dynamic_quant(x.bfloat16(), "float8_e4m3fn"),
            *ops.dynamic_quant(x, "int4"),
            *ops.dynamic_quant(x, "hifloat8", dst_type_max=15.0),
            *ops.dynamic_quant(x, mode="perchannel"),
            *ops.dynamic_quant(x, mode="pertensor", symmetric=False),
            pairs,
            ops.scale_decode(pairs, "int4", row, dtype=torch.bfloat16),
            ops.scale_cast(x.T, "float8_e5m2", row, axis=0),
        )

    shapes = {"tensors": ({0: "batch"}, None)}
    with pytest.warns(UserWarning, match="Ascend's parser ignores") as caught:
        model = export(calls, [X, ROW], tmp_path / "model.onnx", dynamic_shapes=shapes)
    assert any("dst_type=36" in str(warning.message) for warning in caught)
    assert_same_results(model, calls, [to_torch(normal((11, 16), seed=1)), ROW])


@BOTH_EXPORTERS
def test_quantize_and_dequantize_are_onnx_own(tmp_path, options):
    def calls(x, row):
        codes = ops.quantize(x, "uint8", row / 64, list(range(120, 136)), axis=1)
        shifted, scale, offset = ops.dynamic_quant(x, symmetric=False)
        return (
            codes,
            ops.quantize(torch.floor(x * 9) + 0.5, "int8", 1.0, 1),  # Ties, with an odd zero point.
            ops.dequantize(codes, "uint8", 0.5, 128, dtype=torch.float16),
            ops.dequantize(shifted, "int8", scale, offset, axis=0),
        )

    model = export(calls, [X, ROW], tmp_path / "model.onnx", **options)
    assert npu_nodes(model) == ["NPUDynamicQuantV2"]
    assert [node.op_type for node in model.graph.node].count("QuantizeLinear") == 2
    assert_same_results(model, calls, [X, ROW])


def test_fp8_quantize(tmp_path):
    def calls(x):
        codes = ops.quantize(x, "float8_e4m3fn", 0.005)
        return codes, ops.dequantize(codes, "float8_e4m3fn", 0.005)

    assert_same_results(export(calls, [X], tmp_path / "model.onnx"), calls, [X])


@BOTH_EXPORTERS
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.block_quant(x, "int8"), "lowcast(.|::)block_quant"),
        (lambda x: ops.ifmr(x), "lowcast.ifmr has no ONNX node without data_min"),
    ],
    ids=["operator", "arguments"],
)
def test_what_has_no_node_is_refused_by_name(tmp_path, call, message, options):
    with pytest.raises(RuntimeError, match=message):
        export(call, [X], tmp_path / "model.onnx", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.quantize(x, "hifloat8", 1.0), "quantize .* for the format hifloat8"),
        (lambda x: ops.quantize(x, "int8", [1.0] * 6, block=16), "quantize .* for blocks"),
        (lambda x: ops.scale_cast(x, "int32", 1.0), "scale_cast .* int32"),
        (lambda x: ops.scale_cast(x, "float4_e2m1fn", 1.0), "scale_cast .* float4_e2m1fn"),
        (lambda x: ops.scale_decode(x.byte(), "uint8", 1.0), "scale_decode .* uint8"),
        (lambda x: ops.dynamic_quant(x[:, :6], "int4"), "dynamic_quant .* whole int32 words"),
    ],
)
def test_arguments_that_a_node_would_misread_are_refused(tmp_path, call, message):
    with pytest.raises(NotImplementedError, match=message):
        export(call, [X], tmp_path / "model.onnx", dynamo=False)


def test_lowcast_torch_imports_no_exporter_and_nothing_that_builds_on_it():
    source = """
        import sys
        import lowcast.torch
        unwanted = {"onnx", "onnxscript", "onnxruntime", "lowcast.onnx", "lowcast.npu"}
        print(sorted(unwanted & set(sys.modules)))
    """
    assert output_of(source) == "[]"
