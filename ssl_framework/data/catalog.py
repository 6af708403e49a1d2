"""All images of a source, grouped into parts such as train, val and test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from ssl_framework.data.labels import number_labels
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.splits import Split, Targets
from ssl_framework.errors import require_known
from ssl_framework.types import UNLABELLED

Part = TypeVar("Part")

WHOLE = "all"
TRAINING_PARTS = (WHOLE, "train", "unlabelled")
_SPELLINGS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing"),
    "unlabelled": ("unlabelled", "unlabeled"),
}
PARTS = {spelling: part for part, spellings in _SPELLINGS.items() for spelling in spellings}


@dataclass(frozen=True)
class Catalog:
    """A source's images by part. The key is `WHOLE` alone, or names such as those of `PARTS`.

    If an image can have several classes, there are `label_sets`, as in `Labels`, and the labels index those.
    If there are `targets`, there are no classes, and the label of a labelled image is 0.
    """

    parts: dict[str, Split]
    classes: Sequence[str]
    label_sets: Tensor | None = None
    targets: Targets | None = None

    @property
    def decoding(self) -> Decoding:
        """How its images are read, with the range that was chosen for them."""
        return main_part(self.parts).store.decoding

    def can_be_learnt_from(self, images: Split) -> bool:
        """Whether some of its `images` have two classes, or any targets."""
        return len(images.labels[images.labels != UNLABELLED].unique()) > (self.targets is None)

    def select(self, part: str | None) -> dict[str, Split]:
        """The part with this name, or all parts if `part` is None."""
        if part is None or part == WHOLE:
            return self.parts
        name = PARTS.get(part.lower(), part)
        require_known("split", name, self.parts, f"This source has: {', '.join(self.parts)}.")
        return {name: self.parts[name]}

    def with_classes(self, classes: Sequence[str]) -> "Catalog":
        """A copy whose labels index `classes`. Multi-label images become unlabelled."""
        if self.label_sets is not None:
            return Catalog({name: split.without_labels() for name, split in self.parts.items()}, classes)
        numbers = torch.cat([number_labels(self.classes, classes), torch.tensor([UNLABELLED])])
        return Catalog({name: replace(s, labels=numbers[s.labels]) for name, s in self.parts.items()}, classes)

    def with_decoding(self, decoding: Decoding) -> "Catalog":
        parts = {name: replace(s, images=replace(s.store, decoding=decoding)) for name, s in self.parts.items()}
        return replace(self, parts=parts)


def by_part(
    everything: Split, parts: Sequence[str], classes: Sequence[str], label_sets: Tensor | None = None
) -> Catalog:
    """Group images by their entry in `parts`. "" means train, or `WHOLE` if no image has a part."""
    if not any(parts):
        return Catalog({WHOLE: everything}, classes, label_sets)
    parts = [part or "train" for part in parts]
    names = list(dict.fromkeys(parts))
    numbers = number_labels(parts, names)
    return Catalog({name: everything.subset(numbers == n) for n, name in enumerate(names)}, classes, label_sets)


def main_part(parts: Mapping[str, Part]) -> Part:
    """The part by which a source is judged: train, or else the first."""
    return parts.get("train") or next(iter(parts.values()))
