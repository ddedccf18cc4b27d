"""The `config_groups` of compressed-tensors, and which of them each stored layer belongs to."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from lowcast._models import roles
from lowcast.checkpoint._formats.format import block_of

_PATTERN = "re:"
# Other loaders refuse a type of number that begins so, in a model that only lowcast runs rightly.
_OWN_MARK = "lowcast-"
_WIDTHS = {"int": range(1, 9), "float": (4, 6, 8)}
_FORMATS = (
    *("naive-quantized", "int-quantized", "float-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp6-pack-quantized", "mxfp8-quantized"),
)


class Weights(NamedTuple):
    """All that a group says of how its weights are decoded."""

    kind: str
    bits: int
    symmetric: bool
    group_size: int | None
    block: tuple[int, int] | None


class Group(NamedTuple):
    name: str
    targets: object
    weights: Weights | None
    inputs: Any
    outputs: Any


def refusal(source: str, what: str) -> ValueError:
    return ValueError(f"{source}: lowcast cannot decode compressed-tensors with {what}")


def number_type(arguments: Mapping[str, Any]) -> tuple[str, int]:
    kind = str(arguments.get("type", "int")).lower().removeprefix(_OWN_MARK)
    return kind, arguments.get("num_bits", 8)


def read_groups(source: str, settings: Mapping[str, Any]) -> list[Group]:
    """Refuses what would be decoded wrongly."""
    if settings.get("transform_config"):
        raise refusal(source, "a transform_config")
    sparsity = settings.get("sparsity_config")
    if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        raise refusal(source, f"a sparsity_config of the format {sparsity['format']!r}")
    stated = settings.get("config_groups") or {}
    groups = []
    for name, group in stated.items() if isinstance(stated, dict) else [("", stated)]:
        if not isinstance(group, dict) or not isinstance(group.get("weights") or {}, dict):
            raise refusal(source, f"the config group {group!r}")
        weights, format = group.get("weights"), group.get("format") or settings.get("format")
        if weights and format not in _FORMATS:
            raise refusal(source, f"the format {format!r}")
        activations = (group.get(f"{side}_activations") for side in ("input", "output"))
        decoding = _weights(source, weights) if weights else None
        groups.append(Group(name, group.get("targets"), decoding, *activations))
    return groups


def _weights(source: str, arguments: Mapping[str, Any]) -> Weights:
    (kind, bits), symmetric = number_type(arguments), arguments.get("symmetric") is not False
    if type(bits) is not int or bits not in _WIDTHS.get(kind, ()):
        raise refusal(source, f"weights of the type {kind!r} and {bits!r} bits")
    if kind == "float" and not symmetric:
        raise refusal(source, "asymmetric float weights")
    size, block = arguments.get("group_size"), arguments.get("block_structure")
    if size is not None and type(size) is not int:
        raise refusal(source, f"the group_size {size!r}")
    if isinstance(block, str) and (sides := re.fullmatch(r"(\d{1,9})x(\d{1,9})", block)):
        block = [int(side) for side in sides.groups()]
    has_groups = size and size > 0 and arguments.get("strategy") not in ("channel", "tensor")
    extents = block_of(source, "block_structure", block)
    return Weights(kind, bits, symmetric, size if has_groups else None, extents)


def assign(
    source: str, fitting: Mapping[str, Sequence[Group]], what: Callable[[Group], Hashable]
) -> dict[str, Group]:
    """Each module's group, among those that fit its tensors.

    Targets may be a loader's names for modules, so they count only if the groups differ in `what`.
    """
    chosen: dict[str, Group] = {}
    undecided = defaultdict(list)
    for module, groups in fitting.items():
        undecided[tuple(group.name for group in groups)].append(module)
    rivals: set[str] = set()
    for names, modules in undecided.items():
        groups = fitting[modules[0]]
        if len(set(map(what, groups))) == 1:
            chosen |= dict.fromkeys(modules, groups[0])
            continue
        by_target = {target: group for group in groups for target in targets_of(source, group)}
        chosen |= _by_target(source, by_target, modules)
        rivals.update(names if "Linear" in by_target else ())
    # A class has then taken the layers that such a group means.
    if unused := rivals - {group.name for group in chosen.values()}:
        raise ValueError(f"{source}: the targets of {min(unused)} match no layer in the files")
    return chosen


def targets_of(source: str, group: Group) -> list[str]:
    name, targets = group.name, group.targets
    if not isinstance(targets, list) or not all(isinstance(each, str) for each in targets):
        raise ValueError(f"{source}: the targets of {name} must be a list of names")
    for target in (target for target in targets if target.startswith(_PATTERN)):
        try:
            re.compile(target.removeprefix(_PATTERN))
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{source}: the target {target!r} of {name}: {error}") from None
    return targets


def _by_target(source: str, groups: Mapping[str, Group], modules: list[str]) -> dict[str, Group]:
    """As loaders have it: a name wins over a pattern, and that over a class."""
    patterns = {
        target: re.compile(target.removeprefix(_PATTERN))
        for target in sorted(groups)
        if target.startswith(_PATTERN)
    }
    chosen = {}
    for module in modules:
        matching = (target for target, pattern in patterns.items() if pattern.match(module))
        kind = "Embedding" if roles.is_embedding(module) else "Linear"
        target = module if module in groups else next(matching, kind)
        if target not in groups:
            raise ValueError(f"{source}: {module} is quantized, but no config group targets it")
        chosen[module] = groups[target]
    return chosen
