"""The schemes: a number format, and the block of weights that shares a scale."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

import lowcast
from lowcast.checkpoint._arguments import choice

_FP8 = "float8_e4m3fn"
# A row of 4-bit codes is stored in 32-bit words.
_LEAST_GROUP = 8
_SMALL_GROUPS = (16, 8)


@dataclass(frozen=True)
class Scheme:
    name: str
    format: str
    block_rows: int = 1
    # None stands for a whole row.
    block_columns: int | None = None
    microscaling: bool = False
    # How a loader quantizes the layer's input. None if it does not.
    activations: Literal["token", "group", "static"] | None = None
    # If the user may choose `block_columns`: the sizes to try when they do not, best first.
    group_sizes: tuple[int, ...] = ()

    @property
    def bits(self) -> int:
        return lowcast.format_info(self.format).bits

    @property
    def is_integer(self) -> bool:
        return self.format.startswith("int")

    @property
    def group_size(self) -> int | None:
        return self.block_columns if self.group_sizes else None

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        rows, columns = shape
        return -(-rows // self.block_rows), -(-columns // (self.block_columns or columns))

    def misfit(self, shape: tuple[int, ...]) -> str | None:
        """Why a matrix of this shape cannot be stored, as loaders take only whole blocks."""
        rows, columns = shape
        if columns % (self.block_columns or 1):
            return f"{columns} columns are not a multiple of {self.block_columns}"
        if rows % self.block_rows:
            return f"{rows} rows are not a multiple of {self.block_rows}"
        return None

    def remedy(self, shape: tuple[int, ...]) -> str:
        """The nearest options that a misfit does fit."""
        for scheme in SCHEMES.values():
            if scheme.group_sizes and scheme.bits == self.bits:
                for size in (*scheme.group_sizes, *_SMALL_GROUPS):
                    if shape[1] % size == 0:
                        other = "" if scheme.name == self.name else f"--scheme {scheme.name} "
                        return f"{other}--group-size {size}"
        return f"--scheme {self.per_token().name}"

    def per_token(self) -> "Scheme":
        """The scheme of this kind of number that fits every shape and needs no calibration."""
        return next(
            scheme
            for scheme in SCHEMES.values()
            if scheme.activations == "token" and scheme.is_integer == self.is_integer
        )

    def with_each_group_size(self) -> Iterator["Scheme"]:
        sizes = self.group_sizes or (self.block_columns,)
        return (replace(self, block_columns=size) for size in sizes)


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("w8a8", "int8", activations="token"),
        Scheme("w8a8-static", "int8", activations="static"),
        Scheme("fp8", _FP8, activations="token"),
        Scheme("fp8-block", _FP8, 128, 128, activations="group"),
        Scheme("w4a16", "int4", 1, 128, group_sizes=(128, 64, 32)),
        Scheme("mxfp8", _FP8, 1, 32, microscaling=True),
        Scheme("mxfp4", "float4_e2m1fn", 1, 32, microscaling=True),
    )
}

# For messages: those that take a group size, and those that take a calibration file.
GROUPED_SCHEMES = " or ".join(name for name, each in SCHEMES.items() if each.group_sizes)
STATIC_SCHEMES = " or ".join(name for name, each in SCHEMES.items() if each.activations == "static")


def find_scheme(name: str, group_size: int | None = None) -> Scheme:
    scheme = SCHEMES[choice("scheme", name, SCHEMES)]
    if group_size is None:
        return scheme
    if not scheme.group_sizes:
        raise ValueError(f"a group size is for the scheme {GROUPED_SCHEMES}, not {scheme.name}")
    if not isinstance(group_size, int | np.integer) or group_size <= 0 or group_size % _LEAST_GROUP:
        raise ValueError(
            f"the group size must be a positive multiple of {_LEAST_GROUP}, got {group_size!r}"
        )
    return replace(scheme, block_columns=int(group_size), group_sizes=(int(group_size),))
