"""The chart of docs/reference/performance.md: each operator's share of the limit."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from report import PAGE
from timing import Result


def draw_shares(results: Sequence[Result]) -> None:
    works = list(dict.fromkeys(result.work for result in results))
    series: dict[str, dict[str, list[float]]] = {}
    for result in results:
        target, dtype = str(result.column).split(", ")
        series.setdefault(target, {}).setdefault(dtype, []).append(result.ratio)

    figure = Figure(figsize=(10, 7), layout="constrained")
    panels = figure.subplots(ncols=len(series), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (target, by_dtype) in zip(panels, series.items(), strict=True):
        height = 0.8 / len(by_dtype)
        for i, (dtype, shares) in enumerate(by_dtype.items()):
            places = [row - 0.4 + (i + 0.5) * height for row in range(len(works))]
            axes.barh(places, shares, height, label=dtype)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set(title=target, xlabel="share of the limit")
    panels[0].set_yticks(range(len(works)), works)
    panels[0].set_ylim(len(works) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(PAGE.with_suffix(".png"), dpi=90)
