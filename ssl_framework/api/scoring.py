"""`evaluate`: how well a frozen encoder's features classify, as text, as evaluation.json and as a page."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ssl_framework.api.inputs import Encoder, Images, choose_device, name_of, open_encoder
from ssl_framework.api.results import Place, Result, writable_folder
from ssl_framework.data.loader import loader_for
from ssl_framework.data.sources import Source
from ssl_framework.errors import require_between
from ssl_framework.evaluation import Evaluation, encode, evaluate_features, formats
from ssl_framework.evaluation.saved_classifier import Fitted, save_classifier
from ssl_framework.evaluation.scores import FOLDS, require_classes

HEADER = ("Measure", "Protocol", "Value")
_BLUE = "#0072b2"


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Result):
    """The result of `evaluate`, with the keys of evaluation.json as attributes. It also serves as a classifier."""

    encoder: str
    data: str
    split: str
    image_size: int
    linear_top1: float
    linear_top1_interval: list[float]
    linear_top5: float
    balanced_accuracy: float
    penalty: float
    knn_top1: float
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
    _evaluation: Evaluation
    _fitted: Fitted
    format = 1

    def save(self, out: Place) -> None:
        """Write evaluation.json, evaluation.html and classifier/ to a folder."""
        folder, (encoder, (head,), classes, data) = writable_folder(out), self._fitted
        formats.write_json(folder / "evaluation.json", self._content())
        formats.write_page(folder / "evaluation.html", "Evaluation", self._html())
        save_classifier(folder, open_encoder(encoder), head, classes, data if isinstance(data, str) else "")

    def _text(self) -> str:
        return f"{self._setup()}\n{formats.text_table(HEADER, self._rows(), text_columns=2)}"

    def _html(self) -> Iterator[str]:
        yield formats.text("h2", f"{self.encoder} on {self.data}")
        yield formats.text("p", self._setup(), "note")
        yield formats.table(HEADER, self._rows())
        yield formats.image(_figure(self._evaluation), "Accuracy by the number of labels, Fisher ratios and confusion")
        confusion, names, rows = np.array(self.confusion), self.classes, []
        for number, mistakes in enumerate(confusion * (1 - np.eye(len(names), dtype=int))):
            accuracy = _number(self.class_accuracy[number], ".1%")
            usual = names[mistakes.argmax()] if mistakes.any() else ""
            rows.append([f"{number}. {names[number]}", f"{confusion[number].sum():,}", accuracy, usual])
        yield formats.text("h3", "By class")
        yield formats.table(["Class", "Test images", "Accuracy", "Most often taken for"], rows)

    def _setup(self) -> str:
        sizes = f"{self.train_samples:,} training and {self.test_samples:,} {self.split} images"
        return f"{sizes} in {len(self.classes):,} classes. Ranges are 95% intervals."

    def _rows(self) -> Iterator[tuple[str, str, str]]:
        protocol = f"logistic regression, penalty {self.penalty:.1g}"
        yield "Linear, top-1", protocol, _with_interval(self.linear_top1, self.linear_top1_interval)
        if crossed := self.cross_validation:
            how = f"{FOLDS} folds of all {crossed['samples']:,} images"
            yield "  cross-validated", how, _with_interval(crossed["linear_top1"], crossed["interval"])
        if len(self.classes) > 5:
            yield "  top-5", "", f"{self.linear_top5:.1%}"
        yield "  balanced", "mean over the classes", f"{self.balanced_accuracy:.1%}"
        for row in self.by_label_share[-2::-1]:
            yield f"  {row['share']:.0%} of the labels", f"{row['labels']:,} images", f"{row['linear_top1']:.1%}"
        yield "kNN, top-1", "weighted vote by cosine", f"{self.knn_top1:.1%}"
        yield "Mean classifier, top-1", "inner product with class means", f"{self.mean_classifier_top1:.1%}"
        yield "Within-class variance", "of unit-length features", _number(self.within_class_variance, ".3f")
        yield "Fisher ratio", "median over pairs of classes", _number(self.fisher_ratio["median"], ".3f")
        yield "Effective rank", "RankMe", f"{self.rankme:.1f}"


def evaluate(
    encoder: Encoder,
    data: Source,
    *,
    out: Place | None = None,
    split: str | None = None,
    max_samples: int | None = None,
    seed: int = 0,
    image_size: int | None = None,
    backbone: str | None = None,
    labels: bool | None = None,
    value_range: tuple[float, float] | None = None,
    data_root: Place | None = None,
    device: str | None = None,
) -> Scores:
    """Score a frozen encoder on labelled images, and fit a linear classifier for `predict`.

    Args:
        encoder: A run, checkpoint or export, a pretrained timm/NAME, or another project's checkpoint.
        data: Labelled images: a dataset's name, a folder, a manifest, an array file or tar shards.
        out: A folder for evaluation.json, evaluation.html and the classifier.
        split: The part to test on. By default val, or else test, or else a held-out tenth.
        max_samples: The most images to take from each split. By default all.
        seed: Decides the subsets of labels and the folds.
        image_size: The side of the images. By default the encoder's own.
        backbone: The network of another project's checkpoint, if its weights don't reveal it.
        labels: Whether a folder's subfolders are classes. By default its layout decides.
        value_range: The values that become black and white in deep images. By default the encoder's own.
        data_root: Where named datasets are kept. By default ~/.cache/ssl-framework.
        device: cpu, cuda or cuda:N. By default a GPU if there is one.
    """
    require_between(0, seed=seed)
    images, where = Images(data, labels, value_range, data_root, split, max_samples), choose_device(device)
    folder = None if out is None else writable_folder(out)
    network = open_encoder(encoder, image_size, backbone).to(where)
    decoding = images.decoding(network)
    network.value_range = list(decoding.value_range or ()) or None  # so that the classifier reads images the same way
    splits = images.labelled(decoding)
    require_classes(len(splits.classes))
    train, test = (encode(network, loader_for(network, part)).to(where) for part in (splits.train, splits.val))
    evaluation = evaluate_features(train, test, splits.classes, seed)
    fitted = Fitted(network.cpu(), [evaluation.classifier], list(splits.classes), images.identity)
    about = name_of(encoder), images.title, splits.val_part, network.image_size
    result = Scores(*about, **evaluation.scores, _evaluation=evaluation, _fitted=fitted)
    if folder is not None:
        result.save(folder)
    return result


def _figure(evaluation: Evaluation) -> Figure:
    """Classes appear by number, and the table below gives their names."""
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
