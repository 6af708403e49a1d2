"""Decides which task a source's labels ask for, and reads them as amounts, as masks, or as normal and anomalous."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ssl_framework.console import announce
from ssl_framework.data.catalog import TRAINING_PARTS, Catalog
from ssl_framework.data.labels import whole
from ssl_framework.data.masks import find_masks
from ssl_framework.data.sources import Source, has_columns, path_of, title_of
from ssl_framework.data.sources.columns import listed
from ssl_framework.data.sources.numbers import numbers_in
from ssl_framework.data.splits import Split, Targets
from ssl_framework.errors import InputError, require_known, setting
from ssl_framework.storage.locations import Table
from ssl_framework.types import UNLABELLED

TASKS = CLASSIFY, MULTI_LABEL, REGRESS, SEGMENT, ANOMALY = "classify", "multi-label", "regress", "segment", "anomaly"
_MANY_VALUES, _FEW_VALUES = 20, 7


class Asked(NamedTuple):
    """What the user has said of the task. It is inferred if they have said nothing.

    Attributes:
        normal: The name of the normal class, for anomalies.
        needs_labels: False for a source that may as well be trained on without labels. Only amounts are inferred then.
    """

    task: str | None = None
    normal: str | None = None
    needs_labels: bool = True


def with_targets(catalog: Catalog, source: Source | None, table: Table, asked: Asked) -> Catalog:
    """The catalog for its task. With `Targets`, it has no classes, and every labelled image has the label 0."""
    task = asked.task or (ANOMALY if asked.normal is not None else None)
    title = "the features" if source is None else title_of(source)
    if task is not None:
        require_known("task", task, TASKS)
    if asked.normal is not None and task != ANOMALY:
        raise InputError(f"{setting('data.normal')} is for anomalies, but the task is {task}. Leave one of them out.")
    is_multi_label = catalog.label_sets is not None
    if task != SEGMENT and task is not None and is_multi_label != (task == MULTI_LABEL) and catalog.classes:
        found = "can have several labels" if is_multi_label else "have one label each"
        raise InputError(
            f"The images of {title} {found}, so the task can't be {task}. Leave out {setting('data.task')}."
        )
    if task in (CLASSIFY, MULTI_LABEL) or (is_multi_label and task is None):
        return catalog
    if task == REGRESS or (task is None and _are_amounts(catalog, source, asked.needs_labels)):
        return _with_amounts(catalog, title)
    if task is None and not asked.needs_labels:
        return catalog
    is_anomaly = task == ANOMALY or (task is None and len(_training_labels(catalog)) == 1)
    names_masks = table.get("mask_column") is not None or table.get("mask_folder") is not None
    # A folder with one subfolder, such as photos/, has no class that is meant as one.
    has_no_classes = len(catalog.classes) <= (source is not None and not has_columns(source))
    if task == SEGMENT or (task is None and (has_no_classes or (names_masks and not is_anomaly))):
        names = [name for part in catalog.parts.values() for name in _names(part)] if _is_path(source) else []
        if source is not None and (masks := find_masks(source, names, table)):
            marks = lambda part: torch.tensor([name in masks for name in _names(part)], dtype=torch.bool)  # noqa: E731
            return _relabelled(catalog, Targets(SEGMENT, masks), marks)
        if task == SEGMENT:
            fix = f"Give a table with a column called mask, or set {setting('data.mask_folder')}."
            raise InputError(f"There are no masks for the images of {title}. {fix}")
    return _with_anomalies(catalog, source, table, asked.normal, title) if is_anomaly else catalog


def _are_amounts(catalog: Catalog, source: Source | None, needs_labels: bool) -> bool:
    """Fractions are. Whole numbers are unless they count from 0 or 1, or repeat and are few or evenly used."""
    if len(catalog.classes) < 3 or (_is_path(source) and not has_columns(source) and path_of(source).is_dir()):  # type: ignore[union-attr]
        return False
    numbers = numbers_in(catalog.classes)
    known, is_many = numbers[numbers.isfinite()], numbers.isfinite().sum() > _MANY_VALUES
    if len(known) < (0.9 if is_many else 1) * len(numbers) or any(re.match(r"0\d", name) for name in catalog.classes):
        return False
    are_amounts = bool(known.frac().any()) and (bool(is_many) or not any("," in name for name in catalog.classes))
    labels = torch.cat([part.labels for part in catalog.parts.values()])
    sizes = labels[labels != UNLABELLED].unique(return_counts=True)[1]
    seldom_repeat = len(sizes) > _FEW_VALUES and bool(sizes.median() == 1)  # so no classifier could learn them
    if are_whole := not known.frac().any():
        is_numbering = known.min() in (0, 1) and known.max() <= 1.25 * len(known)
        are_amounts = not is_numbering and (seldom_repeat or bool(is_many and sizes.min() < sizes.max()))
    if are_amounts and len(known) < len(numbers):
        if seldom_repeat and needs_labels:
            return True  # reading them names the cell that is no number
        odd = catalog.classes[int(numbers.isnan().nonzero()[0])]
        announce(
            f"Taking the labels as classes, since {odd[:40]!r} is no number. If they are amounts, empty such cells."
        )
        return False
    if are_amounts or (are_whole and has_columns(source)):
        taken, other = ("amounts", CLASSIFY) if are_amounts else ("classes", REGRESS)
        values = f"{len(known):,} numbers from {known.min():,.10g} to {known.max():,.10g}"
        announce(f"Taking the labels, {values}, as {taken}. If they aren't, set {setting('data.task', other)}.")
    return are_amounts


def _with_amounts(catalog: Catalog, title: str) -> Catalog:
    if not catalog.classes:
        return catalog
    if odd := (~(numbers := numbers_in(catalog.classes)).isfinite()).nonzero()[:, 0].tolist():
        fix = f"Correct it, empty its cell, or set {setting('data.task', CLASSIFY)}."
        raise InputError(f"{title} has the label {catalog.classes[odd[0]][:40]!r}, which isn't a number. {fix}")
    if len(numbers[_training_labels(catalog)].unique()) < 2:
        raise InputError(f"The training images of {title} all have one amount. Label images with other amounts.")
    return _relabelled(catalog, Targets(REGRESS), lambda part: part.labels != UNLABELLED, lambda p: numbers[p.labels])


def _with_anomalies(catalog: Catalog, source: Source | None, table: Table, normal: str | None, title: str) -> Catalog:
    trained = _training_labels(catalog)
    if not catalog.classes and normal is None:
        announce(f"{title} has no labels, so all of its training images are taken to be normal.")
        parts = {name: part for name, part in catalog.parts.items() if name in TRAINING_PARTS} or catalog.parts
        labelled = {name: replace(part, labels=torch.zeros_like(part.labels)) for name, part in parts.items()}
        catalog, trained = Catalog(catalog.parts | labelled, ["normal"]), [0]
    if normal is None and len(trained) != 1:
        classes = listed([catalog.classes[label] for label in trained])
        raise InputError(f"{title} has the classes {classes}. Name the normal one with {setting('data.normal')}.")
    name = catalog.classes[trained[0]] if normal is None else whole(normal)
    require_known("class", name, catalog.classes, f"The classes are {listed(catalog.classes) or 'none'}.")
    number, odd = list(catalog.classes).index(name), list[str]()
    for part in catalog.parts.values() if _is_path(source) else ():
        odd += _names(part.subset((part.labels != number) & (part.labels != UNLABELLED)))
    targets = Targets(ANOMALY, find_masks(source, odd, table) if source is not None and odd else None, name)
    return _relabelled(catalog, targets, lambda part: part.labels != UNLABELLED, lambda part: part.labels != number)


def _relabelled(
    catalog: Catalog,
    targets: Targets,
    is_labelled: Callable[[Split], Tensor],
    amounts: Callable[[Split], Tensor] | None = None,
) -> Catalog:
    parts = {
        name: replace(
            part, labels=torch.where(is_labelled(part), 0, UNLABELLED), amounts=amounts and amounts(part).double()
        )
        for name, part in catalog.parts.items()
    }
    return Catalog(parts, [], targets=targets)


def _training_labels(catalog: Catalog) -> list[int]:
    parts = (part for name, part in catalog.parts.items() if name in TRAINING_PARTS)
    return sorted({label for part in parts for label in part.labels.unique().tolist()} - {UNLABELLED})


def _names(part: Split) -> list[str]:
    return list(map(part.namer(""), range(len(part))))


def _is_path(source: Source | None) -> bool:
    return path_of(source) is not None
