"""Arguments for every torch_npu call, and a module that makes one."""

import pytest
import torch
import torch_npu

from npu_arrays import integers, to_npu, to_numpy
from npu_model_samples import MODEL_SAMPLES
from npu_product_samples import PRODUCT_SAMPLES
from support import assert_same_bits, normal, uniform


def floats(*shape, dtype="float32"):
    return to_npu(uniform(0.5, 2, shape).astype(dtype))


def halves(rows):
    return to_npu(normal((rows, 96), "float16"))


def codes(rows, dtype="int8"):
    return to_npu(integers((rows, 96), dtype, low=0, high=100))


def ends(rows):
    return torch.tensor([0, rows]).npu()


def weights(*batch):
    return to_npu(integers((*batch, 96, 8)))


# For a number of rows, each gives the tensors and the other arguments of a call.
SAMPLES = [
    ("npu_dynamic_quant", lambda m: {"input": halves(m)}),
    ("npu_dynamic_quant", lambda m: {"input": halves(m), "dst_type": torch.quint4x2}),
    ("npu_dynamic_quant_asymmetric", lambda m: {"input": halves(m), "dst_type": 290}),
    ("npu_dynamic_block_quant", lambda m: {"x": halves(m), "min_scale": 0.5, "dst_type": 290,
                                           "round_mode": "round"}),
    ("npu_quant_max", lambda m: {"x": halves(m), "scale": floats(2), "group_list": ends(m)}),
    ("npu_quantize", lambda m: {"self": halves(m), "scales": floats(96), "zero_points": None,
                                "dtype": torch.int32, "div_mode": False}),
    ("npu_anti_quant", lambda m: {"x": codes(m, "int32"), "scale": floats(1)}),
    ("npu_group_quant", lambda m: {"x": halves(m), "scale": floats(2, 96), "group_index": ends(m),
                                   "dst_dtype": torch.quint4x2}),
    ("npu_dynamic_mx_quant", lambda m: {"input": halves(m)}),
    ("npu_anti_mx_quant", lambda m: {"x": codes(m, "uint8"), "src_type": None,
                                     "mxscale": to_npu(integers((m, 3, 2), "uint8", 0, 120, 130))}),
    ("npu_dtype_cast", lambda m: {"self": halves(m), "dtype": torch_npu.hifloat8}),
    ("npu_dtype_cast", lambda m: {"self": halves(m), "dtype": torch.float32}),
    ("npu_format_cast", lambda m: {"self": codes(m), "acl_format": 29}),
    ("npu_trans_quant_param", lambda m: {"scale": floats(m), "offset": floats(m)}),
    ("npu_quant_matmul", lambda m: {"x1": codes(m), "x2": weights(), "scale": floats(8),
                                    "pertoken_scale": floats(m), "output_dtype": torch.bfloat16}),
    ("npu_quant_matmul", lambda m: {"x1": codes(m)[:, None], "x2": weights(m),
                                    "scale": torch_npu.npu_trans_quant_param(floats(8) / 999)}),
    ("npu_ifmr", lambda m: {"data": halves(m), "data_min": -floats(1), "data_max": floats(1),
                            "cumsum": (ends(m) * 96).int(), "min_percentile": 0.99,
                            "max_percentile": 0.99, "search_start": 0.7, "search_end": 1.3,
                            "search_step": 0.01, "with_offset": True}),
    *PRODUCT_SAMPLES,
    *MODEL_SAMPLES,
]  # fmt: skip
each_sample = pytest.mark.parametrize(("name", "sample"), SAMPLES, ids=[n for n, _ in SAMPLES])


def as_tuple(result):
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def assert_same(actual, expected):
    assert_same_bits(*(tuple(map(to_numpy, as_tuple(result))) for result in (actual, expected)))


def split(arguments):
    """A list of one tensor counts as that tensor."""
    plain = {k: v[0] if isinstance(v, list) and len(v) == 1 else v for k, v in arguments.items()}
    tensors = {key: value for key, value in plain.items() if isinstance(value, torch.Tensor)}
    return tensors, {key: value for key, value in arguments.items() if key not in tensors}


class Model(torch.nn.Module):
    def __init__(self, name, arguments):
        super().__init__()
        tensors, self.options = split(arguments)
        self.name, self.keys = name, list(tensors)
        self.lists = [key for key in tensors if isinstance(arguments[key], list)]

    def forward(self, tensors):
        given = dict(zip(self.keys, tensors, strict=True))
        given |= {key: [given[key]] for key in self.lists}
        return getattr(torch_npu, self.name)(**given, **self.options)


def inputs(arguments):
    return list(split(arguments)[0].values())
