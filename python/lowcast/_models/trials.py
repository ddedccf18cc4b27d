"""What each loader did with a tiny model of each family. `make test-loaders` fills the table."""

import enum
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

TABLE_FILE = Path(__file__).with_name("trials.json")

# The columns beside the loaders' own names: transformers, when the config has it unpack the
# weights as it loads them.
UNPACKING = "transformers, unpacking"

# The cases beside the schemes' own names. A loader's outcome for OTHER_CASES is the usual one.
OTHER_CASES = "*"
SOME_LAYERS = "some layers"
SOME_STATIC = "some layers static"
TENSOR_PARALLEL = "tensor parallel"
# The experts have one scheme and the dense layers another; the experts of two layers differ.
EXPERTS_APART = "experts apart"
MIXED_EXPERTS = "mixed experts"
KV_CACHE = "kv cache"
# vllm-ascend has int4 for nothing else.
TRIED_IN_EXPERTS_ALONE = ("w4a16", "asymmetric w4a16")

# Among a trial's layers, it stands for routed experts.
EXPERTS = "experts"


def float_experts(case: str) -> str:
    return f"{case}, float experts"


def only_experts(case: str) -> str:
    return f"{case}, only experts"


def some_experts(bits: int) -> str:
    return f"some experts at {bits} bits"


def mixed(bits: int) -> str:
    """Dense layers in several schemes, of which the narrowest has this many bits."""
    return f"mixed down to {bits} bits"


def in_format(format: str, case: str) -> str:
    return case if format == "compressed-tensors" else f"{format}: {case}"


class Outcome(enum.IntEnum):
    """From best to worst."""

    RIGHT = enum.auto()
    UNTRIED = enum.auto()
    RAISES = enum.auto()
    # A wrong model, and no error.
    WRONG = enum.auto()


@dataclass(frozen=True)
class Trial:
    # The last parts of the names of the layers that were quantized.
    layers: Sequence[str] = ()
    # The types of the language models within it, joined by "/", for each model that was built.
    parts: Sequence[str] = ("",)
    # The classes that were built and that vLLM has.
    architectures: Sequence[str] = ()
    # From a module's name within its block to the names that loaders give it.
    renames: Mapping[str, Sequence[str]] = field(default_factory=dict)
    outcomes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def outcome(self, column: str, cases: Iterable[str]) -> Outcome:
        """The worst of these cases."""
        found = self.outcomes.get(column, {})
        usual = found.get(OTHER_CASES, "untried")
        names = (found.get(case, usual if ran_on_all(case) else "untried") for case in cases)
        return max(Outcome[name.upper()] for name in names)


def ran_on_all(case: str) -> bool:
    """Any other case has an outcome only in the rows that name it."""
    return case in table()["cases"]


def trial_of(model_type: str) -> Trial | None:
    entry = table()["families"].get(model_type)
    return None if entry is None else Trial(**json.loads(entry))


@cache
def table() -> dict[str, Any]:
    """Each family is a line of the file, and stays text: parsed, they take over a megabyte."""
    with TABLE_FILE.open(encoding="ascii") as file:
        document: dict[str, Any] = json.loads(next(file) + "}}")
        rows = (line.rstrip(",\n").partition(": ") for line in file)
        return document | {"families": {name.strip('"'): row for name, _, row in rows if row}}
