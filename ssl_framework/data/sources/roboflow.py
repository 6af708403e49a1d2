"""Roboflow exports each augmented copy of a photo as NAME.rf.HASH.jpg. The copies of one photo are a group."""

import re
from collections import Counter
from dataclasses import replace

import torch

from ssl_framework.console import announce
from ssl_framework.data.catalog import Catalog, main_part
from ssl_framework.data.groups import named_groups
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import Files
from ssl_framework.types import NO_GROUP

_COPY = re.compile(r"([^/\\]+?)\.rf\.[0-9A-Za-z]{16,}\.\w+$")
_SAMPLED = 200


def with_copies_grouped(catalog: Catalog) -> Catalog:
    """Group the images that have a photo's name and its label in common. The source's own groups come first."""
    first = main_part(catalog.parts)
    if not isinstance(first.images, Files) or not any(_originals(first.sample(_SAMPLED))):
        return catalog
    originals = {name: _originals(split) for name, split in catalog.parts.items()}
    counts = Counter(name for names in originals.values() for name in names if name)
    # An image without copies gets no group, so that its likeness to others still counts.
    if not (shared := {name for name, count in counts.items() if count > 1}):
        return catalog
    announce(
        f"{sum(counts[name] for name in shared):,} images are named as Roboflow's copies of {len(shared):,} photos. "
        "A photo's copies stay on one side of every split."
    )

    def grouped(split: Split, names: list[str | None]) -> Split:
        own, found = split.column("groups"), named_groups(name if name in shared else None for name in names)
        return split if found is None else replace(split, groups=torch.where(own == NO_GROUP, found, own))

    return replace(catalog, parts={name: grouped(split, originals[name]) for name, split in catalog.parts.items()})


def _originals(images: Split) -> list[str | None]:
    """Each image's photo, by its name and its label, as every class may have a 1.jpg."""
    found = zip(map(_COPY.search, images.store.all_names()), images.labels.tolist(), strict=True)
    return [match and f"{match[1]}.rf/{label}" for match, label in found]
