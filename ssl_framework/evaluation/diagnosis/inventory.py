"""Every image of a checked dataset by name, and the lists of them that `diagnose` reports."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssl_framework.data import Split
from ssl_framework.data.catalog import TRAINING_PARTS
from ssl_framework.errors import InputError
from ssl_framework.evaluation.chunks import with_room
from ssl_framework.evaluation.diagnosis import coverage
from ssl_framework.evaluation.diagnosis.checks import Checked, Part, check, conflicts, first_of_each
from ssl_framework.evaluation.diagnosis.findings import findings_of, names_of, verdict_of
from ssl_framework.evaluation.diagnosis.labels import Suspects, rank_suspects
from ssl_framework.evaluation.logistic import require_classes
from ssl_framework.storage.plain_files import as_json
from ssl_framework.threads import threads_for
from ssl_framework.types import CPU, NO_GROUP, UNLABELLED

TO_LABEL = 100
MAX_PROBABILITIES = 200_000_000
"""The limit on labelled images x classes."""


class Parts(NamedTuple):
    """A dataset's rows by part, the names of their images, and the classes."""

    rows: dict[str, Part]
    names: dict[str, list[str]]
    classes: list[str]


def require_size(labels: Iterable[Tensor], classes: Sequence[str]) -> None:
    require_classes(len(classes))
    if (count := sum(int((each != UNLABELLED).sum()) for each in labels)) * len(classes) > MAX_PROBABILITIES:
        size = f"{count:,} labelled images x {len(classes):,} classes"
        raise InputError(f"{size} is over the limit, {MAX_PROBABILITIES:,}. Diagnose some of the classes at a time.")


def _ranked_suspects(checked: Checked) -> tuple[Tensor, Suspects]:
    """The labelled training rows and their scores, likeliest wrong first. Empty if there are too few to judge."""
    is_judged = checked.is_training & (checked.features.labels != UNLABELLED)
    sizes = checked.features.labels[is_judged].bincount()
    # No classifier agrees with a class's only label. If most labels are such, that would pass for wrong labels.
    if checked.facts["held_out_accuracy"] is None or 2 * (sizes == 1).sum() > sizes.sum():
        return torch.empty(0, dtype=torch.long), Suspects(torch.empty(0), torch.empty(0, dtype=torch.long))
    (rows,) = is_judged.nonzero(as_tuple=True)
    train = checked.features if is_judged.all() else checked.features.rows(rows)
    scores, suggested = rank_suspects(train, checked.related[rows])
    order = scores.argsort(descending=True, stable=True)
    return rows[order], Suspects(scores[order], suggested[order])


class Inventory:
    """Checks a dataset. The rows of `checked` are those of `parts` in order, and `paths` names them."""

    def __init__(self, dataset: Parts, device: torch.device = CPU) -> None:
        # Without a part to train on, there is nothing to leak from, and all images count as one set.
        training = {name: part for name, part in dataset.rows.items() if name in TRAINING_PARTS} or dataset.rows
        tests = {name: part for name, part in dataset.rows.items() if name not in training}
        self.parts, self.classes = training | tests, dataset.classes
        self.paths = [path for name in self.parts for path in dataset.names[name]]
        self._starts = [0, *accumulate(map(len, self.parts.values()))]
        device = with_room(device, *(part.features.values for part in self.parts.values()), copies=4)
        with threads_for(device):
            self.checked = checked = check(list(training.values()), tests, self.classes, device=device)
            self.labels, self.suspects = checked.features.labels, _ranked_suspects(checked)
            self.outliers = coverage.outliers(checked.features.values, checked.neighbours, checked.groups)
            self.to_label = self._to_label()
        self.checked = replace(checked, features=checked.features.to(CPU))  # a result holds none of a GPU's memory

    def summary(self) -> dict[str, Any]:
        """The keys of diagnosis.json, but for the titles of the encoder and the data."""
        checked, found = self.checked, findings_of(self.checked.facts)
        by_class = (row for split in checked.facts["splits"].values() for row in split["shift"]["by_class"])
        return {
            "findings": names_of(found),
            "verdict": verdict_of(checked.facts, found),
            "leaked": self.paths_of(checked.leaked.nonzero()[:, 0]),
            "shifted_classes": list(dict.fromkeys(row["class"] for row in by_class if row["shifted"])),
            "copies": [self.describe(group) for group in self.copies],
            "outliers": self.paths_of(self.outliers),
            "blank": self.paths_of(checked.blank.nonzero()[:, 0]),
            "label_next": self.paths_of(self.to_label),
            "classes": self.classes,
            "checks": as_json(checked.facts),
        }

    def split_of(self, row: int) -> str:
        return list(self.parts)[bisect_right(self._starts, row) - 1]

    def rows_of(self, split: str) -> Tensor:
        return torch.arange(len(self.parts[split])) + self._starts[list(self.parts).index(split)]

    def label_of(self, row: int) -> str:
        return "" if (label := int(self.labels[row])) == UNLABELLED else self.classes[label]

    def paths_of(self, rows: Tensor) -> list[str]:
        return [self.paths[row] for row in rows.tolist()]

    def image_of(self, row: int) -> tuple[Split | None, int]:
        """The images of the row's part, if it has any, and the row's position among them."""
        split = self.split_of(row)
        return self.parts[split].images, row - self._starts[list(self.parts).index(split)]

    @cached_property
    def conflicting(self) -> Tensor:
        return conflicts(self.checked.groups, self.labels)

    @cached_property
    def copies(self) -> list[list[int]]:
        """The rows of each group of copies. Groups that leak come first, and then those whose labels disagree."""
        groups, members = self.checked.groups, dict[int, list[int]]()
        for row in (groups.bincount()[groups] > 1).nonzero()[:, 0].tolist():
            members.setdefault(int(groups[row]), []).append(row)
        return sorted(
            members.values(), key=lambda rows: (not self.checked.leaked[rows[-1]], not self.conflicting[rows[0]])
        )

    def describe(self, group: list[int]) -> dict[str, Any]:
        return {
            "paths": [self.paths[row] for row in group],
            "splits": [self.split_of(row) for row in group],
            "labels": [self.label_of(row) for row in group],
            "exact": len(self.checked.ranks[group].unique()) == 1,
            "conflicting": bool(self.conflicting[group[0]]),
        }

    def given_groups(self) -> list[str]:
        """If the source has groups: a number for that of each image of `cleaned`, or "" for one that has none."""
        groups = torch.cat([part.given_groups() for part in self.parts.values()])[self._kept].tolist()
        numbers = {group: str(number) for number, group in enumerate(dict.fromkeys([NO_GROUP, *groups])) if number}
        return [numbers.get(group, "") for group in groups] if numbers else []

    def _to_label(self) -> Tensor:
        checked, is_labelled = self.checked, self.labels != UNLABELLED
        (rows,) = (checked.is_training & ~is_labelled & self._kept).nonzero(as_tuple=True)
        known = (checked.is_training & is_labelled).nonzero()[:, 0]
        return coverage.label_next(checked.features.values, rows, known, TO_LABEL)

    def cleaned(self, drop_suspects: int) -> Iterator[tuple[str, str, str]]:
        """(path, label, split) of the image that shows most of each group of copies. Disputed labels are empty."""
        is_doubted = self.conflicting.index_fill(0, self.suspects[0][:drop_suspects], True)
        groups, ranks, leaked = self.checked.groups, self.checked.ranks, self.checked.leaked
        best = {int(groups[rows[0]]): min(rows, key=lambda row: (leaked[row], ranks[row])) for rows in self.copies}
        for row in self._kept.nonzero()[:, 0].tolist():
            shown = best.get(int(groups[row]), row)
            yield (
                self.paths[row if ranks[row] == ranks[shown] else shown],
                "" if is_doubted[row] else self.label_of(row),
                self.split_of(row),
            )

    @cached_property
    def _kept(self) -> Tensor:
        """One row of each group that isn't blank or leaked: its first with a label, if it has one."""
        groups, is_usable = self.checked.groups, ~self.checked.blank & ~self.checked.leaked
        labelled = first_of_each(groups, is_usable & (self.labels != UNLABELLED))
        return labelled | first_of_each(groups, is_usable & ~torch.isin(groups, groups[labelled]))
