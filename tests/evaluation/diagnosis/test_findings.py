"""Datasets with one cause each, from real images, and the statistics behind the findings."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import fisher_exact
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler

import ssl_framework as sf
from ssl_framework.data import Split
from ssl_framework.evaluation import Features, ridge_accuracy, rrm_audit, rrm_audit_procedure
from ssl_framework.evaluation.arrays import ARRAYS
from ssl_framework.evaluation.diagnosis import checks, coverage, shift
from ssl_framework.evaluation.diagnosis.findings import findings_of, names_of
from ssl_framework.evaluation.diagnosis.labels import wrong_share
from ssl_framework.evaluation.rrm.causes import NAMES, advice
from tests.helpers import fashion, pixel_features

pytestmark = pytest.mark.slow


def features_of(split):
    return torch.nn.functional.avg_pool2d(split.images / 255, 3).flatten(1)


def built(cause, seed):
    order = torch.randperm(len(fashion().train), generator=torch.Generator().manual_seed(seed))
    train, test = (fashion().train.subset(rows) for rows in (order[: 100 if cause == "few" else 1500], order[-400:]))
    if "shift" in cause:
        test.images[test.labels == 8] = test.images[test.labels == 8].flip(2).roll(9, 3) // 2
    if "leak" in cause:
        test = test.followed_by(Split(train.images[:200].flip(3), train.labels[:200]))
    if cause == "wrong":
        train.labels[:300] = (train.labels[:300] + torch.randint(1, 10, (300,))) % 10
    return train, test


def audit_of(train, test, **options):
    arrays = features_of(train), train.labels, features_of(test), test.labels
    return rrm_audit(*arrays, images=(train, test), trials=3, **options)


def assert_finds(audit, expected):
    assert audit.as_dict()["findings"] == expected
    assert set(expected) <= set(NAMES)
    assert audit.verdict[0].startswith("All is well") == (not expected)
    by_class = audit.checks["splits"]["test"]["shift"]["by_class"]
    assert [row["class"] for row in by_class if row["shifted"]] == [8] * ("shift" in expected)


@pytest.mark.parametrize(
    ("cause", "expected", "seed"),
    [
        *[("none", [], seed) for seed in (1, 2)],  # the next test has the first seed's, and a leak alone
        ("shift", ["shift"], 1),
        ("shift and leak", ["shift", "leak"], 2),
        ("wrong", ["labels"], 0),
        *[("few", ["few_labels"], seed) for seed in range(3)],
    ],
)
def test_each_cause_leads_its_own_audit(cause, expected, seed):
    assert_finds(audit_of(*built(cause, seed)), expected)


def test_a_leak_gives_the_audits_own_accuracy_with_and_without_it():
    (train, test), (_, clean) = built("leak", 0), built("none", 0)
    audit, honest = audit_of(train, test), audit_of(train, clean)
    assert_finds(audit, ["leak"])
    assert_finds(honest, [])
    split = audit.checks["splits"]["test"]
    assert (split["leaked_images"], split["accuracy"]) == (200, pytest.approx(audit.gaps.test))
    assert f"{audit.gaps.test:.1%} with them and {honest.gaps.test:.1%} without" in audit.verdict[0]


def test_a_sample_still_finds_copies_of_the_other_training_images(monkeypatch):
    monkeypatch.setattr(checks, "SAMPLED_TRAIN", 300)
    train, test = built("none", 0)
    facts = audit_of(train, test.followed_by(train.subset(torch.arange(100)))).checks
    assert (facts["train_images"], facts["labelled_images"]) == (300, 1500)
    assert facts["splits"]["test"]["leaked_images"] == 100


def test_copies_within_training_are_not_taken_for_a_shift():
    train, test = built("none", 0)
    few = train.subset(torch.arange(600).repeat(2))
    audit = audit_of(few, test)
    assert (audit.findings, audit.checks["redundant_images"]) == (["copies"], 600)


def test_a_procedure_has_its_leak_found_by_pixels():
    train, test = built("leak", 0)
    audit = rrm_audit_procedure(
        lambda _: (train.labels, test.labels), train.labels, test.labels, images=(train, test), trials=1
    )
    assert (audit.findings, audit.checks["splits"]["test"]["leaked_images"]) == (["leak"], 200)


def test_black_images_are_called_blank():
    train, test = (Split(split.images * 0, split.labels) for split in built("none", 0))
    assert audit_of(train, test).findings == ["blank", "no_signal"]


def test_a_class_that_training_lacks_is_a_finding_and_a_new_mix_of_classes_is_none():
    train, test = built("none", 0)
    assert audit_of(train.subset((train.labels != 3).nonzero()[:, 0]), test).findings == ["unseen_classes"]
    shirts = fashion().val.subset((fashion().val.labels == 6).nonzero()[:, 0])  # the hardest class
    assert "shift" not in audit_of(train, test.followed_by(shirts)).findings


def test_too_few_labels_explain_the_memorization_gap():
    x, y, test_x, test_y = pixel_features(90)
    audit = rrm_audit(x, y, test_x, test_y)
    assert "90 for 100" in audit.verdict[0]
    assert f"explains the memorization gap of {audit.headline.memorization_gap:.1%}" in audit.verdict[0]


@pytest.mark.parametrize("count", [120, 160])
def test_an_advised_penalty_helps_on_the_test_set_that_it_never_saw(count):
    x, y, test_x, test_y = map(torch.from_numpy, pixel_features(count, 1000))
    audit = rrm_audit(x, y, test_x, test_y, trials=2)
    penalty = audit.better_penalty["penalty"]
    assert f"penalty of {penalty:g} did better" in advice(audit)
    assert ridge_accuracy(Features(x, y), Features(test_x, test_y), penalty) > audit.gaps.test + 0.03
    assert rrm_audit(x, y, test_x[:50] * 0, test_y[:50], trials=2).better_penalty == audit.better_penalty
    assert "No stronger" in advice(rrm_audit(x, y, test_x, test_y, trials=2, penalty=1.0))
    assert advice(rrm_audit(x, y, torch.cat([test_x, x]), torch.cat([test_y, y]), trials=2)) == ""


@pytest.mark.parametrize(("classes", "share"), [(2, 0.0), (2, 0.15), (10, 0.0), (10, 0.1), (10, 0.3)])
def test_the_share_of_wrong_labels_is_recovered_from_a_classifier_that_errs_too(classes, share):
    margins = torch.rand(8000).double() * 7
    is_right, is_wrong = torch.rand(8000) < margins.sigmoid(), torch.rand(8000) < share
    hits = torch.where(is_wrong, ~is_right & (torch.rand(8000) < 1 / (classes - 1)), is_right)
    estimate = wrong_share(margins, hits, classes)
    assert estimate.low <= share <= estimate.high < estimate.low + 0.06
    assert 1 - hits.double().mean() > share + 0.06  # so the plain error rate wouldn't do


def test_suspects_are_ranked_better_than_by_self_confidence():
    x, truth, test_x, test_y = pixel_features(2000)
    is_wrong = np.random.default_rng(0).random(2000) < 0.1
    y = np.where(is_wrong, (truth + 2) % 10, truth)
    suspects = sf.diagnose(features=dict(zip(ARRAYS, (x, y, test_x, test_y), strict=True))).suspects
    rows = [int(path[6:-1]) for path, *_ in suspects]
    chances = cross_val_predict(
        LogisticRegression(C=0.03), StandardScaler().fit_transform(x), y, method="predict_proba"
    )
    ours = average_precision_score(is_wrong[rows], [score for *_, score in suspects])
    assert ours > average_precision_score(is_wrong, -chances[np.arange(2000), y])
    assert sorted(rows) == list(range(2000))
    assert all(label != suggested for _, label, suggested, _ in suspects)
    assert (
        np.mean([suggested == str(truth[row]) for row, (*_, suggested, _) in zip(rows[:50], suspects, strict=False)])
        > 0.7
    )


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.lists(st.booleans(), min_size=1, max_size=40))
def test_the_exact_test_is_scipys(held_out, test):
    table = [[sum(hits), len(hits) - sum(hits)] for hits in (test, held_out)]
    expected = fisher_exact(table, alternative="less").pvalue
    assert shift._chance_of_so_few(torch.tensor(held_out), torch.tensor(test)) == pytest.approx(expected)


def side_of(count, means):
    labels = torch.arange(count) % len(means)
    return shift.Side(means[labels] + torch.randn(count, means.shape[1]), labels, labels >= 0)


@pytest.mark.parametrize(
    ("train", "test", "dim", "classes"), [(200, 30, 20, 1), (40, 15, 300, 1), (10, 80, 300, 10), (90, 30, 200, 30)]
)
def test_the_auc_of_splits_that_are_alike_is_a_half_within_its_stated_error(train, test, dim, classes):
    means = torch.randn(classes, dim)
    results = [shift._told_apart(side_of(train, means), side_of(test, means), 0.005) for _ in range(150)]
    aucs, error = np.array([result["auc"] for result in results]), results[0]["auc_se"]
    assert abs(aucs.mean() - 0.5) < 0.3 * error + 3 * error / math.sqrt(150)
    assert aucs.std() == pytest.approx(error, rel=0.25)


def test_a_few_training_images_that_are_all_right_by_luck_show_no_shift():
    train, test = (side_of(count, torch.zeros(2, 8)) for count in (25, 400))
    assert not shift.measure_shift(train, test._replace(hits=torch.arange(400) >= 50), "ab")["shifted"]
    assert shift.measure_shift(train, test._replace(hits=torch.arange(400) >= 160), "ab")["shifted"]


def test_a_shift_is_seen_in_small_classes():
    means = 3 * torch.randn(30, 50)
    assert shift._told_apart(side_of(90, means), side_of(30, means + 0.6), 0.005)["distinct"]


def test_the_images_to_label_next_cover_the_clusters_that_have_no_label():
    clusters = torch.arange(400) % 8
    values = 3 * torch.randn(8, 16)[clusters] + 0.3 * torch.randn(400, 16)
    chosen = coverage.label_next(values, torch.arange(3, 400), torch.arange(3), 5)
    assert sorted(clusters[chosen].tolist()) == [3, 4, 5, 6, 7]


def few_in_each_class(count, signal, classes=200):
    """The facts of simulated features whose labels are all right."""
    draws = torch.Generator().manual_seed(0)
    means = signal * torch.randn(classes, 64, generator=draws)
    train, test = (
        checks.Part(Features(means[labels] + torch.randn(len(labels), 64, generator=draws), labels))
        for labels in (torch.arange(classes * each) % classes for each in (count, 5))
    )
    return checks.check([train], {"test": test}, range(classes)).facts


def faults_in(facts):
    return set(names_of(findings_of(facts))) - {"few_labels"}


@pytest.mark.parametrize(("count", "signal"), [(1, 1.4), (2, 0.4), (2, 0.9), (3, 0.6), (8, 0.6)])
def test_classes_of_few_images_pass_neither_for_wrong_labels_nor_for_noise(count, signal):
    assert faults_in(few_in_each_class(count, signal)) == set()


def test_noise_in_classes_of_few_images_is_still_found():
    assert faults_in(few_in_each_class(3, signal=0)) == {"no_signal"}


@pytest.mark.parametrize("count", [2, 4, 6])
def test_the_gain_from_doubling_is_no_more_than_new_images_show(count):
    half, whole = (few_in_each_class(each, 0.6, classes=20) for each in (count // 2, count))
    gain = whole["splits"]["test"]["accuracy"] - half["splits"]["test"]["accuracy"]
    assert whole["gain_from_doubling"]["low"] < gain


@pytest.mark.parametrize(
    ("classes", "count", "is_compared", "is_held_out"),
    [(3, 1, False, False), (60, 1, True, False), (60, 3, True, True)],
)
def test_splits_and_labels_are_judged_only_with_enough_training_images(classes, count, is_compared, is_held_out):
    draws = np.random.default_rng(0)
    means, (y, test_y) = draws.normal(size=(classes, 64)), (np.arange(classes * n) % classes for n in (count, 12))
    x, test_x = (means[labels] + draws.normal(size=(len(labels), 64)) for labels in (y, test_y))
    found = sf.diagnose(features=dict(zip(ARRAYS, (x, y, test_x, test_y), strict=True)))
    assert ("too few training images to show a shift" in " ".join(found.verdict)) != is_compared
    assert is_compared or "no shift" not in " ".join(found.verdict)
    assert len(found.suspects) == len(y) * is_held_out
    assert ("  on held-out training images" in str(found)) == is_held_out
