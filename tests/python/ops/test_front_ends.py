"""lowcast, lowcast.torch, torch.ops.lowcast, the fakes and the stub describe the same operators."""

import ast
import inspect
import math
from pathlib import Path

import pytest
import torch

import lowcast
import lowcast.torch as lt
from lowcast import _core
from lowcast.torch import _fakes
from support import arrays_of, to_torch
from torch_calls import E4M3, assert_same_tensors, ramp, randn, tensors_of

REQUIRED = inspect.Parameter.empty
# Where torch takes these, NumPy takes one QuantizedTensor, `q`.
QUANTIZED = [*inspect.signature(lowcast.QuantizedTensor).parameters.values()]
NUMPY_ONLY = ("out", "stream")
# The first only allocates. The second drives NumPy's BLAS, and is no step of a model.
# The third takes a number.
NOT_IN_TORCH = ("empty_quantized", "gptq_quant", "nvfp4_global_scale")
# It is a step of no graph.
NO_OPERATOR = ("pack",)
# They serve PackedWeight.rows and a loaded model's float layers.
ONLY_REGISTERED = ("half_linear", "weight_rows")

X = randn(4, 64)
WEIGHT = lt.pack(lowcast.mx_quant(X.cos(), "float4_e2m1fn"))
CODES = (X * 40).char()
HISTOGRAM = {"data_min": X.min(), "data_max": X.max(), "cumsum": torch.histc(X, 8).cumsum(0)}
GRANULARITIES = [
    {"zero_point": 3},
    {"scale": ramp(4, X), "axis": 0},
    {"scale": ramp(8, X).view(4, 2), "block": 32},
    {"global_scale": 0.5},
]
NORMS = [
    {"weight": ramp(64, X)},
    {"bias": ramp(64, X)},
    {"residual": X.cos()},
    {"eps": 0.5},
    {"return_rstd": True},
]
GATES = [{"gate": "right"}, {"gate": "even"}, {"alpha": 1.7}, {"limit": 0.5}, {"up_bias": 1.0}]
ROW_QUANTIZERS = [
    {"format": "int4"},
    {"format": E4M3, "mode": "mx"},
    {"x": X.bfloat16(), "round_first": True},
    {"smooth_scales": 3},
    {"mode": "static", "scale": 9},
    {"mode": "static", "scale": 9, "offset": 3},
    {"mode": "static", "scale": 9, "divide": True},
    {"format": "float4_e2m1fn", "mode": "mx", "x": X * 1.9, "scale_rule": "ceil"},
    {"format": "float4_e2m1fn", "mode": "mx", "rounding": "floor"},
]
# Each operator's required arguments, then changes to them. A change's last option is the one tried.
EXAMPLES = {
    "cast": ({"x": X * 4e4, "format": "hifloat8"}, {"rounding": "hybrid"}, {"saturate": False}),
    "decode": ({"codes": CODES, "format": "int8"}, {"dtype": torch.float16}),
    "quantize": ({"x": X, "format": "int8", "scale": 0.1}, *GRANULARITIES),
    "dequantize": (
        {"codes": CODES, "format": "int8", "scale": 0.1},
        *GRANULARITIES,
        {"dtype": torch.float16},
    ),
    "squared_error": ({"x": X, "codes": CODES, "format": "int8", "scale": 0.1}, *GRANULARITIES),
    "dynamic_quant": (
        {"x": X},
        {"format": "int4"},
        {"mode": "perchannel"},
        {"symmetric": False},
        {"smooth_scales": ramp(64, X)},
        {"smooth_scales": ramp(128, X).view(2, 64), "group_index": [1, 4]},
        {"format": "hifloat8", "dst_type_max": 15.0},
    ),
    "quant_max": ({"x": X, "scale": 900, "format": "hifloat8"}, {"rounding": "hybrid"}),
    "grouped_quant_max": (
        {"x": X, "scale": [3, 900], "group_list": [1, 4], "format": "hifloat8"},
        {"rounding": "hybrid"},
    ),
    "block_quant": (
        {"x": X, "format": "hifloat8"},
        {"block": (2, 8)},
        {"block": 8},
        {"scale_dtype": torch.bfloat16},
        {"dst_type_max": 15.0},
        {"max_scale": 1e-5},
        {"format": "int4", "symmetric": False},
        {"format": "int4", "search": True},
    ),
    "nvfp4_quant": ({"x": X}, {"global_scale": 0.01}, {"search": True}),
    "mx_quant": (
        {"x": X, "format": E4M3},
        {"axis": 0},
        {"block_size": 8},
        {"block_size": 2, "scale_rule": "ceil"},
        {"format": "float4_e2m1fn", "rounding": "floor"},
        {"format": "float4_e2m1fn", "scale_rule": "ceil", "dst_type_max": 12.0},
        {"scale_rule": "ceil", "min_amax": 50.0},
        {"x": torch.full((2, 32), 448.5), "scale_rule": "ceil", "bfloat16_amax": True},
    ),
    "scale_cast": (
        {"x": X, "format": "int8", "scale": 9},
        {"offset": 0.5},
        {"scale": [9, 8, 7, 6], "axis": 0},
        {"divide": True},
    ),
    "grouped_scale_cast": (
        {"x": X, "format": "int4", "scale": ramp(128, X).view(2, 64), "group_index": [1, 4]},
        {"offset": 0.5},
    ),
    "scale_decode": (
        {"codes": CODES, "format": "int8", "scale": ramp(64, X)},
        {"offset": 2},
        {"dtype": torch.bfloat16},
    ),
    "rms_norm": ({"x": X}, *NORMS),
    "rms_norm_quant": (
        {"x": X},
        *NORMS,
        *ROW_QUANTIZERS,
        {"smooth_scales": ramp(128, X).view(2, 64), "group_index": [1, 4]},
    ),
    "swiglu": ({"x": X}, *GATES),
    "swiglu_quant": (
        {"x": X},
        *GATES,
        *ROW_QUANTIZERS,
        {"smooth_scales": ramp(64, X).view(2, 32), "group_index": [1, 4]},
        {"x": CODES.int(), "weight_scale": ramp(64, X)},
        {"x": CODES.int(), "weight_scale": 0.1, "bias": CODES[0].int()},
        {"x": CODES.int(), "weight_scale": 0.1, "token_scale": ramp(4, X)},
    ),
    "linear": (
        {"x": X, "weight": WEIGHT},
        {"bias": ramp(4, X)},
        {"activations": "int8-blocks"},
        {"x": CODES, "token_scale": ramp(4, X)},
        {"x": CODES, "token_scale": ramp(4, X), "dtype": torch.float16},
    ),
    "grouped_linear": (
        {"x": X, "weights": [WEIGHT, WEIGHT], "group_index": [1, 4]},
        {"bias": ramp(8, X).view(2, 4)},
        {"activations": "int8"},
    ),
    "int_mm": ({"a": CODES, "b": CODES.T},),
    "matmul_epilogue": (
        {"product": CODES.int(), "scale": 0.3},
        {"pertoken_scale": ramp(4, X)},
        {"bias": X[0]},
        {"bias": CODES[0].int()},
        {"dtype": torch.int8, "offset": 2},
        {"dtype": torch.int32},
    ),
    "ifmr": (
        {"data": X},
        *(
            {key: HISTOGRAM[key] for key in sorted(HISTOGRAM, key=last.__eq__)}
            for last in HISTOGRAM
        ),
        {"min_percentile": 0.9},
        {"max_percentile": 0.9},
        {"search_start": 1.2},
        {"search_end": 0.8},
        {"search_step": 0.25},
        {"with_offset": False},
        {"bits": 4},
        {"data": X * 1e-9, "ascend_epsilon": True},
    ),
    "adaptive_avg_pool2d": ({"x": X[None], "output_size": (None, 5)},),
    "adaptive_avg_pool2d_backward": ({"grad_output": X[None], "input_size": (5, 70)},),
    "quantized_adaptive_avg_pool2d": (
        {"codes": CODES.view(4, 8, 8), "output_size": (8, 4)},
        {"zero_point": 1},
        {"zero_point": [1, 2, 3, 4]},
    ),
}


def functions_of(module, *homes):
    members = {name: getattr(module, name) for name in module.__all__}
    return {
        name: member
        for name, member in members.items()
        if inspect.isfunction(member) and member.__module__.startswith(homes)
        if name not in NO_OPERATOR
    }


def numpy_operators():
    found = functions_of(lowcast, "lowcast._ops.")
    others = functions_of(lowcast, "lowcast._ops.formats", "lowcast._ops.runtime")
    return {name: found[name] for name in found.keys() - {*others, *NOT_IN_TORCH}}


def torch_operators():
    homes = ("_operators", "_fused", "_int_mm", "_products")
    return functions_of(lt, *(f"lowcast.torch.{home}" for home in homes))


def registered_operators():
    names = torch._C._dispatch_get_all_op_names()
    ours = (name.removeprefix("lowcast::") for name in names if name.startswith("lowcast::"))
    return {name: getattr(torch.ops.lowcast, name).default for name in ours if name[0] != "_"}


def fakes():
    functions = inspect.getmembers(_fakes, inspect.isfunction)
    return {name: f for name, f in functions if name[0] != "_" and f.__module__ == _fakes.__name__}


def arguments_of(function):
    """Names and defaults in order, with a type as its name."""
    arguments = []
    for parameter in inspect.signature(function).parameters.values():
        for each in QUANTIZED if parameter.name == "q" else [parameter]:
            default = each.default
            if isinstance(default, torch.dtype):
                default = str(default).removeprefix("torch.")
            if each.name not in NUMPY_ONLY:
                arguments.append((each.name, default))
    if function.__name__ == "dequantize":  # In torch, dtype comes before q's last field.
        arguments.sort(key=lambda argument: argument[0] == "global_scale")
    return arguments


def as_in_a_schema(default):
    if default in ("float32", math.inf):
        return None
    return list(default) if isinstance(default, tuple) else default


def with_packed_bytes(arguments):
    """A schema has a packed weight's bytes and its number of rows in place of it."""
    for key, default in arguments:
        if key in ("weight", "weights") and default is REQUIRED:
            yield from [("packed", REQUIRED), ("out_features", REQUIRED)]
        else:
            yield key, default


def disagreements():
    on_numpy, on_torch, registered = numpy_operators(), torch_operators(), registered_operators()
    front_ends = {
        "lowcast": on_numpy,
        "lowcast.torch": on_torch,
        "torch.ops.lowcast": registered,
        "the fakes": fakes(),
    }
    for name in sorted(set().union(*front_ends.values()) - {*ONLY_REGISTERED}):
        if lacking := [title for title, names in front_ends.items() if name not in names]:
            yield f"{name} is missing from {' and '.join(lacking)}"
            continue
        expected = arguments_of(on_numpy[name])
        if (actual := arguments_of(on_torch[name])) != expected:
            yield f"{name} takes {expected} in lowcast, but {actual} in lowcast.torch"
        expected = [*with_packed_bytes(expected)]
        schema = [
            (each.name, each.default_value if each.has_default_value() else REQUIRED)
            for each in registered[name]._schema.arguments
        ]
        if schema != [(key, as_in_a_schema(default)) for key, default in expected]:
            yield f"{name} takes {expected} in lowcast, but {schema} in torch.ops.lowcast"
        read = [key for key, _ in arguments_of(fakes()[name])]
        if read != [key for key, _ in expected if key in read]:
            yield f"{name} takes {expected} in lowcast, but its fake reads {read}"


def test_the_front_ends_have_the_same_operators_arguments_and_defaults():
    assert [*disagreements()] == []


@pytest.mark.parametrize("module", [lowcast, lt, _fakes])
@pytest.mark.parametrize(
    "changed",
    [
        None,
        lambda x, format, *, rounding=None, saturating=True: None,
        lambda x, format, *, saturate=True, rounding=None: None,
        lambda x, format, *, rounding=None, saturate=True, seed=0: None,
    ],
    ids=["missing", "renamed", "reordered", "added"],
)
def test_a_disagreement_is_found(module, changed, monkeypatch):
    if changed is not None:
        changed.__module__ = module.cast.__module__
    monkeypatch.setattr(module, "cast", changed)
    found = [*disagreements()]
    assert found and all(text.startswith("cast ") for text in found)


@pytest.mark.parametrize("module", [lowcast, lt])
def test_another_default_is_found(module, monkeypatch):
    monkeypatch.setitem(module.mx_quant.__kwdefaults__, "block_size", 16)
    assert "('block_size', 16)" in next(disagreements())


def test_the_stub_names_what_the_compiled_module_has():
    stub = ast.parse(Path(lowcast.__file__).with_name("_core.pyi").read_text())
    declared = {
        node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", "_")
        for node in stub.body
    }
    assert {n for n in declared if n[0] != "_"} == {n for n in dir(_core) if n[0] != "_"}


def test_every_option_has_an_example():
    tried = {name: {[*each][-1] for each in changes} for name, (_, *changes) in EXAMPLES.items()}
    assert tried == {
        name: {key for key, default in arguments_of(function) if default is not REQUIRED}
        for name, function in numpy_operators().items()
    }


def from_numpy(name, arguments):
    function, arguments = getattr(lowcast, name), dict(arguments)
    if "q" in inspect.signature(function).parameters:
        fields = {
            each.name: arguments.pop(each.name) for each in QUANTIZED if each.name in arguments
        }
        arguments["q"] = lowcast.QuantizedTensor(**fields)
    if isinstance(arguments.get("weight"), lt.PackedWeight):
        arguments["weight"] = lowcast.pack(arguments["weight"].unpack())
    if "weights" in arguments:
        arguments["weights"] = [lowcast.pack(each.unpack()) for each in arguments["weights"]]
    result = function(**arguments)
    if name == "quantize":  # torch does not hand back the scales that it was given.
        result = result.codes
    return [*map(to_torch, arrays_of(result))]


def bytes_of(result):
    return [tensor.flatten().view(torch.uint8).tolist() for tensor in tensors_of(result)]


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_option_reaches_the_core_and_gives_the_same_bytes(name):
    required, *changes = EXAMPLES[name]
    for change in ({}, *changes):
        arguments = required | change
        result = getattr(lt, name)(**arguments)
        assert_same_tensors(from_numpy(name, arguments), result)
        if change:
            option, _ = arguments.popitem()
            try:
                without = getattr(lt, name)(**arguments)
            except (TypeError, ValueError):
                continue  # The other arguments need it.
            assert bytes_of(without) != bytes_of(result), f"{option} changes nothing"
