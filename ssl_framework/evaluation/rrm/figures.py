"""The audit's figures. They hold no text from the user: encoders are numbered, and a table gives their names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter
from numpy.typing import ArrayLike

from ssl_framework.evaluation.rrm.audit import Audit
from ssl_framework.evaluation.rrm.conditioned import headline_of
from ssl_framework.evaluation.rrm.wording import GAPS, ROWS

__all__ = ["bounds_by_encoder", "convergence", "gaps_by_encoder", "overview"]

Rows = Sequence[Mapping[str, Any]]

_COLORS = dict(zip(GAPS, ("#009e73", "#f0c442", "#d55e00"), strict=True))  # the paper's hues, safe for colour blindness
_BLUE, _GREY = "#0072b2", "#777777"
_MAX_MARKS = 8  # more labels would overlap
_PERCENT = FuncFormatter(lambda value, _: f"{100 * value:.3g}%")


def overview(audit: Audit) -> Figure:
    """The four accuracies, and the three gaps between them."""
    figure, (left, right) = _canvas(2)
    gaps, names = asdict(audit.headline), ["train", "train_eta", "ntrain_eta", "test"]
    errors = [0, gaps["train_eta_se"], gaps["ntrain_eta_se"], audit.test_se]
    titles = [ROWS[name][0] for name in names]
    left.errorbar(titles, [gaps[name] for name in names], errors, fmt="o", color="black", capsize=3)
    for step, name in enumerate(("robustness_gap", "memorization_gap", "rationality_gap")):
        left.plot([step, step + 1], [gaps[end] for end in names[step : step + 2]], color=_COLORS[name], lw=3, zorder=1)
    left.set_title("From Train to Test in three steps")
    right.bar(["Generalization gap"], [gaps["generalization_gap"]], 0.5, color=_GREY)
    _stack(right, ["RRM bound"], [gaps], width=0.5)
    right.set_title("The gap, and the sum that bounds it")
    return _with_legend(figure)


def sweep(rows: Rows, variable: str, label: str) -> Figure:
    """Figures D.1 and 5: the gaps and bounds against the noise level, or against the number of augmented copies."""
    figure, (left, right) = _canvas(2)
    has_floor, rows = "c_dc_conditioned" not in rows[0], [headline_of(row) for row in rows]
    steps = [f"{row[variable]:g}" for row in rows]
    _stack(left, steps, rows, width=0.6)
    left.plot(steps, _column(rows, "generalization_gap"), "k_", ms=18, label="Generalization gap")
    right.plot(steps, _column(rows, "memorization_bound"), "o-", color=_BLUE, label="Memorization bound")
    if has_floor:
        right.plot(steps, np.minimum(_column(rows, "bound_floor"), 1), ":", color=_GREY, label="Its floor")
    left.set(xlabel=label, title="RRM bound")
    right.set(xlabel=label, title="Theorem II", ylim=(0, None))
    return _with_legend(figure)


def convergence(rows: Rows) -> Figure:
    """Figure D.2: the memorization bounds as trials accumulate."""
    figure, (axes,) = _canvas(1)
    trials = _column(rows, "trials")
    axes.plot(trials, _column(rows, "memorization_bound"), "o-", color=_BLUE, label="Bound from C^dc")
    axes.plot(trials, _column(rows, "memorization_bound_pc"), "s-", color="#cc79a7", label="Bound from C^pc")
    axes.plot(trials, np.minimum(_column(rows, "bound_floor"), 1), ":", color=_GREY, label="Floor for C^dc")
    if "c_dc_conditioned" in rows[0]:
        axes.plot(trials, _column(rows, "memorization_bound_conditioned"), "^-", color="black", label="Conditioned")
    gap = _column([headline_of(row) for row in rows], "memorization_gap")
    axes.plot(trials, gap, color=_COLORS["memorization_gap"], label="Memorization gap")
    axes.set(xlabel="Trials", xscale="log", ylim=(0, None))
    axes.set_xticks(trials, [f"{count:g}" for count in trials])
    axes.xaxis.set_minor_formatter(NullFormatter())
    return _with_legend(figure)


def random_labels(audit: Audit) -> Figure:
    """Table D.1: the accuracies with true labels and with random labels."""
    result = audit.experiments["random_labels"]
    bars = {"Train": audit.headline.train, "Test": audit.headline.test}
    bars |= {"Train, random labels": result["train"], "Test, random labels": result["test"]}
    figure = _accuracies(bars, [_BLUE, _BLUE, _GREY, _GREY])
    figure.axes[0].axhline(result["chance"], color="black", ls=":", label="Chance")
    return _with_legend(figure)


def refit(audit: Audit) -> Figure:
    """Theorem 3.2: the test accuracy before and after refitting with each test point."""
    result, gaps = audit.experiments["refit"], audit.headline
    bars = {"Test": gaps.test, "Test, noisy fit": result["test_eta"], "Test, refitted": result["test_refitted"]}
    return _accuracies(bars | {"NTrain(η)": gaps.ntrain_eta}, [_GREY, _GREY, _BLUE, _GREY])


def margin(audit: Audit) -> Figure:
    """Lemma F.1: the lower bound on Train(η) at each margin."""
    figure, (axes,) = _canvas(1)
    curve = audit.experiments["margin"]["curve"]
    axes.plot(curve["gamma"], curve["share"], color=_GREY, label="Correct with this margin")
    axes.plot(curve["gamma"], np.maximum(curve["bound"], 0), color=_BLUE, label="Lower bound on Train(η)")
    axes.axhline(audit.headline.train_eta, color="black", ls=":", label="Train(η)")
    axes.set(xlabel="Margin", ylim=(-0.02, 1.02))
    return _with_legend(figure)


def bounds_by_encoder(audits: Mapping[str, Audit]) -> Figure:
    """Figure 1: each audit's bounds, marked by its key. End-to-end audits appear only if there are no others."""
    figure, (left, right) = _canvas(2)
    audits = {mark: audit for mark, audit in audits.items() if not audit.is_end_to_end} or audits
    rows = [asdict(audit.headline) for audit in audits.values()]
    x = _column(rows, "generalization_gap")
    low, high = min(x.min(), 0), max(x.max(), 0.001)
    _stack(left, x, rows, width=(high - low) / max(40, 8 * len(x)))
    right.plot(x, _column(rows, "generalization_bound"), "o", color=_BLUE, label="Generalization bound")
    for axes, top, title in ((left, "rrm_bound", "RRM bound"), (right, "generalization_bound", "With Theorem II")):
        axes.plot([0, high], [0, high], "--", color=_GREY, lw=1)
        _mark(axes, audits, x, _column(rows, top))
        axes.set(xlabel="Generalization gap", title=title)
        axes.margins(0.1)
        axes.xaxis.set_major_formatter(_PERCENT)
    return _with_legend(figure)


def gaps_by_encoder(audits: Mapping[str, Audit]) -> Figure:
    """Figure 2: each audit's three gaps against its test accuracy."""
    figure, panels = _canvas(3)
    rows = [asdict(audit.headline) for audit in audits.values()]
    whole, x = np.array([audit.is_end_to_end for audit in audits.values()]), _column(rows, "test")
    kinds = {"Frozen encoder, simple classifier": (~whole, _BLUE), "End to end": (whole, _COLORS["memorization_gap"])}
    for axes, name in zip(panels, GAPS, strict=True):
        y, errors = _column(rows, name), np.nan_to_num(_column(rows, f"{name}_se"))
        bars = np.stack([np.minimum(errors, y), errors])  # a gap is never below zero
        for kind, (chosen, color) in kinds.items():
            if chosen.any():
                label = kind if axes is panels[0] else None
                axes.errorbar(x[chosen], y[chosen], bars[:, chosen], fmt="o", ms=4, lw=0.6, color=color, label=label)
        _mark(axes, audits, x, y)
        axes.set(xlabel="Test accuracy", title=ROWS[name][0])
        axes.margins(0.1)
        axes.xaxis.set_major_formatter(_PERCENT)
    return _with_legend(figure)


def _mark(axes: Axes, marks: Iterable[str], x: np.ndarray, y: np.ndarray) -> None:
    if len(x) > _MAX_MARKS:
        return
    for mark, point in zip(marks, zip(x, y, strict=True), strict=True):
        axes.annotate(mark, point, (0, 5), textcoords="offset points", ha="center", fontsize=8)


def _canvas(panels: int) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(8.5, 3.3), layout="constrained")  # not pyplot, which would touch a notebook's state
    row = figure.subplots(1, panels, squeeze=False)[0]
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        axes.yaxis.set_major_formatter(_PERCENT)
    return figure, row


def _column(rows: Rows, name: str) -> np.ndarray:
    return np.array([row[name] for row in rows])


def _stack(axes: Axes, x: ArrayLike, rows: Rows, width: float) -> None:
    bottom = np.zeros(len(rows))
    axes.use_sticky_edges = False
    for name, color in _COLORS.items():
        axes.bar(x, _column(rows, name), width, bottom=bottom, color=color, label=ROWS[name][0])
        bottom = bottom + _column(rows, name)


def _accuracies(bars: Mapping[str, float], colors: Sequence[str]) -> Figure:
    figure, (axes,) = _canvas(1)
    axes.bar_label(axes.bar(list(bars), list(bars.values()), 0.6, color=colors), fmt="{:.1%}")
    axes.set_ylim(0, 1.08)
    return figure


def _with_legend(figure: Figure) -> Figure:
    figure.legend(loc="outside lower center", ncols=3 if len(figure.axes) > 1 else 4, frameon=False)
    return figure
