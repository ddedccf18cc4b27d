"""A malformed node gets an error that names it, from the library and from lowering."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import lowcast.onnx
from onnx_models import (
    constant,
    info,
    model_of,
    on_library,
    on_stock,
    one_node,
    quiet_options,
    untyped,
    when_lowered,
)
from support import assert_same_bits, normal

X, ONE, ROW, ROWS = normal((4, 8)), np.float32([1]), normal(8), normal((2, 8))
CODES, ENDS = np.zeros((4, 8), np.int8), np.int32([1, 4])
IFMR_INPUTS = [X, -ONE, ONE, np.int32([16, 32])]
IFMR = {
    "min_percentile": 0.99,
    "max_percentile": 0.99,
    "search_start": 0.7,
    "search_end": 1.3,
    "search_step": 0.01,
    "with_offset": 1,
}
TENSOR = numpy_helper.from_array(np.int64(2))

MALFORMED = [
    ("NPUDynamicQuant", [], {}, "input"),
    ("NPUDynamicQuant", [X, ROWS, ENDS, X], {}, "input"),
    ("NPUDynamicQuant", [None, ROW], {}, "input"),
    ("NPUDynamicQuant", [X], {"dst_type": 7}, "dst_type must be one of.*not 7"),
    ("NPUDynamicQuant", [X], {"dst_type": 2**32 + 2}, "dst_type must be one of"),
    ("NPUDynamicQuant", [X], {"dst_type": 2.0}, "dst_type must be an integer"),
    ("NPUDynamicQuant", [X], {"dst_type": "int8"}, "dst_type must be an integer"),
    ("NPUDynamicQuant", [X], {"dst_type": [2]}, "dst_type must be an integer"),
    ("NPUDynamicQuant", [X], {"dst_type": [2.0]}, "dst_type must be an integer"),
    ("NPUDynamicQuant", [X], {"dst_type": TENSOR}, "dst_type must be an integer"),
    ("NPUDynamicQuant", [normal((2, 12))], {"dst_type": 3}, "multiple of 8, not 12"),
    ("NPUDynamicQuant", [CODES], {}, "x.*int8"),
    ("NPUDynamicQuant", [X > 0], {}, "x cannot be of type bool"),
    ("NPUDynamicQuant", [normal(())], {}, "rank|axes"),
    ("NPUDynamicQuant", [normal((1,) * 9)], {}, "8 axes"),
    ("NPUDynamicQuant", [X, ONE], {}, r"smooth_scales must have shape \[8\]"),
    ("NPUDynamicQuant", [X, None, ENDS], {}, "group_index needs smooth_scales"),
    ("NPUDynamicQuant", [X, ROWS, np.float32([1, 4])], {}, "group_index.*float32"),
    ("NPUDynamicQuantV2", [X], {"quant_mode": "perblock"}, "perblock"),
    ("NPUDynamicQuantV2", [X], {"quant_mode": "p" * 999}, "pppp"),
    ("NPUDynamicQuantV2", [X], {"is_symmetrical": 2}, "is_symmetrical must be 0 or 1"),
    ("NPUDynamicQuantV2", [X], {"dst_type_max": -1.0}, "dst_type_max"),
    ("NPUDynamicQuantV2", [ROW], {"quant_mode": "perchannel"}, "rank 2 or more"),
    ("NPUIfmr", IFMR_INPUTS[:3], IFMR, "input"),
    ("NPUIfmr", IFMR_INPUTS, IFMR | {"search_step": None}, "search_step is missing"),
    ("NPUIfmr", IFMR_INPUTS, IFMR | {"search_step": 1e-9}, "candidates"),
    ("NPUIfmr", IFMR_INPUTS, IFMR | {"max_percentile": 0.2}, "max_percentile"),
    ("NPUIfmr", [X, ROW, *IFMR_INPUTS[2:]], IFMR, "data_min must hold one value"),
    ("NPUQuantize", [X], {"dtype": 2}, "input"),
    ("NPUQuantize", [X, ONE], {}, "dtype is missing"),
    ("NPUQuantize", [X, ONE], {"dtype": 1}, "dtype must be one of"),
    ("NPUQuantize", [X, ROW], {"dtype": 2, "axis": 5}, "axis"),
    ("NPUQuantize", [X, ROW], {"dtype": 2, "axis": 2**40}, "axis"),
    ("NPUQuantize", [X, ROW], {"dtype": 2, "axis": -3, "div_mode": 0}, "axis"),
    ("NPUQuantize", [X, ROW], {"dtype": 2, "axis": 0}, "scales? must.*one value"),
    ("NPUQuantize", [normal((2, 8, 8)), ROW[None]], {"dtype": 2}, "scales? must.*one value"),
    ("NPUQuantize", [normal(()), ONE], {"dtype": 29}, "rank|ax[ie]s"),
    ("NPUQuantize", [X, np.float32([])], {"dtype": 2}, "scales? must.*one value"),
    ("NPUAntiQuant", [X, ONE], {}, "x must be int8.*not float32"),
    ("NPUAntiQuant", [CODES, ONE], {"dst_dtype": 2}, "dst_dtype must be one of"),
    ("NPUAntiQuant", [CODES, ONE], {"src_dtype": 29}, "src_dtype means int4, but x is int8"),
    ("NPUAntiQuant", [CODES, normal(3)], {}, "scale must.*one value"),
    ("NPUGroupQuant", [X, ROWS], {}, "input"),
    ("NPUGroupQuant", [ROW, ROWS, ENDS], {}, "x"),
    ("NPUGroupQuant", [X, ROW, ENDS], {}, r"scale must have shape \[2, 8\]"),
    ("NPUGroupQuant", [X, ROWS.astype(np.int8), ENDS], {}, "scale.*int8"),
    ("NPUGroupQuant", [X, ROWS, ENDS, ROW], {}, "offset must.*one value"),
    ("NPUGroupQuant", [X, ROWS, ENDS], {"dst_type": 36}, "dst_type must be one of"),
]
BAD_ENDS = [[3, 1], [1, 3], [1, 5], [-1, 4], [5, 4], [4], [1, 2, 4]]


@pytest.mark.parametrize(("op_type", "arrays", "attributes", "cause"), MALFORMED)
def test_the_library_names_the_node_and_the_cause(op_type, arrays, attributes, cause):
    with pytest.raises(Exception, match=cause) as caught:
        on_library(*one_node(op_type, arrays, **attributes))
    assert caught.type.__module__.startswith("onnxruntime")
    assert caught.match(r"\bit\b[')]")


@pytest.mark.parametrize(("op_type", "arrays", "attributes", "cause"), MALFORMED)
def test_lowering_names_the_node_and_the_cause(op_type, arrays, attributes, cause):
    with pytest.raises(ValueError, match=f"{op_type} node 'it': .*({cause})"):
        lowcast.onnx.lower(one_node(op_type, arrays, **attributes)[0])


@pytest.mark.parametrize("way", [on_library, when_lowered])
@pytest.mark.parametrize("outputs", [["y"], ["y", ""], ["y", "scale", "extra"]])
def test_a_wrong_number_of_outputs(way, outputs):
    node = helper.make_node("NPUDynamicQuant", ["x"], outputs, "quantizer", domain="npu")
    with pytest.raises(Exception, match=r"quantizer.*output"):
        way(model_of([node], [info("x", X)], untyped("y")), {"x": X})


@pytest.mark.parametrize("way", [on_library, when_lowered])
def test_a_node_with_no_name_is_known_by_its_output(way):
    model, feeds = one_node("NPUQuantize", [X, ROW], dtype=2, axis=0)
    model.graph.node[0].name = ""
    with pytest.raises(Exception, match="NPUQuantize node with output 'y'"):
        way(model, feeds)


@pytest.mark.parametrize("way", [on_library, when_lowered])
@pytest.mark.parametrize("op_type", ["NPUDynamicQuant", "NPUGroupQuant"])
@pytest.mark.parametrize("ends", BAD_ENDS, ids=str)
def test_a_bad_group_index_fails_the_run(way, op_type, ends):
    with pytest.raises(Exception, match=r"Name:'it['/]"):
        way(*one_node(op_type, [X, ROWS, np.int64(ends)], dynamic=True))


@pytest.mark.parametrize("ends", BAD_ENDS, ids=str)
def test_lowering_refuses_a_bad_constant_group_index(ends):
    model, _ = one_node("NPUGroupQuant", [X, ROWS])
    model.graph.node[0].input.append("ends")
    model.graph.node.insert(0, constant("ends", np.int32(ends)))
    with pytest.raises(ValueError, match=r"node 'it': (group_index must rise|scale must have)"):
        lowcast.onnx.lower(model)


@pytest.mark.parametrize("way", [on_library, when_lowered])
@pytest.mark.parametrize(
    ("op_type", "arrays", "attributes"),
    [
        ("NPUDynamicQuant", [X, ONE], {}),
        ("NPUDynamicQuant", [normal((2, 9))], {"dst_type": 3}),
        ("NPUQuantize", [normal((4, 1)), ROW], {"dtype": 2}),
        ("NPUGroupQuant", [X, normal((2, 1)), ENDS], {}),
    ],
)
def test_a_shape_that_would_broadcast_fails_the_run(way, op_type, arrays, attributes):
    with pytest.raises(Exception, match=r"Name:'it['/]"):
        way(*one_node(op_type, arrays, dynamic=True, **attributes))


NO_ROWS = X[:0]
FOUND_WHEN_RUN = [
    ("NPUIfmr", [*IFMR_INPUTS[:3], np.int32([32, 16])], IFMR, "cumsum is negative or decreases"),
    ("NPUIfmr", [*IFMR_INPUTS[:3], np.int64([-1, 32])], IFMR, "cumsum is negative or decreases"),
    ("NPUIfmr", [*IFMR_INPUTS[:3], np.int32([])], IFMR, "cumsum is empty"),
    ("NPUIfmr", [*IFMR_INPUTS[:3], np.int32([[16, 32]])], IFMR, "cumsum has the wrong shape"),
    ("NPUIfmr", [X, ONE, -ONE, IFMR_INPUTS[3]], IFMR, "data_min is above data_max"),
    ("NPUDynamicQuant", [X, ROW.reshape(2, 4)], {}, "smooth_scales has the wrong shape"),
    ("NPUDynamicQuant", [normal((1,) * 9)], {}, "x has over 8 axes"),
    ("NPUDynamicQuant", [NO_ROWS, ROWS, ENDS], {}, "group_index does not end at the row count"),
    ("NPUDynamicQuantV2", [normal(())], {"quant_mode": "pertensor"}, "x has too few axes"),
    ("NPUQuantize", [X, ROW.reshape(2, 4)], {"dtype": 2}, "scales has the wrong shape"),
    ("NPUQuantize", [X, ONE, ROW[:, None]], {"dtype": 2}, "zero_points has the wrong shape"),
    ("NPUQuantize", [NO_ROWS[:, :4], ONE], {"dtype": 29}, "the last axis of x is no multiple of 8"),
    ("NPUAntiQuant", [CODES, ROW[None, None]], {}, "scale has the wrong shape"),
    ("NPUGroupQuant", [X[None], ROWS, ENDS], {}, "x has the wrong shape"),
    ("NPUGroupQuant", [X, ROWS.reshape(2, 2, 4), ENDS], {}, "scale has the wrong shape"),
    ("NPUGroupQuant", [NO_ROWS, ROWS, np.int32([1, 0])], {}, "group_index is negative or decr"),
]


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(("op_type", "arrays", "attributes", "cause"), FOUND_WHEN_RUN)
def test_a_lowered_node_refuses_what_the_library_does(opset, op_type, arrays, attributes, cause):
    model, feeds = one_node(op_type, arrays, opset=opset, dynamic=True, **attributes)
    with pytest.raises(Exception, match=r"\bit\b[')]"):
        on_library(model, feeds)
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    lowered = lowcast.onnx.lower(model)
    with pytest.raises(Exception, match=f"Name:'it/{cause.replace(' ', '_')}"):
        on_stock(lowered, feeds)


@pytest.mark.parametrize("bounds", [(np.nan, 1), (-np.inf, 1), (-1, np.inf), (-1, np.nan)], ids=str)
def test_lowered_ifmr_gives_nan_for_bounds_that_the_library_refuses(bounds):
    model, feeds = one_node("NPUIfmr", [X, *np.float32(bounds)[:, None], IFMR_INPUTS[3]], **IFMR)
    assert np.isnan(when_lowered(model, feeds)).all()
    with pytest.raises(Exception, match="must be finite and in order"):
        on_library(model, feeds)


def test_a_session_works_after_an_error():
    model, feeds = one_node("NPUGroupQuant", [X, ROWS, ENDS])
    session = lowcast.onnx.session(model, quiet_options())
    (before,) = session.run(None, feeds)
    with pytest.raises(Exception, match="group_index"):
        session.run(None, feeds | {"in2": np.int32([4, 1])})
    assert_same_bits(session.run(None, feeds)[0], before)


def test_the_library_writes_no_other_type_where_the_rank_is_unknown():
    model, feeds = one_node("NPUDynamicQuant", [X], dst_type=3)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(Exception, match=r"node 'it': output 0 is int32.*rank of x is unknown"):
        on_library(model, feeds)


@pytest.mark.parametrize("domain", ["npu", ""])
def test_lowering_refuses_ascends_other_nodes(domain):
    with pytest.raises(ValueError, match="NPUFastGelu node 'it': lowcast does not have"):
        lowcast.onnx.lower(one_node("NPUFastGelu", [X], domain=domain)[0])


def test_lowering_refuses_codes_of_an_unknown_type():
    nodes = [
        helper.make_node("Mystery", ["x"], ["codes"], domain="other"),
        helper.make_node("NPUAntiQuant", ["codes", "x"], ["y"], "it", domain="npu"),
    ]
    model = model_of(nodes, [info("x", ONE)], untyped("y"))
    model.opset_import.add(domain="other", version=1)
    with pytest.raises(ValueError, match=r"node 'it': the type of x.*is unknown"):
        lowcast.onnx.lower(model)


@pytest.mark.parametrize("declared", [X, CODES[:2]], ids=["type", "shape"])
def test_lowering_refuses_an_output_declared_otherwise(declared):
    model, _ = one_node("NPUQuantize", [X, ONE], dtype=2)
    model.graph.output[0].CopyFrom(info("y", declared))
    with pytest.raises(ValueError, match=r"node 'it'.*differ"):
        lowcast.onnx.lower(model)


@pytest.mark.parametrize("call", [lowcast.onnx.lower, lowcast.onnx.session])
def test_what_is_no_model_is_refused(call):
    with pytest.raises(TypeError, match=r"model must be an onnx.ModelProto.*not ndarray"):
        call(X)
