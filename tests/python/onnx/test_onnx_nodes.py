"""What each node computes, in the library and lowered on the stock runtime."""

import en_dtypes
import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import lowcast
from onnx_models import (
    ASCEND,
    checked_lower,
    constant,
    info,
    model_of,
    on_library,
    one_node,
    untyped,
    when_lowered,
)
from support import DYNAMIC_FORMATS, FLOAT_TYPES, assert_same_bits, every_value, normal, uniform

INF, NAN = np.inf, np.nan
HARD_ROWS = np.float32(
    [
        [0] * 8,
        [-0.0] * 8,
        [127, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, -0.0],
        [3] * 8,
        [-3] * 8,
        [0, 1e-37, -1e-37, 0, 0, 0, 0, 0],
        [1e-45, 0, 0, 0, 0, 0, 0, 0],
        [3e38, -3e38, 1, 0, 0, 0, 0, 0],
        [NAN, 1, 2, 3, 4, 5, 6, 7],
        [1, 2, 3, 4, 5, 6, 7, -NAN],
        [1, INF, 2, 3, 4, 5, 6, 7],
        [1, -INF, 2, 3, 4, 5, 6, 7],
        [INF, -INF, 0, 0, 0, 0, 0, 0],
        [INF] * 8,
        [-INF] * 8,
    ]
)
IFMR = {
    "min_percentile": 0.9,
    "max_percentile": 0.99,
    "search_start": 0.7,
    "search_end": 1.3,
    "search_step": 0.01,
}


@pytest.fixture(params=[on_library, when_lowered])
def way(request):
    return request.param


def dynamic_results(x, format="int8", **options):
    q = lowcast.dynamic_quant(x, format, **options)
    codes = q.codes.view(np.int32) if format == "int4" else q.codes
    return codes, q.scale, np.zeros_like(q.scale) if q.zero_point is None else q.zero_point


def saturated(values, format):
    """The operators' cast, by other libraries."""
    limits = lowcast.format_info(format)
    values = np.where(np.isnan(values), 0, values).astype(np.float64).clip(limits.min, limits.max)
    if format == "hifloat8":
        return values.astype(np.float32).astype(en_dtypes.hifloat8).view(np.uint8)
    if format.startswith("float8"):
        return values.astype(np.float32).astype(getattr(ml_dtypes, format))
    if format == "int4":
        nibbles = np.rint(values).astype(np.int8).view(np.uint8) & 15
        return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).view(np.int32)
    return np.rint(values).astype(format)


@pytest.mark.parametrize(
    ("x", "dst_type", "expected"),
    [
        (np.float32([[0, 0, 0, 0], [1, -3, 0.5, 4]]), 2, [[0, 0, 0, 0], [32, -95, 16, 127]]),
        (np.float16([[0, 0, 0.1, 0.1]]), 35, [[0, 0, 57344, 57344]]),
        (np.float32([[0, 1e-37, -1e-37]]), 2, [[0, 127, -127]]),
        (np.float32([[1, 2, 3, 4, 5, 6, 7, -1]]), 3, [[0xF7654321 - 2**32]]),
    ],
)
def test_known_codes(way, x, dst_type, expected):
    codes, _ = way(*one_node("NPUDynamicQuant", [x], dst_type=dst_type))
    assert codes.astype(np.float64).tolist() == expected


@pytest.mark.parametrize("dtype", [*FLOAT_TYPES, "float64"])
@pytest.mark.parametrize("format", DYNAMIC_FORMATS)
def test_dynamic_quant_of_each_type(way, dtype, format):
    x, smooth = normal((3, 5, 48), dtype), uniform(0.5, 2, 48).astype(dtype)
    model, feeds = one_node("NPUDynamicQuant", [x, smooth], dst_type=ASCEND[format], dynamic=True)
    assert_same_bits(way(model, feeds), dynamic_results(x, format, smooth_scales=smooth)[:2])


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("format", DYNAMIC_FORMATS)
def test_zeros_ties_and_values_that_are_not_finite(way, format, symmetric):
    attributes = {"dst_type": ASCEND[format], "is_symmetrical": int(symmetric)}
    assert_same_bits(
        way(*one_node("NPUDynamicQuantV2", [HARD_ROWS], **attributes)),
        dynamic_results(HARD_ROWS, format, symmetric=symmetric),
    )


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("mode", "shape", "factors"),
    [
        ("pertoken", (46,), 46),
        ("pertoken", (2, 3, 1), 1),
        ("pertoken", (300, 1368), 1368),
        ("pertoken", (0, 8), 8),
        ("pertoken", (2, 0, 8), 8),
        ("pertoken", (3, 0), None),
        ("perchannel", (2, 5, 7), 5),
        ("pertensor", (2, 5, 7), 7),
        ("pertensor", (0, 7), None),
    ],
)
def test_modes_and_shapes(way, mode, shape, factors, symmetric):
    x, smooth = normal(shape), factors and uniform(0.5, 2, factors)
    attributes = {"quant_mode": mode, "is_symmetrical": int(symmetric)}
    assert_same_bits(
        way(*one_node("NPUDynamicQuantV2", [x, smooth], dynamic=True, **attributes)),
        dynamic_results(x, mode=mode, symmetric=symmetric, smooth_scales=smooth),
    )


@pytest.mark.parametrize("format", ["hifloat8", "int8"])
def test_dst_type_max_acts_on_hifloat8_alone(way, format):
    x = normal((4, 16))
    assert_same_bits(
        way(*one_node("NPUDynamicQuantV2", [x], dst_type=ASCEND[format], dst_type_max=15.1)),
        dynamic_results(x, format, symmetric=False, dst_type_max=15.1),
    )


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
@pytest.mark.parametrize(("shape", "ends"), [((2, 128, 8), [0, 128, 128, 256, 256]), ((0, 8), [0])])
def test_experts(way, shape, ends, index_type):
    x, smooth, ends = normal(shape), uniform(0.5, 2, (len(ends), 8)), index_type(ends)
    assert_same_bits(
        way(*one_node("NPUDynamicQuantV2", [x, smooth, ends], dynamic=True)),
        dynamic_results(x, symmetric=False, smooth_scales=smooth, group_index=ends),
    )


@pytest.mark.parametrize("opset", [11, 12, 13, 17, 18, 21, 23])
@pytest.mark.parametrize("domain", ["npu", "", "ai.onnx"])
def test_domains_and_opsets(way, domain, opset):
    x, smooth, ends = normal((4, 8), "float16"), uniform(0.5, 2, (2, 8)), np.int32([1, 4])
    model, feeds = one_node(
        "NPUDynamicQuantV2", [x, smooth, ends], domain=domain, opset=opset, dst_type=3
    )
    del model.opset_import[1]  # Some exporters leave out the import of "npu".
    assert_same_bits(
        way(model, feeds),
        dynamic_results(x, "int4", symmetric=False, smooth_scales=smooth, group_index=ends),
    )


@pytest.mark.parametrize("absent", ["left off", "unnamed", "constant", "initializer", "input"])
@pytest.mark.parametrize(
    ("op_type", "arrays", "optional", "attributes"),
    [
        ("NPUDynamicQuant", [normal((2, 8))], 2, {}),
        ("NPUDynamicQuantV2", [normal((2, 8))], 2, {}),
        ("NPUQuantize", [normal((2, 8)), uniform(0.01, 0.1, 8)], 1, {"dtype": 2}),
        ("NPUAntiQuant", [np.int8([[1, -2]]), np.float32([0.5])], 1, {}),
        ("NPUGroupQuant", [normal((2, 8)), uniform(9, 40, (1, 8)), np.int32([2])], 1, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ways_of_leaving_an_input_out(way, op_type, arrays, optional, attributes, absent):
    model, feeds = one_node(op_type, arrays, opset=11, **attributes)
    expected = on_library(model, feeds)
    empty = np.zeros(0, np.float32)
    if absent != "left off":
        model.graph.node[0].input.extend(["" if absent == "unnamed" else "nothing"] * optional)
    if absent == "constant":
        model.graph.node.insert(0, constant("nothing", empty))
    if absent == "initializer":
        model.graph.initializer.append(numpy_helper.from_array(empty, "nothing"))
    if absent == "input":
        model.graph.input.append(info("nothing", empty))
        feeds["nothing"] = empty
    assert_same_bits(way(model, feeds), expected)


@pytest.mark.parametrize("format", [*DYNAMIC_FORMATS, "uint8", "int32"])
def test_quantize_rounds_every_float16_and_bfloat16(way, format):
    with np.errstate(invalid="ignore"):
        x = np.stack([every_value(dtype).astype(np.float32) for dtype in ("float16", "bfloat16")])
    model, feeds = one_node("NPUQuantize", [x, np.float32([1])], dtype=ASCEND[format])
    assert_same_bits(way(model, feeds), saturated(x, format))


def test_quantize_rounds_once(way):
    x = np.float32([[1 + 2**-4 + 2**-20, 1000, 448, 464, 465, -1000]])
    (codes,) = way(*one_node("NPUQuantize", [x, np.float32([1])], dtype=36))
    assert codes.tobytes() == bytes.fromhex("397E7E7E7EFE")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("attributes", "axis", "format"),
    [
        ({"dtype": 2}, 1, "int8"),
        ({"dtype": 4, "axis": 0}, 0, "uint8"),
        ({"dtype": 3, "axis": -1}, 2, "int32"),
        ({"dtype": 2, "axis": -3}, 0, "int8"),
        ({"dtype": 2, "div_mode": 0}, 2, "int8"),
        ({"dtype": 36, "div_mode": 0, "axis": -2}, 1, "float8_e4m3fn"),
        ({"dtype": 3, "div_mode": 0, "axis": 0}, 2, "int4"),
        ({"dtype": 29, "div_mode": 0}, 2, "int4"),
    ],
)
def test_quantize_along_an_axis(way, attributes, axis, format, dynamic):
    x = normal((3, 5, 16), "bfloat16")
    kept = [extent if index == axis else 1 for index, extent in enumerate(x.shape)]
    scales, zero_points = uniform(-3, 3, kept), uniform(-3, 3, kept, seed=1).astype(np.float16)
    wide = x.astype(np.float32)
    scaled = wide / scales if attributes.get("div_mode", 1) else wide * scales
    arrays = [x, scales.ravel(), zero_points]
    assert_same_bits(
        way(*one_node("NPUQuantize", arrays, dynamic=dynamic, **attributes)),
        saturated(scaled + zero_points, format),
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("zero_type", [np.int8, np.uint8, np.int32, np.int64, np.float32])
def test_quantize_adds_the_zero_point_before_rounding(way, zero_type, dynamic):
    arrays = [np.float32([2.5, 3.5, 2**32, INF]), np.float32([1]), zero_type([1])]
    (codes,) = way(*one_node("NPUQuantize", arrays, dtype=4, dynamic=dynamic))
    assert codes.tolist() == [4, 4, 255, 255]


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("format", DYNAMIC_FORMATS)
def test_anti_quant_of_every_code(way, format, dtype):
    codes = every_value("uint8").reshape(16, 16)
    if format == "int4":
        nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(16, 32)
        x, values = codes.view(np.int32), nibbles.view(ml_dtypes.int4).astype(np.float32)
    elif format == "hifloat8":
        x, values = codes, codes.view(en_dtypes.hifloat8).astype(np.float32)
    else:
        x = codes.view(np.dtype(format))
        values = x.astype(np.float32)
    scale, offset = uniform(-1, 1, values.shape[-1]), np.float32([0.25])
    model, feeds = one_node("NPUAntiQuant", [x, scale, offset], dst_dtype=ASCEND[dtype])
    (y,) = way(model, feeds)
    expected = ((values + offset) * scale).astype(dtype)
    assert y.dtype == expected.dtype
    np.testing.assert_array_equal(y.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize(("dst_type", "format"), [(2, "int8"), (3, "int4"), (29, "int4")])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_group_quant(way, dtype, dst_type, format):
    sizes = [0, 128, 0, 128, 0]
    x, scale = normal((256, 16), dtype), uniform(-9, 9, (5, 16)).astype(dtype)
    arrays = [x, scale, np.cumsum(sizes), np.array([0.5], dtype)]
    scaled = x.astype(np.float32) * scale.astype(np.float32).repeat(sizes, 0) + np.float32(0.5)
    assert_same_bits(
        way(*one_node("NPUGroupQuant", arrays, dst_type=dst_type)), saturated(scaled, format)
    )


def ifmr_inputs(data, bins=1000):
    ends = np.array([data.min()]), np.array([data.max()])
    counts, _ = np.histogram(data.astype(np.float64), bins)
    return [data, *ends, counts.cumsum().astype(np.int32)]


@pytest.mark.parametrize("with_offset", [0, 1])
@pytest.mark.parametrize(
    "data",
    [
        *(normal((30, 100), dtype) for dtype in FLOAT_TYPES),
        np.arange(-500, 500, dtype=np.float32),  # The cdf meets each percentile exactly.
        np.zeros(8, np.float32),
        np.float32([-3e38, 3e38]),
    ],
    ids=[*FLOAT_TYPES, "even", "zeros", "huge"],
)
def test_ifmr(way, data, with_offset):
    arrays = ifmr_inputs(data)
    assert_same_bits(
        way(*one_node("NPUIfmr", arrays, opset=13, with_offset=with_offset, **IFMR)),
        lowcast.ifmr(*arrays, with_offset=bool(with_offset), **IFMR),
    )


def test_ifmr_keeps_ascends_scale_of_1_for_tiny_data(way):
    arrays = ifmr_inputs(normal(1000) * np.float32(1e-6))
    result = way(*one_node("NPUIfmr", arrays, opset=13, with_offset=1, **IFMR))
    assert_same_bits(result, (np.float32([1]), np.float32([-128])))


def test_lowered_ifmr_gives_nan_for_data_that_the_library_refuses():
    arrays = ifmr_inputs(np.float32([1, 2, 3]))
    arrays[0][1] = INF
    model, feeds = one_node("NPUIfmr", arrays, opset=11, with_offset=1, **IFMR)
    assert np.isnan(when_lowered(model, feeds)).all()
    with pytest.raises(Exception, match=r"NPUIfmr node 'it'.*must be finite"):
        on_library(model, feeds)


@pytest.mark.parametrize("format", DYNAMIC_FORMATS)
def test_lowered_nodes_mean_the_same_to_onnx_itself(format):
    model, feeds = one_node("NPUDynamicQuantV2", [HARD_ROWS], dst_type=ASCEND[format])
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(checked_lower(model)).run(None, feeds)
    assert_same_bits(tuple(results), dynamic_results(HARD_ROWS, format, symmetric=False))


@pytest.mark.parametrize("shape", [["batch", "tokens", 16], [None, None, None], None])
def test_later_nodes_see_the_right_shapes(way, shape):
    x = normal((2, 3, 16))
    # With no shape given, x's rank is hidden behind a Reshape.
    nodes = [
        helper.make_node("Reshape", ["x", "shape"], ["hidden"]),
        helper.make_node("NPUDynamicQuant", ["x" if shape else "hidden"], ["y", "s"], domain="npu"),
        helper.make_node("Shape", ["y"], ["y_shape"]),
        helper.make_node("Shape", ["s"], ["s_shape"]),
    ]
    feeds = {"x": x, "shape": np.int64(x.shape)}
    inputs = [info("x", x, shape or "same"), info("shape", feeds["shape"], [None])]
    outputs = [info(name, feeds["shape"], [None]) for name in ("y_shape", "s_shape")]
    shapes = way(model_of(nodes, inputs, outputs), feeds)
    assert [shape.tolist() for shape in shapes] == [[2, 3, 16], [2, 3]]


@pytest.mark.parametrize("format", DYNAMIC_FORMATS)
def test_one_node_feeds_another(way, format):
    x, scale = normal((4, 16)), np.float32([0.5])
    nodes = [
        helper.make_node("NPUQuantize", ["x", "s"], ["q"], domain="npu", dtype=ASCEND[format]),
        helper.make_node("NPUAntiQuant", ["q", "s"], ["v"], domain="npu", dst_dtype=0),
        helper.make_node("Neg", ["v"], ["y"]),
    ]
    model = model_of(nodes, [info("x", x, ["n", "h"]), info("s", scale)], untyped("y"))
    expected = -lowcast.quantize(x, format, scale).dequantize()
    np.testing.assert_array_equal(way(model, {"x": x, "s": scale})[0], expected)
