"""The patterns by which users name modules."""

import fnmatch
import re
from collections.abc import Callable

from lowcast._models.roles import WEIGHT


def compile_pattern(pattern: str) -> Callable[[str], object]:
    """A test of module names: `re:` and a regular expression, or else parts with wildcards."""
    if pattern.startswith("re:"):
        try:
            return re.compile(pattern.removeprefix("re:")).match
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"ignore {pattern!r}: not a regular expression: {error}") from None
    parts = pattern.removesuffix(WEIGHT).strip(".")
    glob = re.compile(fnmatch.translate(f"*.{parts}.*"))
    return lambda module: glob.match(f".{module}.")
