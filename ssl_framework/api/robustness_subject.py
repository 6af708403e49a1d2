"""A classifier under a test of robustness, and its errors on each test set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from ssl_framework.api.inputs import Images, loader_for
from ssl_framework.augment import UNAUGMENTED, View
from ssl_framework.backbones import Backbone
from ssl_framework.console import announce, progress
from ssl_framework.data import Decoding, Split, corruptions
from ssl_framework.data.catalog import WHOLE, Catalog, number_labels
from ssl_framework.data.corruptions import Cell, Cells
from ssl_framework.data.inspection import looked_over
from ssl_framework.errors import InputError, setting
from ssl_framework.evaluation import Logistic, encode, fit_logistic
from ssl_framework.evaluation.features import encoded_batches
from ssl_framework.evaluation.robustness import Errors
from ssl_framework.evaluation.saved_classifier import Fitted
from ssl_framework.types import UNLABELLED

_OTHER_PENALTIES = (0.1, 10, 100)  # times the one that is best on clean images
# Corrupted images are crops already, and resizing them would soften the corruption.
_UNCROPPED = replace(UNAUGMENTED, crop_scale=(1, 1), crop_ratio=(1, 1))


@dataclass
class Subject:
    """An encoder with the heads to choose from, and the clean and corrupted images as it reads them."""

    encoder: Backbone
    heads: Sequence[Logistic]
    classes: Sequence[str]
    clean: Split
    cells: Cells
    limit: int | None

    def corruption_errors(self) -> tuple[Errors, Logistic, list[str]]:
        """The errors of the best head, that head, and the test sets that lack classes or images."""
        errors: dict[Cell, Tensor] = {}
        sizes, classes = {}, set(self.clean.labels.tolist())
        for cell, open_cell in progress(self.cells.items(), "Corruptions"):
            if split := corruptions.if_whole(open_cell):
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


def clean_images(fitted: Fitted, images: Images, decoding: Decoding) -> Split:
    """The test images for a fitted classifier. A source without a test part is used whole, unless it was trained on."""
    catalog, own = images.catalog(decoding, fitted.classes), images.identity
    part = images.split or next((name for name in ("val", "test") if name in catalog.parts), None)
    images.require_classes(catalog.classes)
    if part is None and (own is fitted.data or (isinstance(own, str) and own == str(fitted.data))):
        splits = images.labelled(decoding)
        catalog = Catalog({WHOLE: splits.val}, splits.classes)
    elif part is None:
        announce(f"Testing on all of {images.title}, so the classifier must not have learnt from those images.")
    labels = torch.cat([split.labels for split in catalog.select(part).values()]).unique().tolist()
    if unknown := {catalog.classes[label] for label in labels if label != UNLABELLED} - set(fitted.classes):
        raise InputError(f"{images.title} has the class {min(unknown)!r}, which the classifier lacks. Leave it out.")
    clean = reduce(Split.followed_by, catalog.with_classes(fitted.classes).select(part).values())
    if not (clean := clean.sample(images.max_samples, labelled=True)):
        raise InputError(f"The {part} part of {images.title} has no labels. Choose another with {setting('split')}.")
    return clean


def fit_heads(encoder: Backbone, train: Split, classes: int, several: bool) -> list[Logistic]:
    features = encode(encoder, loader_for(encoder, train)).to(encoder.mean.device)
    best = fit_logistic(features, classes)
    assert best.penalty is not None
    return [best, *(fit_logistic(features, classes, best.penalty * factor) for factor in _OTHER_PENALTIES if several)]
