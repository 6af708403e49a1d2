"""Every image of a checked dataset by name, and the lists of them that `diagnose` reports."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ssl_framework.evaluation.diagnosis import coverage
from ssl_framework.evaluation.diagnosis.checks import Checked, Part, conflicts, first_of_each
from ssl_framework.evaluation.diagnosis.labels import Suspects, rank_suspects
from ssl_framework.evaluation.pictures import thumbnail_of
from ssl_framework.types import UNLABELLED

TO_LABEL = 100


class Inventory:
    """The rows of `checked`, which are those of `parts` in order, with their `paths`."""

    def __init__(self, checked: Checked, parts: Mapping[str, Part], paths: Sequence[str], classes: Sequence[str]):
        self.checked, self.parts, self.paths, self.classes = checked, parts, paths, classes
        self.labels, self._starts = checked.features.labels, [0, *accumulate(map(len, parts.values()))]

    def split_of(self, row: int) -> str:
        return list(self.parts)[bisect_right(self._starts, row) - 1]

    def rows_of(self, split: str) -> Tensor:
        return torch.arange(len(self.parts[split])) + self._starts[list(self.parts).index(split)]

    def label_of(self, row: int) -> str:
        return "" if (label := int(self.labels[row])) == UNLABELLED else self.classes[label]

    def paths_of(self, rows: Tensor) -> list[str]:
        return [self.paths[row] for row in rows.tolist()]

    def thumbnail(self, row: int) -> Image.Image | None:
        images = self.parts[split := self.split_of(row)].images
        return thumbnail_of(images, row - self._starts[list(self.parts).index(split)]) if images else None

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
            "exact": len(self.checked.digests[group].unique()) == 1,
            "conflicting": bool(self.conflicting[group[0]]),
        }

    @cached_property
    def suspects(self) -> tuple[Tensor, Suspects]:
        """The labelled training rows and their scores, likeliest wrong first. None if there are too few to judge."""
        checked, is_judged = self.checked, self.checked.is_training & (self.labels != UNLABELLED)
        if checked.facts["held_out_accuracy"] is None:
            return torch.empty(0, dtype=torch.long), Suspects(torch.empty(0), torch.empty(0, dtype=torch.long))
        (rows,), groups = is_judged.nonzero(as_tuple=True), checked.groups
        near = checked.neighbours[rows]
        votes = self.labels[near].where(is_judged[near] & (groups[near] != groups[rows, None]), UNLABELLED)
        train = checked.features if is_judged.all() else checked.features.rows(rows)
        scores, suggested = rank_suspects(train, len(self.classes), groups[rows], votes)
        order = scores.argsort(descending=True, stable=True)
        return rows[order], Suspects(scores[order], suggested[order])

    @cached_property
    def outliers(self) -> Tensor:
        return coverage.outliers(self.checked.features.values, self.checked.neighbours, self.checked.groups)

    @cached_property
    def to_label(self) -> Tensor:
        checked, is_labelled = self.checked, self.labels != UNLABELLED
        (rows,) = (checked.is_training & ~is_labelled & self._kept).nonzero(as_tuple=True)
        known = (checked.is_training & is_labelled).nonzero()[:, 0]
        return coverage.label_next(checked.features.values, rows, known, TO_LABEL)

    def cleaned(self, drop_suspects: int) -> Iterator[tuple[str, str, str]]:
        """(path, label, split) of one image from each group of copies. Labels that are in dispute are left empty."""
        is_doubted = self.conflicting.index_fill(0, self.suspects[0][:drop_suspects], True)
        for row in self._kept.nonzero()[:, 0].tolist():
            yield self.paths[row], "" if is_doubted[row] else self.label_of(row), self.split_of(row)

    @cached_property
    def _kept(self) -> Tensor:
        """One row of each group that isn't blank or leaked: its first with a label, if it has one."""
        groups, is_usable = self.checked.groups, ~self.checked.blank & ~self.checked.leaked
        labelled = first_of_each(groups, is_usable & (self.labels != UNLABELLED))
        return labelled | first_of_each(groups, is_usable & ~torch.isin(groups, groups[labelled]))
