"""Images with their labels, and the list of those that can't be read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ssl_framework.console import announce
from ssl_framework.data.files import UnreadableImage
from ssl_framework.data.identity import are_copies
from ssl_framework.data.stores import Array, Joined, Store, Stream
from ssl_framework.distributed import from_all_ranks
from ssl_framework.errors import InputError
from ssl_framework.seeding import seeded_permutation, turns_in_class
from ssl_framework.storage.atomic import write_atomically
from ssl_framework.types import NO_GROUP, UNLABELLED, ChosenRange

if TYPE_CHECKING:
    from ssl_framework.data.masks import Masks

MAX_SHARE = 0.05
MIN_COUNT = 20
HELD_OUT = "held-out"
_COLUMNS = {"groups": torch.long, "seen": torch.bool, "amounts": torch.float64}
_RARE = 50


class Skipped:
    """Records the unreadable images among `total`. It reports each once, and raises an error if there are too many."""

    def __init__(self, total: int = 0) -> None:
        self.total = total
        self.reasons: dict[str, str] = {}
        self._file: Path | None = None

    def add(self, errors: Iterable[UnreadableImage]) -> None:
        before = len(self.reasons)
        for error in errors:
            if error.name not in self.reasons:
                self.reasons[error.name] = error.reason
                if len(self.reasons) <= MIN_COUNT or self._file is None:
                    announce(f"Skipping {error.name}: {error.reason}.")
                elif len(self.reasons) == MIN_COUNT + 1:
                    announce(f"Further skipped images are listed in {self._file}.")
        if len(self.reasons) == before:
            return
        self._write()
        if len(self.reasons) >= MIN_COUNT and len(self.reasons) > MAX_SHARE * self.total:
            name, reason = next(iter(self.reasons.items()))
            raise InputError(
                f"{len(self.reasons):,} of the {self.total:,} images can't be read, which is over {MAX_SHARE:.0%}. "
                f"The first is {name}: {reason}."
            )

    def share(self) -> None:
        """Add the images that the other ranks have skipped. Every rank must call this."""
        self.add(UnreadableImage(*entry) for reasons in from_all_ranks(self.reasons) for entry in reasons.items())

    def list_in(self, file: Path) -> None:
        self._file = file
        self._write()

    def _write(self) -> None:
        if self._file and self.reasons:
            write_atomically(self._file, "".join(f"{name}: {reason}\n" for name, reason in self.reasons.items()))


@dataclass(frozen=True)
class Split:
    """Images, as one (N, C, H, W) tensor or as a `Store` that reads them, and their (N,) labels.

    A tensor is uint8, or floats in [0, 1] for deeper images.

    Attributes:
        origin: The store that the tensor was read from, if any.
        groups: If the source has groups: a digest of the name of each image's group, or `NO_GROUP`.
        seen: If that is known: whether the encoder at hand was trained on each image.
        amounts: For regression, the number that each labelled image has. For anomalies, 1 if it is one, or else 0.
    """

    images: Tensor | Store
    labels: Tensor
    skipped: Skipped = field(default_factory=Skipped)
    origin: Store | None = None
    groups: Tensor | None = None
    seen: Tensor | None = None
    amounts: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.images, Stream)

    @property
    def store(self) -> Store:
        return Array.of(self.images) if isinstance(self.images, Tensor) else self.images

    def column(self, name: str) -> Tensor:
        """`labels`, `groups`, `seen` or `amounts`, with zeros where the split has none."""
        own = getattr(self, name)
        return torch.zeros_like(self.labels, dtype=_COLUMNS[name]) if own is None else own

    def _with_columns(self, value_of: Callable[[str], Tensor], *others: "Split") -> "Split":
        names = (name for name in _COLUMNS if any(getattr(split, name) is not None for split in (self, *others)))
        columns: dict[str, Any] = {name: value_of(name) for name in names}
        return replace(self, **columns)

    def namer(self, title: str) -> Callable[[int], str]:
        """A function from an image's position to its path, or to `title[position]` for an image that has none."""
        if isinstance(self.images, Tensor):
            return (self.origin or Array.of(self.images, title)).name
        return self.images.name

    def subset(self, indices: Tensor) -> "Split":
        """The images at these positions, or those that a boolean mask selects."""
        images = self.images[indices] if isinstance(self.images, Tensor) else self.images.subset(indices)
        origin = None if self.origin is None else self.origin.subset(indices)
        split = self._with_columns(lambda name: self.column(name)[indices])
        return replace(split, images=images, labels=self.labels[indices], origin=origin)

    def from_files(self) -> "Split":
        """Small images that are in memory are read again, so that they are resized exactly as in `predict`."""
        return self if self.origin is None else replace(self, images=self.origin, origin=None)

    def commonest_share(self) -> float:
        """The best accuracy that ignoring the image can get on the labelled ones."""
        sizes = self.labels[self.labels != UNLABELLED].bincount(minlength=1)
        return int(sizes.max()) / max(1, int(sizes.sum()))

    def seen_with(self, groups: Tensor) -> "Split":
        """The images of these `groups` are marked as `seen` too."""
        is_among = torch.isin(self.column("groups"), groups[groups != NO_GROUP])
        return replace(self, seen=self.column("seen") | is_among) if is_among.any() else self

    def without_labels(self) -> "Split":
        return replace(self, labels=torch.full_like(self.labels, UNLABELLED))

    def sample(self, limit: int | None, labelled: bool = False, of_each_class: int = 0) -> "Split":
        """At most `limit` images, always the same ones, in their present order.

        Of `labelled` images, the first `of_each_class` go before all others.
        """
        order = self.sample_order(labelled)
        if of_each_class and len(order):
            order = order[(turns_in_class(self.labels[order]) >= of_each_class).argsort(stable=True)]
        return self if len(order[:limit]) == len(self) else self.subset(order[:limit].sort().values)

    def sample_order(self, labelled: bool = False) -> Tensor:
        """The order in which `sample` takes images."""
        # Where classes don't matter, take a stream's first images, to avoid reading the whole stream.
        is_in_order = self.is_streamed and not labelled
        order = torch.arange(len(self), device="cpu") if is_in_order else seeded_permutation(len(self), 0)
        return order[self.labels[order] != UNLABELLED] if labelled else order

    def held_by_position(self, one_in: int) -> Tensor:
        """A mask of 1 / `one_in` of each class. A class of two or more images is on both sides."""
        order = seeded_permutation(len(self), 0)
        labels, counts = self.labels.unique(return_counts=True)
        by_class = order[self.labels[order].argsort(stable=True)].split(counts.tolist())
        held = torch.zeros_like(self.labels, dtype=torch.bool)
        for label, members in zip(labels.tolist(), by_class, strict=True):
            if len(members) > 1 and label != UNLABELLED:
                held[members[: max(1, len(members) // one_in)]] = True
        return held

    def followed_by(self, other: "Split") -> "Split":
        a, b, labels = self.images, other.images, torch.cat([self.labels, other.labels])
        both = self._with_columns(lambda name: torch.cat([self.column(name), other.column(name)]), other)
        rows = torch.arange(len(labels), device="cpu")
        if isinstance(a, Tensor) and isinstance(b, Tensor) and (a.shape[1:], a.dtype) == (b.shape[1:], b.dtype):
            first, second = self.origin, other.origin
            origin = None if first is None or second is None else Joined(first=first, second=second, rows=rows)
            return replace(both, images=torch.cat([a, b]), labels=labels, origin=origin)
        if isinstance(a, Stream) and isinstance(b, Stream) and a.starts is b.starts:
            return replace(both, images=replace(a, rows=torch.cat([a.rows, b.rows])), labels=labels)
        return replace(both, images=Joined(first=self.store, second=other.store, rows=rows), labels=labels, origin=None)


class Targets(NamedTuple):
    """What labelled images have in place of classes.

    Attributes:
        task: regress, segment or anomaly.
        normal: The name of the normal class, for anomalies.
    """

    task: str
    masks: "Masks | None" = None
    normal: str | None = None


@dataclass(frozen=True)
class Splits:
    """A whole dataset.

    Attributes:
        classes: The names of the labels. It is empty if there are none.
        labelled: A labelled set beside `train`, if there is one.
        val_part: Where `val` is from: "val", "test", `HELD_OUT`, or "train" if it is a sample of the training images.
        unused: The number of images in each part of the source that is left out.
        label_sets: As in `Catalog`.
        class_sizes: In a `sample` that favours rare classes, how many images of each class there were.
        is_apart: Whether `train` has been cleared of the images that score a run, as far as it can be.
        chosen_range: As in `Decoding`. All splits share it.
        targets: As in `Catalog`.
    """

    train: Split
    val: Split
    classes: Sequence[str]
    labelled: Split | None = None
    val_part: str = "val"
    unused: Mapping[str, int] = field(default_factory=dict)
    label_sets: Tensor | None = None
    class_sizes: Tensor | None = None
    is_apart: bool = False
    chosen_range: ChosenRange = None
    targets: Targets | None = None

    @property
    def has_labels(self) -> bool:
        return bool(self.classes or self.targets)

    @property
    def for_classifiers(self) -> Split:
        """What the probe, kNN and the audit learn from."""
        return self.train if self.labelled is None else self.labelled

    def sample(self, limit: int | None, keeps_rare: bool = False) -> "Splits":
        """As `train` and `val`, at most `limit` labelled images to fit a classifier to, and as many to test it on.

        With `keeps_rare`, a class that would be left with few images gets more than its share.
        """
        seen = torch.cat([side.column("groups")[side.column("seen")] for side in (self.for_classifiers, self.val)])
        sides = [side.seen_with(seen) for side in (self.for_classifiers, self.val)]  # before a group is thinned out
        fewest = min(_RARE, limit // (4 * max(1, len(self.classes)))) if keeps_rare and limit and self.classes else 0
        train, val = (side.sample(limit, labelled=True, of_each_class=fewest) for side in sides)
        if self.targets and self.targets.normal is not None and limit:  # anomalies are rare, so they get up to half
            kinds = (
                replace(side, labels=side.labels.where(side.labels < 0, side.column("amounts").long()))
                for side in sides
            )
            drawn = (side.sample(limit, labelled=True, of_each_class=limit // 2) for side in kinds)
            train, val = (replace(side, labels=torch.zeros_like(side.labels)) for side in drawn)
        labels = self.val.labels if self.val_part != HELD_OUT else torch.cat([side.labels for side in sides])
        is_skewed = fewest and any(int((side.labels != UNLABELLED).sum()) > (limit or 0) for side in sides)
        sizes = labels[labels != UNLABELLED].bincount(minlength=len(self.classes)) if is_skewed else None
        return replace(self, train=train, val=val, labelled=None, class_sizes=sizes)

    @cached_property
    def copies_of_labelled(self) -> Tensor:
        """Which images of `train` are exact copies of those in a separate labelled set, or in its validation split."""
        if self.labelled is None or self.is_apart:
            return torch.zeros_like(self.train.labels, dtype=torch.bool)
        with torch.device("cpu"):  # Lightning makes the GPU the default while it sets up a model
            known = self.labelled.followed_by(self.val.sample(None, labelled=True))
            return are_copies(self.train.images, known.images)
