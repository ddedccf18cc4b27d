"""Arguments for the norm, activation, rotary and routing calls, for any number of rows."""

import torch

from npu_arrays import integers, to_npu
from support import normal

WIDTH = 96


def values(*shape, dtype="float16", seed=0):
    return to_npu(normal(shape, dtype, seed))


def ids(*shape, below=4):
    return to_npu(integers(shape, "int32", low=0, high=below))


def norm(m, *names):
    terms = {name: values(m, WIDTH, seed=seed) for seed, name in enumerate(names)}
    return terms | {"gamma": values(WIDTH, seed=2)}


def counts(m):
    """An empty group, and an unwritten row."""
    return torch.tensor([0, max(m - 1, 0)]).npu()


MODEL_SAMPLES = [
    ("npu_rms_norm", lambda m: norm(m, "self")),
    ("npu_add_rms_norm", lambda m: norm(m, "x1", "x2")),
    ("npu_rms_norm_quant", lambda m: norm(m, "x") | {
        "beta": values(WIDTH), "scale": values(1), "offset": ids(1), "dst_dtype": torch.quint4x2}),
    ("npu_add_rms_norm_quant", lambda m: norm(m, "x1", "x2") | {
        "scales1": values(WIDTH), "zero_points1": ids(WIDTH)}),
    ("npu_add_rms_norm_dynamic_quant", lambda m: norm(m, "x1", "x2")),
    ("npu_rms_norm_dynamic_mx_quant", lambda m: norm(m, "x")),
    ("npu_add_rms_norm_dynamic_mx_quant", lambda m: norm(m, "x1", "x2") | {"dst_type": 297}),
    ("npu_swiglu", lambda m: {"self": values(m, WIDTH)}),
    ("npu_clipped_swiglu", lambda m: {"x": values(m, WIDTH), "group_index": counts(m)}),
    ("npu_dequant_swiglu_quant", lambda m: {
        "x": ids(m, WIDTH), "weight_scale": values(2, WIDTH, dtype="float32"),
        "activation_scale": values(m, dtype="float32"), "group_index": counts(m), "quant_mode": 1}),
    ("npu_rotary_mul", lambda m: {
        "self": values(m, 3, 8), "r1": values(m, 1, 8, seed=1), "r2": values(m, 1, 8, seed=2)}),
    ("npu_mrope", lambda m: {
        "positions": ids(m), "query": values(m, 128), "key": values(m, 64, seed=1),
        "cos_sin_cache": values(4, 32), "head_size": 64}),
    ("npu_moe_gating_top_k", lambda m: {
        "x": values(m, 16), "k": 3, "bias": values(16), "k_group": 2, "group_count": 4}),
    ("npu_moe_init_routing_v2", lambda m: {
        "x": values(m, WIDTH), "expert_idx": ids(m, 1), "expert_num": 4, "quant_mode": 1,
        "active_expert_range": [1, 3], "expert_tokens_num_flag": True,
        "expert_tokens_num_type": 2}),
    ("npu_moe_token_permute", lambda m: {"tokens": values(m, WIDTH), "indices": ids(m, 2)}),
    ("npu_moe_token_unpermute", lambda m: {
        "permuted_tokens": values(3, WIDTH), "sorted_indices": ids(m), "probs": values(m, 1)}),
]  # fmt: skip
