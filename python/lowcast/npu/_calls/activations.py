"""SwiGLU: plain, clipped, and between a product's int32 sums and the next product's codes."""

import math
from typing import Any

import torch
from torch import Tensor

import lowcast.torch as ops
from lowcast._ascend.dtype_numbers import name_of

from . import rules
from .registry import operator
from .rules import FLOATS, HALVES


@operator("(Tensor self, int dim=-1) -> Tensor", gradient=None)
def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    rules.dtype("self", self, FLOATS)
    dim = _even_axis("self", self, dim)
    return ops.swiglu(self.movedim(dim, -1)).movedim(-1, dim)


@operator(
    "(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702, float limit=7.0, "
    "float bias=1.0, bool interleaved=True) -> Tensor"
)
def npu_clipped_swiglu(
    x: Tensor,
    *,
    group_index: Tensor | None = None,
    dim: int = -1,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool = True,
) -> Tensor:
    rules.dtype("x", x, FLOATS)
    dim = _even_axis("x", x, dim)
    gate = "even" if interleaved else "left"
    y = ops.swiglu(x.movedim(dim, -1), gate=gate, alpha=alpha, limit=limit, up_bias=bias)
    y = y.movedim(-1, dim)
    if group_index is None:
        return y
    # The axes before `dim` count as the rows.
    written = _written_rows(group_index, math.prod(x.shape[:dim]))
    return y.where(written.reshape([*x.shape[:dim], *[1] * (x.dim() - dim)]), 0)


@operator(
    "(Tensor x, *, Tensor? weight_scale=None, Tensor? activation_scale=None, Tensor? bias=None, "
    "Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? group_index=None, "
    "bool activate_left=False, int quant_mode=0, int? dst_type=None, int? round_mode=None, "
    "int? activate_dim=None, int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702, "
    "float glu_bias=1.0) -> (Tensor, Tensor)"
)
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: int | None = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> tuple[Tensor, Tensor]:
    rules.dtype("x", x, ["int32", *HALVES])
    rules.rank("x", x, 2, 8)
    _even_axis("x", x, -1)
    _refuse_what_is_lacking(x, dst_type, round_mode, activate_dim, swiglu_mode)
    rows, groups = x.flatten(0, -2), _Groups(group_index, math.prod(x.shape[:-1]))
    if group_index is not None and not (bias is None and quant_offset is None):
        raise ValueError("group_index excludes bias and quant_offset")

    options = _dequantizing(rows, groups, weight_scale, activation_scale, bias)
    options["gate"] = "even" if swiglu_mode == 1 else "left" if activate_left else "right"
    if rules.one_of("swiglu_mode", swiglu_mode, [0, 1, 2]):
        options |= {"alpha": glu_alpha, "limit": clamp_limit, "up_bias": glu_bias}
    width = x.shape[-1] // 2
    factors = groups.table("quant_scale", quant_scale, width)
    if rules.one_of("quant_mode", quant_mode, [0, 1]):
        codes, scale = ops.swiglu_quant(rows, **options, smooth_scales=factors)
    else:
        offset = None if quant_offset is None else groups.table("quant_offset", quant_offset, width)
        options |= {"mode": "static", "scale": factors, "offset": offset, "divide": True}
        codes = ops.swiglu_quant(rows, **options)
        scale = rows.new_zeros(rows.shape[0], dtype=torch.float32)
    if groups.written is not None:
        codes, scale = codes.where(groups.written[:, None], 0), scale.where(groups.written, 0)
    return codes.reshape(*x.shape[:-1], width), scale.reshape(x.shape[:-1])


class _Groups:
    """Runs of rows, by their counts. The last takes in the unwritten rows too."""

    def __init__(self, counts: Tensor | None, rows: int) -> None:
        self.written = self.ends = None
        if counts is not None:
            self.written = _written_rows(counts, rows)
            self.ends = torch.cat([counts[:-1].cumsum(0), counts.new_full([1], rows)])

    def table(self, name: str, values: Tensor | None, width: int) -> Tensor:
        """``width`` float32 values, or a row of them for each group. None means ones."""
        count = 1 if self.ends is None else self.ends.shape[0]
        if values is None:
            values = torch.ones(1, device="npu")
        rules.rank(name, values, 1, 2)
        table = values
        if values.dim() == 1:
            table = values[:, None] if values.shape[0] == count else values[None]
        if table.shape[0] not in (1, count) or table.shape[1] not in (1, width):
            raise ValueError(f"{name} must have shape {[count, width]}, not {list(values.shape)}")
        table = table.float().expand(count, width)
        return table[0] if self.ends is None else table


def _dequantizing(
    rows: Tensor,
    groups: _Groups,
    weight_scale: Tensor | None,
    activation_scale: Tensor | None,
    bias: Tensor | None,
) -> dict[str, Any]:
    """The options of ``swiglu_quant`` that turn int32 sums into values."""
    options: dict[str, Any] = {"group_index": groups.ends}
    if rows.is_floating_point():  # The device takes a weight_scale here, and does not use it.
        if not (activation_scale is None and bias is None):
            raise ValueError("activation_scale and bias are only for x of int32")
        return options
    if weight_scale is not None:
        rules.dtype("weight_scale", weight_scale, ["float32"])
    options["weight_scale"] = groups.table("weight_scale", weight_scale, rows.shape[1])
    if activation_scale is not None:
        rules.dtype("activation_scale", activation_scale, ["float32"])
        options["token_scale"] = activation_scale.flatten()
        rules.shape("activation_scale, flattened,", options["token_scale"], rows.shape[:1])
    if bias is not None:
        if bias.is_floating_point():
            rules.lacking("a float bias")
        rules.dtype("bias", bias, ["int32"])
        options["bias"] = bias.flatten()
        rules.shape("bias, flattened,", options["bias"], rows.shape[1:])
    return options


def _refuse_what_is_lacking(
    x: Tensor, dst_type: int | None, round_mode: int | None, dim: int | None, swiglu_mode: int
) -> None:
    if dst_type is not None and name_of(dst_type) != "int8":
        rules.lacking(f"any dst_type but int8, such as {name_of(dst_type)}")
    if round_mode:
        rules.lacking(f"round_mode={round_mode}")
    if dim not in (None, -1, x.dim() - 1):
        rules.lacking(f"any activate_dim but the last, such as {dim}")
    if swiglu_mode == 3:
        rules.lacking("swiglu_mode=3")


def _even_axis(name: str, x: Tensor, dim: int) -> int:
    rules.rank(name, x, 1, 8)
    dim = rules.one_of("dim", dim, range(-x.dim(), x.dim())) % x.dim()
    if x.shape[dim] % 2:
        raise ValueError(f"{name}'s axis {dim} must be even, but its shape is {list(x.shape)}")
    return dim


def _written_rows(counts: Tensor, rows: int) -> Tensor:
    rules.dtype("group_index", counts, ["int64"])
    if counts.dim() != 1 or counts.shape[0] == 0:
        raise ValueError(f"group_index must be a vector of counts, not {list(counts.shape)}")
    total = counts.sum()
    rules.values(
        (counts >= 0) & (total <= rows),
        "group_index must hold counts of 0 or more, whose sum is at most the number of rows",
    )
    return torch.arange(rows, device=counts.device) < total
