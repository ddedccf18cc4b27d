"""Lowering whole models: subgraphs, functions, opsets, and the command line."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import lowcast
import lowcast.onnx
from lowcast._cli import main
from onnx_models import (
    checked_lower,
    constant,
    info,
    model_of,
    on_library,
    on_stock,
    one_node,
    quantizer,
    untyped,
    weighted_model,
    when_lowered,
)
from support import assert_same_bits, normal, output_of

X = normal((4, 16))
NOTHING = np.zeros(0, np.float32)


def opset_of(model):
    return next(entry.version for entry in model.opset_import if not entry.domain)


def function(name, nodes, inputs, outputs, opset=21, **options):
    imports = [helper.make_opsetid(*entry) for entry in [("", opset), ("npu", 1), ("local", 1)]]
    return helper.make_function("local", name, inputs, outputs, nodes, imports, **options)


def call(name, inputs, outputs, **attributes):
    return helper.make_node(name, inputs, outputs, domain="local", **attributes)


def test_the_source_is_left_as_it_was_and_the_rest_is_kept():
    model = weighted_model()
    model.doc_string = "kept"
    helper.set_model_props(model, {"key": "value"})
    before = model.SerializeToString()
    lowered = checked_lower(model)
    assert model.SerializeToString() == before
    assert (lowered.doc_string, lowered.metadata_props) == ("kept", model.metadata_props)
    assert lowered.graph.initializer == model.graph.initializer
    assert lowered.graph.node[0] == model.graph.node[0]
    assert lowcast.onnx.lower(lowered) == lowered


def test_new_names_avoid_the_models_own():
    first = checked_lower(one_node("NPUDynamicQuant", [X])[0])
    model, feeds = one_node("NPUDynamicQuant", [X])
    taken = [name for node in first.graph.node for name in node.output if name.startswith("it/")]
    model.graph.node.extend(helper.make_node("Neg", ["in0"], [name], name) for name in taken)
    assert_same_bits(when_lowered(model, feeds), on_stock(first, feeds))


def test_placeholders_go_and_the_rest_keeps_its_order():
    nodes, empty = [], []
    for i in range(40):
        empty.append(numpy_helper.from_array(np.zeros(0, np.int32), f"no_index{i}"))
        inputs = [f"x{i}", f"nothing{i}", f"no_index{i}"]
        nodes += [
            constant(f"nothing{i}", NOTHING),
            quantizer(inputs, [f"y{i}", f"scale{i}"], "same"),
            helper.make_node("Neg", [f"x{i}"], [f"x{i + 1}"]),
        ]
    model = model_of(nodes, [info("x0", X)], untyped(["y39", "scale39", "nothing7"]), empty)
    lowered = checked_lower(model)
    left = [node.output[0] for node in lowered.graph.node if node.output[0].startswith("nothing")]
    assert (left, list(lowered.graph.initializer)) == (["nothing7"], [])
    assert_same_bits(on_stock(lowered, {"x0": X})[:2], lowcast.dynamic_quant(-X))


@pytest.mark.parametrize("way", [on_library, when_lowered])
@pytest.mark.parametrize("condition", [False, True])
def test_nodes_in_nested_subgraphs(way, condition):
    def branch(name, nodes):
        output = helper.make_tensor_value_info(f"{name}_scale", TensorProto.FLOAT, [4])
        return helper.make_graph(nodes, name, [], [output])

    def quantizing(name, source):
        return branch(name, [quantizer([source, "nothing"], ["codes", f"{name}_scale"], "same")])

    inner = helper.make_node(
        "If",
        ["c"],
        ["outer_scale"],
        then_branch=quantizing("a", "x"),
        else_branch=quantizing("b", "x"),
    )
    nodes = [
        constant("nothing", NOTHING),
        quantizer(["x"], ["first", "first_scale"]),
        helper.make_node("Add", ["x", "x"], ["twice"]),
        helper.make_node(
            "If",
            ["c"],
            ["scale"],
            then_branch=branch("outer", [inner]),
            else_branch=quantizing("c", "twice"),
        ),
    ]
    feeds = {"x": X, "c": np.array(condition)}
    model = model_of(nodes, [info(*feed) for feed in feeds.items()], untyped(["scale"]), opset=13)
    assert_same_bits(way(model, feeds), lowcast.dynamic_quant(X if condition else X + X).scale)


@pytest.mark.parametrize("way", [on_library, when_lowered])
def test_a_node_in_a_scan(way):
    row = X[0].astype("bfloat16")
    outputs = [info("y", row.astype(np.int8))]
    body = helper.make_graph([quantizer(["row"])], "body", [info("row", row)], outputs)
    nodes = [helper.make_node("Scan", ["x"], ["codes"], body=body, num_scan_inputs=1)]
    x = X.astype("bfloat16")
    model = model_of(nodes, [info("x", x)], untyped(["codes"]), opset=16)
    assert_same_bits(way(model, {"x": x}), lowcast.dynamic_quant(x).codes)


@pytest.mark.parametrize("way", [on_library, when_lowered])
def test_each_call_of_a_function_has_its_own_attributes_and_inputs(way):
    node = quantizer(["v", "smooth"], ["q", "s"])
    node.attribute.add(name="dst_type", type=AttributeProto.INT, ref_attr_name="to")
    default = helper.make_attribute("to", 34)
    functions = [
        function("Quantize", [node], ["v", "smooth"], ["q"], attribute_protos=[default]),
        function("Outer", [call("Quantize", ["v"], ["q"], to=2)], ["v"], ["q"]),
        function("Unrelated", [helper.make_node("Neg", ["v"], ["n"])], ["v"], ["n"]),
    ]
    nodes = [
        call("Unrelated", ["x"], ["minus"]),
        call("Outer", ["minus"], ["a"]),
        call("Quantize", ["x", "factors"], ["b"], to=3),
        call("Quantize", ["x"], ["c"]),
    ]
    feeds = {"x": X, "factors": X[0]}
    inputs = [info(*feed) for feed in feeds.items()]
    expected = (
        lowcast.dynamic_quant(-X).codes,
        lowcast.dynamic_quant(X, "int4", smooth_scales=X[0]).codes.view(np.int32),
        lowcast.dynamic_quant(X, "hifloat8").codes,
    )
    # The runtime does not look for custom nodes when it infers a function's types.
    outputs = [info(*output) for output in zip("abc", expected, strict=True)]
    model = model_of(nodes, inputs, outputs, functions=functions)
    assert_same_bits(way(model, feeds), expected)
    assert [function.name for function in checked_lower(model).functions] == ["Unrelated"]


@pytest.mark.parametrize(("model_opset", "function_opset"), [(14, 13), (13, 13)])
def test_functions_of_another_opset_than_the_result(model_opset, function_opset):
    square = helper.make_node("ReduceMax", ["v"], ["m"], axes=[0])
    body = [helper.make_node("Abs", ["v"], ["a"]), quantizer(["a"], ["q", "s"], dst_type=36)]
    functions = [
        function("Peak", [square], ["v"], ["m"], function_opset),
        function("Quantize", body, ["v"], ["q"], function_opset),
        function("Unused", body, ["v"], ["q"], function_opset),
    ]
    nodes = [call("Peak", ["x"], ["peak"]), call("Quantize", ["peak"], ["y"])]
    model = model_of(nodes, [info("x", X)], untyped("y"), opset=model_opset, functions=functions)
    expected = lowcast.dynamic_quant(abs(X.max(0, keepdims=True)), "float8_e4m3fn").codes
    assert_same_bits(when_lowered(model, {"x": X}), expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (call("Quantize", ["v"], ["a"]), "'Quantize' is recursive"),
        (helper.make_node("ReduceMax", ["v"], ["a"], axes=[0]), "ReduceMax differs"),
    ],
)
def test_a_function_that_cannot_be_inlined_is_refused(body, message):
    functions = [function("Quantize", [body, quantizer(["a"], ["q", "s"])], ["v"], ["q"], 13)]
    nodes = [call("Quantize", ["x"], ["y"])]
    with pytest.raises(ValueError, match=message):
        lowcast.onnx.lower(model_of(nodes, [info("x", X)], untyped("y"), functions=functions))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dst_type", [2, 3, 34])
def test_the_opset_stays_where_it_can(dst_type):
    model, _ = one_node("NPUDynamicQuantV2", [X.astype(np.float16)], opset=11, dst_type=dst_type)
    assert opset_of(lowcast.onnx.lower(model)) == 11


@pytest.mark.parametrize(
    ("opset", "dtype", "dst_type", "raised", "reason"),
    [
        (9, "float32", 2, 11, "Round"),
        (11, "bfloat16", 2, 13, "bfloat16"),
        (11, "float32", 35, 19, "e5m2"),
    ],
)
def test_a_raised_opset_is_told_and_the_other_nodes_follow(opset, dtype, dst_type, raised, reason):
    x = X.astype(dtype)
    nodes = [
        quantizer(["x"], name="it", dst_type=dst_type),
        helper.make_node("Unsqueeze", ["scale"], ["column"], axes=[1]),
        helper.make_node("MatMul", ["column", "w"], ["product"]),
        helper.make_node("ReduceMax", ["product"], ["out"], axes=[1], keepdims=0),
    ]
    weight = numpy_helper.from_array(np.ones((1, 4096), np.float32), "w")
    model = model_of(nodes, [info("x", x)], untyped(["y", "out"]), [weight], opset=opset)
    model.ir_version = 6
    with pytest.warns(
        UserWarning, match=f"from {opset}: .*'it' needs opset {raised} for .*{reason}"
    ):
        lowered = lowcast.onnx.lower(model)
    onnx.checker.check_model(lowered, full_check=True)
    assert opset_of(lowered) == raised
    expected = lowcast.dynamic_quant(x, {2: "int8", 35: "float8_e5m2"}[dst_type])
    assert_same_bits(on_stock(lowered, {"x": x}), expected)


def test_a_model_that_imports_only_the_npu_domain():
    model, feeds = one_node("NPUDynamicQuant", [X])
    del model.opset_import[0]
    assert_same_bits(when_lowered(model, feeds), lowcast.dynamic_quant(X))


def test_the_command_tells_of_the_opset(tmp_path, capsys):
    model, feeds = one_node("NPUDynamicQuant", [X], opset=11, dst_type=36)
    source, path = tmp_path / "model.onnx", tmp_path / "lowered.onnx"
    onnx.save(model, source)
    assert main(["onnx", "lower", str(source), str(path)]) == 0
    assert "raised the model's opset from 11" in capsys.readouterr().out
    assert_same_bits(on_stock(path, feeds), lowcast.dynamic_quant(X, "float8_e4m3fn"))


def test_inspect_says_what_runs_and_what_lowers(tmp_path, capsys):
    nodes = [
        quantizer(["x"], name="plain"),
        quantizer(["x"], ["y1", "s1"], "fp8", dst_type=36, dst_tpye=2),
        quantizer(["any"], ["y2", "s2"], "unranked", dst_type=3),
        quantizer(["x"], ["y3", "s3"], "bad", dst_type=99),
        helper.make_node("NPUFastGelu", ["x"], ["y4"], "[red]\x1b[2J"),
    ]
    inputs = [info("x", X), info("any", X, None)]
    onnx.save(model_of(nodes, inputs, untyped("y"), opset=13), tmp_path / "model.onnx")
    assert main(["onnx", "inspect", str(tmp_path / "model.onnx")]) == 0
    out = capsys.readouterr().out
    assert [line.split() for line in out.splitlines()[2:7]] == [
        ["plain", "NPUDynamicQuant", "yes", "yes"],
        ["fp8", "NPUDynamicQuant", "yes", "yes"],
        ["unranked", "NPUDynamicQuant", "no", "yes"],
        ["bad", "NPUDynamicQuant", "no", "no"],
        [r"[red]\x1b[2J", "NPUFastGelu", "no", "no"],
    ]
    assert "plain:" not in out
    assert "fp8: lowcast honours dst_type=36, but Ascend's parser ignores" in out
    assert "fp8: the attribute dst_tpye is unknown" in out
    assert "fp8: lowering raises the opset from 13 to 19" in out
    assert "bad: the attribute dst_type must be one of" in out
    assert out.endswith("5 NPU nodes: 2 can be run, 3 can be lowered.\n")


def test_inspect_of_a_standard_model(tmp_path, capsys):
    onnx.save(checked_lower(weighted_model()), tmp_path / "model.onnx")
    assert main(["onnx", "inspect", str(tmp_path / "model.onnx")]) == 0
    assert capsys.readouterr().out.endswith("has no NPU nodes.\n")


def test_the_process_ends_cleanly_after_lowering(tmp_path):
    onnx.save(weighted_model(), tmp_path / "model.onnx")
    source = """
        import os, lowcast.onnx
        print(len(lowcast.onnx.lower(os.environ["MODEL"]).graph.output))
    """
    assert output_of(source, MODEL=str(tmp_path / "model.onnx")) == "2"
