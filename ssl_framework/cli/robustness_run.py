"""From the `robustness` command's flags to the content of robustness.json."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from ssl_framework import corruptions
from ssl_framework.augment import View
from ssl_framework.backbones import Backbone
from ssl_framework.cli.classifier import read_classifier
from ssl_framework.cli.encoding import choose_device, decoding_for, labelled_splits, loader_for, open_encoder
from ssl_framework.console import progress
from ssl_framework.corruptions import Cell
from ssl_framework.data import Decoding, Split, corrupted
from ssl_framework.data.catalog import number_labels
from ssl_framework.data.reading import looked_over
from ssl_framework.errors import InputError
from ssl_framework.evaluation import Logistic, encode, fit_logistic
from ssl_framework.evaluation.features import encoded_batches
from ssl_framework.evaluation.robustness import ALEXNET, Errors, summarize
from ssl_framework.types import UNLABELLED

_OTHER_PENALTIES = (0.1, 10, 100)  # times the one that is best on clean images
# Corrupted images are crops already, and resizing them would soften the corruption.
_WHOLE = View(crop_scale=(1, 1), crop_ratio=(1, 1), flip=0, jitter=0, grayscale=0, blur=0)


def measure(options: argparse.Namespace) -> dict[str, Any]:
    device = choose_device(options.device)
    source, heads, classes = read_classifier(options.classifier) if options.classifier else (options.encoder, [], [])
    if options.select and len(heads) == 1:
        raise InputError("--select needs heads to choose from. Use --encoder, or a linear run with several lrs.")
    encoder = open_encoder(str(source), options).to(device)
    other = open_encoder(options.baseline, options).to(device) if options.baseline else None
    tested = _Subject.of(encoder, options, heads if options.select else heads[:1], classes)
    is_imagenet = len(tested.classes) == 1000 and all(re.fullmatch(r"n\d{8}", name) for name in tested.classes)
    renditions = options.renditions and corrupted.by_class_name(options.renditions, tested.classes, tested.decoding)

    errors, chosen, cut = tested.corruption_errors()
    baseline, normalised_by = (ALEXNET, "AlexNet") if is_imagenet and options.corrupted else (None, None)
    if other is not None:
        baseline, normalised_by = _Subject.of(other, options).corruption_errors()[0], options.baseline
    summary = summarize(errors, baseline, is_cut=bool(cut))
    return {
        "encoder": options.encoder or options.classifier,
        "data": options.data,
        "max_samples": options.max_samples,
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
    def of(
        cls,
        encoder: Backbone,
        options: argparse.Namespace,
        heads: Sequence[Logistic] = (),
        classes: Sequence[str] = (),
    ) -> "_Subject":
        decoding = decoding_for(encoder, options)
        splits = labelled_splits(options, decoding)
        classes = classes or splits.classes
        labels = number_labels(splits.classes, classes)[splits.val.labels]
        if (labels == UNLABELLED).any():
            raise InputError(
                f"{options.data} has classes that the classifier lacks. Give the data that it was fitted on."
            )
        clean, cells = replace(splits.val, labels=labels), {}
        if options.corrupted:
            cells = corrupted.downloaded(options.corrupted, classes, decoding)
            next(iter(cells.values()))()  # so that other classes are refused before the work
        elif options.generate:
            cells = corrupted.generated(clean, encoder.image_size, options.seed)
        if options.select and not any(name in corruptions.VALIDATION for name, _ in cells):
            raise InputError(
                f"--select needs {', '.join(corruptions.VALIDATION)}, and {options.corrupted} has none of them."
            )
        heads = heads or _fit(encoder, splits.train, len(classes), options.select)
        return cls(encoder, heads, classes, clean, cells, decoding, options.max_samples)

    def corruption_errors(self) -> tuple[Errors, Logistic, list[str]]:
        """The errors of the best head, that head, and the test sets that have fewer images than others."""
        errors: dict[Cell, Tensor] = {}
        sizes = {}
        for cell, open_cell in progress(self.cells.items(), "Corruptions"):
            split = open_cell()
            errors[cell], sizes[cell] = self._errors(split, self.heads, _WHOLE), len(split)
        validation = [error for (name, _), error in errors.items() if name in corruptions.VALIDATION]
        best = int(torch.stack(validation).mean(0).argmin()) if validation else 0
        cut = [f"{n}/{s}" for (n, s), size in sizes.items() if size < max(sizes.values()) and n in corruptions.TEST]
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
        batches, wrong, count = (
            loader_for(self.encoder, split, views=[view] if view else ()),
            torch.zeros(len(heads)),
            0,
        )
        for (values, labels), _ in encoded_batches(self.encoder, batches, view):
            wrong += torch.stack([(head(values).argmax(1).cpu() != labels).sum() for head in heads])
            count += len(labels)
        return wrong.double() / count


def _fit(encoder: Backbone, train: Split, classes: int, several: bool) -> list[Logistic]:
    features = encode(encoder, loader_for(encoder, train)).to(encoder.mean.device)
    best = fit_logistic(features, classes)
    assert best.penalty is not None
    return [best, *(fit_logistic(features, classes, best.penalty * factor) for factor in _OTHER_PENALTIES if several)]
