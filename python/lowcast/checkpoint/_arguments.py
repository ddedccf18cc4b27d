"""Reads the kinds of argument that several of the public functions take."""

import os
from collections.abc import Collection, Iterable

AnyPath = str | os.PathLike[str]


def choice(kind: str, given: object, choices: Collection[str]) -> str:
    """The one of `choices` that `given` names, in any case."""
    name = str(given).lower()
    if name not in choices:
        raise ValueError(f"there is no {kind} {given!r}; choose from {', '.join(choices)}")
    return name


def one_or_many(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
