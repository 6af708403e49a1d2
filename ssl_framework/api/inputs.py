"""Opens an encoder, a classifier and a source of images, by the options that the functions share."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor, nn

from ssl_framework.api.options import EncoderOptions, FeatureOptions
from ssl_framework.augment import View
from ssl_framework.backbones import Backbone
from ssl_framework.console import announce
from ssl_framework.data import Decoding, Split, Splits, catalog_of, open_source, summary
from ssl_framework.data.catalog import TRAINING_PARTS, Catalog
from ssl_framework.data.holding_out import holds_out_by_name
from ssl_framework.data.inspection import in_memory, looked_over
from ssl_framework.data.seen import are_in
from ssl_framework.data.sources import (
    DEFAULT_ROOT,
    SEVERAL_LABELS,
    Source,
    anchored,
    has_columns,
    require_table,
    title_of,
)
from ssl_framework.data.sources.arrays import named_arrays
from ssl_framework.data.targets import ANOMALY, Asked
from ssl_framework.distributed import first_rank_first
from ssl_framework.encoders.export import HEAD, saved_export
from ssl_framework.encoders.load import copy_encoder, read_encoder
from ssl_framework.errors import InputError, require_positive, setting
from ssl_framework.evaluation.folds import Rows, moved_to
from ssl_framework.evaluation.saved_classifier import Fitted, read_classifier, training_source
from ssl_framework.evaluation.tasks.patch_task import PatchTask
from ssl_framework.nn import Adaptation
from ssl_framework.options import given, options_of
from ssl_framework.reports.evaluation import TaskScores
from ssl_framework.storage.checkpoint import DATA, HEADER, as_plain
from ssl_framework.storage.locations import Table
from ssl_framework.types import UNLABELLED, ChosenRange

Encoder = str | os.PathLike[str] | nn.Module
"""Whatever `load_encoder` takes, a `Run`, a `Backbone`, or a `Method`."""


def choose_device(name: str | torch.device | None) -> torch.device:
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    usable = ["cpu", *["cuda"] * torch.cuda.is_available(), *gpus, *["mps"] * torch.backends.mps.is_available()]
    if name is not None and str(name) not in usable:
        raise InputError(f"There is no device {name!r} here. Choose from: {', '.join(usable)}.")
    return torch.device(name or ("cuda" if "cuda" in usable else "cpu"))


def several(given: Any) -> list[Any]:
    """An argument that takes one value or a list of them, as a list."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


@dataclass(frozen=True)
class OpenEncoder:
    """An encoder's network, with what its checkpoint recorded.

    Attributes:
        name: As the user gave it.
        by_name: Whether its run held images out by name, or else by position.
        views: The views that it was pretrained with, or their settings.
        trained_on: The source that its run learnt from, if the checkpoint has no record of the images.
        has_head: Whether a classifier came with it.
    """

    network: Backbone
    name: str
    by_name: bool = True
    views: Sequence[View | dict[str, Any]] = ()
    trained_on: str | None = None
    has_head: bool = False


def open_encoder(source: Encoder, options: EncoderOptions) -> OpenEncoder:
    """A file is read once. An encoder in memory is copied, so that the caller's keeps its device and its mode."""
    chosen = given(options, EncoderOptions)
    args = as_plain(chosen.pop("backbone_args", {}), "backbone_args")
    if own := args.keys() & {"source", "encoder", *options_of(EncoderOptions)}:
        raise InputError(f"{min(own)} isn't an argument of the network. Take it out of {setting('backbone_args')}.")
    opened = _read(source, chosen | args) if isinstance(source, str | os.PathLike) else _copy(source, chosen | args)
    if options.get("backbone") not in (None, own_name := opened.network.spec["name"]):
        announce(f"Ignoring {setting('backbone')} for {opened.name}, which names its own: {own_name}.")
    return opened


def _read(source: str | os.PathLike[str], arguments: dict[str, Any]) -> OpenEncoder:
    network, checkpoint = read_encoder(source, **arguments)
    header, export = checkpoint.get(HEADER, {}), saved_export(source)
    return OpenEncoder(
        network,
        os.fspath(source),
        by_name=holds_out_by_name(checkpoint.get(DATA)),
        views=header.get("views") or (),
        trained_on=None if "trained_on" in header else training_source(checkpoint),
        has_head=(export / HEAD).is_file() if export else "heads" in header,
    )


def _copy(module: nn.Module, arguments: dict[str, Any]) -> OpenEncoder:
    if not isinstance(backbone := getattr(module, "encoder", module), Backbone):
        raise InputError(
            f"An encoder is a path, a run, a Backbone or a Method, not a {type(module).__name__}. For a network of "
            "your own, use register_backbone and build_backbone."
        )
    network = copy_encoder(backbone, **{name: value for name, value in arguments.items() if name != "backbone"})
    adaptation = getattr(module, "adaptation", None)
    if isinstance(adaptation, Adaptation) and adaptation.checks and not module.learns_from_labels:
        announce("A method holds its last encoder. For the best one of its adaptation, pass the run or checkpoint.")
    views, has_head = getattr(module, "views", ()), hasattr(module, "classify")
    return OpenEncoder(network, backbone.spec["name"], views=views, has_head=has_head)


def open_classifier(source: object, options: EncoderOptions) -> Fitted:
    """The classifier of a result of `evaluate` or of a path, with an encoder that the caller may change."""
    if isinstance(source, TaskScores):
        if (fitted := source._fitted) is None:
            raise InputError("Those scores come from features, so they have no encoder. Evaluate an encoder.")
    elif isinstance(source, str | os.PathLike):
        fitted = read_classifier(source)
    else:
        raise InputError(
            f"A classifier is the result of `learn` or `evaluate`, a run or a path, not a {type(source).__name__}."
        )
    if isinstance(fitted.task, PatchTask) and (options.get("crop_share") or options.get("whole_image") is False):
        raise InputError("A mask or a heat map covers the whole image. Leave out the options that crop it.")
    return fitted._replace(encoder=open_encoder(fitted.encoder, options).network)


@dataclass(frozen=True)
class Images:
    """A source of images, and how a job reads it.

    Attributes:
        data: It is None if the job has only stored features.
        split: The part to test on, or the only part to read.
        max_samples: The most labelled images to take from each split.
        pooled: Whether the job cross-validates a source that has no split.
        asked: The task, if the job takes labels other than one class for each image.
        by_name: Whether to hold images out by name, or else by position.
        may_choose: As in `Decoding`. A fitted head needs the range that it was fitted with.
    """

    data: Source | None
    options: FeatureOptions
    split: str | None = None
    max_samples: int | None = None
    pooled: bool = False
    asked: Asked | None = None
    by_name: bool = True
    may_choose: bool = False
    _chosen: dict[Decoding, Decoding] = field(default_factory=dict)  # copies share it
    _labelled: dict[Decoding, Splits] = field(default_factory=dict, init=False)
    _unsampled: dict[Decoding, Splits] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        require_positive(max_samples=self.max_samples)

    @property
    def source(self) -> Source:
        return "" if self.data is None else self.data

    @property
    def title(self) -> str:
        return title_of(self.source)

    @property
    def identity(self) -> object:
        """The source, with a path spelt so that it means the same in any directory."""
        return anchored(self.title) if isinstance(self.source, str | os.PathLike) else self.source

    @property
    def table(self) -> Table:
        return cast(Table, given(self.options, Table))

    @property
    def _root(self) -> str:
        return os.fspath(self.options.get("data_root") or DEFAULT_ROOT)

    def is_same(self, other: object) -> bool:
        """Whether `other` is the `identity` of this source."""
        own = self.identity
        return own is other or (isinstance(own, str) and isinstance(other, str) and own == other)

    def decoding(self, encoder: Backbone) -> Decoding:
        """How `encoder` reads images. Once this source is open, that includes the range that was chosen for it."""
        value_range: Sequence[float] | None = self.options.get("value_range")
        value_range = encoder.value_range if value_range is None else value_range
        decoding = Decoding(encoder.channels, value_range, encoder.chosen_range, may_choose=self.may_choose)
        return self._chosen.get(decoding, decoding)

    def _with_choice(self, decoding: Decoding, chosen: ChosenRange) -> Decoding:
        self._chosen[decoding] = replace(decoding, chosen_range=chosen or decoding.chosen_range, may_choose=False)
        return self._chosen[decoding]

    def split_as_for(self, encoders: Iterable[OpenEncoder]) -> "Images":
        """Hold images out by position if one of these runs did, or it could be tested on its own training images."""
        return replace(self, by_name=self.pooled or all(encoder.by_name for encoder in encoders), may_choose=True)

    def catalog(self, decoding: Decoding, known: Sequence[str] = ()) -> Catalog:
        require_table(self.table, self.source)
        labels = self.options.get("labels")
        catalog = first_rank_first(lambda: catalog_of(self.source, self._root, labels, decoding, known, self.table))
        self._with_choice(decoding, catalog.decoding.chosen_range)
        return catalog

    def describe(self, catalog: Catalog, used: Mapping[str, Split]) -> None:
        unused = {name: len(split) for name, split in catalog.parts.items() if name not in used}
        classes = None if self.options.get("labels") is False else catalog.classes
        announce(summary.of_parts(self.title, used, classes, unused))

    def parts(self, encoder: Backbone) -> tuple[dict[str, Split], Sequence[str]]:
        """Every image of the part `split`, or of all parts, and the classes."""
        catalog = self.catalog(self.decoding(encoder))
        self.describe(catalog, parts := looked_over(catalog.select(self.split)))
        return parts, catalog.classes

    def labelled(self, decoding: Decoding) -> Splits:
        """The labelled images to train on, and those to test on. Encoders that read images alike share them."""
        if (decoding := self._chosen.get(decoding, decoding)) not in self._labelled:
            splits = first_rank_first(lambda: self._open(decoding))
            decoding = self._with_choice(decoding, splits.chosen_range)
            if not splits.targets:
                self.require_classes(splits.classes)
            if not self.asked and splits.label_sets is not None:
                problem = f"The images of {self.title} {SEVERAL_LABELS}."
                raise InputError(f"{problem} Give each image one label, or choose one column of labels.")
            self._unsampled[decoding], splits = splits, self.sampled(splits, self.title)
            if self.max_samples is not None:
                splits = replace(splits, train=in_memory(splits.train), val=in_memory(splits.val))
            self._labelled[decoding] = splits
        return self._labelled[decoding]

    def unlabelled(self, decoding: Decoding, other: Source | None) -> Split:
        """The training images that have no label, and those of an `other` source, which is read in the same way."""
        train = self._unsampled[decoding].train
        own = train.subset(train.labels == UNLABELLED)
        if other is None:
            return own
        table = self.table if has_columns(other) else Table(mask_folder=self.table.get("mask_folder"))
        catalog = catalog_of(other, self._root, False, decoding, table=table)
        parts = {name: part for name, part in catalog.parts.items() if name in TRAINING_PARTS} or catalog.parts
        unused = {name: len(part) for name, part in catalog.parts.items() if name not in parts}
        announce(summary.of_parts(title_of(other), parts, None, unused))
        more = reduce(Split.followed_by, looked_over(parts).values())
        return more.followed_by(own) if own else more

    def groups_in(self, record: Tensor, decoding: Decoding) -> Tensor:
        """The given groups that have an image in the `record`, even one that has no label or isn't sampled."""
        whole = self._unsampled[decoding]
        grouped = (side for side in (whole.train, whole.val) if side.groups is not None)
        return torch.cat([record[:0], *(side.column("groups")[are_in(side, record)] for side in grouped)])

    def sampled(self, splits: Splits, title: str) -> Splits:
        """Say what `splits` holds, and keep at most `max_samples` labelled images of each side."""
        announce(summary.of_splits(title, splits, pooled=True))
        return splits.sample(self.max_samples, keeps_rare=self.pooled)

    def in_whole_groups(self, decoding: Decoding) -> Splits:
        """The `labelled` images, for a job without features. Their pixels alone show which belong together."""
        splits = self.labelled(decoding)
        return moved_to(Rows.of(splits, []).is_test, splits)

    def require_classes(self, classes: Sequence[str]) -> None:
        if not classes:
            fix = "Give (images, labels)." if named_arrays(self.source) else "Sort it into class folders."
            fix = f"Name their column with {setting('label_column')}." if has_columns(self.source) else fix
            if self.asked and self.asked.task is None:
                fix += f" If all of its images are normal, {setting('task', ANOMALY)} finds anomalies."
            raise InputError(f"{self.title} has no labels, and this command needs them. {fix}")

    def _open(self, decoding: Decoding) -> Splits:
        return open_source(
            self.source,
            self._root,
            self.options.get("labels"),
            decoding=decoding,
            val_part=self.split,
            needs_labels=True,
            preload=self.max_samples is None,
            table=self.table,
            by_name=self.by_name,
            asked=self.asked,
        )
