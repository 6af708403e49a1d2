"""From the `rrm` command's encoders and files to the arguments of `rrm_audit`."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

import torch

from ssl_framework.augment import SIMCLR_VIEWS, View
from ssl_framework.backbones import Backbone
from ssl_framework.checkpoint import load_encoder, training_views
from ssl_framework.cli.imports import import_users_module
from ssl_framework.console import announce
from ssl_framework.errors import InputError
from ssl_framework.evaluation import encode
from ssl_framework.evaluation.rrm.settings import Settings
from ssl_framework.evaluation.rrm.trials import require_size
from ssl_framework.evaluation.task import ARRAYS, read_features_file, require_features_file
from ssl_framework.seeding import derive_seed, seeded

if TYPE_CHECKING:
    from ssl_framework.data import Splits


def choose_device(name: str | None) -> torch.device:
    usable = ["cpu", *(["cuda"] * torch.cuda.is_available()), *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if name is not None and name not in usable:
        raise InputError(f"There is no device {name!r} here. Choose from: {', '.join(usable)}.")
    return torch.device(name or ("cuda" if "cuda" in usable else "cpu"))


def inputs(
    options: argparse.Namespace, settings: Settings, device: torch.device
) -> dict[str, Callable[[], dict[str, Any]]]:
    """By name, a function that reads or encodes each input. What is quick to check is checked first, for all."""
    for module in options.modules:
        import_users_module(module)
    for path in options.features:
        require_features_file(path)
    encoders = {source: load_encoder(source, options.image_size) for source in options.encoder}
    readers: dict[str, Callable[[], dict[str, Any]]] = {}
    if encoders:
        splits = _labelled_splits(options)
        require_size(len(splits.train), len(splits.classes), settings, options.sweep_eta, options.copies)
        for source, encoder in encoders.items():
            readers[source] = partial(
                _encoded, source, encoder, splits, max(options.copies, default=0), settings.seed, device
            )
    return readers | {path: partial(read_features_file, path) for path in options.features}


def _labelled_splits(options: argparse.Namespace) -> "Splits":
    from ssl_framework.data.sources import DEFAULT_ROOT, open_source  # brings in Lightning, which a file doesn't need

    splits = open_source(options.data, options.data_root or DEFAULT_ROOT)
    if not splits.classes:
        raise InputError(f"{options.data} has no labels, and the audit needs them. Sort the images into class folders.")
    train, val = (split.sample(options.max_samples, labelled=True) for split in (splits.train, splits.val))
    return replace(splits, train=train, val=val)


def _encoded(
    source: str, encoder: Backbone, splits: "Splits", copies: int, seed: int, device: torch.device
) -> dict[str, Any]:
    from ssl_framework.data.loader import Loader, default_workers

    size = encoder.to(device).image_size
    announce(f"Encoding {len(splits.train) * (1 + copies) + len(splits.val):,} images at {size} px with {source}.")
    # A CPU is fastest on batches that fit its cache.
    batch_size = 256 if device.type == "cuda" else max(4, min(128, 2**18 // size**2))
    loader = partial(Loader, batch_size=batch_size, image_size=size, num_workers=default_workers(devices=1))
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
    return [replace(view, size=size) for view in views if view.size == views[0].size]
