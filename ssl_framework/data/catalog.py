"""All images of a source, grouped into parts such as train, val and test."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from ssl_framework.data.pixels import Decoding
from ssl_framework.data.splits import Split
from ssl_framework.errors import require_known
from ssl_framework.types import UNLABELLED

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
    """A source's images by part. The key is `WHOLE` alone, or names such as those of `PARTS`. `classes` is sorted."""

    parts: dict[str, Split]
    classes: Sequence[str]

    def select(self, part: str | None) -> dict[str, Split]:
        """The part with this name, or all parts if `part` is None."""
        if part is None or part == WHOLE:
            return self.parts
        name = PARTS.get(part.lower(), part)
        require_known("split", name, self.parts, f"This source has: {', '.join(self.parts)}.")
        return {name: self.parts[name]}

    def with_classes(self, classes: Sequence[str]) -> "Catalog":
        """A copy whose labels index `classes`."""
        numbers = torch.cat([number_labels(self.classes, classes), torch.tensor([UNLABELLED])])
        return Catalog({name: replace(s, labels=numbers[s.labels]) for name, s in self.parts.items()}, classes)

    def with_decoding(self, decoding: Decoding) -> "Catalog":
        parts = {name: replace(s, images=replace(s.store, decoding=decoding)) for name, s in self.parts.items()}
        return Catalog(parts, self.classes)


def sort_classes(names: Iterable[str]) -> list[str]:
    """Sort the distinct, non-empty names. Whole numbers sort by value, so that the class "10" keeps the label 10."""
    distinct = sorted(set(names) - {""})
    return sorted(distinct, key=int) if all(re.fullmatch(r"-?\d{1,18}", name) for name in distinct) else distinct


def number_labels(names: Iterable[str], classes: Sequence[str]) -> torch.Tensor:
    numbers = {name: number for number, name in enumerate(classes)}
    return torch.tensor([numbers.get(name, UNLABELLED) for name in names], dtype=torch.long)


def class_names(labels: Iterable[object]) -> list[str]:
    """Labels as names, with "" for a missing one. -1 is missing too, unless the labels are -1 and 1."""
    names = [re.sub(r"^(-?\d+)\.0+$", r"\1", "" if label is None else str(label).strip()) for label in labels]
    missing = {"nan", "NaN", "NA", "N/A", "n/a", "#N/A", "null", "NULL"}
    if set(names) - missing - {""} != {"-1", "1"}:
        missing.add("-1")
    return ["" if name in missing else name for name in names]


def by_part(everything: Split, parts: Sequence[str], classes: Sequence[str]) -> Catalog:
    """Group images by their entry in `parts`. "" means train, or `WHOLE` if no image has a part."""
    if not any(parts):
        return Catalog({WHOLE: everything}, classes)
    parts = [part or "train" for part in parts]
    names = list(dict.fromkeys(parts))
    numbers = number_labels(parts, names)
    return Catalog({name: everything.subset((numbers == n).nonzero()[:, 0]) for n, name in enumerate(names)}, classes)
