"""From the `robustness` command's flags to the content of robustness.json."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from ssl_framework import corruptions
from ssl_framework.augment import UNAUGMENTED, View
from ssl_framework.backbones import Backbone
from ssl_framework.cli.classifier import Saved, read_classifier
from ssl_framework.cli.encoding import choose_device, decoding_for, labelled_splits, loader_for, open_encoder
from ssl_framework.console import announce, progress
from ssl_framework.corruptions import Cell
from ssl_framework.data import Decoding, Split, corrupted, corrupting
from ssl_framework.data.catalog import WHOLE, Catalog, number_labels
from ssl_framework.data.reading import looked_over
from ssl_framework.data.sources import DEFAULT_ROOT, anchored, catalog_of
from ssl_framework.errors import InputError
from ssl_framework.evaluation import Logistic, encode, fit_logistic
from ssl_framework.evaluation.features import encoded_batches
from ssl_framework.evaluation.robustness import ALEXNET, Errors, summarize
from ssl_framework.types import UNLABELLED

_OTHER_PENALTIES = (0.1, 10, 100)  # times the one that is best on clean images
# Corrupted images are crops already, and resizing them would soften the corruption.
_UNCROPPED = replace(UNAUGMENTED, crop_scale=(1, 1), crop_ratio=(1, 1))


def measure(options: argparse.Namespace) -> dict[str, Any]:
    tested = _Subject.of(options.encoder or options.classifier, options)
    other = _Subject.of(options.baseline, options) if options.baseline else None
    is_imagenet = len(tested.classes) == 1000 and all(re.fullmatch(r"n\d{8}", name) for name in tested.classes)
    renditions = options.renditions and corrupted.by_class_name(options.renditions, tested.classes, tested.decoding)

    errors, chosen, cut = tested.corruption_errors()
    baseline, normalised_by = (ALEXNET, "AlexNet") if is_imagenet and options.corrupted else (None, None)
    if other is not None:
        baseline, normalised_by = other.corruption_errors()[0], options.baseline
    summary = summarize(errors, baseline, is_cut=bool(cut))
    return {
        "encoder": options.encoder or options.classifier,
        "data": options.data,
        "max_samples": options.max_samples,
        "clean_images": len(tested.clean),
        "generated": options.generate,
        "penalty": chosen.penalty,
        "lr": chosen.lr,
        "selected_on_validation_corruptions": options.select,
        "normalised_by": normalised_by,
        "clean_error": errors.clean,
        **(summary if errors.corrupted else summary | {"partial": None}),
        "cut": cut,
        "renditions": tested.rendition_error(renditions, chosen, is_imagenet) if renditions else None,
    }


@dataclass
class _Subject:
    """An encoder with the heads to choose from, and the images as it reads them."""

    encoder: Backbone
    heads: Sequence[Logistic]
    classes: Sequence[str]
    clean: Split
    cells: corrupted.Cells
    decoding: Decoding
    limit: int | None

    @classmethod
    def of(cls, source: str, options: argparse.Namespace) -> "_Subject":
        saved = read_classifier(source) if options.classifier else None
        encoder = open_encoder(str(saved.encoder) if saved else source, options).to(choose_device(options.device))
        decoding = decoding_for(encoder, options)
        if saved is None:
            splits = labelled_splits(options, decoding)
            clean, classes = splits.val, splits.classes
        elif options.select and len(saved.heads) == 1:
            raise InputError("--select needs heads to choose from. Use --encoder, or a linear run with several lrs.")
        else:
            clean, classes = _clean_images(saved, options, decoding), saved.classes
        cells = {}
        if options.corrupted:
            cells = corrupted.downloaded(options.corrupted, classes, decoding)
        elif options.generate:
            cells = corrupting.generated(clean, encoder.image_size, options.seed)
        if options.select and not any(name in corruptions.VALIDATION for name, _ in cells):
            raise InputError(
                f"--select needs {', '.join(corruptions.VALIDATION)}, and {options.corrupted} has none of them."
            )
        if saved is None:
            heads = _fit(encoder, splits.train, len(classes), options.select)
        else:
            heads = saved.heads if options.select else saved.heads[:1]
        return cls(encoder, heads, classes, clean, cells, decoding, options.max_samples)

    def corruption_errors(self) -> tuple[Errors, Logistic, list[str]]:
        """The errors of the best head, that head, and the test sets that lack classes or images."""
        errors: dict[Cell, Tensor] = {}
        sizes, classes = {}, set(self.clean.labels.tolist())
        for cell, open_cell in progress(self.cells.items(), "Corruptions"):
            if split := corrupted.if_whole(open_cell):
                errors[cell] = self._errors(split, self.heads, _UNCROPPED)
                sizes[cell] = len(split) if classes <= set(split.labels.tolist()) else -1
        validation = [error for (name, _), error in errors.items() if name in corruptions.VALIDATION]
        best = int(torch.stack(validation).mean(0).argmin()) if validation else 0
        cut = [f"{n}/{s}" for (n, s), size in sizes.items() if size < max(0, *sizes.values()) and n in corruptions.TEST]
        clean = self._errors(self.clean, self.heads)[best].item()
        return Errors(clean, {cell: error[best].item() for cell, error in errors.items()}), self.heads[best], cut

    def rendition_error(self, split: Split, head: Logistic, is_imagenet: bool) -> dict[str, Any]:
        """With the logits restricted to the renditions' classes before the argmax."""
        present = allowed = set(split.labels.tolist()) - {UNLABELLED}
        if is_imagenet:
            names = (files("timm.data") / "_info/imagenet_r_synsets.txt").read_text().split()
            imagenet_r = set(number_labels(names, self.classes).tolist())
            allowed = imagenet_r if present <= imagenet_r else present
        bias = torch.full_like(head.bias, -torch.inf)
        bias[list(allowed)] = head.bias[list(allowed)]
        error = self._errors(split, [head._replace(bias=bias)]).item()
        return {"error": error, "classes": len(allowed), "partial": present != allowed}

    def _errors(self, split: Split, heads: Sequence[Logistic], view: View | None = None) -> Tensor:
        (split,) = looked_over({"": split.sample(self.limit, labelled=True)}).values()
        view = view and replace(view, size=self.encoder.image_size)
        batches = loader_for(self.encoder, split, views=[view] if view else ())
        wrong, count = torch.zeros(len(heads)), 0
        for (values, labels), _ in encoded_batches(self.encoder, batches, view):
            wrong += torch.stack([(head(values).argmax(1).cpu() != labels).sum() for head in heads])
            count += len(labels)
        return wrong.double() / count


def _clean_images(saved: Saved, options: argparse.Namespace, decoding: Decoding) -> Split:
    """The test images for a fitted classifier. A source without a test part is one, unless it learnt from that."""
    catalog = catalog_of(options.data, options.data_root or DEFAULT_ROOT, options.labels, decoding, saved.classes)
    part = options.split or next((name for name in ("val", "test") if name in catalog.parts), None)
    if not catalog.classes:
        raise InputError(f"{options.data} has no labels, and this command needs them. Sort it into class folders.")
    if part is None and anchored(options.data) == saved.data:
        splits = labelled_splits(options, decoding)
        catalog = Catalog({WHOLE: splits.val}, splits.classes)
    elif part is None:
        announce(f"Testing on all of {options.data}, so the classifier must not have learnt from those images.")
    labels = torch.cat([split.labels for split in catalog.select(part).values()]).unique().tolist()
    if unknown := {catalog.classes[label] for label in labels if label != UNLABELLED} - set(saved.classes):
        raise InputError(f"{options.data} has the class {min(unknown)!r}, which the classifier lacks. Leave it out.")
    clean = reduce(Split.followed_by, catalog.with_classes(saved.classes).select(part).values())
    if not (clean := clean.sample(options.max_samples, labelled=True)):
        raise InputError(f"The {part} part of {options.data} has no labels. Choose another with --split.")
    return clean


def _fit(encoder: Backbone, train: Split, classes: int, several: bool) -> list[Logistic]:
    features = encode(encoder, loader_for(encoder, train)).to(encoder.mean.device)
    best = fit_logistic(features, classes)
    assert best.penalty is not None
    return [best, *(fit_logistic(features, classes, best.penalty * factor) for factor in _OTHER_PENALTIES if several)]
