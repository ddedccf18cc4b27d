"""The inputs of the layers that suffer most, and the ranges that were chosen for them."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lowcast._files.figure import label
from lowcast.checkpoint._calibration.report import CalibratedLayer, limits

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS = 3
_BARS = 256


def draw(figure: "Figure", source: str, layers: Sequence[CalibratedLayer]) -> None:
    columns = min(_COLUMNS, len(layers))
    rows = math.ceil(len(layers) / columns)
    figure.set_size_inches(12, 1 + 2.6 * rows)
    for index, layer in enumerate(layers):
        _draw_layer(figure.add_subplot(rows, columns, index + 1), layer)
    method = layers[0].calibrator.method
    figure.suptitle(f"The inputs that suffer most, and their {method} ranges: {label(source)}")
    figure.supylabel("Number of values", fontsize=10)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)


def _draw_layer(axes: "Axes", layer: CalibratedLayer) -> None:
    values, counts = layer.calibrator.bins()
    symmetric = limits(layer.scales.symmetric_scale, 0)
    with_offset = limits(layer.scales.scale, layer.scales.offset)
    reach = 1.04 * max(layer.peak, *map(abs, (*symmetric, *with_offset)))
    heights, edges = np.histogram(values.astype(np.float64), _BARS, (-reach, reach), weights=counts)

    axes.axvspan(*symmetric, color="tab:blue", alpha=0.15, linewidth=0, label="Symmetric range")
    for limit, legend in zip(with_offset, ("Range with an offset", None), strict=True):
        axes.axvline(limit, color="tab:orange", linestyle="--", linewidth=1.2, label=legend)
    axes.stairs(heights, edges, baseline=0.5, fill=True, color="0.2", label="Input values")
    axes.set(yscale="log", xlim=(-reach, reach), ylim=(0.5, None))
    axes.yaxis.set_major_formatter("{x:,.0f}")  # The default is a formula.
    axes.minorticks_off()
    axes.tick_params(labelsize=8)
    axes.set_title(
        f"{label(layer.name)}\nbulk SQNR {layer.symmetric.bulk_sqnr_db:.1f} dB, "
        f"{layer.symmetric.zeroed:.1%} become 0",
        fontsize=9,
    )
