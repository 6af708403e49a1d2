"""From the shared flags to an encoder, and to batches that suit it."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ssl_framework.backbones import Backbone
from ssl_framework.cli.imports import import_users_module
from ssl_framework.encoders import load_encoder
from ssl_framework.errors import InputError

if TYPE_CHECKING:  # the data brings in Lightning, which a features file and an export don't need
    from ssl_framework.data import Decoding, Loader, Split, Splits


def choose_device(name: str | None) -> torch.device:
    usable = ["cpu", *(["cuda"] * torch.cuda.is_available()), *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if name is not None and name not in usable:
        raise InputError(f"There is no device {name!r} here. Choose from: {', '.join(usable)}.")
    return torch.device(name or ("cuda" if "cuda" in usable else "cpu"))


def open_encoder(source: str, options: argparse.Namespace) -> Backbone:
    for module in options.modules:
        import_users_module(module)
    return load_encoder(source, options.image_size, options.backbone)


def decoding_for(encoder: Backbone, options: argparse.Namespace) -> "Decoding":
    from ssl_framework.data import Decoding

    return Decoding(encoder.channels, options.value_range or encoder.value_range)


def labelled_splits(options: argparse.Namespace, decoding: "Decoding") -> "Splits":
    from ssl_framework.data.splitting import DEFAULT_ROOT, open_source

    root, part = options.data_root or DEFAULT_ROOT, getattr(options, "split", None)
    splits = open_source(options.data, root, options.labels, decoding=decoding, val_part=part)
    if not splits.classes:
        raise InputError(
            f"{options.data} has no labels, and this command needs them. Sort the images into class folders."
        )
    train, val = (split.sample(options.max_samples, labelled=True) for split in (splits.train, splits.val))
    return replace(splits, train=train, val=val)


def every_image(encoder: Backbone, options: argparse.Namespace) -> tuple[dict[str, "Split"], Sequence[str]]:
    """The parts of the data that --split selects, and its classes."""
    from ssl_framework.data.reading import looked_over
    from ssl_framework.data.sources import DEFAULT_ROOT, catalog_of

    labels = getattr(options, "labels", False)
    catalog = catalog_of(options.data, options.data_root or DEFAULT_ROOT, labels, decoding_for(encoder, options))
    return looked_over(catalog.select(options.split)), catalog.classes


def loader_for(encoder: Backbone, split: "Split", **options: Any) -> "Loader":
    from ssl_framework.data.loader import Loader, default_workers

    size = encoder.image_size
    # A CPU is fastest on batches that fit its cache.
    batch_size = 256 if encoder.mean.is_cuda else max(4, min(128, 2**18 // size**2))
    return Loader(split, batch_size, size, num_workers=default_workers(devices=1), **options)
