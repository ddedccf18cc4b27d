"""The scales that GPTQ may choose from for a block."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lowcast import _arrays
from lowcast._arrays import Array

from .formats import format_info

# The multiples of plain rounding's scale that are tried, with 1 first so that it wins a tie. The
# keys are the codes' kind and bits, and whether scales are powers of two. Other grids keep that
# scale, since a search gains them under 1%.
_MULTIPLES: dict[tuple[str, int, bool], ArrayLike] = {
    ("int", 4, False): 2 ** (np.r_[0:9, -23:0, -41:-23:4] / 36),
    ("float", 4, True): (1, 2, 0.5),
    # Twice the scale would give the same values again, and less than it would clip.
    ("float", 8, False): 2 ** (np.arange(24) / 24),
}


@dataclass(frozen=True)
class ScaleChoices:
    dtype: np.dtype[Any]
    multiples: Array
    # Plain rounding gives this scale to a block of zeros.
    of_zeros: float

    @classmethod
    def of(
        cls, format: str, block_rows: int, scale_dtype: DTypeLike, microscaling: bool
    ) -> "ScaleChoices":
        bits = format_info(format).bits
        grid = ("int" if format.startswith("int") else "float", bits, microscaling)
        # 8-bit codes gain only by a lucky fit, which no scale has for many rows at once.
        is_fixed = bits == 8 and block_rows > 1
        multiples = np.array((1,) if is_fixed else _MULTIPLES.get(grid, (1,)), np.float32)
        if microscaling:
            return cls(np.dtype(ml_dtypes.float8_e8m0fnu), multiples, 2.0**-127)
        return cls(_arrays.result_dtype("gptq_quant", scale_dtype, "scale_dtype"), multiples, 0)

    @property
    def is_search(self) -> bool:
        return len(self.multiples) > 1

    def working(self, plain: Array) -> Array:
        """As float32, with 0 for a block of zeros, which the core then leaves as zeros."""
        scales = plain.astype(np.float32)
        if not np.isfinite(scales).all():
            raise ValueError(f"the weight is too large for scales of {self.dtype.name}")
        return np.where(scales > self.of_zeros, scales, 0)

    def candidates(self, plain: Array) -> Array:
        """[C, N] from [N], each exact in the stored type."""
        scales = np.minimum(np.outer(self.multiples, plain), float(ml_dtypes.finfo(self.dtype).max))
        return np.where(plain > 0, scales.astype(self.dtype).astype(np.float32), 0)

    def stored(self, scales: Array) -> Array:
        """Loaders divide by scales, so a block of zeros gets a tiny one."""
        return np.where(scales > 0, scales, np.float32(ml_dtypes.finfo(self.dtype).smallest_normal))
