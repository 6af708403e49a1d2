"""The head of `learn`, against float64 references and on data whose right answers are known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from torch.nn import functional as F

from ssl_framework.evaluation import Features
from ssl_framework.evaluation.familiar import Familiar
from ssl_framework.evaluation.folds import Rows, folds
from ssl_framework.evaluation.learning import learner, outcome
from ssl_framework.evaluation.learning.calibration import fit_scale
from ssl_framework.evaluation.learning.kernels import Kernels, Ridge
from ssl_framework.evaluation.learning.learner import Learner
from ssl_framework.evaluation.learning.nested import Trial

WIDTHS = {"output": 20, "layer 1 mean": 20, "layer 1 maximum": 20, "layer 2 mean": 20, "layer 2 maximum": 20}


def blobs(labels, part="output", apart=2.5):
    """Features in which only one part tells the classes apart."""
    values, start = torch.randn(len(labels), 100), 20 * list(WIDTHS).index(part)
    values[:, start : start + 20] += apart * F.one_hot(labels, 20)
    return values + 50


def learner_of(labels, unlabelled=(), **options):
    pool = blobs(torch.as_tensor(unlabelled, dtype=torch.long), **options)
    return Learner(Features(blobs(labels, **options), labels), pool, WIDTHS, Rows.plain(labels), int(labels.max()) + 1)


def fitted(own, with_unlabelled=True):
    return own.fit(torch.ones(len(own.rows), dtype=torch.bool), torch.full((len(own.unlabelled),), with_unlabelled))


def accuracy(head, labels, **options):
    return (head.linear(blobs(labels, **options)).argmax(1) == labels).float().mean().item()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@given(st.lists(st.integers(0, 5), min_size=8, max_size=20).filter(lambda groups: len(set(groups)) > 1))
def test_left_out_predictions_are_those_of_refitting_without_each_group(groups):
    x, y = torch.randn(len(groups), 4).double(), torch.randn(len(groups), 2)
    ridge = Ridge.of(kernel := x @ x.T + 1, y, torch.tensor(groups))
    theirs = KernelRidge(alpha=ridge.penalty, kernel="precomputed")
    expected = cross_val_predict(theirs, kernel.numpy(), y.double().numpy(), groups=groups, cv=LeaveOneGroupOut())
    np.testing.assert_allclose(ridge.left_out, expected, atol=1e-4)


def test_the_linear_head_gives_what_the_kernel_does_and_ignores_constant_features():
    values = blobs(torch.arange(30) % 3)
    values[:, 20:41] = 7
    kernels, shares, coefficients = Kernels(values, WIDTHS), torch.rand(5), torch.randn(10, 3)
    weight, bias = kernels.linear(shares, torch.arange(10), coefficients)
    expected = (kernels.blend(shares)[:, :10] + 1) @ coefficients
    torch.testing.assert_close(F.linear(values.double(), weight, bias).float(), expected, atol=1e-4, rtol=0)
    assert not weight[:, 20:41].any()


@pytest.mark.parametrize("few", [2000, 50], ids=["ridge", "logistic"])
@pytest.mark.parametrize("part", ["output", "layer 1 maximum"])
def test_the_part_that_tells_the_classes_apart_is_found(part, few, monkeypatch):
    monkeypatch.setattr(learner, "FEW_LABELS", few)
    head = fitted(learner_of(torch.arange(150) % 3, part=part, apart=4))
    assert head.kind == ("ridge" if few > 150 else "logistic")
    assert head.shares[part] == max(head.shares.values()) > 1 / len(WIDTHS)
    assert accuracy(head, torch.arange(3000) % 3, part=part, apart=4) > 0.95


def test_unlabelled_images_make_up_for_an_unlucky_draw_of_labels():
    labels, even = torch.arange(6).repeat_interleave(torch.tensor([8, 7, 5, 4, 3, 3])), torch.arange(1200) % 6
    own = learner_of(labels, even)
    assert accuracy(fitted(own), even) > accuracy(fitted(own, with_unlabelled=False), even) + 0.08


def test_as_many_labels_of_each_class_dont_force_that_on_uneven_images():
    uneven = (torch.arange(1000) % 20 - 16).clamp(min=0)
    head = fitted(own := learner_of(torch.arange(60) % 4, uneven))
    assert head.pseudo_labels[:, 0].mean() > 0.65
    assert accuracy(head, uneven) > accuracy(fitted(own, with_unlabelled=False), uneven)


def test_a_class_without_training_rows_is_never_predicted():
    own = learner_of(labels := torch.arange(40) % 4, torch.arange(100) % 4)
    head = own.fit(labels != 1, torch.ones(100, dtype=torch.bool))
    assert set(head.linear(own.unlabelled).argmax(1).tolist()) == {0, 2, 3}


def test_calibration_recovers_the_logits_that_made_the_labels():
    logits = 2 * torch.randn(5000, 4)
    assert fit_scale(logits / 8, logits.softmax(1).multinomial(1)[:, 0]) == pytest.approx((8, 0), rel=0.1)
    assert fit_scale((logits + 3) / 8, logits.sigmoid().bernoulli().bool()) == pytest.approx((8, -3), rel=0.1)


def test_a_few_right_answers_dont_give_certainty():
    scores = torch.eye(2).repeat(4, 1)
    assert (fit_scale(scores, scores.argmax(1))[0] * scores).softmax(1).max() == pytest.approx(0.9, abs=0.01)


def test_choosing_among_many_useless_networks_doesnt_flatter_the_score():
    nested, flattered = [], []
    for _ in range(8):
        labels = torch.arange(30) % 2
        rivals, everything = [learner_of(labels, apart=0) for _ in range(12)], torch.ones(30, dtype=torch.bool)
        rivals.sort(key=lambda each: each.error(everything))
        trial = Trial(folds(Rows.plain(labels)), torch.arange(30))
        for scores, others in ((nested, rivals[1:]), (flattered, ())):
            scores.append((trial.learn(rivals[0], others).logits.argmax(1) == labels).float().mean())
    assert np.mean(nested) < 0.56 < np.mean(flattered)


def test_no_fold_learns_from_its_test_images_or_their_unlabelled_shots(monkeypatch):
    labels, used, fit = torch.arange(20) % 2, [], Learner.fit
    own, groups = learner_of(labels, labels.repeat(3)), torch.arange(20).repeat(4)
    monkeypatch.setattr(Learner, "fit", lambda self, *masks: used.append(masks[:2]) or fit(self, *masks))
    Trial(folds(Rows.plain(labels)), groups).learn(own)
    assert [int(train.sum()) for train, _ in used] == [16] * 5 + [20]
    assert all(torch.equal(usable, train.repeat(3)) for train, usable in used)


def test_a_users_test_split_has_no_say_in_the_head_but_for_its_calibration():
    labels = torch.arange(60) % 3
    values, rows = blobs(labels), Rows.plain(labels, tested=20)
    heads = [
        Trial(folds(replace(rows, labels=each)), rows.groups).learn(
            Learner(Features(values, each), values[:0], WIDTHS, rows, 3)
        )
        for each in (labels, torch.cat([labels[:40], labels[40:].flip(0)]))
    ]
    torch.testing.assert_close(*(F.normalize(each.head.linear.weight) for each in heads))


def test_about_one_usual_image_in_a_hundred_is_unfamiliar_even_with_repeated_shots():
    objects = torch.randn(600, 30) + 1
    familiar = Familiar.of(objects.repeat(2, 1) + 0.01 * torch.randn(1200, 30), torch.arange(600).repeat(2))
    assert 0.002 < familiar.are_strange(torch.randn(5000, 30) + 1).float().mean() < 0.025
    assert familiar.are_strange(torch.randn(100, 30) - 1).all()


def test_the_images_to_label_next_begin_with_a_kind_that_has_no_label():
    kinds = torch.arange(300) % 4
    own = learner_of(torch.arange(30) % 3, kinds, apart=8)
    head = fitted(own, with_unlabelled=False).linear
    chosen = outcome.worth_labelling(
        own, head._replace(weight=8 * head.weight, bias=8 * head.bias), own.rows.labels >= 0
    )
    assert len(chosen.unique()) == outcome.TO_LABEL
    assert kinds[chosen[0]] == 3
