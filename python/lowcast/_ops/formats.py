"""The number formats."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lowcast import _core


@dataclass(frozen=True)
class FormatInfo:
    """What a number format holds, and how its codes are stored."""

    __module__ = "lowcast"  # Pickles name the class by it.

    name: str
    bits: int
    min: float
    max: float
    roundings: tuple[str, ...]
    """The default comes first. Empty for a format that can only be decoded."""
    dtype: np.dtype[Any]
    """The dtype of an array of codes. 4-bit codes are packed two to a uint8."""


def formats() -> list[str]:
    """The names of the number formats."""
    return _core.formats()


def format_info(format: str) -> FormatInfo:
    """Describes the format of this name."""
    return FormatInfo(*_core.format_info(format))
