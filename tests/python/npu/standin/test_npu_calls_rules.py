"""What the calls refuse: as a device would, or because the stand-in lacks it."""

import re

import pytest
import torch
import torch_npu
from torch import bfloat16, float16, float32, int8, int32, int64, uint8

E4M3 = torch.float8_e4m3fn


def ones(*shape, dtype=float16):
    return torch.ones(shape).to(dtype).npu()


def ends(count, dtype=int64):
    return torch.full((count,), 2, dtype=dtype).npu()


X = ones(2, 64)
ONE = ones(1, dtype=float32)
# A valid call of each operator. A case replaces some of its arguments.
VALID = {
    "dynamic_quant": {"input": X},
    "dynamic_quant_asymmetric": {"input": X},
    "dynamic_block_quant": {"x": X},
    "quant_max": {"x": X, "scale": ONE},
    "ifmr": {
        **{"data": X, "data_min": ones(1), "data_max": ones(1), "cumsum": ends(4, int32)},
        **{"min_percentile": 0.99, "max_percentile": 0.99, "with_offset": True},
        **{"search_start": 0.7, "search_end": 1.3, "search_step": 0.01},
    },
    "quantize": {"self": X, "scales": ONE, "zero_points": None, "dtype": int8},
    "anti_quant": {"x": ones(2, 64, dtype=int8), "scale": ONE},
    "group_quant": {"x": X, "scale": ones(1, 64), "group_index": ends(1)},
    "dynamic_mx_quant": {"input": X},
    "anti_mx_quant": {"x": ones(2, 64, dtype=E4M3), "mxscale": ones(2, 1, 2, dtype=uint8)},
    "dtype_cast": {"self": X, "dtype": float32},
    "format_cast": {"self": X, "acl_format": 29},
    "quant_matmul": {"x1": ones(2, 8, dtype=int8), "x2": ones(8, 4, dtype=int8), "scale": ONE},
    "trans_quant_param": {"scale": ones(4, dtype=float32)},
}
FP8_OPERANDS = {"x1": ones(2, 8, dtype=E4M3), "x2": ones(8, 4, dtype=E4M3)}

DYNAMIC_RULES = [
    ({"input": X.float()}, "input's dtype must be float16 or bfloat16, not float32"),
    ({"input": ones(8)}, "input must have rank 2 to 8, but its shape is [8]"),
    ({"input": ones(*[1] * 9)}, "input must have rank 2 to 8"),
    ({"smooth_scales": ones(64, dtype=bfloat16)}, "smooth_scales's dtype must be float16"),
    ({"smooth_scales": ones(1025, 64), "group_index": ends(1025)}, "at most 1024 experts"),
    ({"input": ones(2, 12), "dst_type": torch.quint4x2}, "divisible by 8"),
    ({"dst_type": uint8}, "or hifloat8, not uint8"),
    ({"dst_type": 296}, "not float4_e2m1fn_x2"),
    ({"dst_type": 999}, "not the unknown dtype 999"),
    ({"quant_mode": "per\x1b[2Jrow"}, r"not 'per\x1b[2Jrow'"),
    ({"smooth_scales": ones(63)}, "smooth_scales must have shape"),
    ({"group_index": ends(1)}, "group_index needs smooth_scales"),
    ({"smooth_scales": ones(1, 64), "group_index": ends(1) + 1}, "group_index"),
]
RULES = {
    "dynamic_quant": DYNAMIC_RULES,
    "dynamic_quant_asymmetric": DYNAMIC_RULES,
    "dynamic_block_quant": [
        ({"x": ones(8)}, "x must have rank 2 to 3"),
        ({"x": ones(1, 1, 1, 8)}, "x must have rank 2 to 3"),
        ({"row_block_size": 32}, "row_block_size must be 1, 64, 128, 256 or 512, not 32"),
        ({"col_block_size": 512}, "col_block_size must be 64, 128, 192 or 256, not 512"),
        ({"dst_type": 290}, "round_mode must be round for hifloat8, not rint"),
        ({"round_mode": "round"}, "round_mode must be rint for int8, not round"),
        ({"dst_type": torch.quint4x2}, "not quint4x2"),
        ({"min_scale": -1.0}, "min_scale must be 0 or more"),
        ({"min_scale": float("nan")}, "min_scale must be 0 or more"),
    ],
    "quant_max": [
        ({"round_mode": "round"}, "round_mode must be rint for float8_e5m2, not round"),
        ({"dst_dtype": 292, "round_mode": "hybrid"}, "rint for float8_e4m3fn, not hybrid"),
        ({"dst_dtype": 290}, "round_mode must be round or hybrid for hifloat8, not rint"),
        ({"dst_dtype": int8}, "not int8"),
        ({"scale": ones(1)}, "scale's dtype must be float32, not float16"),
        ({"group_list": ends(1, int32)}, "group_list's dtype must be int64, not int32"),
        ({"scale": ones(385, dtype=float32), "group_list": ends(385)}, "at most 384 groups"),
    ],
    "ifmr": [
        ({"data": X.bfloat16()}, "data's dtype must be float32 or float16, not bfloat16"),
        ({"cumsum": ends(4)}, "cumsum's dtype must be int32, not int64"),
        ({"cumsum": ends(8193, int32)}, "at most 8192 bins, not 8193"),
        ({"data": X * torch.inf}, "finite"),
        ({"search_step": 0.0}, "search_step"),
    ],
    "quantize": [
        ({"dtype": torch.quint4x2}, "with div_mode=True, not quint4x2"),
        ({"dtype": torch.quint8, "div_mode": False}, "with div_mode=False, not quint8"),
        ({"dtype": float16}, "not float16"),
        ({"self": ones(2, 2, 8), "axis": -3, "div_mode": False}, "axis must be -2 or more"),
        ({"self": ones(2, 12), "dtype": int32, "div_mode": False}, "divisible by 8"),
        ({"scales": ones(2, dtype=float32), "axis": 0, "div_mode": False}, "scale"),
    ],
    "anti_quant": [
        ({"x": X}, "x's dtype must be int8, int32, uint8"),
        ({"dst_dtype": float32}, "dst_dtype must be float16 or bfloat16, not float32"),
        ({"src_dtype": torch.quint4x2}, "src_dtype must be int8 for x of int8"),
        ({"x": ones(2, dtype=int32), "src_dtype": int32}, "must be quint4x2 or int4"),
        ({"x": ones(dtype=int32)}, "x must have rank 1 to 8"),
        ({"x": ones(2, dtype=uint8), "scale": ONE.bfloat16()}, "float32 for hifloat8"),
        ({"x": ones(2, dtype=E4M3), "offset": ONE.bfloat16()}, "offset's dtype must be float32"),
        ({"x": ones(2, dtype=int32), "scale": ones(2, dtype=float32)}, "scale"),
    ],
    "group_quant": [
        ({"dst_dtype": uint8}, "not uint8"),
        ({"x": ones(2, 4), "scale": ones(1, 4), "dst_dtype": torch.quint4x2}, "divisible by 8"),
        ({"offset": ones(2)}, "offset"),
        ({"group_index": ends(1) + 1}, "group_index"),
    ],
    "dynamic_mx_quant": [
        *(({"block_size": size}, "a multiple of 32 from 32 to 1024") for size in (0, 48, 1056)),
        ({"dst_type": 292, "round_mode": "floor"}, "must be rint for float8_e4m3fn, not floor"),
        ({"round_mode": "hybrid"}, "rint, round or floor"),
        ({"dst_type": 290}, "not hifloat8"),
        ({"scale_alg": 3}, "scale_alg must be 0, 1 or 2"),
        ({"scale_alg": 2, "dst_type": 297}, "scale_alg must be 0 or 1 for float4_e1m2fn"),
        ({"max_low_bound": 1.0}, "max_low_bound must be 0 unless scale_alg is 1"),
        ({"dst_type_max": 7.0}, "dst_type_max must be 0 unless scale_alg is 2"),
        ({"input": ones(*[2] * 8)}, "input must have rank 1 to 7"),
        ({"input": ones(2, 3)}, "even"),
        ({"axis": 2}, "axis"),
    ],
    "anti_mx_quant": [
        ({"x": ones(2, 32, dtype=uint8)}, "x's dtype must be float8_e4m3fn"),
        ({"src_type": None}, "for src_type float4_e2m1fn_x2, not float8_e4m3fn"),
        ({"src_type": int8}, "not int8"),
        ({"dst_type": int8}, "dst_type must be float32, float16 or bfloat16"),
        ({"mxscale": ones(2, 2, dtype=uint8)}, "mxscale must have shape [2, 1, 2]"),
        ({"mxscale": ones(2, 1, 2)}, "mxscale's dtype must be uint8 or float8_e8m0fnu"),
        ({"axis": 2}, "axis must be -2, -1, 0 or 1, not 2"),
    ],
    "dtype_cast": [
        ({"dtype": torch.qint8}, "not qint8"),
        ({"dtype": -10}, "not the unknown dtype -10"),
        ({"input_dtype": 290}, "input_dtype is hifloat8, which a tensor of float16 cannot hold"),
        ({"self": ones(3), "dtype": 285}, "even"),
    ],
    "format_cast": [({"acl_format": 28}, "not 28"), ({"input_dtype": 999}, "unknown dtype 999")],
    "quant_matmul": [
        ({"scale": ones(1)}, "scale's dtype must be float32, bfloat16 or int64 for int8"),
        ({"scale": ones(3, dtype=float32)}, "scale"),
        ({"x1": ones(2, 8)}, "x1 must be int8, float8_e5m2, float8_e4m3fn, hifloat8 or int4"),
        ({"group_sizes": [1, 1, 32]}, "group_sizes must be [0, 0, 0]"),
        ({"scale": ones(4, dtype=uint8)}, "set their dtype arguments"),
        ({"x1": ones(2, 8, dtype=uint8)}, "not uint8"),
        ({"x2": FP8_OPERANDS["x2"]}, "x2 must be int8 or int4 for x1 of int8"),
        ({"x1": ones(8, dtype=int8)}, "x1 must have rank 2 to 6"),
        ({"x2": ones(4, 8, dtype=int8)}, "not [2, 8] and [4, 8]"),
        ({"x1": ones(2, 2, 8, dtype=int8), "x2": ones(3, 8, 4, dtype=int8)}, "broadcast"),
        ({"output_dtype": float32}, "for int8 operands, not float32"),
        ({**FP8_OPERANDS, "output_dtype": int32}, "not int32"),
        ({"offset": ONE, "output_dtype": float16}, "offset"),
        ({"pertoken_scale": ones(2, dtype=float32)}, "pertoken_scale"),
        ({"bias": ones(4)}, "bias"),
        ({"scale_dtype": bfloat16}, "scale_dtype is bfloat16"),
        ({"pertoken_scale_dtype": float32}, "given without pertoken_scale"),
    ],
    "trans_quant_param": [
        ({"scale": ones(4)}, "scale's dtype must be float32"),
        ({"offset": ones(4)}, "offset's dtype must be float32"),
        ({"offset": ones(3, dtype=float32)}, "they have [4] and [3]"),
        ({"round_mode": 2}, "round_mode must be 0 or 1"),
    ],
}
LACKING = {
    "anti_mx_quant": [({"axis": 0}, "axis=0")],
    "dtype_cast": [({"dtype": 293}, "dtype=float8_e8m0fnu")],
    "quant_matmul": [
        ({"y_scale": ONE}, "y_scale"),
        ({"scale": ones(2, 4, dtype=float32)}, "a scale with more than one row"),
        ({"bias": ones(2, 1, 4, dtype=int32)}, "a bias with more than one row"),
        ({**FP8_OPERANDS, "output_dtype": E4M3}, "output_dtype=float8_e4m3fn"),
    ],
    "trans_quant_param": [({"round_mode": 1}, "round_mode=1")],
}
AT_THE_LIMIT = [
    ("dynamic_quant", {"input": ones(*[1] * 8)}),
    ("dynamic_quant", {"smooth_scales": ones(1024, 64), "group_index": ends(1024)}),
    ("quant_max", {"scale": ones(384, dtype=float32), "group_list": ends(384)}),
    ("ifmr", {"cumsum": ends(8192, int32)}),
    ("dynamic_mx_quant", {"block_size": 1024, "input": ones(*[2] * 7)}),
]


def run(name, changes):
    result = getattr(torch_npu, f"npu_{name}")(**VALID[name] | changes)
    return result if isinstance(result, tuple) else (result,)


def cases(table):
    return [
        pytest.param(name, changes, text, id=f"{name}-{'-'.join(changes)}")
        for name, rows in table.items()
        for changes, text in rows
    ]


@pytest.mark.parametrize(("name", "changes"), [*((name, {}) for name in VALID), *AT_THE_LIMIT])
def test_the_calls_that_the_cases_start_from_are_accepted(name, changes):
    assert all(tensor.is_npu for tensor in run(name, changes))


@pytest.mark.parametrize(("name", "changes", "text"), cases(RULES))
def test_a_broken_rule_is_a_runtime_error(name, changes, text):
    with pytest.raises(RuntimeError, match=f"^npu_{name}: .*{re.escape(text)}") as raised:
        run(name, changes)
    assert raised.type is RuntimeError


@pytest.mark.parametrize(("name", "changes", "text"), cases(LACKING))
def test_what_is_lacking_is_named(name, changes, text):
    with pytest.raises(NotImplementedError, match=f"^npu_{name}: .*lacks .*{re.escape(text)}"):
        run(name, changes)


def test_fusion_attention_is_only_a_name():
    from torch_npu import npu_fusion_attention

    with pytest.raises(NotImplementedError, match="npu_fusion_attention"):
        npu_fusion_attention(X, X, X, 1, "BSH")


def tensors_of(name):
    return {key: value for key, value in VALID[name].items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize("name", VALID)
def test_cpu_tensors_are_refused(name):
    with pytest.raises(RuntimeError, match=f"npu::npu_{name}.*'CPU' backend"):
        run(name, {key: tensor.cpu() for key, tensor in tensors_of(name).items()})


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *(
            (name, {key: tensor.cpu()})
            for name in VALID
            for key, tensor in tensors_of(name).items()
            if len(tensors_of(name)) > 1
        ),
        ("dynamic_quant", {"smooth_scales": ones(64).cpu()}),
        ("quantize", {"zero_points": torch.tensor(0)}),
    ],
)
def test_mixed_devices_are_refused(name, changes):
    with pytest.raises(RuntimeError, match=f"same device.* {next(iter(changes))} is on cpu"):
        run(name, changes)
