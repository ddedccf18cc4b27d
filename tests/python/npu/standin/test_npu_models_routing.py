"""The routing calls against loops over tokens, in float64."""

from itertools import accumulate

import numpy as np
import pytest

from npu_arrays import call, integers
from npu_model_formulas import D, assert_per_token, assert_rounds
from support import assert_same_bits, normal, uniform
from test_npu_calls_mx import mx_quant, paired

X = normal((7, 96), "bfloat16")
# Of six experts, number 2 gets no token.
IDS = np.array([0, 1, 3, 4, 5], "int32")[integers((7, 3), low=0, high=5)]


def best(scores, among, count):
    return sorted(among, key=lambda index: -scores[index])[:count]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("norm_type", "renorm"), [(0, 0), (0, 1), (1, 0)])
@pytest.mark.parametrize(("groups", "kept", "mode"), [(1, 1, 1), (4, 2, 0), (4, 2, 1)])
def test_gating(dtype, norm_type, renorm, groups, kept, mode):
    x, bias = normal((20, 16), dtype), uniform(0, 0.2, 16).astype(dtype)
    options = {"k_group": kept, "group_count": groups, "group_select_mode": mode, "eps": 0.01}
    options |= {"norm_type": norm_type, "renorm": renorm, "routed_scaling_factor": 2.5}
    y, experts, out = call("npu_moe_gating_top_k", x, 3, bias=bias, out_flag=True, **options)

    powers = np.exp(x.astype(D))
    scores = powers / (1 + powers if norm_type else powers.sum(-1, keepdims=True))
    expected = []
    for ranks in scores + bias.astype(D):
        runs = np.arange(16).reshape(groups, -1)
        totals = [ranks[best(ranks, run, 1 + mode)].sum() for run in runs]
        expected.append(best(ranks, runs[best(totals, range(groups), kept)].flat, 3))
    shares = np.take_along_axis(scores, np.array(expected), -1)
    if norm_type or renorm:
        shares /= shares.sum(-1, keepdims=True) + 0.01
    assert_same_bits(experts, np.array(expected, "int32"))
    assert_rounds(y, 2.5 * shares, dtype)
    assert_rounds(out, scores, "float32")


def test_gating_gives_ties_to_the_lower_index():
    x = np.ones((2, 64), "float16")
    _, experts, out = call("npu_moe_gating_top_k", x, 5, k_group=2, group_count=16)
    assert experts.tolist() == [[0, 1, 2, 3, 4]] * 2
    assert out.shape == x.shape and not out.any()


def slots_by_expert(experts=range(6), ids=IDS):
    return [slot for expert in experts for slot in range(ids.size) if ids.flat[slot] == expert]


def rows_of(x, order, count=21):
    rows = np.zeros((count, *x.shape[1:]), x.dtype)
    rows[: len(order)] = x[np.array(order[:count], int) // 3]
    return rows


def route(x=X, ids=IDS, **options):
    return call("npu_moe_init_routing_v2", x, ids, expert_num=6, **options)


@pytest.mark.parametrize("bounds", [[], [1, 5], [2, 3]], ids=["all", "some", "an idle one"])
@pytest.mark.parametrize("active_num", [-1, 0, 4, 99])
def test_routing_copies_rows_and_their_scales(bounds, active_num):
    order, scale = slots_by_expert(range(*bounds or [6])), normal(7)
    options = {"scale": scale, "active_num": active_num, "active_expert_range": bounds}
    rows, place, counts, scales = route(**options)
    count = 4 if active_num == 4 else 21
    assert_same_bits((rows, scales), (rows_of(X, order, count), rows_of(scale, order, count)))
    expected = [order.index(slot) if slot in order else -1 for slot in range(21)]
    assert_same_bits(place, np.array(expected, "int32"))
    assert not counts.any()
    assert route(row_idx_type=1, **options)[1].tolist() == order + [0] * (21 - len(order))


@pytest.mark.parametrize("tokens", [0, 7])
def test_routing_counts(tokens):
    each = {expert: int((IDS[:tokens] == expert).sum()) for expert in range(1, 5)}
    busy = [list(pair) for pair in each.items() if pair[1]]
    expected = [[*accumulate(each.values())], [*each.values()], busy + [[0, 0]] * (6 - len(busy))]
    options = {"active_expert_range": [1, 5], "expert_tokens_num_flag": True}
    for kind, values in enumerate(expected):
        counts = route(X[:tokens], IDS[:tokens], expert_tokens_num_type=kind, **options)[2]
        assert_same_bits(counts, np.array(values, "int64"))


@pytest.mark.parametrize("smooth_rows", [0, 1, 4])
def test_routing_to_int8(smooth_rows):
    order, smooth = slots_by_expert(range(1, 5)), normal((smooth_rows, 96))
    exact = rows_of(X, order).astype(D)
    if smooth_rows:
        exact[: len(order)] *= smooth[(IDS.flat[order] - 1) % smooth_rows]
    scale = smooth if smooth_rows else None
    codes, _, _, scales = route(scale=scale, quant_mode=1, active_expert_range=[1, 5])
    assert_per_token(codes, scales, exact)


@pytest.mark.parametrize(
    ("mode", "format", "ceil_at", "x_dtype"),
    [
        (2, "float8_e5m2", 57344, None),
        (3, "float8_e4m3fn", 448, None),
        (9, "float4_e2m1fn", 0, 296),
    ],
)
def test_routing_to_mx_and_of_mx(mode, format, ceil_at, x_dtype):
    order = slots_by_expert(range(1, 5))
    codes, exponents = mx_quant(X, format, ceil_at=ceil_at)
    expected = rows_of(codes, order), rows_of(paired(exponents), order)

    rows, _, _, scales = route(quant_mode=mode, active_expert_range=[1, 5])
    layout = ("uint8", (21, 2, 2)) if mode == 9 else ("float8_e8m0fnu", (21, 4))
    assert (scales.dtype.name, scales.shape) == layout
    assert_same_bits((rows, scales.view("uint8").reshape(21, 2, 2)), expected)
    assert route(X[:0], IDS[:0], quant_mode=mode)[3].shape == (0, *scales.shape[1:])

    copied = route(codes, scale=paired(exponents), x_dtype=x_dtype, active_expert_range=[1, 5])
    assert_same_bits(copied[::3], expected)


@pytest.mark.parametrize("ids", [IDS, IDS[:, 0].astype("int64")], ids=["three", "one"])
@pytest.mark.parametrize(("wanted", "kept"), [(None, 99), (0, 99), (4, 4), (50, 50), (-2, -2)])
def test_permute(ids, wanted, kept):
    order = slots_by_expert(ids=ids)
    rows, place = call("npu_moe_token_permute", X, ids, wanted)
    assert_same_bits(rows, X[[slot // (ids.size // 7) for slot in order[:kept]]])
    assert_same_bits(place, np.array([order.index(slot) for slot in range(ids.size)], "int32"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_unpermute_skips_unwritten_and_absent_rows(dtype):
    rows, probs = normal((5, 8), dtype), uniform(0.1, 1, (3, 3)).astype(dtype)
    place = np.array([[2, 0, 3], [4, -1, 1], [5, 77, 2]], "int32")
    rows[4], probs[1, :2] = np.nan, 0
    exact = np.zeros((3, 8))
    for token, choice in np.ndindex(3, 3):
        if probs[token, choice] and place[token, choice] < 5:
            exact[token] += rows[place[token, choice]].astype(D) * float(probs[token, choice])
    y = call("npu_moe_token_unpermute", rows, place.ravel(), probs, restore_shape=[3, 8])
    assert_rounds(y, exact, dtype)
    assert_same_bits(call("npu_moe_token_unpermute", rows, place[0]), rows[[2, 0, 3]])
    assert not call("npu_moe_token_unpermute", rows[:0], place.ravel(), probs).any()
