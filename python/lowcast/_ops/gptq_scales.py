"""The scales and zero points that GPTQ may choose from for a block."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lowcast import _arrays
from lowcast._arrays import Array

from .formats import format_info
from .nvfp4_quant import BLOCK_SIZE
from .quantized_tensor import QuantizedTensor

# The multiples of plain rounding's scale that are tried, with 1 first so that it wins a tie. The
# keys are the codes' kind and bits, and whether scales are powers of two. Other grids keep that
# scale, since a search gains them under 1%.
_MULTIPLES: dict[tuple[str, int, bool], ArrayLike] = {
    ("int", 4, False): 2 ** (np.r_[0:9, -23:0, -41:-23:4] / 36),
    ("float", 4, True): (1, 2, 0.5),
    # These reach every float8_e4m3fn from about 0.8 to 1.8 times NVFP4's plain scale.
    ("float", 4, False): 2 ** (np.r_[0:11, -4:0] / 12),
    # Twice the scale would give the same values again, and less than it would clip.
    ("float", 8, False): 2 ** (np.arange(24) / 24),
}
# A searched block with a zero point tries fewer multiples, each with these moves of it.
_ASYMMETRIC_MULTIPLES = 2 ** (np.r_[0:2, -11:0, -25:-11:4] / 24)
_ZERO_POINT_MOVES = np.array((0, -1, 1), np.float32)


def _multiples(format: str, block_rows: int, microscaling: bool) -> Array:
    bits = format_info(format).bits
    grid = ("int" if format.startswith("int") else "float", bits, microscaling)
    # 8-bit codes gain only by a lucky fit, which no scale has for many rows at once.
    is_fixed = bits == 8 and block_rows > 1
    return np.array((1,) if is_fixed else _MULTIPLES.get(grid, (1,)), np.float32)


def is_searched(format: str, block_rows: int, microscaling: bool) -> bool:
    """Whether the Hessian must keep the columns of each block together."""
    return len(_multiples(format, block_rows, microscaling)) > 1


@dataclass(frozen=True)
class ScaleChoices:
    """The solver works on float32 scales, which hold the global scale if there is one."""

    format: str
    dtype: np.dtype[Any]
    multiples: Array
    global_scale: np.float32

    @classmethod
    def of(cls, plain: QuantizedTensor, block_rows: int, scale_dtype: DTypeLike) -> "ScaleChoices":
        """Around the scales that plain rounding gave."""
        dtype = plain.scale.dtype
        multiples = _multiples(plain.format, block_rows, dtype == ml_dtypes.float8_e8m0fnu)
        if plain.zero_point is not None and len(multiples) > 1:
            multiples = _ASYMMETRIC_MULTIPLES.astype(np.float32)
        if dtype == np.float32:
            dtype = _arrays.result_dtype("gptq_quant", scale_dtype, "scale_dtype")
        global_scale = np.float32(1 if plain.global_scale is None else plain.global_scale)
        return cls(plain.format, dtype, multiples, global_scale)

    @property
    def is_search(self) -> bool:
        return len(self.multiples) > 1

    def working(self, plain: QuantizedTensor) -> Array:
        """With 0 for a block of zeros, which the core then leaves as zeros."""
        scales = plain.scale.astype(np.float32)
        if not np.isfinite(scales).all():
            raise ValueError(f"the weight is too large for scales of {self.dtype.name}")
        if plain.global_scale is not None:
            # NVFP4's least scale also serves blocks that are merely small, so the codes must tell.
            starts = np.arange(0, plain.codes.shape[1], BLOCK_SIZE // 2)
            magnitudes = np.bitwise_or.reduceat(plain.codes, starts, axis=1) & 0x77
            return np.where(magnitudes > 0, scales * self.global_scale, 0)
        of_zeros = 2.0**-127 if self.dtype == ml_dtypes.float8_e8m0fnu else 0
        return np.where(scales > of_zeros, scales, 0)

    def candidates(self, plain: Array, zero_points: Array | None) -> tuple[Array, Array | None]:
        """Scales and zero points [C, N] from [N]. Each scale is exact in the stored type."""
        limits = ml_dtypes.finfo(self.dtype)
        scales: Array = np.outer(self.multiples, plain / self.global_scale)
        scales = scales.clip(float(limits.smallest_subnormal), float(limits.max))
        scales = scales.astype(self.dtype).astype(np.float32) * self.global_scale
        scales = np.where(plain > 0, scales, 0)
        if zero_points is None:
            return scales, None
        codes = format_info(self.format)
        moved = np.add.outer(_ZERO_POINT_MOVES, zero_points).clip(codes.min, codes.max)
        return np.tile(scales, (len(moved), 1)), moved.repeat(len(scales), axis=0)

    def stored(self, scales: Array) -> Array:
        """Loaders divide by scales, so a block of zeros gets a tiny one."""
        tiny = np.float32(ml_dtypes.finfo(self.dtype).smallest_normal)
        return np.where(scales > 0, scales / self.global_scale, tiny)
