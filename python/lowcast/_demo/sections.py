"""Five operators at work on generated data with outliers."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.filesize import decimal as size

import lowcast
from lowcast._ops.sqnr import sqnr_db

_TOKENS, _CHANNELS = 512, 1024
_OUTLIER_CHANNELS, _OUTLIER_FACTOR = 4, 40


@dataclass(frozen=True)
class Results:
    text_columns: list[str]
    number_columns: list[str]
    # A float is an SQNR in decibels.
    rows: list[tuple[str | float, ...]] = field(default_factory=list)

    def add(self, *row: str | float) -> None:
        self.rows.append(row)


class Section(NamedTuple):
    title: str
    text: str
    results: Results


def sections() -> Iterator[Section]:
    steps = (_quantize, _dynamic_quant, _grouped_quant_max, _ifmr, _adaptive_avg_pool2d)
    return (step(np.random.default_rng(seed)) for seed, step in enumerate(steps, 1))


def _quantize(rng: np.random.Generator) -> Section:
    weight = rng.standard_normal((_CHANNELS, _CHANNELS), np.float32)
    weight[:_OUTLIER_CHANNELS] *= _OUTLIER_FACTOR
    scales = np.abs(weight).max(axis=1) / lowcast.format_info("int8").max
    results = Results(["int8 scales", "qscheme"], ["File size", "SQNR"])
    for label, quantized in {
        "one in all": lowcast.quantize(weight, "int8", scales.max()),
        "one per row": lowcast.quantize(weight, "int8", scales, axis=0),
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "weight.safetensors")
            quantized.save(path)
            loaded = lowcast.QuantizedTensor.load(path)
            results.add(label, loaded.qscheme, size(path.stat().st_size), _sqnr(weight, loaded))
    text = (
        f"A weight matrix of {size(weight.nbytes)}, in which {_OUTLIER_CHANNELS} rows are "
        f"{_OUTLIER_FACTOR} times the rest, is quantized, saved as safetensors and loaded again."
    )
    return Section("quantize and QuantizedTensor", text, results)


def _dynamic_quant(rng: np.random.Generator) -> Section:
    activations = rng.standard_normal((_TOKENS, _CHANNELS), np.float32)
    activations[:, :_OUTLIER_CHANNELS] *= _OUTLIER_FACTOR
    smooth = 1 / np.abs(activations).max(axis=0)
    results = Results(["Format"], ["Size", "Per tensor", "Per token", "Per token, smoothed"])
    for format in ("int8", "float8_e4m3fn", "float8_e5m2", "hifloat8", "int4"):
        per_token = lowcast.dynamic_quant(activations, format)
        smoothed = lowcast.dynamic_quant(activations, format, smooth_scales=smooth)
        results.add(
            format,
            size(per_token.nbytes),
            _sqnr(activations, lowcast.dynamic_quant(activations, format, mode="pertensor")),
            _sqnr(activations, per_token),
            _sqnr_of_values(activations, smoothed.dequantize() / smooth),
        )
    text = (
        f"Finds the scales of {_TOKENS} tokens as it goes. {_OUTLIER_CHANNELS} of their "
        f"{_CHANNELS} channels are {_OUTLIER_FACTOR} times the rest. Integers suffer from that, "
        "unless smoothing evens the channels out."
    )
    return Section("dynamic_quant", text, results)


def _grouped_quant_max(rng: np.random.Generator) -> Section:
    format = "float8_e4m3fn"
    counts, spreads = [200, 0, 184, 128], np.array([0.001, 1, 1, 500], np.float32)
    ends = np.cumsum(counts)
    tokens = rng.standard_normal((ends[-1], _CHANNELS), np.float32)
    tokens *= np.repeat(spreads, counts)[:, None]

    unit = np.ones(len(counts), np.float32)
    first_codes, amax = lowcast.grouped_quant_max(tokens, unit, ends, format)
    scale = np.divide(lowcast.format_info(format).max, amax, out=unit.copy(), where=amax > 0)
    second_codes, _ = lowcast.grouped_quant_max(tokens, scale, ends, format)

    results = Results(["Expert"], ["Tokens", "amax", "SQNR, scale 1", "Next scale", "SQNR"])
    for expert, (count, end) in enumerate(zip(counts, ends, strict=True)):
        rows = slice(end - count, end)
        first = lowcast.decode(first_codes[rows], format)
        second = lowcast.decode(second_codes[rows], format) / scale[expert]
        results.add(
            str(expert),
            str(count),
            f"{amax[expert]:.4g}",
            _sqnr_of_values(tokens[rows], first) if count else "-",
            f"{scale[expert]:.5g}",
            _sqnr_of_values(tokens[rows], second) if count else "-",
        )
    text = (
        f"Casts each expert's tokens to {format} and finds their largest magnitude (amax) in the "
        "same pass. That gives the next step a scale that fits."
    )
    return Section("grouped_quant_max", text, results)


def _ifmr(rng: np.random.Generator) -> Section:
    data = rng.laplace(size=_TOKENS * _CHANNELS).astype(np.float32)
    data[:_OUTLIER_CHANNELS] = _OUTLIER_FACTOR
    results = Results(["Format"], ["Full range", "SQNR", "IFMR's range", "SQNR"])
    for format in ("int8", "int4"):
        info = lowcast.format_info(format)
        full = lowcast.dynamic_quant(data, format, mode="pertensor")
        scale, _ = lowcast.ifmr(
            data,
            min_percentile=0.9999,
            max_percentile=0.9999,
            search_start=0.5,
            search_end=5,
            search_step=0.05,
            with_offset=False,
            bits=info.bits,
        )
        results.add(
            format,
            f"{full.scale[0] * info.max:.1f}",
            _sqnr(data, full),
            f"{scale[0] * info.max:.1f}",
            _sqnr(data, lowcast.quantize(data, format, scale)),
        )
    text = (
        f"Searches for the clipping range with the least error. Among {data.size:,} values, "
        f"{_OUTLIER_CHANNELS} outliers stretch the range; the fewer the bits, the more it pays "
        "to clip them."
    )
    return Section("ifmr", text, results)


def _adaptive_avg_pool2d(rng: np.random.Generator) -> Section:
    features = np.maximum(rng.standard_normal((1, 64, 56, 56), np.float32), 0)
    features[:, :_OUTLIER_CHANNELS] *= _OUTLIER_FACTOR
    scales = features.max(axis=(0, 2, 3)) / lowcast.format_info("uint8").max
    quantized = lowcast.quantize(features, "uint8", scales, axis=1)
    results = Results(["Output"], ["Peak from floats", "Peak from codes", "SQNR"])
    for output_size in ((24, 24), (7, 7), (1, 1)):
        pooled = lowcast.adaptive_avg_pool2d(features, output_size)
        pooled_codes = lowcast.adaptive_avg_pool2d(quantized, output_size)
        results.add(
            str(list(pooled.shape)),
            f"{pooled.max():.2f}",
            f"{pooled_codes.dequantize().max():.2f}",
            _sqnr(pooled, pooled_codes),
        )
    text = (
        f"Pools a {list(features.shape)} feature map as floats, and again on its uint8 codes, "
        "which keep their per-channel scales. The error is between the two."
    )
    return Section("adaptive_avg_pool2d", text, results)


def _sqnr(exact: NDArray[np.float32], quantized: lowcast.QuantizedTensor) -> float:
    return sqnr_db(*lowcast.squared_error(exact, quantized))


def _sqnr_of_values(exact: NDArray[np.float32], values: NDArray[np.float32]) -> float:
    signal, noise = (float(np.square(x, dtype=np.float64).sum()) for x in (exact, exact - values))
    return sqnr_db(signal, noise)
