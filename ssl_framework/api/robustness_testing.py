"""`robustness`: a classifier's errors on corrupted images and renditions, as text, as robustness.json and as a page."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from ssl_framework.api.inputs import Encoder, Images, choose_device, name_of, open_encoder
from ssl_framework.api.predicting import open_classifier
from ssl_framework.api.results import Place, Result, writable_folder
from ssl_framework.api.scoring import Scores
from ssl_framework.console import announce
from ssl_framework.data import Decoding, Split, corruptions
from ssl_framework.data.catalog import WHOLE, Catalog
from ssl_framework.data.corruptions import SEVERITIES
from ssl_framework.data.sources import Source
from ssl_framework.data.sources.columns import Column, Table
from ssl_framework.errors import InputError, require_between, setting
from ssl_framework.evaluation import formats
from ssl_framework.evaluation.robustness import ALEXNET, Subject, fit_heads, summarize
from ssl_framework.evaluation.saved_classifier import Fitted
from ssl_framework.types import UNLABELLED

HEADER = ("Corruption", "Error", "CE", "Relative CE")


@dataclass(frozen=True, eq=False, repr=False)
class Robustness(Result):
    """The result of `robustness`, with the keys of robustness.json as attributes."""

    encoder: str
    data: str
    max_samples: int | None
    clean_images: int
    generated: bool
    penalty: float | None
    lr: float | None
    selected_on_validation_corruptions: bool
    normalised_by: str | None
    clean_error: float
    mean_error: float | None
    mce: float | None
    mrce: float | None
    partial: dict[str, Any] | None
    corruptions: dict[str, dict[str, Any]]
    cut: list[str]
    renditions: dict[str, Any] | None
    format = 1

    def save(self, out: Place) -> None:
        """Write robustness.json and robustness.html to a folder."""
        formats.write_json(writable_folder(out) / "robustness.json", self._content())
        formats.write_page(writable_folder(out) / "robustness.html", "Robustness", self._html())

    def _text(self) -> str:
        return "\n".join([formats.text_table(HEADER, self._rows()), *self._notes()])

    def _html(self) -> Iterator[str]:
        yield formats.text("h2", self.encoder)
        yield from (formats.text("p", note, "finding") for note in self._notes())
        yield formats.table(HEADER, self._rows())
        if self.corruptions:
            yield formats.image(self._heat_map(), "The error for each corruption and severity")

    def _rows(self) -> Iterator[list[str]]:
        yield ["Clean", _percent(self.clean_error), "", ""]
        if self.corruptions:
            for name, row in self.corruptions.items():
                yield [_title(name, row), *(_percent(row[key]) for key in ("error", "ce", "relative_ce"))]
            means = self.partial or vars(self)
            title = f"Partial mean of {len(means['over'])}" if self.partial else "Mean of the 15"
            yield [title, *(_percent(means[key]) for key in ("mean_error", "mce", "mrce"))]
        if renditions := self.renditions:
            yield [f"Renditions of {renditions['classes']:,} classes", _percent(renditions["error"]), "", ""]

    def _notes(self) -> Iterator[str]:
        if self.generated:
            yield "These corruptions were generated from your images, so the errors don't compare with published ones."
        if self.selected_on_validation_corruptions:
            head = f"lr {self.lr:g}" if self.lr else f"penalty {self.penalty:.1g}"
            yield f"The head ({head}) was chosen on corruptions of the same test images, so its errors are optimistic."
        if partial := self.partial:
            cut = ", ".join([*partial["missing"], *self.cut][:3])
            count = len(partial["missing"]) + len(self.cut)
            yield f"The data is partial: {count} of its sets are missing or short, such as {cut}. There is no mCE."
        if (self.renditions or {}).get("partial"):
            yield "The renditions are partial: some of ImageNet-R's 200 classes have no images."
        if self.corruptions:
            by = self.normalised_by
            yield f"CE is relative to {by}." if by else f"For CE, give another encoder as {setting('baseline')}."
            if by and any(row["ce"] is not None and row["relative_ce"] is None for row in self.corruptions.values()):
                yield "Where a corruption doesn't hurt the baseline there is no relative CE, and then no mean of them."

    def _heat_map(self) -> Figure:
        rows = self.corruptions
        errors = np.array([row["errors"] for row in rows.values()], float)
        figure = Figure(figsize=(7, 1.1 + 0.28 * len(rows)), layout="constrained")
        title = "Top-1 error, %" + " (generated corruptions)" * self.generated
        axes = figure.add_subplot(title=title, xlabel="Severity")
        axes.imshow(errors, cmap="OrRd", vmin=0, vmax=1, aspect="auto")
        axes.set_xticks(range(len(SEVERITIES)), list(map(str, SEVERITIES)))
        axes.set_yticks(range(len(rows)), [_title(name, row) for name, row in rows.items()])
        for (y, x), error in np.ndenumerate(errors):
            label = "missing" if np.isnan(error) else f"{100 * error:.0f}"
            axes.text(x, y, label, ha="center", va="center", color="white" if error > 0.65 else "black", size=9)
        return figure


def _title(name: str, row: Mapping[str, Any]) -> str:
    return name.replace("_", " ") + " (validation)" * row["validation"]


def _percent(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def robustness(
    encoder: Encoder | None = None,
    data: Source | None = None,
    *,
    classifier: Place | Scores | None = None,
    corrupted: Place | None = None,
    generate: bool = False,
    renditions: Place | None = None,
    baseline: Encoder | Scores | None = None,
    select: bool = False,
    out: Place | None = None,
    split: str | None = None,
    max_samples: int | None = None,
    seed: int = 0,
    image_size: int | None = None,
    backbone: str | None = None,
    backbone_args: dict[str, Any] | None = None,
    crop_share: float | None = None,
    labels: bool | None = None,
    value_range: tuple[float, float] | None = None,
    path_column: Column | None = None,
    label_column: Column | None = None,
    split_column: Column | None = None,
    image_folder: Place | None = None,
    data_root: Place | None = None,
    device: str | None = None,
) -> Robustness:
    """Measure a linear classifier's error on corrupted images and on renditions.

    Args:
        encoder: A run, checkpoint or export, hf/OWNER/NAME, a pretrained timm/NAME, or another project's checkpoint.
        data: Labelled images: a dataset's name, a folder, a manifest, an array file or tar shards.
        classifier: In place of an encoder: the result of `evaluate` or its folder, or a linear or finetune run.
        corrupted: A folder with ImageNet-C's folders, or CIFAR-10-C's arrays.
        generate: Corrupt the data's own test images on the fly. This is the default if there is no other test set.
        renditions: ImageNet-R, or any folders of some of the classes.
        baseline: Another encoder or classifier, whose errors normalise the corruption errors.
        select: Choose the classifier's penalty or lr on the validation corruptions.
        out: A folder for robustness.json and robustness.html.
        split: The clean part to test on. By default val, or else test.
        max_samples: The most images to take from each split and each test set. By default all.
        seed: Decides the generated corruptions.
        image_size: The side of the images. By default the encoder's own.
        backbone: The network of another project's checkpoint, if its weights don't reveal it.
        backbone_args: Arguments of the network, such as {num_heads: 12}. mean and std replace its normalisation.
        crop_share: The share of an image's shorter side to keep, up to 1. By default the encoder's own.
        labels: Whether a folder's subfolders are classes. By default its layout decides.
        value_range: The values that become black and white in deep images. By default the encoder's own.
        path_column: A table's column of images, by title or number. By default its content decides.
        label_column: A table's column of labels. By default the one called label, class, category or target.
        split_column: A table's column that says train, val or test.
        image_folder: The folder that has a table's images. By default the table's own.
        data_root: Where named datasets are kept. By default ~/.cache/ssl-framework.
        device: cpu, cuda, cuda:N or mps. By default a CUDA GPU if there is one.
    """
    require_between(0, seed=seed)
    if data is None or (encoder is None) == (classifier is None):
        raise InputError(f"Give {setting('data')}, and either {setting('encoder')} or {setting('classifier')}.")
    if corrupted and generate:
        raise InputError(f"Give either {setting('corrupted')} or {setting('generate')}, and not both.")
    generate = generate or not (corrupted or renditions)
    if (select or baseline is not None) and not (corrupted or generate):
        fix = f"Add {setting('corrupted', 'DIR')} or {setting('generate')}."
        raise InputError(f"{setting('select')} and {setting('baseline')} need corruptions. {fix}")
    if classifier is not None and (image_size or backbone or backbone_args):
        options = f"{setting('backbone_args')}, {setting('image_size')} and {setting('backbone')}"
        raise InputError(f"{options} go with an encoder, not a classifier.")
    table = Table(path_column, label_column, split_column, image_folder)
    images, where = Images(data, labels, value_range, data_root, split, max_samples, table), choose_device(device)
    folder = None if out is None else writable_folder(out)

    def subject(source: Any) -> Subject:
        fitted = None if classifier is None else open_classifier(source)
        network = open_encoder(
            fitted.encoder if fitted else source, image_size, backbone, backbone_args, crop_share
        ).to(where)
        decoding, cells = images.decoding(network), {}
        if fitted is None:
            splits = images.split_as_for(encoder, baseline).labelled(decoding)
            clean, classes = splits.val, splits.classes
        elif fitted.multi_label:
            raise InputError("Robustness is measured by top-1 error, so it needs a classifier with one class an image.")
        elif select and len(fitted.heads) == 1:
            fix = f"Use {setting('encoder')}, or a linear run with several lrs."
            raise InputError(f"{setting('select')} needs heads to choose from. {fix}")
        else:
            clean, classes = _clean_images(fitted, images, decoding), fitted.classes
        if corrupted:
            cells = corruptions.downloaded(corrupted, classes, decoding)
        elif generate:
            cells = corruptions.generated(clean, network.image_size, seed, network.framing)
        if select and not any(name in corruptions.VALIDATION for name, _ in cells):
            raise InputError(f"{setting('select')} needs one of {', '.join(corruptions.VALIDATION)} in {corrupted}.")
        heads = fitted.heads if fitted else fit_heads(network, splits.train, len(classes), select)
        return Subject(network, heads if select else heads[:1], classes, clean, cells, max_samples)

    given = encoder if classifier is None else classifier
    tested, other = subject(given), None if baseline is None else subject(baseline)
    is_imagenet = len(tested.classes) == 1000 and all(re.fullmatch(r"n\d{8}", name) for name in tested.classes)
    drawn = renditions and corruptions.by_class_name(renditions, tested.classes, images.decoding(tested.encoder))
    errors, chosen, cut = tested.corruption_errors()
    reference, normalised_by = (ALEXNET, "AlexNet") if is_imagenet and corrupted else (None, None)
    if other is not None:
        reference, normalised_by = other.corruption_errors()[0], _name(baseline)
    summary: Any = summarize(errors, reference, is_cut=bool(cut)) | ({} if errors.corrupted else {"partial": None})
    result = Robustness(
        encoder=_name(given),
        data=images.title,
        max_samples=max_samples,
        clean_images=len(tested.clean),
        generated=generate,
        penalty=chosen.penalty,
        lr=chosen.lr,
        selected_on_validation_corruptions=select,
        normalised_by=normalised_by,
        clean_error=errors.clean,
        cut=cut,
        renditions=tested.rendition_error(drawn, chosen, is_imagenet) if isinstance(drawn, Split) else None,
        **summary,
    )
    if folder is not None:
        result.save(folder)
    return result


def _name(source: Any) -> str:
    return source.encoder if isinstance(source, Scores) else name_of(source)


def _clean_images(fitted: Fitted, images: Images, decoding: Decoding) -> Split:
    """The test images for a fitted classifier. A source without a test part is used whole, unless it was trained on."""
    catalog, own = images.catalog(decoding, fitted.classes), images.identity
    part = images.split or next((name for name in ("val", "test") if name in catalog.parts), None)
    images.require_classes(catalog.classes)
    if part is None and (own is fitted.data or (isinstance(own, str) and own == str(fitted.data))):
        splits = replace(images, by_name=fitted.by_name).labelled(decoding)
        catalog = Catalog({WHOLE: splits.val}, splits.classes)
    else:
        images.describe(catalog, catalog.select(part))
        if part is None:
            announce(f"Testing on all of {images.title}, so the classifier must not have learnt from those images.")
    labels = torch.cat([split.labels for split in catalog.select(part).values()]).unique().tolist()
    if unknown := {catalog.classes[label] for label in labels if label != UNLABELLED} - set(fitted.classes):
        raise InputError(f"{images.title} has the class {min(unknown)!r}, which the classifier lacks. Leave it out.")
    clean = reduce(Split.followed_by, catalog.with_classes(fitted.classes).select(part).values())
    if not (clean := clean.sample(images.max_samples, labelled=True)):
        raise InputError(f"The {part} part of {images.title} has no labels. Choose another with {setting('split')}.")
    return clean
