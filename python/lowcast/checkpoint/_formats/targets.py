"""Regular expressions that tell a loader which modules have which scheme.

Loaders match them against their own names for the modules, which differ from the file's mostly at
the start and in the middle. A pattern that misses, or that takes in a float layer, can give a wrong
model with no error. So each one holds as little of a name as sets it apart from the modules with
another scheme: its last part, then its block's number, then the parts around that number.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from lowcast._models import roles

_Label = TypeVar("_Label", bound=Hashable)

# Marks the start of a stem or a tail, so that a whole one differs from the end of a longer one.
_START = ""
_EXPERTS = "experts"
_IN_BLOCK = re.compile(r"((?:[^.]+\.)*?)(\d+)\.(.+)", re.ASCII | re.DOTALL)


class _Name(NamedTuple):
    """`model.layers`, `7` and `mlp.up_proj`, or the ends of the first and the last."""

    stem: tuple[str, ...]
    block: str | None
    tail: tuple[str, ...]


def name_modules(
    labels: Mapping[str, _Label], renames: Mapping[str, Sequence[str]]
) -> dict[tuple[_Label, bool], list[str]]:
    """Patterns for the modules of each label: for routed experts (True), and for the others."""
    names = _with_other_names(labels, renames)
    has_experts = any(name.tail[-1] == _EXPERTS for name in names)
    blocks: dict[tuple[_Label, _Name], dict[str | None, None]] = defaultdict(dict)
    for short, label in _shortened(names):
        blocks[label, short._replace(block=None)][short.block] = None
    leaves: dict[tuple[_Label, bool, str], list[str]] = defaultdict(list)
    for (label, short), numbers in blocks.items():
        start = _up_to_leaf(short, list(numbers))
        leaves[label, short.tail[-1] == _EXPERTS, start].append(re.escape(short.tail[-1]))

    patterns: dict[tuple[_Label, bool], list[str]] = defaultdict(list)
    for (label, are_experts, start), ends in leaves.items():
        if are_experts:
            pattern = rf"{start}{_EXPERTS}(\..+)?$"
        else:
            pattern = rf"(?!.*\.{_EXPERTS}\.\d)" * has_experts + f"{start}{_any_of(ends)}$"
            # transformers takes any pattern that has this word for one of routed experts.
            pattern = pattern.replace(_EXPERTS, "expert[s]")
        patterns[label, are_experts].append(f"re:{pattern}")
    for module, label in labels.items():
        if not _IN_BLOCK.fullmatch(module):
            patterns[label, False].append(module)
    return patterns


def within_block(module: str) -> str:
    """What follows the last number in a name."""
    return re.sub(r"^(.*\.)?\d+\.", "", module)


def _with_other_names(
    labels: Mapping[str, _Label], renames: Mapping[str, Sequence[str]]
) -> dict[_Name, _Label]:
    """A layer's routed experts count as one module. The file's names win over loaders'."""
    own = {
        expert[1] if (expert := roles.ROUTED_EXPERT.match(module)) else module: label
        for module, label in labels.items()
    }
    result = dict(own)
    for module, label in own.items():
        end = within_block(module)
        renamed = [module.removesuffix(end) + other for other in renames.get(end, ())]
        for name in (
            *renamed,
            *(n for each in (module, *renamed) for n in roles.fused_names(each)),
        ):
            result.setdefault(name, label)
    return {
        _Name((_START, *parts[1].split(".")[:-1]), parts[2], (_START, *parts[3].split("."))): label
        for module, label in result.items()
        if (parts := _IN_BLOCK.fullmatch(module))
    }


def _shortened(names: Mapping[_Name, _Label]) -> Iterator[tuple[_Name, _Label]]:
    """For each name, the first of its shortenings that stands for no name with another label."""
    labels: dict[_Name, set[_Label]] = defaultdict(set)
    for name, label in names.items():
        for short in _shortenings(name):
            labels[short].add(label)
    for name, label in names.items():
        yield next(short for short in _shortenings(name) if len(labels[short]) == 1), label


def _shortenings(name: _Name) -> Iterator[_Name]:
    for stem, tail, block in itertools.product(
        range(len(name.stem) + 1), range(1, len(name.tail) + 1), (None, name.block)
    ):
        yield _Name(name.stem[len(name.stem) - stem :], block, name.tail[-tail:])


def _up_to_leaf(short: _Name, blocks: Sequence[str | None]) -> str:
    def spelled(parts: tuple[str, ...], anything: str) -> str:
        start = "" if parts[:1] == (_START,) else anything
        return start + "".join(rf"{re.escape(part)}\." for part in parts if part)

    number = r"\d+" if None in blocks else _any_of(sorted(filter(None, blocks), key=int))
    # No number comes before the block's.
    stem = spelled(short.stem, r"((?!\d+\.)[^.]*\.)*")
    return rf"{stem}{number}\." + spelled(short.tail[:-1], r"(.+\.)?")


def _any_of(choices: Sequence[str]) -> str:
    return choices[0] if len(choices) == 1 else f"({'|'.join(choices)})"
