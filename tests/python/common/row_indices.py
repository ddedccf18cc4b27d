"""Seeded quantized tensors of every granularity, with indices of their rows."""

import numpy as np

import lowcast


def _static(format, granularity):
    def quantize(x, rng):
        axis = int(rng.integers(x.ndim))
        block = rng.integers(1, 5, x.ndim)
        shape, options = {
            "tensor": ((), {}),
            "axis": ((x.shape[axis],), {"axis": axis}),
            "block": (tuple(-(-np.array(x.shape) // block)), {"block": block}),
        }[granularity]
        scale = rng.uniform(0.01, 0.5, shape)
        zero_point = rng.integers(0, 7, shape) if "int" in format else None
        return lowcast.quantize(x, format, scale, zero_point, **options)

    return quantize


def _dynamic(format, mode):
    def quantize(x, rng):
        x = x[None] if mode == "perchannel" and x.ndim == 1 else x
        return lowcast.dynamic_quant(x, format, mode=mode, symmetric=rng.random() < 0.5)

    return quantize


def _microscaled(format):
    def quantize(x, rng):
        x.flat[:1] = np.nan
        return lowcast.mx_quant(x, format, axis=rng.integers(x.ndim), block_size=rng.integers(1, 5))

    return quantize


QUANTIZERS = {
    **{
        f"{format} per {granularity}": _static(format, granularity)
        for format in ("uint8", "int4", "int32", "hifloat8", "float4_e1m2fn")
        for granularity in ("tensor", "axis", "block")
    },
    **{
        f"{format} {mode}": _dynamic(format, mode)
        for format in ("int8", "int4")
        for mode in ("pertoken", "perchannel", "pertensor")
    },
    **{f"mx {format}": _microscaled(format) for format in ("float8_e5m2", "float4_e2m1fn")},
    "nvfp4": lambda x, _: lowcast.nvfp4_quant(x, global_scale=0.01),
    "a global scale per tensor": lambda x, _: lowcast.quantize(x, "int8", 2, 1, global_scale=0.01),
    "a global scale per row": lambda x, _: lowcast.quantize(
        x, "int8", 2, axis=0, global_scale=0.01
    ),
    "block_quant": lambda x, rng: lowcast.block_quant(
        np.atleast_2d(x), "float8_e4m3fn", rng.integers(1, 5, 2)
    ),
}


def _indices(count, rng):
    def end():
        return rng.choice([None, *range(-count - 1, count + 2)])

    indices = [slice(end(), end(), step) for step in (1, 1, 1, 2, 3, -1, -2)]
    indices += [slice(None, None, -1), rng.random(count) < 0.5, []]
    if count:
        indices += [int(rng.integers(-count, count))]
        indices += [rng.integers(-count, count, shape) for shape in (5, (2, 3))]
    return indices


def random_cases(name, count):
    """Tensors of rank 1 to 3, some with no elements, each with a list of indices."""
    rng = np.random.default_rng(list(name.encode()))
    for _ in range(count):
        shape = rng.choice([0, 1, 1, 2, 3, 4, 5, 7, 9], rng.integers(1, 4))
        shape[-1] *= 2
        q = QUANTIZERS[name](rng.standard_normal(shape, np.float32), rng)
        yield q, _indices(q.shape[0], rng)
