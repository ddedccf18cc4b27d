"""Quantizes a model's weights in every scheme, and keeps only the sums."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lowcast
from lowcast._ops.sqnr import sqnr_db
from lowcast.checkpoint._compare.candidates import Candidate
from lowcast.checkpoint._compare.weights import LeftOut, Weight
from lowcast.checkpoint._streamed import FLOAT32, StreamedTensor


@dataclass(frozen=True)
class Score:
    """What a scheme did to some weights. Scores add up."""

    signal: float = 0
    noise: float = 0
    input_bytes: int = 0
    output_bytes: int = 0
    seconds: float = 0

    def __add__(self, other: "Score") -> "Score":
        return Score(
            self.signal + other.signal,
            self.noise + other.noise,
            self.input_bytes + other.input_bytes,
            self.output_bytes + other.output_bytes,
            self.seconds + other.seconds,
        )

    @property
    def sqnr_db(self) -> float:
        return sqnr_db(self.signal, self.noise)

    @property
    def bytes_per_second(self) -> float:
        return self.input_bytes / self.seconds


@dataclass(frozen=True)
class MeasuredWeight:
    weight: Weight
    scores: dict[str, Score]  # By the scheme's name.
    padded: bool


def measure(
    weight: Weight,
    schemes: Sequence[Candidate],
    parts: Sequence[StreamedTensor] | None,
    advance: Callable[[int], None],
    exact: Sequence[str] = (),
) -> MeasuredWeight | LeftOut:
    """Score one weight, telling `advance` of each share of its elements that is done.

    Args:
        parts: The matrices that `lowcast quantize` cuts it into, if it does.
        exact: The schemes in which that keeps the codes that the weight has already.
    """
    scores = {scheme.name: Score() for scheme in schemes}
    on_parts = [scheme for scheme in schemes if parts and scheme.for_checkpoints]
    padded = False
    for matrix in weight.matrices():
        if not np.isfinite(matrix).all():
            return LeftOut(weight.tensor, "holds NaN or Inf as float32")
        padded = matrix.shape[1] % 2 == 1
        for scheme in schemes:
            if scheme not in on_parts:
                scores[scheme.name] += _score(matrix, scheme)
        advance(matrix.size)
    for part in parts or ():
        matrix = part.read(0, part.rows, FLOAT32 if part.dtype.itemsize > 4 else part.dtype)
        for scheme in on_parts:
            scores[scheme.name] += _score(matrix, scheme)
    scores |= {name: replace(scores[name], noise=0) for name in exact}
    return MeasuredWeight(weight, scores, padded)


def _score(matrix: NDArray[Any], scheme: Candidate) -> Score:
    if matrix.shape[1] % 2 and lowcast.format_info(scheme.format).bits == 4:
        # Codes are packed in pairs. A zero changes no scale and adds no error.
        matrix = np.concatenate([matrix, np.zeros((len(matrix), 1), matrix.dtype)], axis=1)
    start = time.perf_counter()
    quantized = scheme.method(matrix, scheme.format)
    seconds = time.perf_counter() - start
    signal, noise = lowcast.squared_error(matrix, quantized)
    size = quantized.nbytes
    if scheme.for_checkpoints and quantized.scale.dtype == np.float32:
        dtype = matrix.dtype if scheme.model_dtype is None else scheme.model_dtype
        size = quantized.codes.nbytes + quantized.scale.size * dtype.itemsize
        if quantized.zero_point is not None:
            size += quantized.scale.size * lowcast.format_info(scheme.format).bits // 8
    return Score(float(signal), float(noise), matrix.nbytes, size, seconds)
