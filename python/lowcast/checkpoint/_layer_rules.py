"""The rules of `--layers`, which give some layers another scheme than the rest."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from lowcast._models import roles
from lowcast._models.patterns import compile_pattern
from lowcast.checkpoint._schemes import Scheme

# `PATTERN=SCHEME`, or the two apart. The order counts.
LayersLike = str | Mapping[str, str] | Iterable[str | tuple[str, str]]


class LayerRule(NamedTuple):
    pattern: str
    scheme: Scheme


def read_rules(given: LayersLike) -> list[tuple[str, str]]:
    """Each rule's pattern, and the name of its scheme."""
    if isinstance(given, Mapping):
        given = list(given.items())
    rules = []
    for rule in [given] if isinstance(given, str) else given:
        # A regular expression may hold "=" too.
        match rule.rpartition("=")[::2] if isinstance(rule, str) else rule:
            case [str(pattern), str(name)] if pattern.strip() and name.strip():
                compile_pattern("layers", pattern.strip())
                rules.append((pattern.strip(), name.strip()))
            case _:
                raise ValueError(
                    f"--layers takes PATTERN=SCHEME, such as down_proj=w8a16, not {rule!r}"
                )
    return rules


class RuleMatcher:
    """Finds each layer's rule, and remembers which rules had no use."""

    def __init__(self, rules: Sequence[LayerRule]) -> None:
        self._tests = {
            rule: compile_pattern("layers", rule.pattern, suffix=roles.WEIGHT) for rule in rules
        }
        self._unmatched = dict.fromkeys(rules)

    def first(self, *names: str) -> LayerRule | None:
        """The rule for a layer that goes by any of these names."""
        matching = [rule for rule, test in self._tests.items() if any(map(test, names))]
        for rule in matching:
            self._unmatched.pop(rule, None)
        return matching[0] if matching else None

    def refuse_unmatched(self, in_float: Iterable[tuple[str, str]]) -> None:
        """`in_float` has the modules that no scheme applies to, each with the reason."""
        for rule in self._unmatched:
            start = f"layers {rule.pattern!r} matches"
            for module, reason in in_float:
                if self._tests[rule](module):
                    raise ValueError(f"{start} only what stays in float: {module} ({reason})")
            raise ValueError(f"{start} no module of the model")


def refuse_split_sets(source: str, schemes: Mapping[str, Scheme]) -> None:
    """Loaders join some modules into one, and read all of it by the scheme of the first."""
    firsts: dict[str, str] = {}
    for module, scheme in schemes.items():
        first = firsts.setdefault(roles.fusion_key(module), module)
        if schemes[first] == scheme:
            continue
        if roles.ROUTED_EXPERT.match(module):
            cause = "loaders keep all of a layer's experts in one scheme"
            cure = "Put a rule for `experts` first"
        else:
            cause = "loaders fuse them into one matrix"
            cure = f"Give them one scheme, as a rule for `{module.split('.')[-2]}` does"
        raise ValueError(
            f"{source}: {first} would be {schemes[first].description} and {module} "
            f"{scheme.description}, but {cause}. {cure}"
        )
