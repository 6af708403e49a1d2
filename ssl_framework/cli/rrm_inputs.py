"""From the `rrm` command's encoders, files and recipes to their audits."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

import torch

from ssl_framework.augment import SIMCLR_VIEWS, View
from ssl_framework.backbones import Backbone
from ssl_framework.cli.encoding import decoding_for, labelled_splits, loader_for, open_encoder
from ssl_framework.console import announce
from ssl_framework.encoders import training_views
from ssl_framework.evaluation import Audit, encode, rrm_audit, rrm_audit_procedure
from ssl_framework.evaluation.rrm.settings import Settings
from ssl_framework.evaluation.rrm.trials import require_size
from ssl_framework.evaluation.task import ARRAYS, read_features_file, require_features_file
from ssl_framework.seeding import derive_seed, seeded

if TYPE_CHECKING:
    from ssl_framework.data import Splits


def planned_audits(
    options: argparse.Namespace, settings: Settings, device: torch.device
) -> dict[str, Callable[[], Audit]]:
    """By name, a function that audits each input. What is quick to check is checked first, for all."""
    for path in options.features:
        require_features_file(path)
    encoders = {source: open_encoder(source, options) for source in options.encoder}
    readers: dict[str, Callable[[], dict[str, Any]]] = {}
    splits_by = cache(partial(labelled_splits, options))
    for source, encoder in encoders.items():
        splits = splits_by(decoding_for(encoder, options))
        require_size(len(splits.train), len(splits.classes), settings, options.sweep_eta, options.copies)
        readers[source] = partial(
            _encoded, source, encoder, splits, max(options.copies, default=0), settings.seed, device
        )
    readers |= {path: partial(read_features_file, path) for path in options.features}
    shared = {name: getattr(options, name) for name in ("sweep_eta", "convergence", "random_labels")}

    def of_features(read: Callable[[], dict[str, Any]]) -> Audit:
        own = {name: getattr(options, name) for name in ("copies", "margin", "refit")}
        return rrm_audit(**read(), device=device, **shared, **own, **settings.recorded())

    audits: dict[str, Callable[[], Audit]] = {name: partial(of_features, read) for name, read in readers.items()}
    for recipe in options.recipe:
        from ssl_framework.cli.rrm_recipe import recipe_procedure  # it brings in Lightning

        procedure, splits = recipe_procedure(recipe, options, splits_by, settings.seed, device)
        require_size(len(splits.train), len(splits.classes), settings, options.sweep_eta, ())
        noise = {name: getattr(settings, name) for name in ("eta", "trials", "noise", "seed")}
        own: dict[str, Any] = {"class_names": splits.classes} | noise | shared
        audits[recipe] = partial(rrm_audit_procedure, procedure, splits.train.labels, splits.val.labels, **own)
    return audits


def _encoded(
    source: str, encoder: Backbone, splits: "Splits", copies: int, seed: int, device: torch.device
) -> dict[str, Any]:
    size = encoder.to(device).image_size
    announce(f"Encoding {len(splits.train) * (1 + copies) + len(splits.val):,} images at {size} px with {source}.")
    loader = partial(loader_for, encoder)
    train, test = encode(encoder, loader(splits.train)), encode(encoder, loader(splits.val))
    arguments = dict(zip(ARRAYS, (*train, *test), strict=True), class_names=splits.classes)
    if copies:
        augmented = arguments["augmented_features"] = torch.empty(copies, *train.values.shape)
        for copy, view in enumerate(islice(cycle(_full_size_views(source, size)), copies)):
            with seeded(seed, copy, device=device):
                batches = loader(splits.train, views=[view], seed=derive_seed(seed, copy))
                augmented[copy] = encode(encoder, batches, view).values
    encoder.cpu()
    return arguments


def _full_size_views(source: str, size: int) -> list[View]:
    """As in the paper, the augmentations of pretraining. Where those aren't known, SimCLR's."""
    views = [View(**settings) for settings in training_views(source) or ()] or SIMCLR_VIEWS
    views = [view for view in views if view.is_random] or views
    return [replace(view, size=size) for view in views if view.size == views[0].size]
