import re
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ssl_framework as sf
from ssl_framework.evaluation import Features, evaluate_features, fit_logistic
from ssl_framework.evaluation.chunks import with_room
from ssl_framework.evaluation.geometry import Classes
from ssl_framework.evaluation.intervals import wilson_interval
from ssl_framework.seeding import turns_in_class
from tests.helpers import assert_identical, embedded, pixel_features

NAMES = list("abcdefghij")


def task(train=600, test=300):
    arrays = list(map(torch.tensor, pixel_features(train, test)))
    return Features(*arrays[:2]), Features(*arrays[2:])


@pytest.mark.parametrize("penalty", [None, 1e-4])
def test_the_solver_agrees_with_scikit_learns_converged_one(penalty, monkeypatch):
    monkeypatch.setattr("ssl_framework.evaluation.logistic.NUMBERS_AT_ONCE", 40_000)  # several chunks
    train, test = task(1500, 1000)
    ours = fit_logistic(train, 10, penalty)
    solver = LogisticRegression(C=1 / (ours.penalty * 1500), solver="newton-cg", tol=1e-8)
    theirs = make_pipeline(StandardScaler(), solver).fit(train.values.double(), train.labels)
    assert np.abs(ours(test.values).softmax(1).numpy() - theirs.predict_proba(test.values)).max(1).mean() < 0.005
    assert (ours(test.values).argmax(1) == test.labels).float().mean().item() == pytest.approx(
        theirs.score(*test), abs=0.005
    )


def test_the_table_gives_the_share_of_the_labels_that_small_classes_really_kept():
    features = embedded(torch.randn(80, 8), torch.arange(80) % 10, ["train"] * 40 + ["test"] * 40)
    table = str(sf.evaluate(features=features, checks=False))
    assert re.findall(r"(\d+%) of the labels +(\d+) images", table) == [("25%", "10")]


def test_noise_gets_a_strong_penalty_and_a_clean_signal_a_weak_one():
    labels = torch.arange(200) % 2
    noise = torch.randn(200, 30)
    assert fit_logistic(Features(noise, labels), 2).penalty >= 0.1
    assert fit_logistic(Features(noise + 3 * labels[:, None], labels), 2).penalty <= 1e-3


def test_the_scores_are_scikit_learns_and_nothing_is_chosen_on_the_test_set():
    train, test = task(1700, 400)
    test = test.rows((test.labels != 3) | (torch.arange(400) < 60))  # unbalanced
    result = evaluate_features(train, test, NAMES)
    scores, logits = result.scores, result.classifier(test.values)
    assert scores["linear_top1"] == metrics.accuracy_score(test.labels, logits.argmax(1))
    assert scores["linear_top5"] == metrics.top_k_accuracy_score(test.labels, logits, k=5)
    assert scores["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(test.labels, logits.argmax(1)))
    assert scores["confusion"] == metrics.confusion_matrix(test.labels, logits.argmax(1)).tolist()
    few, some, _ = scores["by_label_share"]
    assert (few["labels"], some["labels"]) == (pytest.approx(17, abs=3), pytest.approx(170, abs=3))
    assert 0.3 < few["linear_top1"] < some["linear_top1"] < scores["linear_top1"]
    assert scores["cross_validation"] is None
    other = evaluate_features(train, Features(test.values, test.labels.roll(1)), NAMES)
    assert_identical(other.classifier.weight, result.classifier.weight)


def test_cross_validation_tests_each_image_once_and_never_trains_on_it():
    labels = torch.arange(100) % 2
    noise = torch.randn(100, 200).numpy()  # which a linear classifier can memorise
    crossed = sf.evaluate(features=embedded(noise, labels), checks=False).cross_validation
    assert (crossed["samples"], crossed["interval"][0] < 0.5 < crossed["interval"][1]) == (100, True)


def test_classes_that_one_split_lacks():
    train, test = task(60, 40)
    scores = evaluate_features(train.rows(train.labels != 0), test.rows(test.labels != 1), NAMES).scores
    assert (scores["class_accuracy"][0], np.isnan(scores["class_accuracy"][1])) == (0, True)
    assert sum(row[0] for row in scores["confusion"]) == 0


def test_the_geometry_follows_its_formulas():
    train, _ = task(40)
    unit = torch.nn.functional.normalize(train.values.double())
    groups = [unit[train.labels == label] for label in range(10)]
    distances = [
        np.mean([(a - b).square().sum() for a, b in permutations(group, 2)]) if len(group) > 1 else None
        for group in groups
    ]
    ratios = [
        (groups[k].mean(0) - groups[other].mean(0)).square().sum().item() / distances[k]
        for k, other in permutations(range(10), 2)
        if distances[k] and len(groups[other])
    ]
    classes = Classes.of(train, 11)
    assert classes.fisher_ratios().tolist() == pytest.approx(ratios)
    assert classes.within_class_variance() == pytest.approx(np.mean([d / 2 for d in distances if d]))
    assert classes.predict(train.values).tolist() == [
        max(range(10), key=lambda k: float(groups[k].mean(0) @ x)) for x in unit
    ]


@given(st.integers(0, 50), st.integers(1, 50))
def test_the_interval_is_wilsons(hits, more):
    expected = binomtest(hits, hits + more).proportion_ci(method="wilson")
    assert wilson_interval(hits / (hits + more), hits + more) == pytest.approx(expected, abs=1e-6)


@given(st.lists(st.integers(0, 5), min_size=1))
def test_turns_number_each_class_from_zero(labels):
    turns, labels = turns_in_class(torch.tensor(labels)), torch.tensor(labels)
    assert all(sorted(turns[labels == label].tolist()) == list(range((labels == label).sum())) for label in labels)


@pytest.mark.parametrize(("name", "free", "chosen"), [("cuda", 13, "cuda"), ("cuda", 11, "cpu"), ("mps", 99, "cpu")])
def test_imagenets_features_are_fitted_on_a_gpu_only_if_it_has_float64_and_room(
    monkeypatch, capsys, name, free, chosen
):
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda _: (free * 10**9, 80 * 10**9))
    assert with_room(torch.device(name), torch.empty(1_281_167, 2048, device="meta")).type == chosen
    assert ("needs 11.5 GB" in capsys.readouterr().err) == (free == 11)


@pytest.mark.gpu
def test_a_gpu_holds_one_copy_of_the_features():
    labels = torch.arange(200_000) % 10
    train = Features(torch.randn(200_000, 2048) + labels[:, None], labels)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    evaluate_features(train, train.rows(torch.arange(2000)), NAMES, device=torch.device("cuda"))
    assert train.values.nbytes < torch.cuda.max_memory_allocated() - before < train.values.nbytes + 10**9
