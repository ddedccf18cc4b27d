"""Reads the size that `--size` is given."""

import re
from decimal import Decimal
from numbers import Integral

_PREFIXES = "kmgt"
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) ?(?:([kmgt])(i?))?b", re.ASCII | re.IGNORECASE)


def read_size(given: object) -> int:
    """In bytes. A text needs its unit, and `5G` has none: some tools mean GB by it, others GiB."""
    size = int(given) if isinstance(given, Integral) and not isinstance(given, bool) else 0
    if isinstance(given, str) and (match := _SIZE.fullmatch(given.strip())):
        number, prefix, is_binary = match.groups()
        power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
        size = int(Decimal(number) * (1024 if is_binary else 1000) ** power)
    if size <= 0:
        raise ValueError(
            f"--size takes a positive number and a unit, such as 5GB or 4.5GiB, not {given!r}"
        )
    return size


def at_least(size: int) -> str:
    """As `read_size` takes it, rounded up to four digits."""
    power = min((len(str(size)) - 1) // 3, len(_PREFIXES))
    step = 10 ** max(len(str(size)) - 4, 0)
    number = Decimal(-(-size // step) * step) / 1000**power
    return f"{number}{('', 'kB', 'MB', 'GB', 'TB')[power] or 'B'}"
