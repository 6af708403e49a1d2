"""An evaluation as rows of text, evaluation.json, and an evaluation.html that needs no other file."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ssl_framework.evaluation import formats
from ssl_framework.evaluation.scores import FOLDS, Evaluation

FORMAT = 1
HEADER = ("Measure", "Protocol", "Value")
_BLUE = "#0072b2"


def summary_rows(scores: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    protocol = f"logistic regression, penalty {scores['penalty']:.1g}"
    yield "Linear, top-1", protocol, _with_interval(scores["linear_top1"], scores["linear_top1_interval"])
    if crossed := scores["cross_validation"]:
        how = f"{FOLDS} folds of all {crossed['samples']:,} images"
        yield "  cross-validated", how, _with_interval(crossed["linear_top1"], crossed["interval"])
    if len(scores["classes"]) > 5:
        yield "  top-5", "", f"{scores['linear_top5']:.1%}"
    yield "  balanced", "mean over the classes", f"{scores['balanced_accuracy']:.1%}"
    for row in scores["by_label_share"][-2::-1]:
        yield f"  {row['share']:.0%} of the labels", f"{row['labels']:,} images", f"{row['linear_top1']:.1%}"
    yield "kNN, top-1", "weighted vote by cosine", f"{scores['knn_top1']:.1%}"
    yield "Mean classifier, top-1", "inner product with class means", f"{scores['mean_classifier_top1']:.1%}"
    yield "Within-class variance", "of unit-length features", _number(scores["within_class_variance"], ".3f")
    yield "Fisher ratio", "median over pairs of classes", _number(scores["fisher_ratio"]["median"], ".3f")
    yield "Effective rank", "RankMe", f"{scores['rankme']:.1f}"


def setup(scores: Mapping[str, Any], split: str) -> str:
    sizes = f"{scores['train_samples']:,} training and {scores['test_samples']:,} {split} images"
    return f"{sizes} in {len(scores['classes']):,} classes. Ranges are 95% intervals."


def write_evaluation(evaluation: Evaluation, about: Mapping[str, Any], folder: Path) -> None:
    """`about` has at least `encoder`, `data` and `split`."""
    scores = evaluation.scores
    formats.write_json(folder / "evaluation.json", {"format": FORMAT, **about, **scores})
    formats.write_page(folder / "evaluation.html", "Evaluation", page_body(evaluation, about))


def page_body(evaluation: Evaluation, about: Mapping[str, Any]) -> Iterator[str]:
    scores = evaluation.scores
    yield formats.text("h2", f"{about['encoder']} on {about['data']}")
    yield formats.text("p", setup(scores, about["split"]), "note")
    yield formats.table(HEADER, summary_rows(scores))
    yield formats.image(
        _figure(evaluation), "Accuracy by the number of labels, the Fisher ratios, and the confusion matrix"
    )
    confusion, names = np.array(scores["confusion"]), scores["classes"]
    mistakes = confusion * (1 - np.eye(len(names), dtype=int))
    rows = (
        [
            f"{number}. {names[number]}",
            f"{row.sum():,}",
            _number(accuracy, ".1%"),
            names[wrong.argmax()] if wrong.any() else "",
        ]
        for number, (row, wrong, accuracy) in enumerate(zip(confusion, mistakes, scores["class_accuracy"], strict=True))
    )
    yield formats.text("h3", "By class") + formats.table(
        ["Class", "Test images", "Accuracy", "Most often taken for"], rows
    )


def _figure(evaluation: Evaluation) -> Figure:
    """Classes go by number, and the table names them."""
    figure = Figure(figsize=(9.5, 3.2), layout="constrained")
    labels, fisher, matrix = figure.subplots(1, 3)
    curve = evaluation.scores["by_label_share"]
    labels.semilogx([row["labels"] for row in curve], [row["linear_top1"] for row in curve], "o-", color=_BLUE)
    labels.set(title="Linear top-1", xlabel="Labelled images", ylim=(0, 1.02))
    labels.set_xticks(sizes := sorted({row["labels"] for row in curve}), [f"{size:,}" for size in sizes])
    labels.minorticks_off()
    labels.yaxis.set_major_formatter(PercentFormatter(1))
    fisher.hist(evaluation.fisher_ratios.numpy(), 25, color=_BLUE)
    fisher.set(title="Fisher's discriminant ratio", xlabel="Larger is more separable", ylabel="Pairs of classes")
    if not len(evaluation.fisher_ratios):
        fisher.set(xticks=[], ylim=(0, 1))
        fisher.text(0.5, 0.5, "Too few images", ha="center")
    counts = np.array(evaluation.scores["confusion"])
    totals = np.ma.masked_equal(counts.sum(1, keepdims=True), 0)  # the row of a class without images stays grey
    shares = matrix.imshow(counts / totals, cmap="Blues", vmin=0, vmax=1)
    matrix.set_facecolor("lightgrey")
    matrix.set(title="Confusion", xlabel="Predicted class", ylabel="True class")
    figure.colorbar(shares, format=PercentFormatter(1), shrink=0.8)
    for axis in (matrix.xaxis, matrix.yaxis, fisher.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _with_interval(value: float, interval: Sequence[float]) -> str:
    return f"{value:.1%} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"


def _number(value: float, spec: str) -> str:
    return "too few images" if math.isnan(value) else format(value, spec)
