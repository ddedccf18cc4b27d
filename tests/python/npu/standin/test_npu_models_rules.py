"""What the norm, activation, rotary and routing calls refuse."""

import re

import pytest
import torch
import torch_npu
from torch_npu.testing.common_utils import SkipIfNotGteCANNVersion

from npu_model_samples import MODEL_SAMPLES, WIDTH, ids, values

ROW = values(WIDTH)


def longs(*numbers):
    return torch.tensor(numbers).npu()


# A call's name after `npu_`, changes to its sample of four rows, and a part of the message.
RULES = [
    ("rms_norm", {"self": values(4, WIDTH, dtype="float64")}, "or float32, not float64"),
    ("rms_norm", {"gamma": values(95)}, "gamma must have shape [96], not [95]"),
    ("rms_norm", {"gamma": ROW.bfloat16()}, "gamma's dtype must be float16 or float32"),
    ("rms_norm", {"gamma": ROW.cpu()}, "gamma is on cpu"),
    ("add_rms_norm", {"x2": ROW}, "x2 must have shape [4, 96]"),
    ("add_rms_norm", {"x2": values(4, WIDTH).float()}, "x2's dtype must be float16"),
    ("rms_norm_quant", {"scale": ROW}, "scale must have shape [1]"),
    ("rms_norm_quant", {"dst_dtype": 296}, "not float4_e2m1fn_x2"),
    ("add_rms_norm_quant", {"axis": 1}, "axis must be -1"),
    ("add_rms_norm_quant", {"scales1": values(1)}, "scales1 must have shape [96]"),
    ("add_rms_norm_quant", {"zero_points2": ROW}, "zero_points2 needs scales2"),
    ("add_rms_norm_dynamic_quant", {"output_mask": [False, False]}, "turn a branch on"),
    ("add_rms_norm_dynamic_quant", {"smooth_scale2": ROW}, "needs smooth_scale1"),
    ("add_rms_norm_dynamic_quant", {"smooth_scale1": ROW, "output_mask": [False, True]}, "off"),
    ("rms_norm_dynamic_mx_quant", {"scale_alg": 1}, "scale_alg must be 0 for float4_e2m1fn"),
    ("rms_norm_dynamic_mx_quant", {"dst_type": 292, "round_mode": "floor"}, "must be rint"),
    ("swiglu", {"self": values(3, 4), "dim": 0}, "axis 0 must be even"),
    ("swiglu", {"dim": 2}, "dim must be -2, -1, 0 or 1"),
    ("clipped_swiglu", {"group_index": longs(2, 3)}, "at most the number of rows"),
    ("clipped_swiglu", {"group_index": ids(2)}, "group_index's dtype must be int64"),
    ("dequant_swiglu_quant", {"group_index": longs(-1, 3)}, "counts of 0 or more"),
    ("dequant_swiglu_quant", {"bias": ids(WIDTH)}, "group_index excludes bias"),
    ("dequant_swiglu_quant", {"quant_scale": values(3, 48)}, "must have shape [2, 48]"),
    ("dequant_swiglu_quant", {"x": values(4, WIDTH)}, "only for x of int32"),
    ("rotary_mul", {"self": values(4, 8)}, "self must have rank 3 to 4"),
    ("rotary_mul", {"rotary_mode": "interleaved"}, "not interleaved"),
    ("rotary_mul", {"r1": values(4, 1, 4), "r2": values(4, 1, 4)}, "as wide as self"),
    ("mrope", {"rotary_mode": "interleave"}, "half or interleaved"),
    ("mrope", {"positions": longs(0, 1, 2, -1)}, "positions must be rows of cos_sin_cache"),
    ("mrope", {"positions": longs(0, 1, 2, 4)}, "positions must be rows of cos_sin_cache"),
    ("mrope", {"head_size": 16}, "multiples of 32 for float16"),
    ("mrope", {"cos_sin_cache": values(4, 32).float()}, "like the query's"),
    ("mrope", {"mrope_section": [4, 4, 8]}, "positions must have shape [3, 4]"),
    ("mrope", {"mrope_section": [4, 4, 4], "positions": ids(3, 4)}, "sum to 16"),
    ("mrope", {"cache_mode": "interleave"}, "cache_mode must be default"),
    ("moe_gating_top_k", {"k": 9}, "k must be from 1 to the 8 experts"),
    ("moe_gating_top_k", {"group_count": 3}, "must divide the 16 experts"),
    ("moe_gating_top_k", {"bias": values(16).float()}, "bias's dtype must be float16"),
    ("moe_init_routing_v2", {"expert_idx": ids(4, 2).long()}, "must be int32"),
    ("moe_init_routing_v2", {"expert_idx": ids(3, 2)}, "must have shape [4, 2]"),
    ("moe_init_routing_v2", {"active_expert_range": [2, 5]}, "from 0 to expert_num"),
    ("moe_init_routing_v2", {"expert_num": -1}, "expert_num must be from 1"),
    ("moe_init_routing_v2", {"scale": values(4, WIDTH).float()}, "must have shape [2, 96]"),
    ("moe_token_permute", {"indices": ids(3, 2)}, "indices must have shape [4, 2]"),
    ("moe_token_unpermute", {"probs": values(4, 2)}, "sorted_indices must have shape [8]"),
]
LACKING = [
    ("dequant_swiglu_quant", {"dst_type": 292}, "dst_type"),
    ("dequant_swiglu_quant", {"round_mode": 2}, "round_mode"),
    ("dequant_swiglu_quant", {"activate_dim": 0}, "activate_dim"),
    ("dequant_swiglu_quant", {"swiglu_mode": 3}, "swiglu_mode"),
    ("moe_gating_top_k", {"input_ids": ids(4), "tid2eid": ids(4, 3)}, "input_ids"),
    ("moe_gating_top_k", {"norm_type": 2}, "norm_type"),
    ("moe_init_routing_v2", {"drop_pad_mode": 1}, "drop_pad_mode"),
    ("moe_init_routing_v2", {"quant_mode": 0}, "quant_mode"),
    ("moe_token_permute", {"padded_mode": True}, "padded_mode"),
    ("moe_token_unpermute", {"padded_mode": True}, "padded_mode"),
]


def run(name, changes):
    return getattr(torch_npu, f"npu_{name}")(**dict(MODEL_SAMPLES)[f"npu_{name}"](4) | changes)


@pytest.mark.parametrize(("name", "changes", "message"), RULES)
def test_a_broken_rule_is_named(name, changes, message):
    with pytest.raises(RuntimeError, match=f"^npu_{name}: .*{re.escape(message)}") as caught:
        run(name, changes)
    assert not isinstance(caught.value, NotImplementedError)


@pytest.mark.parametrize(("name", "changes", "what"), LACKING)
def test_a_lacking_mode_is_named(name, changes, what):
    with pytest.raises(NotImplementedError, match=f"^npu_{name}: .* lacks .*{what}"):
        run(name, changes)


def test_no_version_of_cann_skips_a_test():
    assert SkipIfNotGteCANNVersion("9.9.0")(run) is run
