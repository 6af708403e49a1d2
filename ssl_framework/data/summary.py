"""The one-line summary of its data that a command prints first."""

from collections.abc import Mapping, Sequence

from ssl_framework.data.catalog import WHOLE
from ssl_framework.data.splits import HELD_OUT, Split, Splits
from ssl_framework.types import UNLABELLED

_NAMED = 4


def of_parts(title: str, parts: Mapping[str, Split], classes: Sequence[str] | None, unused: Mapping[str, int]) -> str:
    """`classes` is None for a command that reads no labels."""
    ordered = sorted(parts, key=lambda name: (name != "train", name == "test"))
    counts = [f"{len(parts[name]):,} {name}".removesuffix(f" {WHOLE}") for name in ordered]
    listed = " and ".join(filter(None, [", ".join(counts[:-1]), counts[-1]]))
    text = f"Data: {title} has {listed} image{'s' * (listed != '1')}"
    if classes:
        names = ", ".join(repr(name[:24]) for name in classes[:_NAMED]) + ", ..." * (len(classes) > _NAMED)
        without = sum(int((split.labels == UNLABELLED).sum()) for split in parts.values())
        text += f", with {len(classes):,} classes ({names})" + f"; {without:,} have no label" * bool(without)
    elif classes is not None:
        text += ", without labels"
    left_out = ", ".join(f"{name} ({count:,})" for name, count in unused.items())
    return f"{text}." + f" Not used: {left_out}." * bool(left_out)


def of_splits(title: str, splits: Splits, pooled: bool = False) -> str:
    """With `pooled`, held-out images count with the rest, as their groups may yet move them."""
    parts = {"train": splits.train, splits.val_part: splits.val}
    if splits.labelled is not None:
        parts = {"train": splits.train, "labelled": splits.labelled}
        parts[f"labelled {splits.val_part}"] = splits.val.sample(None, labelled=True)
    elif splits.val_part == "train":
        parts = {WHOLE: splits.train}
    elif pooled and splits.val_part == HELD_OUT:
        parts = {WHOLE: splits.train.followed_by(splits.val)}
    return of_parts(title, parts, None if splits.targets else splits.classes, splits.unused)
