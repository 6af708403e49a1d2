"""`evaluate`: how well a frozen encoder's features classify, as text, as evaluation.json and as a page."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image
from torch import Tensor

from ssl_framework.api.embedding import Embeddings
from ssl_framework.api.inputs import Encoder, Images, choose_device, name_of, open_encoder
from ssl_framework.api.labelled import Labelled, from_embeddings, from_images, is_embedded, title_of_features
from ssl_framework.api.multi_label import MultiLabelScores
from ssl_framework.api.results import Place, Result, save_evaluation, writable_folder
from ssl_framework.data.sources import Source
from ssl_framework.data.sources.columns import Column, Table
from ssl_framework.errors import InputError, require_between, require_positive, setting
from ssl_framework.evaluation import Evaluation, Features, evaluate_features, formats
from ssl_framework.evaluation.chunks import with_room
from ssl_framework.evaluation.diagnosis import Part, check_a_sample, findings_of, names_of, verdict_of
from ssl_framework.evaluation.multi_label import evaluate_label_sets
from ssl_framework.evaluation.pictures import printable, thumbnail_of
from ssl_framework.evaluation.saved_classifier import Fitted
from ssl_framework.evaluation.scores import headline_of, require_classes, wilson_interval
from ssl_framework.types import UNLABELLED

HEADER = ("Measure", "Protocol", "Value")
_BLUE = "#0072b2"
_MAX_NAMED, _MAX_MISTAKES = 40, 48

Mistake = tuple[Image.Image | None, Sequence[str]]


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Result):
    """The result of `evaluate`, with the keys of evaluation.json as attributes. It also serves as a classifier."""

    encoder: str
    data: str
    split: str
    image_size: int | None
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
    format = 1

    def save(self, out: Place) -> None:
        """Write evaluation.json, evaluation.html and, if there was an encoder, classifier/ to a folder."""
        save_evaluation(self, self._fitted, out)

    def _text(self) -> str:
        table = formats.text_table(HEADER, self._rows(), text_columns=2)
        return f"{self._setup()}\n{table}\n{formats.paragraphs(self.verdict)}\n"

    def _html(self) -> Iterator[str]:
        yield formats.text("h2", f"{self.encoder} on {self.data}" if self._fitted else self.encoder)
        yield formats.text("p", self._setup(), "note")
        yield from (formats.text("p", paragraph, "finding") for paragraph in self.verdict)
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
            yield formats.text("p", f"{note} Some may be wrongly labelled.", "note")
            yield formats.gallery(self._mistakes)

    def _setup(self) -> str:
        sizes = f"{self.train_samples:,} training and {self.test_samples:,} {self.split} images"
        return f"{sizes} in {len(self.classes):,} classes. Ranges are 95% intervals."

    def _rows(self) -> Iterator[tuple[str, str, str]]:
        protocol = f"logistic regression, penalty {self.penalty:.1g}"
        title = "Linear, top-1"
        if (crossed := self.cross_validation) and self.headline["protocol"] == "cross-validated":
            how = f"cross-validated on all {crossed['samples']:,} images"
            yield title, how, _with_interval(crossed["linear_top1"], crossed["interval"])
            title = f"  on {self.test_samples:,} {self.split} images"
        yield title, protocol, _with_interval(self.linear_top1, self.linear_top1_interval)
        for split in self.checks["splits"].values() if self.checks and "leak" in self.findings else ():
            if new := split["images"] - split["leaked_images"]:
                accuracy = split["accuracy_without_leaked"]
                yield "  without copies", f"{new:,} images", _with_interval(accuracy, wilson_interval(accuracy, new))
        if len(self.classes) > 5:
            yield "  top-5", "", f"{self.linear_top5:.1%}"
        yield "  balanced", "mean over the classes", f"{self.balanced_accuracy:.1%}"
        for row in self.by_label_share[-2::-1]:
            yield f"  {row['share']:.0%} of the labels", f"{row['labels']:,} images", f"{row['linear_top1']:.1%}"
        yield (
            "kNN, top-1",
            "cosine vote, k {k}, temperature {temperature}".format_map(self.knn_settings),
            f"{self.knn_top1:.1%}",
        )
        yield "Mean classifier, top-1", "inner product with class means", f"{self.mean_classifier_top1:.1%}"
        yield "Within-class variance", "of unit-length features", _number(self.within_class_variance, ".3f")
        yield "Fisher ratio", "median over pairs of classes", _number(self.fisher_ratio["median"], ".3f")
        yield "Effective rank", f"RankMe of {self.test_samples:,} images", f"{self.rankme:.1f}"


def evaluate(
    encoder: Encoder | Embeddings | None = None,
    data: Source | None = None,
    *,
    features: Place | Embeddings | None = None,
    out: Place | None = None,
    split: str | None = None,
    max_samples: int | None = None,
    seed: int = 0,
    checks: bool = True,
    image_size: int | None = None,
    backbone: str | None = None,
    backbone_args: dict[str, Any] | None = None,
    crop_share: float | None = None,
    labels: bool | None = None,
    value_range: tuple[float, float] | None = None,
    path_column: Column | None = None,
    label_column: Column | Sequence[Column] | None = None,
    split_column: Column | None = None,
    image_folder: Place | None = None,
    label_separator: str | None = None,
    data_root: Place | None = None,
    device: str | None = None,
) -> Scores | MultiLabelScores:
    """Score a frozen encoder on labelled images, and fit a linear classifier for `predict`.

    If an image can have several classes, the score is the mean average precision.

    Args:
        encoder: A run, checkpoint or export, hf/OWNER/NAME, a pretrained timm/NAME, or another project's checkpoint.
        data: Labelled images: a dataset's name, a folder, a manifest, an array file or tar shards.
        features: In place of an encoder and images: the result of `embed`, or its .npz file.
        out: A folder for evaluation.json, evaluation.html and the classifier.
        split: The part to test on. By default val, or else test, or else a held-out tenth.
        max_samples: The most images to take from each split. By default all.
        seed: Decides the subsets of labels and the folds.
        checks: Check the data for copies, shift and wrong labels.
        image_size: The side of the images. By default the encoder's own.
        backbone: The network of another project's checkpoint, if its weights don't reveal it.
        backbone_args: Arguments of the network, such as {num_heads: 12}. mean and std replace its normalisation.
        crop_share: The share of an image's shorter side to keep, up to 1. By default the encoder's own.
        labels: Whether a folder's subfolders are classes. By default its layout decides.
        value_range: The values that become black and white in deep images. By default the encoder's own.
        path_column: A table's column of images, by title or number. By default its content decides.
        label_column: A table's column of labels, or one of 0 and 1 for each class. By default the one called label.
        split_column: A table's column that says train, val or test.
        image_folder: The folder that has a table's images. By default the table's own.
        label_separator: What separates an image's several labels in one cell, such as | or a space.
        data_root: Where named datasets are kept. By default ~/.cache/ssl-framework.
        device: cpu, cuda, cuda:N or mps. By default a CUDA GPU if there is one.
    """
    require_between(0, seed=seed)
    table = Table(path_column, label_column, split_column, image_folder, label_separator)
    if is_embedded(encoder) and features is None:
        encoder, features = None, encoder
    where, folder = choose_device(device), None if out is None else writable_folder(out)
    if features is not None:
        if any(x is not None for x in (encoder, data, image_size, backbone, backbone_args, crop_share)) or table.given:
            raise InputError("Features are encoded already and have their labels. Leave out the encoder and the data.")
        require_positive(max_samples=max_samples)
        network, labelled = None, from_embeddings(features, split, max_samples)
        about = title_of_features(features), title_of_features(features)
    elif encoder is None or data is None or isinstance(encoder, Embeddings):
        raise InputError(f"Give {setting('encoder')} and {setting('data')}, or {setting('features', 'F.npz')}.")
    else:
        images = Images(data, labels, value_range, data_root, split, max_samples, table).split_as_for(encoder)
        network = open_encoder(encoder, image_size, backbone, backbone_args, crop_share).to(where)
        decoding = images.decoding(network)
        network.value_range = list(decoding.value_range or ()) or None  # so that the classifier reads images alike
        splits = images.labelled(decoding, multi_label=True)
        require_classes(len(splits.classes))
        labelled, about = from_images(network, splits), (name_of(encoder), images.title)
        if splits.label_sets is not None:
            own = _of_label_sets(labelled, splits.label_sets, with_room(where, labelled.train.values, 3), seed, checks)
            classifier = Fitted(network.cpu(), own.pop("heads"), own["classes"], images.identity, images.by_name, True)
            scores = MultiLabelScores(*about, labelled.test_part, network.image_size, **own, _fitted=classifier)
            if folder is not None:
                scores.save(folder)
            return scores
    fitting_on = with_room(where, labelled.train.values)
    evaluation = evaluate_features(labelled.train, labelled.test, labelled.classes, seed, fitting_on)
    heads, classes = [evaluation.classifier], list(labelled.classes)
    fitted = network and Fitted(network.cpu(), heads, classes, images.identity, images.by_name)
    own = {"_evaluation": evaluation, "_fitted": fitted, "_mistakes": _mistakes(labelled, evaluation)}
    own |= _findings(_checked(labelled, evaluation) if checks else None)
    if {"leak", "copies", "shift"} & set(own["findings"]):  # pooling the splits would hide these
        evaluation.scores["headline"] = headline_of(evaluation.scores, may_pool=False)
    size = network.image_size if network else None
    result = Scores(about[0], about[1], labelled.test_part, size, **evaluation.scores, **own)
    if folder is not None:
        result.save(folder)
    return result


def _of_label_sets(labelled: Labelled, sets: Tensor, device: torch.device, seed: int, checks: bool) -> dict[str, Any]:
    sides = labelled.train, labelled.test
    train, test = (Features(values, sets[labels]).to(device) for values, labels in sides)
    scores, classifier = evaluate_label_sets(train, test, seed)
    # The checks of labels take one class for each image, so only the others are run.
    of_train, of_test = (
        Part(Features(values, torch.full_like(labels, UNLABELLED)), images)
        for (values, labels), images in zip(sides, labelled.images, strict=True)
    )
    facts = check_a_sample(of_train, of_test, [], labelled.test_part) if checks else None
    return scores | _findings(facts) | {"classes": list(labelled.classes), "heads": [classifier]}


def _checked(labelled: Labelled, evaluation: Evaluation) -> dict[str, Any]:
    of_train, of_test = labelled.readable_images() or (None, None)
    assert evaluation.predictions is not None
    test = Part(labelled.test, of_test, evaluation.predictions.eq(labelled.test.labels))
    return check_a_sample(Part(labelled.train, of_train), test, labelled.classes, labelled.test_part)


def _findings(facts: dict[str, Any] | None) -> dict[str, Any]:
    found = findings_of(facts)
    return {"findings": names_of(found), "verdict": verdict_of(facts, found), "checks": formats.as_json(facts)}


def _mistakes(labelled: Labelled, evaluation: Evaluation) -> list[Mistake]:
    """The test images that the classifier gets most confidently wrong, each with its caption."""
    (values, labels), (_, images), names = labelled.test, labelled.images, labelled.classes
    assert evaluation.predictions is not None
    (wrong,) = labels.ne(evaluation.predictions).nonzero(as_tuple=True)
    confidences, guesses = evaluation.classifier(values[wrong]).softmax(1).cpu().max(1)
    name_of_row = images.namer(labelled.test_part)
    mistakes: list[Mistake] = []
    for place in confidences.argsort(descending=True, stable=True)[:_MAX_MISTAKES].tolist():
        row, guess = int(wrong[place]), f"{names[int(guesses[place])]} ({confidences[place]:.0%})"
        caption = [names[int(labels[row])], f"taken for {guess}", Path(name_of_row(row)).name]
        mistakes.append((thumbnail_of(images, row), caption))
    return mistakes


def _figure(evaluation: Evaluation) -> Figure:
    figure = Figure(figsize=(9.5, 3.2), layout="constrained")
    labels, fisher = figure.subplots(1, 2)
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


def _with_interval(value: float, interval: Sequence[float]) -> str:
    return f"{value:.1%} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"


def _number(value: float, spec: str) -> str:
    return "too few images" if math.isnan(value) else format(value, spec)
