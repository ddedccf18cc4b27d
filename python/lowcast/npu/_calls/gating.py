"""The choice of each token's experts."""

import math

import torch
from torch import Tensor

from . import rules
from .registry import operator
from .rules import FLOATS

_MOST_EXPERTS = 2048


@operator(
    "(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None, Tensor? tid2eid=None, "
    "int k_group=1, int group_count=1, int group_select_mode=0, int renorm=0, int norm_type=0, "
    "bool out_flag=False, float routed_scaling_factor=1.0, float eps=1e-20) "
    "-> (Tensor, Tensor, Tensor)"
)
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    input_ids: Tensor | None = None,
    tid2eid: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = rules.dtype("x", x, FLOATS)
    rules.rank("x", x, 2, 2)
    if not (input_ids is None and tid2eid is None):
        rules.lacking("the arguments input_ids and tid2eid")
    if norm_type == 2:
        rules.lacking("norm_type=2")
    rules.one_of("norm_type", norm_type, [0, 1])
    rules.one_of("renorm", renorm, [0, 1])
    rules.one_of("group_select_mode", group_select_mode, [0, 1])
    _check_counts(x.shape[1], k, k_group, group_count)

    ranks = scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    if bias is not None:
        rules.dtype("bias", bias, [dtype], "like x's")
        rules.shape("bias", bias, x.shape[1:])
        ranks = scores + bias.float()
    if k_group < group_count:
        ranks = _in_best_groups(ranks, k_group, group_count, 1 + group_select_mode)
    experts = _best(ranks, k)
    y = scores.gather(-1, experts)
    if norm_type or renorm:
        y = y / (y.sum(-1, keepdim=True) + eps)
    out = scores if out_flag else torch.zeros_like(scores)
    return (y * routed_scaling_factor).to(x.dtype), experts.int(), out


def _check_counts(experts: int, k: int, k_group: int, group_count: int) -> None:
    if experts > _MOST_EXPERTS:
        raise ValueError(f"x may have at most {_MOST_EXPERTS} experts, not {experts}")
    if group_count < 1 or experts % group_count:
        raise ValueError(f"group_count must divide the {experts} experts, and is {group_count}")
    if not 1 <= k_group <= group_count:
        raise ValueError(f"k_group must be from 1 to group_count, {group_count}, not {k_group}")
    if not 1 <= k <= (kept := experts // group_count * k_group):
        raise ValueError(f"k must be from 1 to the {kept} experts of the kept groups, not {k}")


def _in_best_groups(ranks: Tensor, kept: int, count: int, scoring: int) -> Tensor:
    """Ranks the experts of the other groups last. A group's best ``scoring`` make its score."""
    groups = ranks.unflatten(-1, (count, ranks.shape[-1] // count))
    if groups.shape[-1] < scoring:
        raise ValueError("group_select_mode 1 needs two experts in each group")
    scores = groups.topk(scoring).values.sum(-1)
    is_kept = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, _best(scores, kept), True)
    return groups.where(is_kept[..., None], -math.inf).flatten(-2)


def _best(scores: Tensor, count: int) -> Tensor:
    """Unlike ``topk``, gives a tie to the lower index."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]
