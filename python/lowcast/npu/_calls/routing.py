"""The calls that send each token's row to its experts, and sum what comes back.

A slot is one of a token's choices: slot i of the flattened ``[tokens, choices]`` expert ids belongs
to token ``i // choices``. ``order`` lists the slots by expert, and ``place`` is its inverse.
"""

import torch
from torch import Tensor

import lowcast.torch as ops

from . import dtypes, rules
from .dtypes import FLOAT4, FLOAT8, HIFLOAT8
from .microscaling import in_pairs
from .registry import operator
from .rules import FLOATS, HALVES

_MOST_EXPERTS = 10240
_COPY, _INT8 = -1, 1
_MX_FORMATS = {2: "float8_e5m2", 3: "float8_e4m3fn", 9: "float4_e2m1fn"}


@operator(
    "(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None, int active_num=-1, "
    "int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, int expert_tokens_num_type=0, "
    "bool expert_tokens_num_flag=False, int quant_mode=-1, int[2] active_expert_range=[], "
    "int row_idx_type=0, int? x_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)"
)
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,  # Only drop_pad_mode 1 has a capacity.
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: list[int] | None = None,
    row_idx_type: int = 0,
    x_dtype: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rules.rank("x", x, 2, 2)
    rules.rank("expert_idx", expert_idx, 2, 2)
    rules.dtype("expert_idx", expert_idx, ["int32"])
    rules.shape("expert_idx", expert_idx, [x.shape[0], expert_idx.shape[1]])
    _check_modes(drop_pad_mode, quant_mode, offset)
    held = dtypes.typed("x_dtype", x, x_dtype)[1]
    experts = _active_experts(active_expert_range, expert_num)

    # The slots that are left out sort last, as those of one more expert.
    ids = expert_idx.flatten().long() - experts.start
    ids = ids.where((ids >= 0) & (ids < len(experts)), len(experts))
    sorted_ids, order = ids.sort(stable=True)
    written = sorted_ids < len(experts)
    if rules.one_of("row_idx_type", row_idx_type, [0, 1]):
        row_idx = order.where(written, 0)
    else:
        row_idx = order.argsort().where(ids < len(experts), -1)
    counts = _counts(ids, experts, expert_num, expert_tokens_num_type)

    kept = slice(active_num if active_num > 0 else None)
    tokens, written = order[kept] // expert_idx.shape[1], written[kept]
    rows = _rows(x, tokens, written)
    if quant_mode == _COPY:
        scale = _rows(_scales_of_tokens(x, held, scale), tokens, written)
    elif quant_mode == _INT8:
        rows, scale = _as_int8(rows, scale, sorted_ids[kept].where(written, 0), len(experts))
    else:
        rows, scale = _as_mx(rows, scale, _MX_FORMATS[quant_mode])
    counts = counts if expert_tokens_num_flag else torch.zeros_like(counts)
    return rows, row_idx.int(), counts, scale


def _check_modes(drop_pad_mode: int, quant_mode: int, offset: Tensor | None) -> None:
    if rules.one_of("drop_pad_mode", drop_pad_mode, [0, 1]):
        rules.lacking("drop_pad_mode=1")
    modes = [_COPY, _INT8, *_MX_FORMATS]
    if quant_mode >= 0 and quant_mode not in modes:
        rules.lacking(f"quant_mode={quant_mode}")
    rules.one_of("quant_mode", quant_mode, modes)
    if offset is not None:
        raise ValueError("offset is only for quant_mode 0")


def _active_experts(bounds: list[int] | None, expert_num: int) -> range:
    if not 1 <= expert_num <= _MOST_EXPERTS:
        raise ValueError(f"expert_num must be from 1 to {_MOST_EXPERTS}, not {expert_num}")
    bounds = bounds or [0, expert_num]
    if len(bounds) != 2 or not 0 <= bounds[0] < bounds[1] <= expert_num:
        raise ValueError(
            f"active_expert_range must be a start and a greater end from 0 to expert_num, "
            f"{expert_num}, not {bounds}"
        )
    return range(*bounds)


def _counts(ids: Tensor, experts: range, expert_num: int, kind: int) -> Tensor:
    counts = ids.new_zeros(len(experts) + 1).scatter_add(0, ids, torch.ones_like(ids))[:-1]
    if rules.one_of("expert_tokens_num_type", kind, [0, 1, 2]) < 2:
        return counts if kind else counts.cumsum(0)
    is_idle, busy_first = (counts == 0).byte().sort(stable=True)
    pairs = torch.stack([busy_first + experts.start, counts[busy_first]], -1)
    pairs = pairs.where(is_idle[:, None] == 0, 0)
    return torch.constant_pad_nd(pairs, (0, 0, 0, expert_num - len(experts)))


def _rows(x: Tensor, tokens: Tensor, written: Tensor) -> Tensor:
    """Those of ``tokens``, or zeros. torch does not select among the narrow floats."""
    raw = x.view(torch.uint8) if x.element_size() == 1 else x
    mask = written.reshape([written.shape[0], *[1] * (x.dim() - 1)])
    return raw.index_select(0, tokens).where(mask, 0).view(x.dtype)


def _scales_of_tokens(x: Tensor, held: str, scale: Tensor | None) -> Tensor:
    rules.one_of("x's dtype", held, [*FLOATS, "int8", *FLOAT8, *HIFLOAT8, *FLOAT4])
    if scale is None:
        return x.new_zeros(x.shape[0], dtype=torch.float32)
    if held in FLOAT8 | FLOAT4 and scale.element_size() == 1:
        rules.dtype("scale", scale, ["uint8", "float8_e8m0fnu"])
        width = x.shape[1] * (2 if held in FLOAT4 else 1)
        rules.shape("scale", scale, [x.shape[0], (width + 63) // 64, 2])
        return scale.view(torch.uint8)
    rules.dtype("scale", scale, ["float32"])
    rules.shape("scale", scale, x.shape[:1])
    return scale


def _as_int8(rows: Tensor, smooth: Tensor | None, ids: Tensor, experts: int) -> tuple[Tensor, ...]:
    rules.dtype("x", rows, FLOATS, "to be quantized")
    if smooth is not None:
        rules.dtype("scale", smooth, ["float32"])
        is_shared = smooth.shape[:1] == (1,)
        rules.shape("scale", smooth, [1 if is_shared else experts, rows.shape[1]])
        rows = rows.float() * (smooth if is_shared else smooth.index_select(0, ids))
    return ops.dynamic_quant(rows, "int8")


def _as_mx(rows: Tensor, smooth: Tensor | None, format: str) -> tuple[Tensor, Tensor]:
    rules.dtype("x", rows, HALVES, f"to become {format}")
    if smooth is not None:
        raise ValueError(f"scale must be None where x becomes {format}")
    codes, scale = ops.mx_quant(rows, format, scale_rule="ceil" if format in FLOAT8 else "floor")
    pairs = in_pairs(scale.view(torch.uint8), 1)
    return codes, pairs.flatten(1).view(torch.float8_e8m0fnu) if format in FLOAT8 else pairs


@operator(
    "(Tensor tokens, Tensor indices, int? num_out_tokens=None, bool padded_mode=False) "
    "-> (Tensor, Tensor)",
    gradient=None,
)
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    if padded_mode:
        rules.lacking("padded_mode")
    rules.dtype("tokens", tokens, [*FLOATS, "int8"])
    rules.rank("tokens", tokens, 2, 2)
    rules.dtype("indices", indices, ["int32", "int64"])
    rules.rank("indices", indices, 1, 2)
    rules.shape("indices", indices, [tokens.shape[0], *indices.shape[1:]])
    choices = indices.shape[1] if indices.dim() == 2 else 1
    order = indices.flatten().argsort(stable=True)
    # So that the gradients of a token's copies are summed in float32.
    source = tokens.float() if tokens.requires_grad else tokens
    rows = source.index_select(0, order[: num_out_tokens or None] // choices)
    return rows.to(tokens.dtype), order.argsort().int()


@operator(
    "(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False, "
    "int[]? restore_shape=None) -> Tensor",
    gradient=None,
)
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: list[int] | None = None,  # Only padded_mode has a use for it.
) -> Tensor:
    if padded_mode:
        rules.lacking("padded_mode")
    rules.dtype("permuted_tokens", permuted_tokens, FLOATS)
    rules.rank("permuted_tokens", permuted_tokens, 2, 2)
    rules.dtype("sorted_indices", sorted_indices, ["int32"])
    rules.rank("sorted_indices", sorted_indices, 1, 1)
    # An index that names no row gets a row of zeros.
    count, place = permuted_tokens.shape[0], sorted_indices.long()
    source = torch.constant_pad_nd(permuted_tokens, (0, 0, 0, 1))
    place = place.where((place >= 0) & (place < count), count)
    if probs is None:
        return source.index_select(0, place)

    rules.dtype("probs", probs, FLOATS)
    rules.rank("probs", probs, 2, 2)
    rules.shape("sorted_indices", sorted_indices, [probs.numel()])
    total = source.new_zeros((probs.shape[0], source.shape[1]), dtype=torch.float32)
    for choice in range(probs.shape[1]):
        rows = source.index_select(0, place.reshape(probs.shape)[:, choice]).float()
        weights = probs[:, choice, None].float()
        # A weight of 0 skips whatever an unwritten row holds, and still has its gradient.
        total = total + rows.where((weights != 0) | rows.isfinite(), 0) * weights
    return total.to(permuted_tokens.dtype)
