"""A comparison as a picture: the error of each scheme, layer by layer."""

import itertools
import math
from typing import TYPE_CHECKING

from lowcast._files.figure import label
from lowcast.checkpoint._compare.comparison import Comparison

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = "osD^v<>o+x"
_MAX_LAYER_LABELS = 60


def draw(figure: "Figure", comparison: Comparison) -> None:
    axes = figure.subplots()
    for scheme, marker in zip(comparison.schemes, itertools.cycle(_MARKERS)):
        counted = {layer.weight.tensor.name for layer in comparison.counted(scheme.name)}
        values = [
            layer.scores[scheme.name].sqnr_db if layer.weight.tensor.name in counted else math.inf
            for layer in comparison.layers
        ]
        axes.plot(
            [value if math.isfinite(value) else math.nan for value in values],
            label=scheme.name if scheme.for_checkpoints else f"{scheme.format} {scheme.scales}",
            linestyle="--" if scheme.for_checkpoints else "-",
            marker=marker,
            fillstyle="none",  # Keeps lines that coincide visible, as int4's and e1m2's do.
            markersize=6 if len(values) <= _MAX_LAYER_LABELS else 3,
            linewidth=1,
        )
    axes.set_title(f"Quantization error by layer: {label(comparison.source)}")
    axes.set_ylabel("SQNR in dB (higher is better; a gap is exact, or stays in float)")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    _label_layers(axes, [layer.weight.tensor.name for layer in comparison.layers])


def _label_layers(axes: "Axes", names: list[str]) -> None:
    step = math.ceil(len(names) / _MAX_LAYER_LABELS)
    labels = [label(name.removesuffix(".weight")) for name in names[::step]]
    axes.set_xticks(range(0, len(names), step), labels, rotation=90, fontsize=8)
    axes.set_xlim(-0.5, len(names) - 0.5)
    axes.set_xlabel("Layer" if step == 1 else f"Layer (one in {step} is named)")
