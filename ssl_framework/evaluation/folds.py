"""The one place that decides which labelled rows are scored, and which rows their classifier learns from.

docs/explanation/groups.md gives the rules in words.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssl_framework.console import announce
from ssl_framework.data import Splits
from ssl_framework.data.groups import (
    can_keep_apart,
    find_groups,
    grouped_share,
    groups_in_class,
    groups_of,
    pairs_within,
    sketches_of,
    with_their_groups,
)
from ssl_framework.data.holding_out import in_whole_groups
from ssl_framework.data.seen import are_enough
from ssl_framework.data.sketches import Sketches
from ssl_framework.data.splits import HELD_OUT
from ssl_framework.evaluation.chunks import with_room
from ssl_framework.evaluation.imbalance import Accuracy, are_uneven, balancing_weights
from ssl_framework.evaluation.intervals import Z_95, Difference, paired_difference
from ssl_framework.seeding import derive_seed, seeded_permutation, turns_in_class
from ssl_framework.threads import threads_for
from ssl_framework.types import CPU, NO_GROUP

FOLDS = 5
CROSS_VALIDATED, TEST_SPLIT, NEW_GROUPS = "cross-validated", "test split", "new groups"
_ALL_GROUPS = 5000  # among more rows, only the groups of the test rows are looked for
_COMMON = 0.2
_FEW_ROWS, _FEW_GROUPS, _FEW_OF_A_CLASS = 2000, 500, 200
_FEW_NEW = 0.25  # so few new rows are all tested at once
_SET_ASIDE = 0.1  # the share of the training rows that a fold may lose to the groups of its test rows


@dataclass(frozen=True)
class Rows:
    """All that decides the folds of some labelled images.

    Attributes:
        labels: Their classes, or zeros for a task without classes.
        groups: A number that the rows of a group share.
        grouping: Where the groups are from: "given", "inferred", or "none" if each row is alone.
        seen: Whether an encoder was trained on the row, or on another of its group.
        is_test: The test side of the split.
        is_users_split: Whether the source came with that split. If not, it is ours, and may be pooled.
        uneven: Whether the classes are so uneven that probes are weighted, and balanced accuracy leads.
        class_sizes: As in `Splits`.
        sketches: If there are any, those of the images that the rows were drawn from, and each row's place in them.
    """

    labels: Tensor
    groups: Tensor
    grouping: str
    seen: Tensor
    is_test: Tensor
    is_users_split: bool
    uneven: bool
    class_sizes: Tensor | None = None
    sketches: tuple[Sketches, Tensor] | None = None

    @classmethod
    def plain(cls, labels: Tensor, tested: int = 0) -> "Rows":
        """Independent rows, of which the last `tested` are a test split."""
        rows = torch.arange(len(labels))
        return cls(labels.cpu(), rows, "none", rows < 0, rows >= len(rows) - tested, tested > 0, False)

    @classmethod
    def of(
        cls, splits: Splits, features: Sequence[Sequence[Tensor]], pooled: bool = False, device: torch.device = CPU
    ) -> "Rows":
        """The rows of `splits.train`, and then those of `splits.val`.

        Args:
            features: For each encoder, its features of those rows, in any pieces. All have the same say in the groups.
            pooled: The rows will be cross-validated however many they are, unless the split is the user's.
            device: Where to look for the groups.
        """
        sides = [side for side in (splits.train, splits.val) if len(side)]
        labels, given, seen = (torch.cat([s.column(name) for s in sides]) for name in ("labels", "groups", "seen"))
        plain = cls.plain(labels if splits.label_sets is None else torch.zeros_like(labels), len(splits.val))
        is_users = splits.val_part != HELD_OUT and len(sides) == 2
        rows = replace(plain, seen=seen, is_users_split=is_users, class_sizes=splits.class_sizes)
        return rows.grouped(given, features, sketches_of(sides), pooled and not is_users, device=device)

    def grouped(
        self,
        given: Tensor,
        features: Sequence[Sequence[Tensor]],
        sketches: Sketches | None = None,
        whole: bool = False,
        candidates: Tensor | None = None,
        device: torch.device = CPU,
    ) -> "Rows":
        """With the `given` groups and those that can be inferred. A split of ours moves, so that it cuts none."""
        labels, is_given = self.labels, bool((given != NO_GROUP).any())
        if is_given and not can_keep_apart(labels, find_groups(labels, given)):
            announce("Ignoring the data's groups: no two classes have two groups each, so none could be tested on.")
            given, is_given = torch.zeros_like(given), False
        around = None if whole or len(labels) <= _ALL_GROUPS else self.is_test | (~self.seen & self.seen.any())
        device = with_room(device, *(part for parts in features for part in parts), copies=2)
        with threads_for(device):
            groups = groups_of(labels, given, features, sketches, around, candidates, device)
        if not can_keep_apart(labels, groups):
            groups = self.groups
        is_given &= not (groups[pairs_within(given)].diff(dim=0) != 0).any()  # inference may have overruled them
        grouping = "given" if is_given else "none" if torch.equal(groups, self.groups) else "inferred"
        seen, is_test = with_their_groups(self.seen, groups), self.is_test
        if not self.is_users_split and is_test.any():
            is_test = in_whole_groups(is_test, labels, groups)
            if seen.any() and are_enough(~seen, labels):
                is_test = _among_new(~seen, is_test, labels, groups)
        found = replace(self, groups=groups, grouping=grouping, seen=seen, is_test=is_test, uneven=are_uneven(labels))
        return replace(found, sketches=(sketches, torch.arange(len(self))) if sketches else None)

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, which: Tensor) -> "Rows":
        columns: dict[str, Any] = {name: getattr(self, name)[which] for name in ("labels", "groups", "seen", "is_test")}
        return replace(self, **columns, sketches=self.sketches and (self.sketches[0], self.sketches[1][which]))

    def has_few_tests(self) -> bool:
        """Whether a held-out tenth is too small to be reliable, in all or for a rare class."""
        sizes = self.labels.unique(return_counts=True)[1]
        has_rare = self.uneven and bool(sizes.min() < _FEW_OF_A_CLASS)
        return len(self.groups.unique()) < _FEW_GROUPS or len(self) < (10 * _FEW_ROWS if has_rare else _FEW_ROWS)

    def common_groups(self) -> Tensor:
        """The `groups`, or each row alone if they are inferred and rare. A few look-alikes are found in any data."""
        are_rare = self.grouping != "given" and grouped_share(self.groups) < _COMMON
        return torch.arange(len(self)) if are_rare else self.groups

    def new_among(self, rows: Tensor) -> Tensor:
        """Those of the marked `rows` that no encoder was trained on, if they are enough. Otherwise all of them."""
        return rows & ~self.seen if are_enough(~self.seen[rows], self.labels[rows]) else rows


def _among_new(new: Tensor, is_test: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
    """A test side of `new` rows: all if they are few in every class, or else about as many as `is_test` has."""
    if new.float().mean() <= _FEW_NEW and (2 * labels.bincount(new.float()) <= labels.bincount()).all():
        return new
    order, kept = seeded_permutation(len(new), 0), is_test & new
    others = order[(new & ~is_test)[order]]
    _, owners, sizes = groups.unique(return_inverse=True, return_counts=True)
    needed = math.ceil((is_test & ~new).sum() / sizes[owners[new]].float().mean())
    drawn = with_their_groups(kept.index_fill(0, others[:needed], True), groups)
    would_be_lost = drawn & ~torch.isin(labels, labels[~drawn])
    drawn &= ~with_their_groups(would_be_lost, groups)
    return drawn if drawn.any() else is_test


def moved_to(is_test: Tensor, splits: Splits) -> Splits:
    """`splits` with the marked rows of both sides as its test side. It is the same object if no row has to move."""
    if torch.equal(is_test, torch.arange(len(is_test)) >= len(splits.train)):
        return splits
    images = splits.train.followed_by(splits.val)
    return replace(splits, train=images.subset(~is_test), val=images.subset(is_test))


class Fold(NamedTuple):
    """Masks of the rows that one classifier learns from, and of those that it is tested on."""

    train: Tensor
    test: Tensor


@dataclass(frozen=True)
class Folds:
    """Each `scored` row is tested once in each of the `repeats`, by a classifier that saw none of its group.

    Attributes:
        unscorable: How many rows aren't scored because their class has a single group, which leaves none to learn from.
    """

    rows: Rows
    repeats: list[list[Fold]]
    scored: Tensor
    protocol: str
    unscorable: int = 0

    @classmethod
    def as_split(cls, rows: Rows) -> "Folds":
        """The split as it stands, even if it cuts groups."""
        return cls(rows, [[Fold(~rows.is_test, rows.is_test)]], rows.is_test, TEST_SPLIT)

    @cached_property
    def tested(self) -> Rows:
        return self.rows.subset(self.scored)

    @property
    def learning(self) -> Tensor:
        """The rows that a final model learns from: all, but for a test split that the source came with."""
        return ~(self.rows.is_test & self.rows.is_users_split)

    def widening(self, among: int = 0) -> float:
        """The factor by which a variance over the scored rows falls short, as it leaves out the luck of the training.

        It follows Nadeau and Bengio (2003). That luck doesn't count for the accuracy of one classifier that is kept.
        For a difference, `among` is the number of encoders: with more, a pair is likelier to differ by chance.
        """
        stricter = (NormalDist().inv_cdf(1 - 0.025 / math.comb(among, 2)) / Z_95) ** 2 if among > 2 else 1
        if self.protocol == CROSS_VALIDATED:
            return stricter * (1 + len(self.tested) / len(self.rows))
        return stricter * (1 + bool(among) * min(4, len(self.tested) / max(1, int((~self.rows.is_test).sum()))))

    def accuracy(self, hits: Tensor) -> Accuracy:
        """Of the scored rows' hits, for one repeat or for each."""
        rows = self.tested
        return Accuracy.of(hits, rows.labels, rows.groups, rows.uneven, self.widening(), rows.class_sizes)

    def difference(self, hits: Tensor, baseline: Tensor, encoders: int = 2) -> Difference:
        """In the accuracy that leads, for a pair among so many `encoders`."""
        rows, weights = self.tested, balancing_weights(self.tested.labels)
        if not rows.uneven:
            weights = torch.ones_like(weights) if rows.class_sizes is None else weights * rows.class_sizes[rows.labels]
        return paired_difference(hits, baseline, rows.groups, weights, self.widening(among=encoders))

    def about(self) -> dict[str, Any]:
        """What a result records of how it was scored."""
        rows = self.tested
        counts = {"samples": len(rows), "scored_groups": len(rows.groups.unique()), "unscorable": self.unscorable}
        was_tested = self.rows.is_test if self.rows.is_users_split else torch.ones_like(self.scored)
        left_out = self.rows.seen & was_tested & ~self.scored & ~rows.seen.any()
        seen = {"trained_on": int(rows.seen.sum()), "left_out_as_seen": int(left_out.sum())}
        cut = sum(
            int((fold.test & self.scored & with_their_groups(fold.train, self.rows.groups)).sum())
            for fold in self.repeats[0]
        )
        unscored = len(self.rows.labels[was_tested].unique()) - len(rows.labels.unique())
        return (
            counts
            | seen
            | {"cut": cut, "unscored_classes": unscored, "protocol": self.protocol, "groups": rows.grouping}
        )


def folds(rows: Rows, seed: int = 0, repeats: int | None = 1, may_pool: bool = True, parts: int = FOLDS) -> Folds:
    """Cross-validation if the split is ours and `may_pool`, and otherwise the split, mended where it cuts groups.

    If `repeats` is None, there are enough for 2,000 predictions, and at most 10.
    """
    has_all_new = torch.equal(rows.is_test, ~rows.seen) and are_enough(~rows.seen, rows.labels)
    if rows.is_test.any() and (rows.is_users_split or not may_pool or has_all_new):
        return _of_split(rows)
    can_be_learnt = groups_in_class(rows.labels, rows.groups) > 1
    count = repeats or min(10, math.ceil(2000 / len(rows)))
    seeds = [seed] if repeats == 1 else [derive_seed(seed, repeat) for repeat in range(count)]
    each = [
        [Fold(~held, held) for held in held_out(rows.labels, own, rows.groups, parts) if not held.all()]
        for own in seeds
    ]
    return Folds(rows, each, rows.new_among(can_be_learnt), CROSS_VALIDATED, int((~can_be_learnt).sum()))


def _of_split(rows: Rows) -> Folds:
    train, scored = ~rows.is_test, rows.new_among(rows.is_test)
    is_cut = scored & with_their_groups(train, rows.groups)
    if is_cut.any() and rows.grouping == "given" and 2 * is_cut.sum() <= scored.sum():
        return Folds(rows, [[Fold(train, scored & ~is_cut)]], scored & ~is_cut, NEW_GROUPS)
    # Few groups are new, or the links are guesses. So each test row's group is set aside from training instead.
    mates = train & with_their_groups(is_cut, rows.groups)
    count = min(FOLDS, math.ceil(mates.sum() / train.sum() / _SET_ASIDE))
    numbers = fold_numbers(rows.labels, 0, rows.groups) % max(1, count)
    each = [Fold(train & ~(mates & (numbers == n)), scored & (numbers == n)) for n in numbers[scored].unique()]
    if not all(fold.train.any() for fold in each):
        return Folds(rows, [[Fold(train, scored)]], scored, TEST_SPLIT)
    return Folds(rows, [each], scored, NEW_GROUPS if is_cut.any() else TEST_SPLIT)


def fold_numbers(labels: Tensor, seed: int = 0, groups: Tensor | None = None, parts: int = FOLDS) -> Tensor:
    """Each row's fold. Every class is spread evenly, and small classes don't all start in the same fold."""
    turns, classes = _turns(labels, seed, groups)
    return (turns + classes) % parts


def held_out(labels: Tensor, seed: int = 0, groups: Tensor | None = None, parts: int = FOLDS) -> list[Tensor]:
    """A mask of the rows of each fold that has any."""
    numbers = fold_numbers(labels, seed, groups, parts)
    return [numbers == fold for fold in numbers.unique()]


def held_for_tuning(labels: Tensor, groups: Tensor | None = None) -> Tensor:
    """A mask of a fifth of each class's groups, on which to choose a penalty. A class's only group isn't held out.

    For (N, classes) booleans, the rows with the same number of classes count as one class.
    """
    return _turns(labels if labels.ndim == 1 else labels.sum(1), 0, groups)[0] % FOLDS == 1


def halves(labels: Tensor, groups: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Masks of the two halves of each class's groups."""
    first = _turns(labels, 0, groups)[0] % 2 == 0
    return first, ~first


def _turns(labels: Tensor, seed: int, groups: Tensor | None) -> tuple[Tensor, Tensor]:
    """For each row: its group's place in a shuffle of that group's class, and that class. It is the group's rarest."""
    if groups is None:
        return turns_in_class(labels, seed), labels
    owners, base = groups.to(labels.device).unique(return_inverse=True)[1], int(labels.max()) + 1
    rarity = labels.bincount()[labels] * base + labels
    classes = (
        rarity.new_zeros(int(owners.max()) + 1).scatter_reduce(0, owners, rarity, "amin", include_self=False) % base
    )
    return turns_in_class(classes, seed)[owners], classes[owners]
