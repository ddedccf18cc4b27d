"""A comparison as a picture: the error of each scheme, layer by layer."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from lowcast._cli.measure import Comparison
from lowcast._cli.terminal import printable
from lowcast._files.atomic_write import atomic_write

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FILE_FORMATS = ("png", "svg", "pdf")
_MARKERS = "osD^v<>o+x"
_MAX_LAYER_LABELS = 60
_MAX_LABEL_LENGTH = 48


@contextmanager
def open_plot(path: str) -> Iterator[Callable[[Comparison], None]]:
    with open_figure(path) as render:
        yield lambda comparison: render(lambda figure: _draw(figure, comparison))


@contextmanager
def open_figure(path: str) -> Iterator[Callable[[Callable[["Figure"], None]], None]]:
    """Give a function that draws into `path`. All that could prevent it fails on entry."""
    file_format = Path(path).suffix.lower().removeprefix(".")
    if file_format not in _FILE_FORMATS:
        raise ValueError(f"--plot {path}: the name must end in .png, .svg or .pdf")
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("--plot needs matplotlib: pip install 'lowcast[plot]'") from error

    with atomic_write(path) as file:

        def render(draw: Callable[["Figure"], None]) -> None:
            # Names are text: a dollar sign starts no formula, and a missing glyph is no fault.
            plain_text = rc_context({"text.parse_math": False, "text.usetex": False})
            with plain_text, warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing")
                figure = Figure(figsize=(12, 7.5), layout="constrained")
                draw(figure)
                figure.savefig(file, format=file_format, dpi=130)

        yield render


def _draw(figure: "Figure", comparison: Comparison) -> None:
    axes = figure.subplots()
    for scheme, marker in zip(comparison.schemes, itertools.cycle(_MARKERS)):
        values = [layer.scores[scheme.name].sqnr_db for layer in comparison.layers]
        axes.plot(
            [value if math.isfinite(value) else math.nan for value in values],
            label=scheme.name if scheme.for_checkpoints else f"{scheme.format} {scheme.scales}",
            linestyle="--" if scheme.for_checkpoints else "-",
            marker=marker,
            fillstyle="none",  # Keeps lines that coincide visible, as int4's and e1m2's do.
            markersize=6 if len(values) <= _MAX_LAYER_LABELS else 3,
            linewidth=1,
        )
    axes.set_title(f"Quantization error by layer: {_label(comparison.source)}")
    axes.set_ylabel("SQNR in dB (higher is better; a gap is exact)")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    _label_layers(axes, [layer.weight.tensor.name for layer in comparison.layers])


def _label_layers(axes: "Axes", names: list[str]) -> None:
    step = math.ceil(len(names) / _MAX_LAYER_LABELS)
    labels = [_label(name.removesuffix(".weight")) for name in names[::step]]
    axes.set_xticks(range(0, len(names), step), labels, rotation=90, fontsize=8)
    axes.set_xlim(-0.5, len(names) - 0.5)
    axes.set_xlabel("Layer" if step == 1 else f"Layer (one in {step} is named)")


def _label(name: str) -> str:
    text = printable(name)
    return text if len(text) <= _MAX_LABEL_LENGTH else "…" + text[1 - _MAX_LABEL_LENGTH :]
