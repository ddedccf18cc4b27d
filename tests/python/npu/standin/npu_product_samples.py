"""Arguments for the product calls, for the tests that every call must pass."""

import torch

from npu_arrays import integers, to_npu
from support import normal, uniform


def _scales(*shape):
    return to_npu(uniform(0.5, 2, shape))


def _experts(rows):
    return {
        "x": to_npu(integers((rows, 96))),
        "weight": to_npu(integers((2, 96, 8))),
        "weight_scale": _scales(2, 8) / 9999,
        "x_scale": _scales(rows),
        "group_list": torch.tensor([0, rows]).npu(),
    }


def _grouped_matmul(rows):
    x, weight, scale, x_scale, group_list = _experts(rows).values()
    lists = {"x": [x], "weight": [weight], "scale": [scale], "per_token_scale": [x_scale]}
    options = {"group_type": 0, "split_item": 2, "output_dtype": torch.bfloat16}
    return {**lists, "group_list": group_list, **options}


def _swiglu_quant_v2(rows):
    arguments = _experts(rows)
    return arguments | {name: [arguments[name]] for name in ("weight", "weight_scale")}


def _weight_only(rows):
    x, scale = to_npu(normal((rows, 96), "float16")), _scales(8).half()
    return {"x": x, "weight": to_npu(integers((96, 8))), "antiquant_scale": scale}


def _kronecker(rows):
    shapes = {"x": (rows, 4, 8), "kronecker_p1": (4, 4), "kronecker_p2": (8, 8)}
    return {name: to_npu(integers(shape, "float16", 0, -9, 9)) for name, shape in shapes.items()}


PRODUCT_SAMPLES = [
    ("npu_convert_weight_to_int4pack", lambda m: {"weight": to_npu(integers((m, 96), "int32"))}),
    ("npu_weight_quant_batchmatmul", _weight_only),
    ("npu_kronecker_quant", _kronecker),
    ("npu_grouped_matmul", _grouped_matmul),
    ("npu_grouped_matmul_swiglu_quant", _experts),
    ("npu_grouped_matmul_swiglu_quant_v2", _swiglu_quant_v2),
]
