"""From the arguments that the functions share to an encoder, and to batches of images that suit it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ssl_framework.backbones import Backbone
from ssl_framework.console import announce
from ssl_framework.data import Decoding, Split, Splits, catalog_of, open_source, summary
from ssl_framework.data.catalog import Catalog
from ssl_framework.data.holding_out import holds_out_by_name
from ssl_framework.data.inspection import in_memory, looked_over
from ssl_framework.data.sources import DEFAULT_ROOT, Source, anchored, has_columns, require_table, title_of
from ssl_framework.data.sources.arrays import named_arrays
from ssl_framework.data.sources.columns import Table
from ssl_framework.distributed import first_rank_first
from ssl_framework.encoders.load import copy_encoder, load_encoder, own_checkpoint
from ssl_framework.errors import InputError, require_positive, setting
from ssl_framework.nn import Adaptation
from ssl_framework.storage.checkpoint import DATA, as_plain

Encoder = str | os.PathLike[str] | nn.Module
"""Whatever `load_encoder` takes, a `Run`, a `Backbone`, or a `Method`."""


def choose_device(name: str | torch.device | None) -> torch.device:
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    usable = ["cpu", *["cuda"] * torch.cuda.is_available(), *gpus, *["mps"] * torch.backends.mps.is_available()]
    if name is not None and str(name) not in usable:
        raise InputError(f"There is no device {name!r} here. Choose from: {', '.join(usable)}.")
    return torch.device(name or ("cuda" if "cuda" in usable else "cpu"))


def open_encoder(
    source: Encoder,
    image_size: int | None = None,
    backbone: str | None = None,
    backbone_args: dict[str, Any] | None = None,
    crop_share: float | None = None,
) -> Backbone:
    """An encoder in memory is copied, so that the caller's keeps its device and its mode."""
    args = as_plain(backbone_args or {}, "backbone_args")
    if own := args.keys() & {"source", "encoder", "image_size", "backbone", "crop_share"}:
        raise InputError(f"{min(own)} isn't an argument of the network. Take it out of {setting('backbone_args')}.")
    if isinstance(source, str | os.PathLike):
        encoder = load_encoder(source, image_size, backbone, crop_share, **args)
    else:
        encoder = copy_encoder(_backbone_of(source), image_size, crop_share, **args)
        adaptation = getattr(source, "adaptation", None)
        if isinstance(adaptation, Adaptation) and adaptation.checks and not source.learns_from_labels:
            announce("A method holds its last encoder. For the best one of its adaptation, pass the run or checkpoint.")
    if backbone not in (None, encoder.spec["name"]):
        announce(f"Ignoring {setting('backbone')} for {name_of(source)}, which names its own: {encoder.spec['name']}.")
    return encoder


def name_of(source: Encoder) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else _backbone_of(source).spec["name"]


def _backbone_of(module: object) -> Backbone:
    if not isinstance(backbone := getattr(module, "encoder", module), Backbone):
        raise InputError(
            f"An encoder is a path, a run, a Backbone or a Method, not a {type(module).__name__}. For a network of "
            "your own, use register_backbone and build_backbone."
        )
    return backbone


def several(given: Any) -> list[Any]:
    """An argument that takes one value or a list of them, as a list."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


@dataclass(frozen=True)
class Images:
    """A source of images, with the arguments that say how to read it."""

    source: Source
    labels: bool | None
    value_range: Sequence[float] | None
    root: str | os.PathLike[str] | None
    split: str | None = None
    max_samples: int | None = None
    table: Table = field(default_factory=Table)
    by_name: bool = True

    def __post_init__(self) -> None:
        require_positive(max_samples=self.max_samples)

    @property
    def title(self) -> str:
        return title_of(self.source)

    @property
    def identity(self) -> object:
        """The source, with a path spelt so that it means the same in any directory."""
        return anchored(self.title) if isinstance(self.source, str | os.PathLike) else self.source

    def decoding(self, encoder: Backbone) -> Decoding:
        return Decoding(encoder.channels, encoder.value_range if self.value_range is None else self.value_range)

    def catalog(self, decoding: Decoding, known: Sequence[str] = ()) -> Catalog:
        require_table(self.table, self.source)
        root = os.fspath(self.root or DEFAULT_ROOT)
        return first_rank_first(lambda: catalog_of(self.source, root, self.labels, decoding, known, self.table))

    def describe(self, catalog: Catalog, used: Mapping[str, Split]) -> None:
        unused = {name: len(split) for name, split in catalog.parts.items() if name not in used}
        announce(summary.of_parts(self.title, used, None if self.labels is False else catalog.classes, unused))

    def split_as_for(self, *encoders: object) -> "Images":
        """Hold images out by position if one of these runs did, or it could be tested on its own training images."""
        for checkpoint in (own_checkpoint(each) for each in encoders if isinstance(each, str | os.PathLike)):
            if not holds_out_by_name(checkpoint.get(DATA)):
                return replace(self, by_name=False)
        return self

    def parts(self, encoder: Backbone) -> tuple[dict[str, Split], Sequence[str]]:
        """Every image of the part `split`, or of all parts, and the classes."""
        catalog = self.catalog(self.decoding(encoder))
        self.describe(catalog, parts := looked_over(catalog.select(self.split)))
        return parts, catalog.classes

    def labelled(self, decoding: Decoding, multi_label: bool = False, pooled: bool = False) -> Splits:
        """The labelled images to train on, and those of the part `split` to test on. `pooled` is the summary's."""
        root = os.fspath(self.root or DEFAULT_ROOT)
        options: dict[str, Any] = {"val_part": self.split, "needs_labels": True, "preload": self.max_samples is None}
        options |= {"table": self.table, "by_name": self.by_name}
        splits = first_rank_first(lambda: open_source(self.source, root, self.labels, decoding=decoding, **options))
        self.require_classes(splits.classes)
        if splits.label_sets is not None and not multi_label:
            problem = f"The images of {self.title} can have several labels, which only `evaluate` takes."
            raise InputError(f"{problem} Give each image one label, or choose one column of labels.")
        announce(summary.of_splits(self.title, splits, pooled))
        samples = (split.sample(self.max_samples, labelled=True) for split in (splits.train, splits.val))
        train, val = samples if options["preload"] else map(in_memory, samples)
        return replace(splits, train=train, val=val)

    def require_classes(self, classes: Sequence[str]) -> None:
        if not classes:
            fix = "Give (images, labels)." if named_arrays(self.source) else "Sort it into class folders."
            fix = f"Name their column with {setting('label_column')}." if has_columns(self.source) else fix
            raise InputError(f"{self.title} has no labels, and this command needs them. {fix}")
