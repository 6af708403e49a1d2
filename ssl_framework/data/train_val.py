"""From a source's parts to the splits that training and evaluation use."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import cast

from torch import Tensor

from ssl_framework.console import announce, without_repeats
from ssl_framework.data.apart import apart_from_labelled, of_new_groups, without_copies
from ssl_framework.data.catalog import TRAINING_PARTS, Catalog
from ssl_framework.data.groups import can_keep_apart, find_groups, groups_by_pixels, with_their_groups
from ssl_framework.data.holding_out import held_by_name, in_whole_groups
from ssl_framework.data.inspection import in_memory, looked_over
from ssl_framework.data.labels import sort_classes
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.seen import are_in
from ssl_framework.data.sources import DEFAULT_ROOT, Source, base_of, catalog_of, path_of, require_table, title_of
from ssl_framework.data.sources.folders import NoClasses
from ssl_framework.data.splits import HELD_OUT, Split, Splits
from ssl_framework.data.targets import REGRESS, Asked, with_targets
from ssl_framework.errors import InputError, setting
from ssl_framework.options import given
from ssl_framework.storage.locations import Table
from ssl_framework.types import UNLABELLED

UNLABELLED_VALIDATION_IMAGES = 2000


@without_repeats()
def open_source(
    source: Source,
    root: str = DEFAULT_ROOT,
    labels: bool | None = None,
    *,
    validation: Source | None = None,
    labelled: Source | None = None,
    decoding: Decoding | None = None,
    val_part: str | None = None,
    needs_labels: bool = False,
    preload: bool = True,
    table: Table | None = None,
    by_name: bool = True,
    for_run: bool = False,
    held_before: Tensor | None = None,
    asked: Asked | None = None,
) -> Splits:
    """Open a source's splits. `ImageDataModule` describes most of the arguments.

    Args:
        val_part: The part to test on.
        needs_labels: The caller can't go without labels, and checks for `label_sets` itself.
        preload: Read small images into memory at once.
        by_name: Hold images out by their names. Otherwise by position, as for checkpoints that don't record the rule.
        for_run: An encoder will train on `train`, so keep it apart from the images that will score that encoder.
        held_before: The record of the images that the run has held out so far. They stay so, whatever else changed.
        asked: The task, if the caller takes other targets than classes.
    """
    shared = decoding or Decoding()

    def read(source: Source, labels: bool | None, known: Sequence[str] = ()) -> Catalog:
        nonlocal shared  # the first source with deep images chooses the range for all
        found = catalog_of(source, root, labels, shared, known, table, multi_label=needs_labels)
        shared = found.decoding if found.decoding.chosen_range else shared
        return found

    def read_labelled(source: Source) -> Catalog:
        try:
            return read(source, True)
        except NoClasses:  # it may have masks, or only normal images
            if not asked:
                raise
            found = catalog_of(source, root, None, shared, table=table, multi_label=True)
            if not (found := with_targets(found, source, table or Table(), asked)).targets:
                raise
            return found

    if asked and asked.task == REGRESS:
        table = Table(minus_one_is_class=True) | cast(Table, given(table or Table(), Table))
    require_table(table or Table(), source, labelled, validation)
    catalog = read(source, False if labelled is not None else labels)
    with_labels, of_labels = (catalog, source) if labelled is None else (read_labelled(labelled), labelled)
    title, own_parts = title_of(of_labels), with_labels.parts
    if validation is not None and not with_labels.targets:
        other = read(validation, None if with_labels.classes else False, with_labels.classes)
        with_labels = _with_validation(with_labels, other)
    if asked and not with_labels.targets and (labels is not False or labelled is not None):
        with_labels = with_targets(with_labels, of_labels, table or Table(), asked)
    if validation is not None and with_labels.targets and with_labels.targets.task != REGRESS:
        fix = f"Give its images as the val split of {title}."
        raise InputError(f"{setting('data.validation')} takes no masks or anomalies. {fix}")
    train, val, val_part = _choose(with_labels, title, val_part)
    unused = _unused(own_parts, val_part if validation is None else "")
    if labelled is not None and _identity(labelled) != _identity(source):
        unused += _unused(catalog.parts)
    pool = None if labelled is None else _training_images(catalog, title_of(source))
    found = looked_over({name: split for name, split in (("train", train), ("val", val), ("pool", pool)) if split})
    found = {name: in_memory(split) if preload else split for name, split in found.items()}
    train, val, pool = found["train"], found.get("val"), found.get("pool")
    splits = partial(Splits, is_apart=for_run, chosen_range=shared.chosen_range)

    if not with_labels.can_be_learnt_from(train):
        if (
            needs_labels
            and with_labels.label_sets is None
            and (own := train.labels[train.labels != UNLABELLED]).numel()
        ):
            only = with_labels.classes[int(own[0])]
            raise InputError(f"{title} has only one class to train on, {only!r}. Add images of another class.")
        if labels or labelled is not None:
            raise InputError(f"{title} has fewer than two classes to train on. Add labels, or leave it unlabelled.")
        train = without_copies(train, [val]) if for_run and val else train
        val, val_part = (val, val_part) if val else (train.sample(UNLABELLED_VALIDATION_IMAGES), "train")
        return splits(train.without_labels(), val.without_labels(), [], None, val_part, unused)
    splits = partial(splits, targets=with_labels.targets)
    if val is None:
        is_optional = labels is None and not pool and not needs_labels and not with_labels.targets
        hint = f" If those aren't classes, train with {setting('data.labels', 'False')}." if is_optional else ""
        base = base_of(of_labels, table) if by_name else None
        one_in = 10 if pool is None else 5
        train, val = _as_before(train, held_before) or _hold_out(train, one_in, base, with_labels, title, hint, for_run)
        if not needs_labels:
            names = with_labels.classes
            has = f"{len(names):,} classes, such as {names[0]!r}, and " if names else ""
            announce(f"{title} has {has}no validation split, so {len(val):,} of its images are held out.{hint}")
    if for_run:
        scoring = [val, *(split for name, split in own_parts.items() if name in ("val", "test") and name != val_part)]
        train = without_copies(train, scoring)
        val = val if val_part == HELD_OUT else of_new_groups(val, train)
        pool, train = (None, train) if pool is None else apart_from_labelled(pool, train, scoring)
    if pool is None:
        return splits(train, val, with_labels.classes, None, val_part, unused, with_labels.label_sets)
    # A small validation set would cap the measured rank and make the loss noisy, so unlabelled images fill it up.
    extra = pool.sample(max(0, UNLABELLED_VALIDATION_IMAGES - len(val)))
    val = val.from_files() if with_labels.targets else val  # its masks are found by its images' names
    val = in_memory(val.followed_by(extra)) if extra else val
    return splits(pool, val, with_labels.classes, train, val_part, unused)


def train_and_test(catalog: Catalog, title: str, part: str | None, base: str | None = None) -> Splits:
    """The labelled splits that `open_source` would make of these parts, without reading any image.

    `base` is that of their source. Without one, images are held out by position.
    """
    train, val, val_part = _choose(catalog, title, part)
    if not catalog.can_be_learnt_from(train):
        raise InputError(f"{title} has fewer than two classes to train on. Embed labelled images.")
    train, val = _hold_out(train, 10, base, catalog, title) if val is None else (train, val)
    return Splits(
        train, val, catalog.classes, None, val_part, _unused(catalog.parts, val_part), targets=catalog.targets
    )


def _hold_out(
    images: Split, one_in: int, base: str | None, catalog: Catalog, title: str, hint: str = "", for_run: bool = False
) -> tuple[Split, Split]:
    strata = images.labels if catalog.label_sets is None else images.labels.clamp(max=0)
    # Other jobs find the groups once they have features, and move the images then.
    is_grouped = for_run and can_keep_apart(strata, find_groups(strata, images.column("groups")))
    drawn = images if is_grouped else replace(images, groups=None)
    held = images.held_by_position(one_in) if base is None else held_by_name(drawn, one_in, base, strata)
    if not held.any() and catalog.targets:
        raise InputError(f"{title} has only one labelled image, so none can be held out. Add more.")
    if not held.any():
        raise InputError(f"No class of {title} has two images, so none can be held out.{hint or ' Label more.'}")
    if for_run and can_keep_apart(strata, groups := groups_by_pixels([drawn], held)):
        held = in_whole_groups(held, strata, groups)
    return images.subset(~held), images.subset(held)


def _as_before(images: Split, record: Tensor | None) -> tuple[Split, Split] | None:
    """None if these are other images than those of the `record`."""
    if record is None or 2 * (held := are_in(images, record)).sum() <= len(record) or held.all():
        return None
    whole = with_their_groups(held, find_groups(images.labels, images.column("groups")))
    held = whole if whole.sum() <= 2 * held.sum() else held  # else the run didn't go by these groups
    return images.subset(~held), images.subset(held)


def _identity(source: Source) -> object:
    return path_of(source) or (source if isinstance(source, str) else id(source))


def _unused(parts: Mapping[str, Split], val_part: str = "") -> Counter[str]:
    return Counter({name: len(split) for name, split in parts.items() if name not in (*TRAINING_PARTS, val_part)})


def _with_validation(catalog: Catalog, other: Catalog) -> Catalog:
    classes = sort_classes([*catalog.classes, *other.classes]) if catalog.classes else []
    if set(other.classes) <= set(catalog.classes):
        classes = list(catalog.classes)
    own, given = catalog.with_classes(classes).parts, other.with_classes(classes).parts
    val = given.get("val") or given.get("test") or reduce(Split.followed_by, given.values())
    return Catalog({name: own[name] for name in TRAINING_PARTS if name in own} | {"val": val}, classes)


def _training_images(catalog: Catalog, title: str) -> Split:
    parts = [catalog.parts[name] for name in TRAINING_PARTS if name in catalog.parts]
    if not parts:
        raise InputError(f"{title} has only {', '.join(catalog.parts)}. Mark some images as train, or give one part.")
    if strays := [name for name in catalog.parts if name not in (*TRAINING_PARTS, "val", "test")]:
        announce(f"Leaving out {', '.join(strays)}: only train and unlabelled are trained on.")
    return reduce(Split.followed_by, parts)


def _choose(catalog: Catalog, title: str, wanted: str | None) -> tuple[Split, Split | None, str]:
    """Return (train, val, val's name). val is the `wanted` part, or the first of val and test with usable labels."""
    train = _training_images(catalog, title)
    known = set(train.labels.unique().tolist())
    for name in ("val", "test") if wanted is None else catalog.select(wanted):
        if name in TRAINING_PARTS:
            raise InputError(f"The classifier learns from the {name!r} part, so it can't be tested on it. Try test.")
        if (val := catalog.parts.get(name)) is None:
            continue
        if not catalog.can_be_learnt_from(train):
            return train, val, name
        present = set(val.labels.unique().tolist()) - {UNLABELLED}
        if catalog.label_sets is not None:
            if catalog.label_sets[sorted(present)].any():
                return train, val, name
        elif present & known:
            if unseen := sorted(present - known):
                example = catalog.classes[unseen[0]]
                announce(f"{len(unseen):,} classes of {name}, such as {example!r}, have no training images.")
            return train, val, name
        announce(f"Not validating on {name}: it has no labels{' of the training classes' * bool(catalog.classes)}.")
    return train, None, HELD_OUT
