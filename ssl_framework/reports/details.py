"""What `evaluate` and `learn` show beside the score of a regression, a segmentation or an anomaly detector."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from ssl_framework.data import Split, Splits
from ssl_framework.data.files import UnreadableImage
from ssl_framework.data.masks import IGNORED
from ssl_framework.data.targets import ANOMALY, REGRESS, SEGMENT
from ssl_framework.evaluation.patches import own_shape
from ssl_framework.evaluation.protocols import counted
from ssl_framework.evaluation.tasks import Task
from ssl_framework.evaluation.tasks.segment import class_ious
from ssl_framework.evaluation.tasks.task import Tested
from ssl_framework.reports import formats, overlays
from ssl_framework.reports.pictures import printable, thumbnail_of

_SHOWN, _PRINTED, _DRAWN = 4, 24, 300
_ORANGE = "#d55e00"


class Details(NamedTuple):
    """Sentences, a table with its header, and HTML. The pictures are drawn at once, as the images may go."""

    sentences: Sequence[str] = ()
    table: tuple[Sequence[str], Sequence[Sequence[str]]] | None = None
    pictures: Sequence[str] = ()

    def text(self) -> str:
        parts = [formats.paragraphs([" ".join(self.sentences)])]
        if self.table:
            header, rows = self.table
            parts += [
                formats.text_table(header, rows[:_PRINTED]),
                f"The page has all {len(rows)}." * (len(rows) > _PRINTED),
            ]
        return "".join(f"{part}\n" for part in parts if part)

    def html(self) -> Iterator[str]:
        yield formats.text("p", " ".join(self.sentences)) if self.sentences else ""
        yield formats.table(*self.table) if self.table else ""
        yield from self.pictures


def details_of(task: Task, tested: Tested, figures: Mapping[str, Any], splits: Splits) -> Details:
    """`figures` has the further figures of the task's score, and for anomalies the `stated_false_alarms`."""
    describe = {REGRESS: _of_amounts, SEGMENT: _of_masks, ANOMALY: _of_anomalies}.get(task.name)
    images = splits.train.followed_by(splits.val).subset(tested.folds.scored)
    return describe(tested, figures, images, splits) if describe else Details()


def amount(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _of_amounts(tested: Tested, figures: Mapping[str, Any], images: Split, splits: Splits) -> Details:
    sentences = [
        f"The mean absolute error is {amount(figures['mean_absolute_error'])}, where always answering the median has "
        f"{amount(figures['baseline_absolute_error'])}.",
        f"The predictions' {figures['stated_coverage']:.0%} intervals held {figures['coverage']:.1%} of the true "
        f"amounts, and are typically {amount(figures['interval_width'])} wide.",
    ]
    truth, (values, low, high) = tested.targets, tested.predicted.T
    figure, some = Figure(figsize=(9.5, 4.5), layout="constrained"), slice(None, None, math.ceil(len(truth) / _DRAWN))
    axes = figure.add_subplot(xlabel="Predicted amount", ylabel="True amount")
    order, is_held = values.argsort(), ((low <= truth) & (truth <= high))[some]
    axes.plot(values[order], values[order], color="grey", lw=1, label="A perfect prediction")
    axes.vlines(values[some], low[some], high[some], color=formats.BLUE, alpha=0.12, label="Each prediction's interval")
    for which, colour, label in ((is_held, formats.BLUE, "Within it"), (~is_held, _ORANGE, "Outside it")):
        axes.plot(values[some][which], truth[some][which], "o", ms=3, color=colour, label=label)
    if (least := min(truth.min(), values.min())) > 0 and truth.max() > 20 * truth.min():
        axes.set(xscale="log", yscale="log", ylim=(least / 2, 2 * max(truth.max(), values.max())))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.10g}")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    worst = (values - truth).abs().argsort(descending=True)[: 3 * _SHOWN].tolist()
    lines = (
        [f"Is {amount(truth[n].item())}", f"predicted {amount(values[n].item())}", _name(images, n)] for n in worst
    )
    gallery = formats.gallery((thumbnail_of(images, n), each) for n, each in zip(worst, lines, strict=True))
    plot = formats.image(figure, "True against predicted amounts")
    return Details(sentences, None, [plot, formats.text("h3", "The largest errors"), gallery])


def _of_masks(tested: Tested, figures: Mapping[str, Any], images: Split, splits: Splits) -> Details:
    assert splits.targets
    assert splits.targets.masks
    classes, ious, shares = splits.targets.masks.classes, figures["class_iou"], figures["class_share"]
    present = [number for number, share in enumerate(shares) if share]
    sentences = [f"{figures['pixel_accuracy']:.1%} of the labelled pixels get their class."]
    if absent := len(classes) - len(present):
        sentences.append(f"The mean leaves out the {absent} of {len(classes)} classes that no scored mask has.")
    rows = [[classes[n], f"{shares[n]:.1%}", f"{ious[n]:.1%}"] for n in present]
    each = class_ious(tested.predicted.double()).nanmean(1)
    order = each.nan_to_num(1).argsort().tolist()

    def shown(title: str, places: Iterable[int]) -> Iterator[str]:
        captions = {n: f"{_name(images, n)}: mIoU {each[n]:.1%}" for n in places}
        return _shown(title, captions, tested, images, splits)

    legend = Figure(figsize=(9.5, 0.15 + 0.27 * math.ceil(len(present) / 6)))
    handles = [Patch(color=tuple(overlays.CLASS_COLOURS[n] / 255)) for n in present]
    for text in legend.legend(
        handles, [printable(classes[n][:16]) for n in present], loc="center", ncols=6, frameon=False
    ).texts:
        text.set_parse_math(False)
    note = formats.note("Each row has an image, its true mask and the predicted one. Dark pixels have no label.")
    typical = order[max(_SHOWN, (len(order) - _SHOWN) // 2) :][:_SHOWN]
    pictures = [note, formats.image(legend, "The classes' colours"), *shown("Typical images", typical)]
    return Details(
        sentences, (["Class", "Pixels", "IoU"], rows), [*pictures, *shown("The worst images", order[:_SHOWN])]
    )


def _of_anomalies(tested: Tested, figures: Mapping[str, Any], images: Split, splits: Splits) -> Details:
    sentences = [
        f"The threshold is set for {100 * figures['stated_false_alarms']:g}% false alarms, by normal training images "
        "that were held out in turn."
    ]
    is_normal = splits.train.followed_by(splits.val).column("amounts") == 0
    groups = len(tested.folds.rows.groups[tested.folds.learning & is_normal].unique())
    if groups < (needed := math.ceil(1 / figures["stated_false_alarms"] - 1)):
        sentences.append(
            f"That rate needs {needed:,} different normal parts or scenes, and there are {groups:,}, so the true rate "
            "may be twice as high."
        )
    counts = {
        "false_alarms": (len(images) - figures["anomalies"], "normal"),
        "detected": (figures["anomalies"], "anomalous"),
    }
    for key, (count, kind) in counts.items():
        if count:
            low, high = (100 * end for end in figures[f"{key}_interval"])
            sentences.append(
                f"It flags {figures[key]:.1%} ({low:.1f} to {high:.1f}) of {counted(count, f'new {kind} image')}."
            )
    if figures["pixel_auroc"] is not None:
        sentences.append(
            f"Against the masks, the pixel AUROC is {figures['pixel_auroc']:.1%} and AUPRO is {figures['aupro']:.1%}."
        )
    if not len(images):
        return Details(sentences)
    scores, is_odd = tested.predicted[:, 0], tested.targets > 0
    figure = Figure(figsize=(9.5, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="Score. The line is the threshold", ylabel="Images")
    axes.hist([scores[~is_odd], scores[is_odd]], 30, color=[formats.BLUE, _ORANGE], label=["Normal", "Anomalous"])
    axes.axvline(1, color="black", lw=1)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    note = "Each row has an image, any true mask, and its heat map. Red is above the threshold, and yellow near it."
    pictures = [formats.image(figure, "The scores of normal and of anomalous images"), formats.note(note)]
    kinds = (
        ("Anomalies that it finds", is_odd & (scores > 1), -scores),
        ("Anomalies that it misses", is_odd & (scores <= 1), scores),
        ("False alarms", ~is_odd & (scores > 1), -scores),
    )
    for title, which, rank in kinds:
        captions = {n: f"{_name(images, n)}: score {scores[n]:.2f}" for n in _first(which, rank)}
        pictures += _shown(title, captions, tested, images, splits)
    return Details(sentences, None, pictures)


def _first(which: Tensor, rank: Tensor) -> list[int]:
    return rank.where(which, torch.inf).argsort()[: min(_SHOWN, int(which.sum()))].tolist()


def _shown(title: str, captions: Mapping[int, str], tested: Tested, images: Split, splits: Splits) -> Iterator[str]:
    assert splits.targets
    masks, is_heat, store = splits.targets.masks, splits.targets.task == ANOMALY, images.origin or images.store
    draw = overlays.with_heat if is_heat else overlays.with_mask
    yield formats.text("h3", title) if captions else ""
    for row, caption in captions.items():
        if isinstance(picture := store.reader(torch.tensor([row]))(row), UnreadableImage):
            continue
        panels = [photo := overlays.small(picture)]
        if masks and (name := store.name(row)) in masks:
            truth = masks.read(name, own_shape(picture))
            panels.append(draw(photo, (255 * ((truth != 0) & (truth != IGNORED)) if is_heat else truth).byte().numpy()))
        panels.append(draw(photo, tested.previews[row].numpy()))
        yield formats.image(overlays.side_by_side(*panels), caption) + formats.note(caption)


def _name(images: Split, row: int) -> str:
    return Path(images.namer("image")(row)).name
