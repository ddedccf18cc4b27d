"""Splits the tensors that hold all of a layer's experts, and joins them again.

`experts.gate_up_proj` is `[E, 2I, H]` and `experts.down_proj` is `[E, H, I]`, or both are
transposed. The pair of shapes tells which. Only the model's type tells the order of gate and up.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lowcast._models.roles import ROUTED_EXPERT, WEIGHT
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._values import MAX_COLUMNS, Joined, PartOfRow, Slice, Values


class Layout(NamedTuple):
    transposed: bool
    interleaved: bool = False


# The models whose float checkpoints transformers reads only with the experts in one tensor.
_FUSED_ONLY = {
    "llama4_text": Layout(transposed=True),
    "gpt_oss": Layout(transposed=True, interleaved=True),
    "qwen3_vl_moe": Layout(transposed=True),
    "gemma4_text": Layout(transposed=False),
}
# Those that it reads either way.
_GATE_FIRST = frozenset(
    {"afmoe", "cohere2_moe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "dots1", "ernie4_5_moe"}
    | {"exaone_moe", "flex_olmo", "glm4_moe", "glm4_moe_lite", "glm4v_moe", "glm_moe_dsa"}
    | {"hunyuan_v1_moe", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text"}
    | {"qwen3_omni_moe", "solar_open"}
)
_MEMBERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_FUSED_TENSOR = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_bias)?$")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def fused_only_type(source: Source) -> str | None:
    return next((name for name in _FUSED_ONLY if name in source.model_types), None)


def holds_many_experts(source: Source, values: Values) -> bool:
    """Whether a tensor holds several experts' weights, in a layout that we know or not."""
    name, rank = values.name, len(values.shape)
    if _FUSED_TENSOR.match(name):
        return True
    if rank < 2 or name.endswith("bias") or "conv" in name:
        return False
    if rank == 2:
        return ".experts." in name and not name.endswith(WEIGHT)
    return bool(re.search("expert|moe", name)) or values.shape[0] == source.setting(*_EXPERT_COUNTS)


def owner(name: str) -> str:
    """The module that such a tensor belongs to."""
    return name.removesuffix(WEIGHT).rpartition(".")[0]


def split(source: Source, prefix: str, tensors: Mapping[str, Values]) -> list[Values]:
    """Turn one layer's fused tensors into `{prefix}.{expert}.{gate,up,down}_proj`."""
    layout = _find_layout(source, prefix, tensors)
    count, *matrix = tensors[f"{prefix}.down_proj"].shape
    hidden, inner = matrix[::-1] if layout.transposed else matrix
    halves = (range(inner), range(inner, 2 * inner))
    if layout.interleaved:
        halves = (range(0, 2 * inner, 2), range(1, 2 * inner, 2))
    picks = {"gate_proj": halves[0], "up_proj": halves[1], "down_proj": range(hidden)}
    result: list[Values] = []
    for expert in range(count):
        for fused, members in _MEMBERS.items():
            stack, biases = tensors[f"{prefix}.{fused}"], tensors.get(f"{prefix}.{fused}_bias")
            for member in members:
                module, picked = f"{prefix}.{expert}.{member}", picks[member]
                result.append(
                    Slice(module + WEIGHT, stack, expert, picked, transposed=layout.transposed)
                )
                if biases is not None:
                    result.append(PartOfRow(f"{module}.bias", biases, expert, picked))
    return result


def _find_layout(source: Source, prefix: str, tensors: Mapping[str, Values]) -> Layout:
    def refusal(why: str) -> ValueError:
        shown = " and ".join(f"{name!r} of {list(v.shape)}" for name, v in tensors.items())
        return ValueError(
            f"{source.name}: cannot split the experts in {shown}: {why}. "
            f"--ignore {prefix.rpartition('.')[2]} leaves them in float"
        )

    fused_only = fused_only_type(source)
    if not fused_only and not source.model_types & _GATE_FIRST:
        raise refusal(
            f"the layout of the model type {source.config.get('model_type')!r} is unknown"
        )
    shapes = {name.removeprefix(f"{prefix}."): values.shape for name, values in tensors.items()}
    count, hidden = source.setting(*_EXPERT_COUNTS), source.setting("hidden_size")
    if len(down := shapes.get("down_proj", ())) == 3 and 0 < min(down) <= max(down) <= MAX_COLUMNS:
        for transposed in (False, True):
            inner = down[1 if transposed else 2]
            expected = {
                "gate_up_proj": (
                    count,
                    *((hidden, 2 * inner) if transposed else (2 * inner, hidden)),
                ),
                "down_proj": (count, *((inner, hidden) if transposed else (hidden, inner))),
            }
            with_biases = expected | {
                "gate_up_proj_bias": (count, 2 * inner),
                "down_proj_bias": (count, hidden),
            }
            if shapes in (expected, with_biases) and 2 * inner <= MAX_COLUMNS:
                return Layout(transposed, bool(fused_only and _FUSED_ONLY[fused_only].interleaved))
    raise refusal(f"the config has {count} experts and a hidden size of {hidden}")


def join(source: Source) -> list[Values]:
    """The source's tensors, with the experts in the form that the float model is loaded from."""
    fused_only = fused_only_type(source)
    if fused_only is None:
        return source.values
    result: list[Values] = []
    layers: dict[str, dict[str, Values]] = defaultdict(dict)
    for values in source.values:
        if expert := ROUTED_EXPERT.match(values.name.rpartition(".")[0]):
            layers[expert[1]][values.name] = values
        else:
            result.append(values)
    for prefix, tensors in layers.items():
        result += _join_layer(source, prefix, tensors, _FUSED_ONLY[fused_only])
    return result


def _join_layer(
    source: Source, prefix: str, tensors: dict[str, Values], layout: Layout
) -> Iterator[Values]:
    count = source.setting(*_EXPERT_COUNTS) or 1

    def take(members: tuple[str, ...], kind: str) -> list[list[Values]]:
        names = [[f"{prefix}.{e}.{member}.{kind}" for member in members] for e in range(count)]
        first = tensors.get(names[0][0])
        for name in (name for row in names for name in row):
            if name not in tensors or first is None or tensors[name].shape != first.shape:
                raise ValueError(f"{source.name}: tensor {name!r} is missing or of another shape")
        return [[tensors.pop(name) for name in row] for row in names]

    stacks = {fused: take(members, "weight") for fused, members in _MEMBERS.items()}
    hidden, inner = stacks["down_proj"][0][0].shape
    # transformers takes Qwen3-VL's either way, and a square matrix for one that is not transposed.
    is_square = "qwen3_vl_moe" in source.model_types and hidden in (inner, 2 * inner)
    transposed = layout.transposed and not is_square
    for fused, parts in stacks.items():
        if transposed:
            parts = [
                [Slice(part.name, part, 0, range(part.columns), transposed=True) for part in row]
                for row in parts
            ]
        axis = -1 if transposed else 0
        yield Joined(f"{prefix}.{fused}", parts, axis, interleaved=layout.interleaved)
        if f"{prefix}.0.{_MEMBERS[fused][0]}.bias" in tensors:
            biases = take(_MEMBERS[fused], "bias")
            yield Joined(f"{prefix}.{fused}_bias", biases, -1, interleaved=layout.interleaved)
    if tensors:
        raise ValueError(
            f"{source.name}: tensor {next(iter(tensors))!r} has no place among {count} experts"
        )
