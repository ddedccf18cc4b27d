"""The scales that GPTQ may choose from for a block."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from lowcast import _arrays
from lowcast._arrays import Array

from .formats import format_info

# By the codes' bits and by whether scales are powers of two: the multiples of plain rounding's
# scale that are tried. 1 comes first, so that it wins a tie. Other grids keep that scale.
_MULTIPLES = {
    (4, False): 2 ** (np.r_[0:5, -23:0] / 36),
    (4, True): (1, 2, 0.5),
}


@dataclass(frozen=True)
class ScaleChoices:
    dtype: np.dtype[Any]
    multiples: Array
    # Plain rounding gives this scale to a block of zeros.
    of_zeros: float

    @classmethod
    def of(cls, format: str, scale_dtype: DTypeLike, microscaling: bool) -> "ScaleChoices":
        multiples = np.float32(_MULTIPLES.get((format_info(format).bits, microscaling), (1,)))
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
