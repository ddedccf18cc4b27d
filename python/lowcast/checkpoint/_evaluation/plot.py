"""An evaluation as a picture: size against divergence, and the error after each block."""

import itertools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from lowcast._files.figure import label
from lowcast.checkpoint._evaluation.report import EvaluatedModel, Evaluation

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = "osD^v<>"
_LEGEND_COLUMNS = 2


def draw(figure: "Figure", evaluation: Evaluation) -> None:
    models, source = evaluation.checkpoints, evaluation.source
    figure.set_size_inches(12, 5.5 + 0.25 * len(models) / _LEGEND_COLUMNS)
    sizes, blocks = figure.subplots(1, 2)
    handles = []
    for index, (model, marker) in enumerate(zip(models, itertools.cycle(_MARKERS))):
        style: dict[str, Any] = {"color": f"C{index}", "marker": marker, "fillstyle": "none"}
        quality = model.quality
        size, error = model.size.bytes / 1e6, quality.divergence_error
        sizes.errorbar(size, quality.divergence, error, markersize=8, capsize=3, **style)
        handles += blocks.plot(quality.block_errors, markersize=4, linewidth=1.2, **style)
    handles.append(sizes.axvline(source.bytes / 1e6, color="0.4", linestyle="--", linewidth=1))

    measure = "1 - cosine" if models[0].quality.kl is None else "KL divergence in nats"
    sizes.set(title="Size against divergence", xlabel="Size in MB", xlim=(0, None))
    sizes.set_ylabel(f"Mean {measure}, with its standard error")
    _scale(sizes, (model.quality.divergence for model in models))
    blocks.set(title="The error through the blocks", xlabel="After block")
    blocks.set_ylabel("Relative error of a token's hidden state")
    blocks.locator_params("x", integer=True, min_n_ticks=1)
    _scale(blocks, (error for model in models for error in model.quality.block_errors))
    figure.suptitle(f"{label(source.name)}, on {evaluation.tokens:,} tokens (lower is better)")
    names = [*map(_legend, models), "The size of the source"]
    figure.legend(handles, names, loc="outside lower center", ncols=_LEGEND_COLUMNS, frameon=False)


def _legend(model: EvaluatedModel) -> str:
    remark = ", gives NaN" if model.quality.nan_tokens else ""
    return f"{label(model.size.name)} ({model.size.bits_per_weight:.1f} bits{remark})"


def _scale(axes: "Axes", values: Iterable[float]) -> None:
    """Logarithmic if the values span a factor of ten, and then with a place for any zero."""
    drawn = [value for value in values if math.isfinite(value)]
    positive = [value for value in drawn if value > 0]
    if not positive or max(positive) < 10 * min(positive):
        axes.set_ylim(0, None)
    elif len(positive) == len(drawn):
        axes.set_yscale("log")
        axes.locator_params("y", subs=(1, 2, 5) if max(positive) < 1000 * min(positive) else (1,))
    else:
        axes.set_yscale("symlog", linthresh=10 ** math.floor(math.log10(min(positive))))
        axes.set_ylim(0, 2 * max(positive))
    axes.yaxis.set_major_formatter("{x:g}")  # The default is a formula.
    axes.yaxis.set_minor_formatter("")
    axes.grid(alpha=0.3)
