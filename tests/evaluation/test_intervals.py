from statistics import fmean

import pytest
import torch
from scipy import stats
from sklearn.metrics import balanced_accuracy_score

from benchmarks.intervals import World, trial, trial_with_several_labels
from ssl_framework.evaluation.imbalance import Accuracy, are_uneven
from ssl_framework.evaluation.intervals import paired_difference, share_of, student_t


def test_without_groups_it_is_wilsons_interval():
    theirs = stats.binomtest(31, 40).proportion_ci(method="wilson")
    assert share_of(torch.arange(40) < 31) == pytest.approx((31 / 40, theirs.low, theirs.high))


def test_copies_of_each_image_narrow_no_interval():
    hits, other, groups = torch.rand(50) < 0.7, torch.rand(50) < 0.7, torch.arange(50).repeat(6)
    assert share_of(hits.repeat(6), groups) == pytest.approx(share_of(hits), abs=0.006)
    assert paired_difference(hits.repeat(6), other.repeat(6), groups) == pytest.approx(
        paired_difference(hits, other), abs=0.003
    )


@pytest.mark.parametrize(
    ("sizes", "accuracies", "widest"),
    [([80, 26, 7, 5, 1], [0.99, 0.85, 0.9, 0.4, 0.3], 0.65), ([50] * 9 + [1], [0.98] * 9 + [0.5], 0.3)],
)
def test_one_image_of_a_rare_class_leaves_the_balanced_interval_useful_and_true(sizes, accuracies, widest):
    labels, chances = torch.repeat_interleave(torch.tensor(sizes)), torch.tensor(accuracies)
    found = [Accuracy.of(torch.rand(len(labels)) < chances[labels], labels, None, True) for _ in range(200)]
    lows, highs = torch.tensor([each.balanced_interval for each in found]).T
    assert ((lows <= chances.mean()) & (chances.mean() <= highs)).float().mean() >= 0.95
    assert (highs - lows).max() < widest


def test_students_percentile():
    assert [student_t(n) for n in (2, 3, 5, 30)] == pytest.approx(stats.t.ppf(0.975, [1, 2, 4, 29]), rel=0.02)


def test_balanced_accuracy_and_the_baselines():
    labels, guesses = torch.tensor([0] * 5 + [1] * 40 + [3] * 5), torch.tensor([0, 1, 3])[torch.randint(3, (50,))]
    found = Accuracy.of(guesses == labels, labels, None, are_uneven(labels))
    assert found.leading == pytest.approx(balanced_accuracy_score(labels, guesses))
    assert (found.baseline, found.commonest, found.balanced_baseline) == (0.8, 1, pytest.approx(1 / 3))
    assert not are_uneven(torch.randint(10, (100,)))


@pytest.mark.parametrize("world", [World(90, 1, 8, 1.5), World(40, 6, 8, 1.5)], ids=["no groups", "groups"])
def test_the_intervals_cover_the_truth_and_equal_encoders_are_seldom_told_apart(world):
    plain, balanced, told_apart = map(fmean, zip(*(trial(world, has_split=False) for _ in range(75)), strict=True))
    assert min(plain, balanced) >= 0.92
    assert told_apart <= 0.07
    assert fmean(trial_with_several_labels(world._replace(rare_share=0.15)) for _ in range(50)) >= 0.92
