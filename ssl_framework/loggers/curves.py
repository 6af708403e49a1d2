"""The training curves, from the rows of metrics.csv."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

_FIRST = ("loss", "accuracy", "rank", "spread")
_RRM_CURVES = ("generalization_gap", "robustness_gap", "rationality_gap", "memorization_gap")
_COLUMNS = 3


def curves(rows: Sequence[Mapping[str, str]]) -> Figure | None:
    """A panel for each quantity, with its training and validation curves. None if there is nothing to draw."""
    panels: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for row in rows:
        for name, cell in row.items():
            if title := _panel(name):
                panels.setdefault(title, {}).setdefault(name, []).append((int(row["step"]) + 1, float(cell)))
    if not panels:
        return None
    height = math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(4 * _COLUMNS, 2.8 * height))
    figure.subplots_adjust(0.06, 0.2 / height, 0.98, 1 - 0.13 / height, wspace=0.25, hspace=0.45)
    for place, title in enumerate({title: None for title in [*_FIRST, *sorted(panels)] if title in panels}, start=1):
        axes = figure.add_subplot(height, _COLUMNS, place, title=title.replace("_", " "), xlabel="step")
        for name, points in sorted(panels[title].items()):
            axes.plot(*zip(*points, strict=True), marker="o" if len(points) < 30 else "", ms=3, lw=1.2, label=name)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep=""))
        if title in ("accuracy", "RRM gaps"):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if len(panels[title]) > 1:
            axes.legend(frameon=False, fontsize=8)
    return figure


def _panel(metric: str) -> str | None:
    group, _, name = metric.partition("/")
    if group == "rrm":
        return "RRM gaps" if name in _RRM_CURVES else None
    if group not in ("train", "val"):
        return None
    return "accuracy" if name.endswith(("top1", "top5")) else name
