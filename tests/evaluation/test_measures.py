import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from ssl_framework.backbones import build_backbone
from ssl_framework.data import Loader
from ssl_framework.evaluation import Features, encode, knn, knn_accuracy, knn_predict, rankme, spread
from ssl_framework.evaluation.geometry import drift
from tests.helpers import assert_identical, fashion, state


def pixels(split, count):
    return Features(split.images[:count, 0, ::3, ::3].flatten(1) / 255, split.labels[:count])


def test_knn_agrees_with_scikit_learn_across_chunks(monkeypatch):
    monkeypatch.setattr(knn, "_SIMILARITIES_AT_ONCE", 7 * 500)
    train, test = pixels(fashion().train, 500), pixels(fashion().val, 100)
    theirs = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.1))
    expected = theirs.fit(train.values, train.labels).predict(test.values)
    assert knn_predict(train, test.values, k=20).tolist() == expected.tolist()


def test_knn_on_a_small_set_is_no_vote_for_the_largest_class():
    train = Features(torch.tensor([[1.0, 0.0]] * 8 + [[1.0, 0.3]] * 4), torch.tensor([0] * 8 + [1] * 4))
    assert knn_accuracy(train, train) == 1


@pytest.mark.parametrize("count", [30, 300])
def test_rankme_follows_its_formula(count):
    features = pixels(fashion().train, count).values
    shares = np.linalg.svd(features.double().numpy(), compute_uv=False)
    shares = shares[shares > 0] / shares.sum()
    assert rankme(features) == pytest.approx(np.exp(-(shares * np.log(shares)).sum()), rel=1e-5)


def test_rank_and_spread_at_their_extremes():
    scattered = torch.cat([torch.eye(8), -torch.eye(8)])
    assert (rankme(scattered), spread(scattered)) == pytest.approx((8, 1))
    for collapsed in (torch.ones(20, 8), torch.zeros(20, 8)):
        assert (rankme(collapsed), spread(collapsed)) == pytest.approx((1, 0), abs=1e-5)


def test_encode_uses_running_statistics_and_leaves_the_backbone_alone():
    backbone, split = build_backbone("small_cnn", 28), fashion().val.subset(torch.arange(11))
    before = state(backbone)
    features = encode(backbone, Loader(split, 4, 28))
    assert backbone.training
    assert_identical(backbone.state_dict(), before)
    torch.testing.assert_close(features, Features(backbone.eval()(split.images / 255), split.labels))


def test_drift_is_one_less_the_linear_cka():
    a, b = torch.randn(30, 4).double(), torch.randn(30, 6).double()
    centre = torch.eye(30).double() - 1 / 30
    k, m = (centre @ x @ x.T @ centre for x in (a, b))
    assert drift(a, b) == pytest.approx(1 - (k * m).sum().item() / (k.norm() * m.norm()).item())
    assert drift(a, 3 * a @ torch.linalg.qr(torch.randn(4, 4).double())[0] + 1) == pytest.approx(0, abs=1e-12)
    assert drift(a, torch.ones(30, 4)) == 1
