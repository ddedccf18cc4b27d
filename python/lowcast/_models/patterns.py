"""The patterns by which users name modules."""

import fnmatch
import re
from collections.abc import Callable


def compile_pattern(option: str, pattern: str, *, suffix: str = "") -> Callable[[str], object]:
    """A test of module names: `re:` and a regular expression, or else whole parts with wildcards.

    Args:
        option: Where the user gave the pattern, for an error.
        suffix: What may follow the parts and is no part of a module's name.
    """
    if pattern.startswith("re:"):
        try:
            return re.compile(pattern.removeprefix("re:")).match
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{option} {pattern!r}: not a regular expression: {error}") from None
    parts = f".{pattern.removesuffix(suffix).strip('.')}."
    glob = re.compile(fnmatch.translate(f"*{parts}*"))
    # A name may hold brackets, which are wildcards too.
    return lambda module: parts in f".{module}." or glob.match(f".{module}.")
