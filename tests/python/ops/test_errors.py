"""A bad argument raises ValueError or TypeError, naming the operator, argument and value."""

import functools
import re

import ml_dtypes
import numpy as np
import pytest
import torch

import lowcast
import lowcast.torch as lt
from operator_calls import ALL
from support import normal

X = normal((4, 6))
IMAGE = normal((2, 4, 6))
Q = lowcast.quantize(X, "int8", 1)
SMOOTH = np.ones((2, 6))
HISTOGRAM = {"data_min": -3, "data_max": 3, "cumsum": [12, 24]}

GOOD_ARGUMENTS = {
    "cast": {"x": X, "format": "int8"},
    "decode": {"codes": Q.codes, "format": "int8"},
    "quantize": {"x": X, "format": "int8", "scale": 1},
    "empty_quantized": {"shape": (4, 6), "format": "int8", "scale": 1},
    "QuantizedTensor": {"codes": Q.codes, "format": "int8", "scale": 1},
    "dequantize": {"q": Q},
    "squared_error": {"x": X, "q": Q},
    "dynamic_quant": {"x": X},
    "quant_max": {"x": X, "scale": 1, "format": "hifloat8"},
    "grouped_quant_max": {"x": X, "scale": [1, 1], "group_list": [1, 4], "format": "hifloat8"},
    "ifmr": {"data": X},
    "adaptive_avg_pool2d": {"x": IMAGE, "output_size": 2},
    "format_info": {"format": "int8"},
    "set_num_threads": {"n": 1},
    "set_target": {"name": "reference"},
}

# The arguments to change, the exception, and the words that its message must hold.
BAD_GRANULARITY = [
    ({"scale": -2}, ValueError, "scale -2"),
    ({"scale": [1, 2]}, ValueError, "scale [2]"),
    ({"scale": "1"}, TypeError, "scale str"),
    ({"scale": None}, TypeError, "scale None"),
    ({"scale": np.complex64(1)}, TypeError, "scale complex64"),
    ({"scale": 10**400}, ValueError, "scale large"),
    ({"scale": [1, 2], "axis": 0}, ValueError, "scale [4] [2]"),
    ({"scale": np.ones((2, 4)), "block": 3}, ValueError, "scale [4, 2] [2, 4]"),
    ({"zero_point": 128}, ValueError, "zero_point 128"),
    ({"zero_point": 2**40}, ValueError, f"zero_point {2**40}"),
    ({"zero_point": [1, 2]}, ValueError, "zero_point [2]"),
    ({"axis": 2}, ValueError, "axis 2"),
    ({"axis": -3}, ValueError, "axis -3"),
    ({"axis": 1.0}, TypeError, "axis 1.0"),
    ({"axis": np.array([0, 1])}, TypeError, "axis [0, 1]"),
    ({"axis": 0, "block": 2}, ValueError, "axis block"),
    ({"block": (1, 0)}, ValueError, "block [1, 0]"),
    ({"block": (1, 1, 1)}, ValueError, "block [1, 1, 1]"),
    ({"block": (1, 2.5)}, TypeError, "block 2.5"),
    ({"block": torch.ones(2)}, TypeError, "block 1."),
]
BAD_FOR_QUANTIZING = [
    *BAD_GRANULARITY,
    ({"scale": 0}, ValueError, "scale 0"),
    ({"scale": np.nan}, ValueError, "scale nan"),
    ({"scale": [1, 1, np.inf, 1], "axis": 0}, ValueError, "scale 2 inf"),
    ({"zero_point": 0.5}, ValueError, "zero_point 0.5"),
    ({"zero_point": np.nan}, ValueError, "zero_point nan"),
    ({"format": "int4", "zero_point": 8}, ValueError, "zero_point 8 int4"),
    ({"format": "float8_e5m2", "zero_point": 1}, ValueError, "zero_point 1 float8_e5m2"),
    ({"format": "float8_e8m0fnu"}, ValueError, "format float8_e8m0fnu"),
]
BAD_CODES = [
    ({"codes": X}, TypeError, "codes float32"),
    ({"codes": Q.codes.view(np.uint8)}, TypeError, "codes uint8"),
    ({"codes": [1.5]}, TypeError, "codes float64"),
    ({"codes": [ml_dtypes.bfloat16(2)]}, TypeError, "codes bfloat16"),
    ({"codes": [300]}, ValueError, "codes 300"),
    ({"codes": [1], "format": "int7"}, ValueError, "format int7"),
    (
        {"codes": X.astype(ml_dtypes.float8_e5m2), "format": "float8_e4m3fn"},
        TypeError,
        "codes float8_e5m2",
    ),
]
BAD_DTYPES = [
    ({"dtype": dtype}, TypeError, f"dtype {shown}")
    for dtype, shown in [("int8", "int8"), (float, "float64"), ("fp16", "fp16"), ("3,;", "3,;")]
]


def bad_group_ends(name, **others):
    return [
        ({name: ends, **others}, error, f"{name} {words}")
        for ends, error, words in [
            ([1, 3], ValueError, "4 3"),
            ([1, 5], ValueError, "4 5"),
            ([5, 4], ValueError, "decrease 5 4"),
            ([-1, 4], ValueError, "negative -1"),
            ([1.5, 4], ValueError, "1.5"),
            ([[1, 4]], ValueError, "[1, 2]"),
            ([], ValueError, "empty"),
            ([True, True], TypeError, "bool"),
        ]
    ]


BAD_ARGUMENTS = {
    "cast": [
        ({"x": [[1, 2], [3]]}, ValueError, "x rectangular"),
        ({"x": "1.5"}, TypeError, "x str"),
        ({"x": None}, TypeError, "x None"),
        ({"x": Q}, TypeError, "x QuantizedTensor"),
        ({"x": [10**400]}, ValueError, "x large"),
        ({"x": np.ones((1,) * 9)}, ValueError, "x 9 8"),
        ({"x": np.ma.masked_less(X, 0)}, ValueError, "x masked"),
        ({"x": torch.ones(2, device="meta")}, TypeError, "x meta"),
        ({"x": torch.ones(2).to_sparse()}, TypeError, "x layout"),
        ({"x": [torch.ones(2, requires_grad=True)]}, TypeError, "x list grad"),
        ({"x": [torch.ones(2, dtype=torch.bfloat16)]}, TypeError, "x list BFloat16"),
        ({"x": X[:, :5], "format": "int4"}, ValueError, "even [4, 5]"),
        ({"x": 1, "format": "int4"}, ValueError, "even []"),
        ({"format": "float8_e8m0fnu"}, ValueError, "format float8_e8m0fnu"),
        ({"rounding": "floor"}, ValueError, "rounding int8 floor"),
        ({"rounding": "up"}, ValueError, "rounding up"),
        ({"saturate": "false"}, TypeError, "saturate false"),
    ],
    "decode": BAD_CODES + BAD_DTYPES,
    "quantize": BAD_FOR_QUANTIZING,
    "empty_quantized": [
        *BAD_FOR_QUANTIZING,
        ({"shape": (-1, 2)}, ValueError, "shape [-1, 2]"),
        ({"shape": (-1, 2), "axis": 0}, ValueError, "shape [-1, 2]"),
        ({"shape": (2**40, 2**40), "axis": 0}, ValueError, f"shape {2**40} limit"),
        ({"shape": 2**70, "axis": 0}, ValueError, f"shape {2**70}"),
        ({"shape": (2, 1.5)}, TypeError, "shape 1.5"),
        ({"channels_last": True}, ValueError, "channels-last [4, 6]"),
    ],
    "QuantizedTensor": BAD_GRANULARITY + BAD_CODES,
    "dequantize": [({"q": X}, TypeError, "q ndarray"), *BAD_DTYPES],
    "squared_error": [
        ({"q": X}, TypeError, "q ndarray"),
        ({"x": X.T}, ValueError, "x [4, 6] [6, 4]"),
    ],
    "dynamic_quant": [
        ({"x": 1.0}, ValueError, "x rank []"),
        ({"x": X[0], "mode": "perchannel"}, ValueError, "perchannel [6]"),
        ({"x": X[:, :5], "format": "int4"}, ValueError, "even [4, 5]"),
        ({"format": "uint8"}, ValueError, "format uint8"),
        ({"mode": "per_token"}, ValueError, "mode per_token pertoken"),
        ({"symmetric": None}, TypeError, "symmetric None"),
        ({"dst_type_max": -1}, ValueError, "dst_type_max -1"),
        ({"dst_type_max": 32769}, ValueError, "dst_type_max 32769"),
        ({"dst_type_max": np.nan}, ValueError, "dst_type_max nan"),
        ({"smooth_scales": np.ones(4)}, ValueError, "smooth_scales [6] [4]"),
        ({"smooth_scales": np.ones(6), "mode": "perchannel"}, ValueError, "smooth_scales [4] [6]"),
        ({"smooth_scales": SMOOTH}, ValueError, "smooth_scales [2, 6] group_index"),
        ({"group_index": [1, 4]}, ValueError, "group_index smooth_scales"),
        ({"group_index": [4], "smooth_scales": SMOOTH}, ValueError, "smooth_scales [1, 6]"),
        (
            {"group_index": [1, 4], "smooth_scales": SMOOTH, "mode": "pertensor"},
            ValueError,
            "group_index pertensor",
        ),
        *bad_group_ends("group_index", smooth_scales=SMOOTH),
    ],
    "quant_max": [
        ({"scale": 0}, ValueError, "scale 0"),
        ({"scale": np.inf}, ValueError, "scale inf"),
        ({"scale": [1, 2]}, ValueError, "scale [2]"),
        ({"format": "int8"}, ValueError, "format int8"),
        ({"rounding": "rint"}, ValueError, "rounding hifloat8 rint"),
    ],
    "grouped_quant_max": [
        ({"x": 1.0}, ValueError, "x rank []"),
        ({"scale": [1]}, ValueError, "scale [2] [1]"),
        ({"scale": [1, np.nan]}, ValueError, "scale nan"),
        ({"group_list": None}, TypeError, "group_list None"),
        *bad_group_ends("group_list"),
    ],
    "ifmr": [
        ({"data": []}, ValueError, "data empty"),
        ({"data": [1e300]}, ValueError, "data finite"),
        ({"min_percentile": 0.5}, ValueError, "min_percentile 0.5"),
        ({"max_percentile": 99.9}, ValueError, "max_percentile 99.9"),
        ({"max_percentile": np.nan}, ValueError, "max_percentile nan"),
        ({"search_start": 0}, ValueError, "search_start 0"),
        ({"search_start": 2, "search_end": 2}, ValueError, "search_start search_end 2"),
        ({"search_step": 0}, ValueError, "search_step 0"),
        ({"search_step": "0.1"}, TypeError, "search_step 0.1"),
        ({"search_start": 1, "search_end": 2, "search_step": 2**-12}, ValueError, "4097 4096"),
        ({"bits": 1}, ValueError, "bits 1"),
        ({"bits": 17}, ValueError, "bits 17"),
        ({"bits": 8.0}, TypeError, "bits 8.0"),
        ({"data_min": 0}, ValueError, "data_max cumsum missing"),
        (HISTOGRAM | {"cumsum": [24, 12]}, ValueError, "cumsum decrease 12 24"),
        (HISTOGRAM | {"cumsum": []}, ValueError, "cumsum empty"),
        (HISTOGRAM | {"data_min": 4}, ValueError, "data_min data_max 4 3"),
        (HISTOGRAM | {"data_max": [1, 2]}, ValueError, "data_max [2]"),
    ],
    "adaptive_avg_pool2d": [
        ({"x": X}, ValueError, "x rank [4, 6]"),
        ({"x": IMAGE[:, :0]}, ValueError, "x height [2, 0, 6]"),
        ({"output_size": []}, ValueError, "output_size []"),
        ({"output_size": (1, 2, 3)}, ValueError, "output_size (1, 2, 3)"),
        ({"output_size": (2, -1)}, ValueError, "output_size -1"),
        ({"output_size": 2.0}, TypeError, "output_size 2.0"),
        ({"output_size": (1136033460, 1136033460)}, ValueError, "output_size 1136033460"),
        ({"x": lowcast.quantize(IMAGE, "int4", 1)}, ValueError, "format int4"),
        ({"x": lowcast.quantize(IMAGE, "int8", 1, axis=1)}, ValueError, "x axis 1"),
        ({"x": lowcast.dynamic_quant(IMAGE)}, ValueError, "x blocks [1, 1, 6]"),
        ({"x": lowcast.QuantizedTensor([[[1]]], "int8", 1, 0.5)}, ValueError, "zero_point 0.5"),
    ],
    "set_num_threads": [({"n": 0}, ValueError, "0"), ({"n": 1.5}, TypeError, "n 1.5")],
    "set_target": [({"name": "mmx"}, ValueError, "mmx reference")],
}
BAD_FORMATS = [
    ({"format": "fp8"}, ValueError, "format fp8 float8_e4m3fn"),
    ({"format": np.int8}, TypeError, "format int8"),
]


def cases():
    for operator, good in GOOD_ARGUMENTS.items():
        bad = BAD_ARGUMENTS.get(operator, []) + (BAD_FORMATS if "format" in good else [])
        for changes, error, words in bad:
            yield pytest.param(operator, good | changes, error, words, id=f"{operator}: {words}")


@pytest.mark.parametrize("operator", GOOD_ARGUMENTS)
def test_only_the_changed_argument_is_at_fault(operator, restored_settings):
    result = getattr(lowcast, operator)(**GOOD_ARGUMENTS[operator])
    assert (result is None) == operator.startswith("set_")


@pytest.mark.parametrize(("operator", "arguments", "error", "words"), list(cases()))
def test_the_message_names_the_cause(operator, arguments, error, words):
    with pytest.raises(error, match=f"^{operator}: ") as raised:
        getattr(lowcast, operator)(**arguments)
    reason = str(raised.value).removeprefix(f"{operator}: ")
    assert [word for word in words.split() if word not in reason] == []


def is_accepted(call, name):
    try:
        call(name)
    except ValueError as error:
        return not re.search("(format|rounding for \\w+) must be", str(error))
    return True


def listed_for_an_unknown_name(call):
    with pytest.raises(ValueError, match="not 'fp8'") as raised:
        call("fp8")
    return re.split(", | or ", re.search("must be (?:one of )?(.*), not", str(raised.value))[1])


WITH_FORMAT = {
    "cast": lambda library, x, format: library.cast(x, format),
    "quantize": lambda library, x, format: library.quantize(x, format, 1),
    "dynamic_quant": lambda library, x, format: library.dynamic_quant(x, format),
    "block_quant": lambda library, x, format: library.block_quant(x, format),
    "mx_quant": lambda library, x, format: library.mx_quant(x, format),
    "quant_max": lambda library, x, format: library.quant_max(x, 1, format),
    "grouped_quant_max": lambda library, x, format: library.grouped_quant_max(x, [1], [4], format),
}


@pytest.mark.parametrize("operator", WITH_FORMAT)
def test_an_unknown_format_lists_those_that_the_operator_takes(operator):
    on_numpy = functools.partial(WITH_FORMAT[operator], lowcast, X)
    taken = [format for format in lowcast.formats() if is_accepted(on_numpy, format)]
    assert listed_for_an_unknown_name(on_numpy) == taken != lowcast.formats()
    for device in ("cpu", "meta"):
        x = torch.ones(X.shape, device=device)
        assert listed_for_an_unknown_name(functools.partial(WITH_FORMAT[operator], lt, x)) == taken


@pytest.mark.parametrize("format", ["int8", "hifloat8", "float4_e2m1fn"])
def test_an_unknown_rounding_lists_those_of_the_format(format):
    taken = list(lowcast.format_info(format).roundings)
    assert listed_for_an_unknown_name(lambda name: lowcast.cast(X, format, rounding=name)) == taken
    x = torch.from_numpy(X)
    assert listed_for_an_unknown_name(lambda name: lt.cast(x, format, rounding=name)) == taken


@pytest.mark.parametrize(
    "dtype", ["int64", "int16", "uint8", "bool", "complex64", "object", "float8_e4m3fn"]
)
@pytest.mark.parametrize("name", ALL)
def test_other_dtypes_are_refused_by_name(name, dtype):
    with pytest.raises(TypeError, match=rf"^\w+: (x|data|grad_output) .*\b{dtype}$"):
        ALL[name](np.ones((2, 3, 4, 6), dtype))
