"""What a checkpoint remembers of its data, and how other data differs from that."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from ssl_framework.console import progress
from ssl_framework.data.holding_out import own_names
from ssl_framework.data.splits import Split, Splits

_SAMPLED = 10_000
_TITLES = {"train": "training", "val": "validation", "labelled": "labelled"}


def record_of(splits: Splits, bases: list[str]) -> dict[str, Any]:
    """The classes, and each split's size and digests. They stay the same if the sources, at `bases`, are copied."""
    present = {name: split for name in _TITLES if (split := getattr(splits, name)) is not None}
    return {"classes": list(splits.classes)} | {name: _digests(split, bases) for name, split in present.items()}


def _digests(split: Split, bases: list[str]) -> dict[str, Any]:
    names = own_names(split, *bases)
    images, store = hashlib.sha256(ascii(names).encode()), split.origin or split.store
    for row in progress(store.rows[:: 1 + len(store) // _SAMPLED].tolist(), "Recording the data"):
        images.update(store.excerpt(row))
    labels = hashlib.sha256(split.labels.numpy().tobytes())
    return {"count": len(split), "images": images.hexdigest(), "labels": labels.hexdigest()}


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """A clause for each difference between two records."""
    if (old_classes := before["classes"]) != (classes := now["classes"]):
        gone, new = sorted(set(old_classes) - set(classes)), sorted(set(classes) - set(old_classes))
        details = [f"{names[0]!r} is {what}" for names, what in ((gone, "gone"), (new, "new")) if names]
        yield f"the classes have changed ({' and '.join(details) or 'their order differs'})"
    for name, title in _TITLES.items():
        old, own = (record.get(name, {"count": 0}) for record in (before, now))
        if old["count"] != own["count"]:
            yield f"there are {own['count']:,} {title} images, where it had {old['count']:,}"
        elif old.get("images") != own.get("images"):
            yield f"some {title} images were replaced or renamed"
        elif old != own and old_classes == classes:
            yield f"some {title} images have different labels"
