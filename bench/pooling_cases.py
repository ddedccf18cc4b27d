"""Adaptive average pooling beside torch, on the shapes of common models."""

from collections.abc import Iterator

import numpy as np
import torch

import lowcast
from data import FLOAT_TYPES, Array, activations, as_tensor
from limit import Limits
from timing import Result, geometric_mean, medians

_SHAPES = (
    ((32, 2048, 7, 7), (1, 1)),  # ResNet-50's head
    ((1, 2048, 7, 7), (1, 1)),  # The same for one image
    ((32, 96, 56, 56), (1, 1)),  # Squeeze-and-excitation
    ((32, 512, 14, 14), (7, 7)),  # VGG's head at twice the resolution
    ((32, 256, 13, 13), (6, 6)),  # AlexNet's, likewise
    ((2, 2048, 60, 60), (6, 6)),  # Pyramid pooling
    ((32, 768, 14, 14), (1, 1)),  # A vision transformer's tokens
    ((8, 1024, 24, 24), (12, 12)),  # Token reduction in vision-language models
    ((8, 1152, 27, 27), (14, 14)),
    ((8, 256, 64, 64), (32, 32)),  # Halving a feature map that does not fit the cache
    ((8, 64, 56, 56), (7, 7)),  # Pooled attention in pyramid transformers
)


def pooling(_: Limits) -> Iterator[Result]:
    for dtype in FLOAT_TYPES:
        results = []
        for shape, size in _SHAPES:
            x = activations(shape, dtype)
            channels_last = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
            results += [_race(x, "NCHW", size), _race(channels_last, "NHWC", size)]
            yield from results[-2:]
        yield geometric_mean(f"geometric mean, {dtype}", results)


def _race(x: Array, layout: str, size: tuple[int, int]) -> Result:
    tensor = as_tensor(x)
    pool = torch.nn.functional.adaptive_avg_pool2d
    np.testing.assert_allclose(
        lowcast.adaptive_avg_pool2d(x, size).astype(np.float32),
        pool(tensor, size).float().numpy(),
        rtol=1e-5 if x.dtype == np.float32 else 2**-7,
        atol=1e-6,
    )
    work = f"{'x'.join(map(str, x.shape))} to {size[0]}x{size[1]}"
    ours, theirs = medians(lambda: lowcast.adaptive_avg_pool2d(x, size), lambda: pool(tensor, size))
    return Result(work, "torch", ours, theirs, column=f"{x.dtype} {layout}")
