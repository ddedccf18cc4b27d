"""What holds for every call: its schema, tracing, and inputs of any strides or of no rows."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_npu

from npu_arrays import to_npu
from npu_samples import SAMPLES, Model, as_tuple, assert_same, each_sample, floats, halves, inputs
from support import normal

ROOT = Path(__file__).parents[4]


def test_the_dtype_codes_are_plain_integers():
    codes = {
        **{"float32": 256, "float16": 257, "int8": 258, "int32": 259, "uint8": 260, "int64": 265},
        **{"bfloat16": 283, "int4": 285, "hifloat8": 290, "float8_e5m2": 291},
        **{"float8_e4m3fn": 292, "float8_e8m0fnu": 293},
        **{"float4_e2m1fn_x2": 296, "float4_e1m2fn_x2": 297},
    }
    assert {name: getattr(torch_npu, name) for name in codes} == codes
    assert {type(getattr(torch_npu, name)) for name in codes} == {int}


def test_every_operator_has_a_sample_and_two_names():
    names = {name for name in dir(torch_npu) if name.startswith("npu_")} - {"npu_fusion_attention"}
    assert names == {name for name, _ in SAMPLES}
    assert all(getattr(torch_npu, name) is getattr(torch.ops.npu, name) for name in names)


@pytest.mark.parametrize("name", dict(SAMPLES))
def test_the_manual_gives_the_schema(name):
    pages = sorted(ROOT.glob("docs/reference/torch-npu-*.md"))
    manual = " ".join(word for page in pages for word in page.read_text(encoding="utf-8").split())
    arguments = manual[manual.index(f"{name}(Tensor") :].partition(" ->")[0]
    schemas = (
        torch._C.parse_schema(f"npu::{arguments} -> ()"),
        getattr(torch_npu, name).default._schema,
    )
    documented, actual = (str(schema).partition(" ->")[0] for schema in schemas)
    assert actual == documented


@each_sample
def test_opcheck(name, sample):
    arguments = sample(4)
    operator = getattr(torch.ops.npu, name).default
    positional = [
        arguments.pop(parameter.name, parameter.default_value)
        for parameter in operator._schema.arguments
        if not parameter.kwarg_only
    ]
    # Compilation has its own test below.
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    report = torch.library.opcheck(operator, tuple(positional), arguments, test_utils=checks)
    assert set(report.values()) == {"SUCCESS"}


@each_sample
def test_export_keeps_one_node_for_any_number_of_rows(name, sample):
    model, rows = Model(name, sample(5)), torch.export.Dim.DYNAMIC
    shapes = [{0: rows} if len(tensor) == 5 else None for tensor in inputs(sample(5))]
    program = torch.export.export(model, (inputs(sample(5)),), dynamic_shapes=(shapes,))
    operators = [node.target for node in program.graph.nodes if hasattr(node.target, "namespace")]
    kept = [operator for operator in operators if operator.namespace != "aten"]
    assert kept == [getattr(torch.ops.npu, name).default]
    assert_same(program.module()(inputs(sample(70))), model(inputs(sample(70))))


@each_sample
def test_compile(name, sample):
    torch.compiler.reset()
    model = Model(name, sample(5))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(compiled(inputs(sample(5))), model(inputs(sample(5))))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(inputs(sample(70))), model(inputs(sample(70))))


def test_tracing_enforces_the_rules():
    model = Model("npu_dynamic_quant", {"input": halves(2)})
    with pytest.raises(RuntimeError, match="float16 or bfloat16, not float32"):
        torch.export.export(model, ([floats(2, 8)],))


def every_other(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def reversed_strides(tensor):
    axes = list(range(tensor.dim()))[::-1]
    return tensor.permute(axes).contiguous().permute(axes)


def first_row_repeated(tensor):
    return tensor[:1].expand_as(tensor) if tensor.dim() > 1 else tensor


# As on the device, this call refuses strided and empty weights.
ANY_INPUT = [row for row in SAMPLES if row[0] != "npu_convert_weight_to_int4pack"]


@pytest.mark.parametrize(("name", "sample"), ANY_INPUT, ids=[name for name, _ in ANY_INPUT])
@pytest.mark.parametrize("layout", [every_other, reversed_strides, first_row_repeated])
@pytest.mark.parametrize("rows", [1, 5])
def test_strided_inputs_equal_their_copies(name, sample, layout, rows):
    model, strided = Model(name, sample(rows)), [*map(layout, inputs(sample(rows)))]
    copies = [tensor.new_empty(tensor.shape).copy_(tensor) for tensor in strided]
    assert_same(model(strided), model(copies))


@pytest.mark.parametrize(("name", "sample"), [row for row in ANY_INPUT if row[0] != "npu_ifmr"])
def test_no_rows_give_no_rows(name, sample):
    empty, full = (as_tuple(getattr(torch_npu, name)(**sample(rows)))[0] for rows in (0, 5))
    assert (empty.dtype, empty.shape) == (full.dtype, (0, *full.shape[1:]))


def test_channels_last_input_gives_packed_contiguous_results():
    x = to_npu(normal((2, 3, 4, 16), "float16"))
    arguments = (floats(1), None, torch.quint4x2, -1, False)
    assert_same(
        torch_npu.npu_quantize(x.to(memory_format=torch.channels_last), *arguments),
        torch_npu.npu_quantize(x, *arguments),
    )


def test_the_example_runs():
    process = subprocess.run(
        [sys.executable, "-m", "lowcast.npu", ROOT / "examples/ascend/quantized_linear.py"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    errors = dict(line.rsplit(maxsplit=1) for line in process.stdout.splitlines()[1:])
    assert list(errors) == ["W8A8, dynamic", "W8A8, static", "MXFP8 weights", "MXFP4 weights"]
    dynamic, static, mxfp8, mxfp4 = (float(error.rstrip("%")) for error in errors.values())
    assert 0.5 < dynamic < static < mxfp8 < mxfp4 < 15
