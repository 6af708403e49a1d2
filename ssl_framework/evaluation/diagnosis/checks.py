"""Runs the checks that `diagnose`, `evaluate` and the audit share, and records what they measure as plain data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ssl_framework.data import Split
from ssl_framework.data.groups import MAX_SKETCHED, components, grouped_share, pairs_within
from ssl_framework.data.sketches import Sketches
from ssl_framework.evaluation.arrays import Label
from ssl_framework.evaluation.chunks import float64_device
from ssl_framework.evaluation.diagnosis.copies import CANDIDATES, copies_by_features, copies_by_pixels
from ssl_framework.evaluation.diagnosis.labels import wrong_share
from ssl_framework.evaluation.diagnosis.neighbours import nearest, nearest_among, projection
from ssl_framework.evaluation.diagnosis.probe import Probe
from ssl_framework.evaluation.diagnosis.shift import Side, measure_shift
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.folds import Rows
from ssl_framework.evaluation.intervals import accuracy
from ssl_framework.seeding import seeded_permutation
from ssl_framework.types import CPU, NO_GROUP, UNLABELLED

SAMPLED_TRAIN, SAMPLED_TEST = 10_000, 5_000
LABELS_PER_DIMENSION = 2
"""With fewer labels for each dimension, a linear classifier can fit nearly any labels (Cover, 1965)."""

NEIGHBOURS = 20
_PROBE_DIM, _SEARCH_DIM = 512, 128
_MIN_LABELS = 10
_JUDGED_LABELS, _JUDGED_ACCURACY = 150, 0.4  # a poorer probe's own errors would pass for wrong labels


@dataclass(frozen=True)
class Part:
    """The rows of one split.

    Attributes:
        features: They have no columns if there is no encoder, and then only copies are looked for.
        images: The images of those rows, if there are any.
        hits: For a test split: whether the caller's classifier is right on each row. By default the probe's are used.
        groups: The groups that the source gives, as in `Split`. By default those of the `images`.
    """

    features: Features
    images: Split | None = None
    hits: Tensor | None = None
    groups: Tensor | None = None

    def __len__(self) -> int:
        return len(self.features.labels)

    def rows(self, which: Tensor) -> "Part":
        images, hits = self.images and self.images.subset(which), None if self.hits is None else self.hits[which]
        return Part(self.features.rows(which), images, hits, self.given_groups()[which])

    def given_groups(self) -> Tensor:
        groups = self.images.groups if self.groups is None and self.images is not None else self.groups
        return torch.full((len(self),), NO_GROUP) if groups is None else groups


@dataclass(frozen=True)
class Checked:
    """What the checks found. Each tensor has a row for every image: the training parts' first, then the tests'.

    Attributes:
        facts: The measurements, which docs/reference/findings.md lists.
        features: The features, in at most 512 dimensions. Only their values are on the device.
        neighbours: Each row's nearest other rows.
        groups: The first row of each row's copies.
        related: The first row of each row's group, such as a patient. Copies are in one group.
        rows: All groups that were given or inferred, even where they are too rare to count as `related`.
        leaked: Which test rows have a copy among the training rows.
        ranks: Among copies, the lowest shows the most. Exact copies share theirs.
    """

    facts: dict[str, Any]
    features: Features
    is_training: Tensor
    neighbours: Tensor
    groups: Tensor
    related: Tensor
    rows: Rows
    leaked: Tensor
    blank: Tensor
    ranks: Tensor


def check(
    training: Sequence[Part],
    tests: Mapping[str, Part],
    classes: Sequence[Label],
    whole: Part | None = None,
    known: Rows | None = None,
    device: torch.device = CPU,
) -> Checked:
    """Check every row. If `training[0]` is a sample of `whole`, the other training parts only serve to find leaks.

    `known` has the groups of all parts' rows, if they have been looked for already. The searches and the fits
    run on `device`, which must have float64.
    """
    parts = [*training, *tests.values()]
    project = projection(max(training, key=len).features.values, _PROBE_DIM, device)
    values = project([part.features.values for part in parts])
    labels, rows = torch.cat([part.features.labels.cpu() for part in parts]), torch.arange(len(values))
    is_training = rows < sum(map(len, training))
    sketches = _sketches(parts, known)
    neighbours, groups, blank, ranks = _copies(sketches, values, labels)
    leaked, is_first = ~is_training & is_training[groups], groups == rows
    known = known or _with_groups(parts, Features(values, labels), sketches, neighbours)
    related = components(len(rows), torch.cat([pairs_within(each + 1) for each in (groups, known.common_groups())], 1))
    is_cut = ~is_training & is_training[related]
    is_counted = is_training if whole is None else rows < len(training[0])

    # A left-out image mustn't be helped by its own copy, so each group of copies gets one row.
    fitted = is_counted & first_of_each(groups, is_counted & (labels != UNLABELLED))
    train, dim = Features(values, labels).rows(fitted), parts[0].features.values.shape[1]
    can_fit = dim and len(train.labels) >= _MIN_LABELS and len(train.labels.unique()) > 1
    probe = Probe.fit(train, len(classes), related[fitted]) if can_fit else None
    sampled_share = 1 if whole is None else len(training[0]) / len(whole)
    facts: dict[str, Any] = {
        "copies_by": "pixels" if sketches else "features",
        "groups": known.grouping,
        "group_count": len(known.groups.unique()),
        "grouped_share": grouped_share(related) - grouped_share(groups),
        "images": int((is_counted | ~is_training).sum()),
        "train_images": int(is_counted.sum()),
        "labelled_images": round(int(fitted.sum()) / sampled_share),
        "dim": dim,
        "blank_images": int((blank & (is_counted | ~is_training)).sum()),
        "redundant_images": int((is_counted & ~is_first).sum()),
        "conflicting_images": int((conflicts(groups, labels) & (is_counted | ~is_training)).sum()),
    }
    facts |= _about_labels(probe, facts["labelled_images"] < LABELS_PER_DIMENSION * dim)

    # The tests of shift need independent rows, so each group gets one.
    leads = first_of_each(related, fitted if probe else is_counted)
    trained = Side(*train, probe.hits).rows(leads[fitted]) if probe else _without_labels(values[leads])
    facts["splits"], start = {}, int(is_training.sum())
    for name, part in tests.items():
        span, start = slice(start, start + len(part)), start + len(part)
        test = Side(values[span], labels[span], probe.predict(values[span]) == labels[span]) if probe else None
        new = (test or _without_labels(values[span])).rows((related == rows)[span])
        if probe and facts["beats_guessing"] is False:  # leaving out handicaps a class with few images
            scored = new.rows(new.labels != UNLABELLED)
            facts["beats_guessing"] = probe.is_above_chance(scored.hits, scored.labels)
        hits = part.hits.cpu() if part.hits is not None else test and test.hits
        unseen = ~torch.isin(labels[span], train.labels) & (labels[span] != UNLABELLED)
        facts["splits"][name] = _about_leaks(hits, labels[span], leaked[span], is_cut[span]) | {
            "unseen_images": int(unseen.sum()) if probe else 0,
            "shift": measure_shift(trained, new, classes) if dim else None,
        }
    return Checked(
        facts, Features(values, labels), is_training, neighbours, groups, related, known, leaked, blank, ranks
    )


def _sketches(parts: Sequence[Part], known: Rows | None) -> Sketches | None:
    if known and known.sketches:
        return known.sketches[0].subset(known.sketches[1])
    images = [part.images for part in parts if part.images is not None]
    return Sketches.of(images) if len(images) == len(parts) else None


def _with_groups(parts: Sequence[Part], features: Features, sketches: Sketches | None, neighbours: Tensor) -> Rows:
    given, rows = torch.cat([part.given_groups() for part in parts]), Rows.plain(features.labels)
    grouped = partial(rows.grouped, given, [[features.values]], whole=True, device=features.values.device)
    return grouped(candidates=neighbours) if len(rows) > MAX_SKETCHED else grouped(sketches)  # too many for all pairs


def check_a_sample(
    train: Part, test: Part, classes: Sequence[Label], name: str, rows: Rows, device: torch.device
) -> dict[str, Any]:
    """The facts of samples of both splits. Each test image is also compared with its nearest training images."""
    train, test = (replace(part, features=part.features.to(CPU)) for part in (train, test))
    device = float64_device(device)
    tested = seeded_permutation(len(test), 0)[:SAMPLED_TEST].sort().values
    test = test.rows(tested) if len(test) > SAMPLED_TEST else test
    if len(train) <= (size := max(SAMPLED_TRAIN, 10 * len(classes))):
        known = rows.subset(torch.cat([torch.arange(len(train)), len(train) + tested]))
        return check([train], {name: test}, classes, known=known, device=device).facts
    sample, rest = seeded_permutation(len(train), 0).tensor_split([size])
    if train.features.values.shape[1]:
        project = projection(train.features.values, _SEARCH_DIM, device)
        near = nearest_among(project([test.features.values]), project([train.features.values]), 1)
        rest = rest[torch.isin(rest, near)]
    places = [each.sort().values for each in (sample, rest) if len(each)]
    known = rows.subset(torch.cat([*places, len(train) + tested]))
    return check(list(map(train.rows, places)), {name: test}, classes, train, known, device).facts


def conflicts(groups: Tensor, labels: Tensor) -> Tensor:
    """Which rows are in a group of copies that has more than one label."""
    owners, given = groups[labels != UNLABELLED], labels[labels != UNLABELLED]
    ends = (
        torch.zeros_like(groups).scatter_reduce(0, owners, given, end, include_self=False) for end in ("amin", "amax")
    )
    return torch.ne(*ends)[groups]


def first_of_each(groups: Tensor, among: Tensor) -> Tensor:
    """Which rows are the first of their group `among` the marked ones."""
    rows = torch.arange(len(groups))
    return torch.full_like(groups, len(groups)).scatter_reduce(0, groups[among], rows[among], "amin")[groups] == rows


def _copies(sketches: Sketches | None, values: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's neighbours, group, blankness and rank among its copies."""
    searched = projection(values, _SEARCH_DIM, values.device)([values])
    neighbours = nearest(searched, NEIGHBOURS if values.shape[1] else 0)
    if sketches:
        groups, ranks = copies_by_pixels(sketches, neighbours, labels, values.device)
        return neighbours, groups, sketches.blank, ranks
    groups, blank = copies_by_features(values, neighbours[:, :CANDIDATES]), torch.zeros(len(values), dtype=torch.bool)
    return neighbours, groups, blank, torch.arange(len(values))


def _without_labels(values: Tensor) -> Side:
    return Side(values, torch.full((len(values),), UNLABELLED), torch.zeros(len(values), dtype=torch.bool))


def _about_labels(probe: Probe | None, are_few: bool) -> dict[str, Any]:
    if probe is None:
        return dict.fromkeys(("held_out_accuracy", "beats_guessing", "wrong_labels", "gain_from_doubling"))
    leads = torch.arange(len(probe.labels)) == components(len(probe.labels), pairs_within(probe.groups + 1))
    can_judge = leads.sum() >= _JUDGED_LABELS and accuracy(probe.hits) >= _JUDGED_ACCURACY
    wrong = wrong_share(probe.margins[leads], probe.hits[leads], len(probe.labels.unique())) if can_judge else None
    gain = probe.gain_from_doubling() if are_few else None
    return {
        "held_out_accuracy": accuracy(probe.hits),
        "beats_guessing": probe.beats_guessing(),
        "wrong_labels": wrong and wrong._asdict(),
        "gain_from_doubling": gain and gain._asdict(),
    }


def _about_leaks(hits: Tensor | None, labels: Tensor, leaked: Tensor, is_cut: Tensor) -> dict[str, Any]:
    is_scored = labels != UNLABELLED
    subsets = {"": is_scored, "_on_leaked": is_scored & leaked, "_without_leaked": is_scored & ~leaked}
    subsets["_on_new_groups"] = is_scored & ~is_cut
    accuracies = {f"accuracy{end}": math.nan if hits is None else accuracy(hits[rows]) for end, rows in subsets.items()}
    return {
        "images": len(labels),
        "leaked_images": int(leaked.sum()),
        "images_of_training_groups": int(is_cut.sum()),
    } | accuracies
