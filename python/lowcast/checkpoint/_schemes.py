"""The schemes: a number format, and the block of weights that shares a scale."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

import lowcast
from lowcast.checkpoint._arguments import choice

_FP8, _FP4 = "float8_e4m3fn", "float4_e2m1fn"
# A row of 4-bit codes is stored in 32-bit words.
_WORD_BITS = 32
LEAST_GROUP = 8
_USUAL_GROUPS = (128, 64, 32)
_SMALL_GROUPS = (16, 8)


@dataclass(frozen=True)
class Scheme:
    name: str
    format: str
    block_rows: int = 1
    # None stands for a whole row.
    block_columns: int | None = None
    microscaling: bool = False
    # How a loader quantizes the layer's input. None if it does not. With "local", it finds a scale
    # for each block as it runs, under a global scale that comes from data.
    activations: Literal["token", "group", "static", "local"] | None = None
    # If the user may choose `block_columns`: the sizes to try when they do not, best first.
    group_sizes: tuple[int | None, ...] = field(default=(), compare=False)
    # The format of the quantized input, if it is not that of the weights.
    activation_format: str | None = None
    # The blocks' scales are FP8, and one float32 global scale multiplies them all.
    has_global_scale: bool = False
    # If false, each block has a zero point.
    symmetric: bool = True

    @property
    def bits(self) -> int:
        return lowcast.format_info(self.format).bits

    @property
    def is_integer(self) -> bool:
        return self.format.startswith("int")

    @property
    def is_packed(self) -> bool:
        """Loaders hold several of its codes in one byte or word, and multiply by none as it is."""
        return self.bits < 8 or self.takes_zero_points

    @property
    def codes_per_word(self) -> int:
        return _WORD_BITS // self.bits

    @property
    def row_multiple(self) -> int:
        """The rows that share a scale, or a word of zero points."""
        return self.block_rows if self.symmetric else self.codes_per_word

    @property
    def column_multiple(self) -> int:
        """The columns that share a scale, or a word of codes."""
        return self.block_columns or (self.codes_per_word if self.is_packed else 1)

    @property
    def input_format(self) -> str | None:
        return (self.activation_format or self.format) if self.activations else None

    @property
    def needs_data(self) -> bool:
        """A scale of its inputs is stored."""
        return self.activations in ("static", "local")

    @property
    def takes_zero_points(self) -> bool:
        return self.is_integer and self.activations is None

    @property
    def label(self) -> str:
        """Its name for people, with what sets it apart from the row of that name."""
        return self.name if self.symmetric else f"asymmetric {self.name}"

    @property
    def description(self) -> str:
        return self.label + (f" in groups of {self.group_size}" if self.group_size else "")

    @property
    def group_size(self) -> int | None:
        return self.block_columns if self.group_sizes else None

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        rows, columns = shape
        return -(-rows // self.block_rows), -(-columns // (self.block_columns or columns))

    def misfit(self, shape: tuple[int, ...]) -> str | None:
        """Why a matrix of this shape cannot be stored, as loaders take only whole blocks."""
        rows, columns = shape
        if columns % self.column_multiple:
            return f"{columns} columns are not a multiple of {self.column_multiple}"
        if rows % self.block_rows:
            return f"{rows} rows are not a multiple of {self.block_rows}"
        return None

    def remedy(self, shape: tuple[int, ...], option: str = "--scheme ") -> str:
        """The nearest options that a misfit does fit. `option` is what named this scheme."""
        # No loader takes other groups of a scheme that has only one size of them.
        own = [self] if self.group_size and len(SCHEMES[self.name].group_sizes) > 1 else []
        for scheme in (*own, *SCHEMES.values()):
            if scheme.group_sizes and scheme.bits == self.bits and self.is_packed:
                for size in (*_USUAL_GROUPS, *_SMALL_GROUPS):
                    if shape[1] % size == 0:
                        other = "" if scheme.name == self.name else f"{option}{scheme.name} "
                        return f"{other}--group-size {size}"
        return f"{option}{self.per_token().name}"

    def per_token(self) -> "Scheme":
        """The scheme of this kind of number that fits every shape and needs no calibration."""
        return next(
            scheme
            for scheme in SCHEMES.values()
            if scheme.activations == "token" and scheme.is_integer == self.is_integer
        )

    def weights_only(self) -> "Scheme":
        """The scheme with the same weights that leaves the inputs in float."""
        kind = (self.format, self.has_global_scale, self.microscaling)
        name = next(
            scheme.name
            for scheme in SCHEMES.values()
            if not scheme.activations
            and (scheme.format, scheme.has_global_scale, scheme.microscaling) == kind
        )
        sizes = self.group_sizes and (self.block_columns,)
        return replace(SCHEMES[name], block_columns=self.block_columns, group_sizes=sizes)

    def in_eight_bits(self) -> "Scheme":
        """The first 8-bit scheme that has this one's kind of scale, and its kind of activation."""

        def kind(scheme: Scheme) -> tuple[bool, bool, bool]:
            return scheme.microscaling, scheme.activations is None, scheme.input_format == "int8"

        own = kind(SCHEMES[self.name])  # A format may store it with other activations.
        return next(x for x in SCHEMES.values() if x.bits == 8 and kind(x) == own)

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
        Scheme("w4a16", "int4", 1, 128, group_sizes=_USUAL_GROUPS),
        Scheme("mxfp8", _FP8, 1, 32, microscaling=True),
        Scheme("mxfp4", _FP4, 1, 32, microscaling=True),
        Scheme("nvfp4a16", _FP4, 1, 16, has_global_scale=True),
        Scheme("nvfp4", _FP4, 1, 16, activations="local", has_global_scale=True),
        Scheme("w8a16", "int8", group_sizes=(None,)),
        Scheme("w4a8", "int4", 1, 128, False, "token", _USUAL_GROUPS, activation_format="int8"),
        Scheme("w4a8-fp8", "int4", 1, 128, False, "token", (128,), activation_format=_FP8),
    )
}

# For messages: those that take a group size, zero points, and a calibration file.
GROUPED_SCHEMES = " or ".join(name for name, each in SCHEMES.items() if each.group_sizes)
ASYMMETRIC_SCHEMES = " or ".join(name for name, each in SCHEMES.items() if each.takes_zero_points)
STATIC_SCHEMES = " or ".join(name for name, each in SCHEMES.items() if each.activations == "static")


def find_scheme(name: str, group_size: int | None = None, asymmetric: bool = False) -> Scheme:
    return find_schemes([name], group_size, asymmetric)[0]


def find_schemes(names: Iterable[str], group_size: int | None, asymmetric: bool) -> list[Scheme]:
    """Each option applies to those of the schemes that take it, and one of them must."""
    schemes = [SCHEMES[choice("scheme", name, SCHEMES)] for name in names]
    given = " or ".join(dict.fromkeys(scheme.name for scheme in schemes))
    if asymmetric:
        if not any(scheme.takes_zero_points for scheme in schemes):
            raise ValueError(f"--asymmetric is for the scheme {ASYMMETRIC_SCHEMES}, not {given}")
        schemes = [replace(each, symmetric=not each.takes_zero_points) for each in schemes]
    if group_size is None:
        return schemes
    if not any(scheme.group_sizes for scheme in schemes):
        raise ValueError(f"a group size is for the scheme {GROUPED_SCHEMES}, not {given}")
    if not isinstance(group_size, int | np.integer) or group_size <= 0 or group_size % LEAST_GROUP:
        raise ValueError(
            f"the group size must be a positive multiple of {LEAST_GROUP}, got {group_size!r}"
        )
    size = int(group_size)
    return [
        replace(each, block_columns=size, group_sizes=(size,)) if each.group_sizes else each
        for each in schemes
    ]
