"""The result of `evaluate`: as text, as evaluation.json and as a page."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from ssl_framework.data import Splits
from ssl_framework.encoders.export import CLASSIFIER, HEAD, export_folder
from ssl_framework.evaluation import Evaluation
from ssl_framework.evaluation.folds import CROSS_VALIDATED, NEW_GROUPS
from ssl_framework.evaluation.intervals import wilson_interval
from ssl_framework.evaluation.protocols import in_words
from ssl_framework.evaluation.saved_classifier import Fitted, save_classifier
from ssl_framework.reports import formats
from ssl_framework.reports.groups import Group, groups_html
from ssl_framework.reports.pictures import printable, thumbnail_of
from ssl_framework.reports.result import Document, writable_folder
from ssl_framework.storage.locations import Place
from ssl_framework.storage.user_files import discard
from ssl_framework.types import Size

HEADER = ("Measure", "Protocol", "Value")
_MAX_NAMED = 40

Mistake = tuple[Image.Image | None, Sequence[str]]


class TaskScores(Document):
    """The result of `evaluate` for any task, with the keys of evaluation.json as attributes. `predict` takes it."""

    encoder: str
    data: str
    verdict: list[str]
    _fitted: Fitted | None
    _mistakes: list[Mistake]
    _groups: list[Group]

    def __init__(self, **attributes: object) -> None:
        vars(self).update(attributes)

    def save(self, out: Place) -> None:
        """Write evaluation.json, evaluation.html and, if there was an encoder, classifier/ to a folder."""
        self._write_with_classifier(out, "evaluation", "Evaluation")

    def _write_with_classifier(self, out: Place, stem: str, title: str) -> Path:
        folder = writable_folder(out)
        if export_folder(folder / CLASSIFIER):  # first, or an earlier classifier could pass for that of the new scores
            discard(folder / CLASSIFIER / HEAD)
        self._write(folder, stem, title)
        if self._fitted:
            save_classifier(folder / CLASSIFIER, self._fitted)
        return folder


@dataclass(frozen=True, eq=False, repr=False)
class Scores(TaskScores):
    """The result of `evaluate`, with the keys of evaluation.json as attributes. It also serves as a classifier."""

    encoder: str
    data: str
    split: str
    image_size: Size | None
    headline: dict[str, Any]
    linear_top1: float
    linear_top1_interval: list[float]
    linear_top5: float
    balanced_accuracy: float
    penalty: float
    knn_top1: float
    knn_settings: dict[str, float]
    mean_classifier_top1: float
    within_class_variance: float
    fisher_ratio: dict[str, float]
    rankme: float
    by_label_share: list[dict[str, float]]
    cross_validation: dict[str, Any] | None
    train_samples: int
    test_samples: int
    seed: int
    classes: list[str]
    class_accuracy: list[float]
    confusion: list[list[int]]
    findings: list[str]
    verdict: list[str]
    checks: dict[str, Any] | None
    _evaluation: Evaluation
    _fitted: Fitted | None
    _mistakes: list[Mistake]
    _groups: list[Group]

    def _text(self) -> str:
        table = formats.text_table(HEADER, self._rows(), text_columns=2)
        return f"{formats.paragraphs([self._setup()])}\n{table}\n{formats.paragraphs(self.verdict)}\n"

    def _html(self) -> Iterator[str]:
        yield formats.text("h2", f"{self.encoder} on {self.data}" if self._fitted else self.encoder)
        yield formats.note(self._setup())
        yield from formats.findings(self.verdict)
        yield formats.table(HEADER, self._rows())
        yield formats.image(_figure(self._evaluation), "Accuracy by the number of labels, and Fisher ratios")
        if len(self.classes) <= _MAX_NAMED:
            yield formats.image(_confusion(self.confusion, self.classes), "The confusion matrix")
        confusion, names, rows = np.array(self.confusion), self.classes, []
        for number, mistakes in enumerate(confusion * (1 - np.eye(len(names), dtype=int))):
            accuracy = _number(self.class_accuracy[number], ".1%")
            usual = names[mistakes.argmax()] if mistakes.any() else ""
            rows.append([names[number], f"{confusion[number].sum():,}", accuracy, usual])
        yield formats.text("h3", "By class")
        yield formats.table(["Class", "Test images", "Accuracy", "Most often taken for"], rows)
        if self._mistakes:
            wrong = int(confusion.sum() - confusion.trace())
            yield formats.text("h3", "Misclassified images")
            note = f"The classifier's {len(self._mistakes):,} most confident mistakes, of {wrong:,}."
            yield formats.note(f"{note} Some may be wrongly labelled.")
            yield formats.gallery(self._mistakes)
        yield from groups_html(self._groups)

    def _setup(self) -> str:
        sizes = f"{self.train_samples:,} training and {self.test_samples:,} {self.split} images"
        head = f"The linear classifier is a {'weighted ' * self.headline['uneven']}logistic regression"
        setup = f"{sizes} in {len(self.classes):,} classes. {head}, with penalty {self.penalty:.2g}."
        return " ".join([setup, *in_words(self.headline), "Ranges are 95% intervals."])

    def _headline_rows(self) -> Iterator[tuple[str, str, str]]:
        headline, count = self.headline, f"{self.headline['samples']:,}"
        hows = {CROSS_VALIDATED: f"cross-validated on {count}", NEW_GROUPS: f"new groups, {count} images"}
        how = hows.get(headline["protocol"], f"{count} {self.split} images")
        how += f"; {headline['trained_on']:,} aren't new to the encoder" * bool(headline["trained_on"])
        if headline["uneven"]:
            yield (
                "Linear, balanced",
                how,
                formats.with_interval(headline["balanced_accuracy"], headline["balanced_interval"]),
            )
            yield "  ignoring the image", "any one class", f"{headline['balanced_baseline']:.1%}"
        yield "Linear, top-1", how, formats.with_interval(headline["linear_top1"], headline["interval"])
        commonest = self.classes[headline["commonest"]][:20]
        yield "  ignoring the image", f"always {commonest!r}", f"{headline['baseline']:.1%}"
        if headline["protocol"] in hows or headline["samples"] != self.test_samples:
            how = f"all {self.test_samples:,} {self.split} images"
            yield "On the split, top-1", how, formats.with_interval(self.linear_top1, self.linear_top1_interval)

    def _rows(self) -> Iterator[tuple[str, str, str]]:
        yield from self._headline_rows()
        for split in self.checks["splits"].values() if self.checks and "leak" in self.findings else ():
            if new := split["images"] - split["leaked_images"]:
                accuracy = split["accuracy_without_leaked"]
                yield (
                    "  without copies",
                    f"{new:,} images",
                    formats.with_interval(accuracy, wilson_interval(accuracy, new)),
                )
        if len(self.classes) > 5:
            yield "  top-5", "", f"{self.linear_top5:.1%}"
        if not self.headline["uneven"] or abs(self.headline["balanced_accuracy"] - self.balanced_accuracy) > 1e-6:
            yield "  balanced", "mean over the classes", f"{self.balanced_accuracy:.1%}"
        # Every class keeps a label, so small classes give more than the share that was asked for.
        (total, _), *fewer = {row["labels"]: row["linear_top1"] for row in self.by_label_share[::-1]}.items()
        for count, top1 in fewer:
            yield f"  {count / total:.0%} of the labels", f"{count:,} images", f"{top1:.1%}"
        yield (
            "kNN, top-1",
            "k {k}, temperature {temperature}".format_map(self.knn_settings),
            f"{self.knn_top1:.1%}",
        )
        yield "Mean classifier, top-1", "product with class means", f"{self.mean_classifier_top1:.1%}"
        yield "Within-class variance", "of unit-length features", _number(self.within_class_variance, ".3f")
        yield "Fisher ratio", "median over class pairs", _number(self.fisher_ratio["median"], ".3f")
        yield "Effective rank", f"RankMe of {self.test_samples:,} images", f"{self.rankme:.1f}"


def pictured_mistakes(evaluation: Evaluation, splits: Splits) -> list[Mistake]:
    """The thumbnails are made at once, so that a result can be shown after its images are gone."""
    name_of = splits.val.namer(splits.val_part)
    return [(thumbnail_of(splits.val, row), [*lines, Path(name_of(row)).name]) for row, lines in evaluation.mistakes]


def _figure(evaluation: Evaluation) -> Figure:
    figure = Figure(figsize=(9.5, 3.2), layout="constrained")
    labels, fisher = figure.subplots(1, 2)
    curve = evaluation.scores["by_label_share"]
    labels.semilogx([row["labels"] for row in curve], [row["linear_top1"] for row in curve], "o-", color=formats.BLUE)
    labels.set(title="Linear top-1", xlabel="Labelled images", ylim=(0, 1.02))
    labels.set_xticks(sizes := sorted({row["labels"] for row in curve}), [f"{size:,}" for size in sizes])
    labels.minorticks_off()
    labels.yaxis.set_major_formatter(PercentFormatter(1))
    fisher.hist(evaluation.fisher_ratios.numpy(), 25, color=formats.BLUE)
    fisher.set(title="Fisher's discriminant ratio", xlabel="Larger is more separable", ylabel="Pairs of classes")
    if not len(evaluation.fisher_ratios):
        fisher.set(xticks=[], ylim=(0, 1))
        fisher.text(0.5, 0.5, "Too few images", ha="center")
    fisher.yaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _confusion(confusion: list[list[int]], classes: Sequence[str]) -> Figure:
    """Each cell has its number of images, and is shaded by its share of the true class."""
    counts, names = np.array(confusion), [printable(name[:24]) for name in classes]
    figure = Figure(figsize=(9.5, min(9.5, 2 + 0.4 * len(names))), layout="constrained")
    axes = figure.add_subplot(title="Confusion", xlabel="Predicted class", ylabel="True class", facecolor="lightgrey")
    shares = counts / np.ma.masked_equal(counts.sum(1, keepdims=True), 0)  # a class without images stays grey
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    size = min(10, 220 / len(names))
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", parse_math=False, fontsize=size)
    axes.set_yticks(range(len(names)), names, parse_math=False, fontsize=size)
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, f"{counts[row, column]:,}", ha="center", va="center", color=colour, fontsize=0.8 * size)
    return figure


def _number(value: float, spec: str) -> str:
    return "too few images" if math.isnan(value) else format(value, spec)
