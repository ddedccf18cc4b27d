"""A comparison as strict JSON."""

import dataclasses
import json
import math

import lowcast
from lowcast._cli.measure import Comparison, Layer, Score
from lowcast._cli.schemes import Scheme
from lowcast._files.model_files import Tensor


def show(comparison: Comparison) -> None:
    report = {
        "source": comparison.source,
        "version": lowcast.__version__,
        "instruction_set": comparison.target,
        "threads": comparison.threads,
        "stored_bytes": comparison.stored_bytes,
        "schemes": {scheme.name: _scheme(comparison, scheme) for scheme in comparison.schemes},
        "checkpoints": {
            name: dataclasses.asdict(plan) for name, plan in comparison.outlooks.items()
        },
        "layers": [_layer(layer) for layer in comparison.layers],
        "left_out": [
            _tensor(item.tensor) | {"reason": item.reason} for item in comparison.left_out
        ],
        "unread_files": comparison.unread_files,
    }
    print(json.dumps(report, indent=2, allow_nan=False))


def _scheme(comparison: Comparison, scheme: Scheme) -> dict[str, object]:
    total = comparison.total(scheme)
    return {
        "format": scheme.format,
        "scales": scheme.scales,
        "bytes": total.output_bytes,
        "sqnr_db": _sqnr(total),
        "worst_layer": comparison.worst_layer(scheme).weight.tensor.name,
        "bytes_per_second": total.bytes_per_second,
    }


def _layer(layer: Layer) -> dict[str, object]:
    return _tensor(layer.weight.tensor) | {
        "layout": layer.weight.layout.name.lower(),
        "padded": layer.padded,
        "sqnr_db": {name: _sqnr(score) for name, score in layer.scores.items()},
    }


def _tensor(tensor: Tensor) -> dict[str, object]:
    return {
        "name": tensor.name,
        "dtype": tensor.dtype.name,
        "shape": tensor.shape,
        "stored_bytes": tensor.nbytes,
    }


def _sqnr(score: Score) -> float | None:
    return score.sqnr_db if math.isfinite(score.sqnr_db) else None
