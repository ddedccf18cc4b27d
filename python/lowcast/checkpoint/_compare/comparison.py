"""The result of a comparison."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import lowcast
from lowcast._files.model_files import ReadableTensor
from lowcast.checkpoint._compare.candidates import Candidate
from lowcast.checkpoint._compare.checkpoint_schemes import PlannedScheme
from lowcast.checkpoint._compare.measure import MeasuredWeight, Score
from lowcast.checkpoint._compare.weights import LeftOut


@dataclass(frozen=True)
class Comparison:
    """Each scheme's size and error on a model. ``to_dict`` gives all of it as plain data."""

    source: str
    revision: str | None
    """The commit of a model from the hub."""
    schemes: Sequence[Candidate]
    plans: Mapping[str, PlannedScheme]
    """For the schemes of ``quantize``, by name."""
    layers: Sequence[MeasuredWeight]
    left_out: Sequence[LeftOut]
    unread_files: Sequence[str]
    target: str
    threads: int

    @property
    def stored_bytes(self) -> int:
        return sum(layer.weight.tensor.nbytes for layer in self.layers)

    def counted(self, scheme: str) -> list[MeasuredWeight]:
        """The weights that count for a scheme: for one of ``quantize``, those that it converts."""
        plan = self.plans.get(scheme)
        if plan is None or plan.converted is None:
            return list(self.layers)
        return [layer for layer in self.layers if layer.weight.tensor.name in plan.converted]

    def total(self, scheme: str) -> Score:
        return sum((layer.scores[scheme] for layer in self.counted(scheme)), Score())

    def worst_layer(self, scheme: str) -> MeasuredWeight | None:
        layers = self.counted(scheme)
        return min(layers, key=lambda layer: layer.scores[scheme].sqnr_db, default=None)

    def to_dict(self) -> dict[str, Any]:
        """Ready for strict JSON: an infinite SQNR becomes None."""
        return {
            "source": self.source,
            "revision": self.revision,
            "version": lowcast.__version__,
            "instruction_set": self.target,
            "threads": self.threads,
            "stored_bytes": self.stored_bytes,
            "schemes": {scheme.name: self._scheme(scheme) for scheme in self.schemes},
            "checkpoints": {
                name: {"layers": plan.layers, "bytes": plan.bytes, "refusal": plan.refusal}
                for name, plan in self.plans.items()
            },
            "layers": [self._layer(layer) for layer in self.layers],
            "left_out": [_tensor(item.tensor) | {"reason": item.reason} for item in self.left_out],
            "unread_files": list(self.unread_files),
        }

    def _scheme(self, scheme: Candidate) -> dict[str, object]:
        total, worst = self.total(scheme.name), self.worst_layer(scheme.name)
        return {
            "format": scheme.format,
            "scales": scheme.scales,
            "bytes": total.output_bytes,
            "sqnr_db": _sqnr(total),
            "worst_layer": worst and worst.weight.tensor.name,
            "bytes_per_second": worst and total.bytes_per_second,
        }

    def _layer(self, layer: MeasuredWeight) -> dict[str, object]:
        tensor = layer.weight.tensor
        return _tensor(tensor) | {
            "layout": layer.weight.layout.name.lower(),
            "padded": layer.padded,
            "sqnr_db": {name: _sqnr(score) for name, score in layer.scores.items()},
            "converted_by": [
                name for name, plan in self.plans.items() if tensor.name in (plan.converted or ())
            ],
        }


def _tensor(tensor: ReadableTensor) -> dict[str, object]:
    return {
        "name": tensor.name,
        "dtype": tensor.dtype.name,
        "shape": list(tensor.shape),
        "stored_bytes": tensor.nbytes,
    }


def _sqnr(score: Score) -> float | None:
    return score.sqnr_db if math.isfinite(score.sqnr_db) else None
