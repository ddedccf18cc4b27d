"""Splits the tensors that hold all of a layer's experts, and joins them again.

The pair of shapes tells whether they are transposed. Only the model's family tells the order of
gate and up.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lowcast._models.families import ExpertStacks, family_of
from lowcast._models.roles import ROUTED_EXPERT, WEIGHT
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import (
    MAX_COLUMNS,
    JoinedStack,
    PartOfRow,
    PartOfStack,
    StreamedTensor,
)

_EXPERTS = ".experts"
_BIAS = "_bias"
_FUSED_TENSOR = re.compile(r".*\.experts\.(gate_up_proj|down_proj)(_bias)?$")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def holds_many_experts(source: Source, tensor: StreamedTensor) -> bool:
    """Whether a tensor holds several experts' weights, in a layout that we know or not."""
    name, rank = tensor.name, len(tensor.shape)
    if _FUSED_TENSOR.match(name):
        return True
    if rank < 2 or name.endswith("bias") or "conv" in name:
        return False
    if rank == 2:
        return ".experts." in name and not name.endswith(WEIGHT)
    if min(tensor.shape[-2:]) == 1:
        return False
    return bool(re.search("expert|moe", name)) or tensor.shape[0] == source.setting(*_EXPERT_COUNTS)


def owner(name: str) -> str:
    """The module of experts that a loader makes of such a tensor."""
    return name.removesuffix(WEIGHT).rpartition(".")[0].removesuffix(_EXPERTS) + _EXPERTS


def split(
    source: Source, prefix: str, tensors: Mapping[str, StreamedTensor]
) -> list[StreamedTensor]:
    """Turn one layer's fused tensors into `{prefix}.{expert}.{gate,up,down}_proj`."""
    layout = family_of(source.model_types).experts
    if layout is None:
        why = f"the layout of the model type {source.config.get('model_type')!r} is unknown"
        raise _refusal(source, tensors, why)
    gate_up, down = _stack_names(prefix, layout)
    transposed = _is_transposed(source, tensors, gate_up, down)
    count, *matrix = tensors[down].shape
    hidden, inner = matrix[::-1] if transposed else matrix
    halves = (range(inner), range(inner, 2 * inner))
    if layout.interleaved:
        halves = (range(0, 2 * inner, 2), range(1, 2 * inner, 2))
    picks = list(
        zip(layout.members, (gate_up, gate_up, down), (*halves, range(hidden)), strict=True)
    )
    result: list[StreamedTensor] = []
    for expert in range(count):
        for member, stack, picked in picks:
            module = f"{prefix}.{expert}.{member}"
            result.append(
                PartOfStack(module + WEIGHT, tensors[stack], expert, picked, transposed=transposed)
            )
            if biases := tensors.get(stack + _BIAS):
                result.append(PartOfRow(f"{module}.bias", biases, expert, picked))
    return result


def _stack_names(prefix: str, layout: ExpertStacks) -> tuple[str, str]:
    parent = prefix.removesuffix(_EXPERTS)
    return f"{parent}.{layout.gate_up}", f"{parent}.{layout.down}"


def _refusal(source: Source, tensors: Mapping[str, StreamedTensor], why: str) -> ValueError:
    shown = " and ".join(f"{name!r} of {list(v.shape)}" for name, v in tensors.items())
    return ValueError(
        f"{source.name}: cannot split the experts in {shown}: {why}. "
        "--ignore experts leaves them in float"
    )


def _is_transposed(
    source: Source, tensors: Mapping[str, StreamedTensor], gate_up: str, down: str
) -> bool:
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    count, hidden = source.setting(*_EXPERT_COUNTS), source.setting("hidden_size")
    if len(shape := shapes.get(down, ())) == 3 and 0 < min(shape) <= max(shape) <= MAX_COLUMNS:
        for transposed in (False, True):
            inner = shape[1 if transposed else 2]
            expected = {
                gate_up: (count, *((hidden, 2 * inner) if transposed else (2 * inner, hidden))),
                down: (count, *((inner, hidden) if transposed else (hidden, inner))),
            }
            biases = {gate_up + _BIAS: (count, 2 * inner), down + _BIAS: (count, hidden)}
            if shapes in (expected, expected | biases) and 2 * inner <= MAX_COLUMNS:
                return transposed
    raise _refusal(source, tensors, f"the config has {count} experts and a hidden size of {hidden}")


class Stack(NamedTuple):
    """One tensor of a layer's experts, in the form that the float model is loaded from."""

    joined: StreamedTensor
    # For each expert, the tensors that it is made of.
    parts: Sequence[Sequence[StreamedTensor]]

    @property
    def name(self) -> str:
        return self.joined.name


def join(source: Source) -> list[StreamedTensor]:
    """The source's tensors, with the experts in the form that the float model is loaded from."""
    others, stacks = gather(source, source.tensors)
    return [*others, *(stack.joined for stack in stacks)]


def gather(
    source: Source, tensors: Sequence[StreamedTensor]
) -> tuple[Sequence[StreamedTensor], list[Stack]]:
    """Those that stay as they are, and the stacks that this family needs the others to be in."""
    layout = family_of(source.model_types).experts
    if layout is None or not layout.required:
        return tensors, []
    others: list[StreamedTensor] = []
    layers: dict[str, dict[str, StreamedTensor]] = defaultdict(dict)
    for tensor in tensors:
        if expert := ROUTED_EXPERT.match(tensor.name.rpartition(".")[0]):
            layers[expert[1]][tensor.name] = tensor
        else:
            others.append(tensor)
    return others, [
        stack
        for prefix, own in layers.items()
        for stack in _join_layer(source, prefix, own, layout)
    ]


def _join_layer(
    source: Source, prefix: str, tensors: dict[str, StreamedTensor], layout: ExpertStacks
) -> Iterator[Stack]:
    count = source.setting(*_EXPERT_COUNTS) or 1

    def take(members: tuple[str, ...], kind: str) -> list[list[StreamedTensor]]:
        names = [[f"{prefix}.{e}.{member}.{kind}" for member in members] for e in range(count)]
        first = tensors.get(names[0][0])
        for name in (name for row in names for name in row):
            if name not in tensors or first is None or tensors[name].shape != first.shape:
                raise ValueError(f"{source.name}: tensor {name!r} is missing or of another shape")
        return [[tensors.pop(name) for name in row] for row in names]

    gate_up, down = _stack_names(prefix, layout)
    members = {gate_up: layout.members[:2], down: layout.members[2:]}
    stacks = {name: take(members[name], "weight") for name in members}
    hidden, inner = stacks[down][0][0].shape
    transposed = layout.transposed and not (layout.axes_by_shape and hidden in (inner, 2 * inner))
    for name, weights in stacks.items():
        parts = weights
        if transposed:
            parts = [
                [
                    PartOfStack(part.name, part, 0, range(part.columns), transposed=True)
                    for part in row
                ]
                for row in parts
            ]
        axis = -1 if transposed else 0
        yield Stack(JoinedStack(name, parts, axis, interleaved=layout.interleaved), weights)
        if f"{prefix}.0.{members[name][0]}.bias" in tensors:
            biases = take(members[name], "bias")
            yield Stack(
                JoinedStack(name + _BIAS, biases, -1, interleaved=layout.interleaved), biases
            )
    if tensors:
        raise ValueError(
            f"{source.name}: tensor {next(iter(tensors))!r} has no place among {count} experts"
        )
