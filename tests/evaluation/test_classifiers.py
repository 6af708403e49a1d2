import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge as TheirRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn import functional as F

from ssl_framework import InputError
from ssl_framework.evaluation import Ridge, chunks, descent, ridge
from ssl_framework.evaluation.descent import Descent, Training
from ssl_framework.evaluation.rrm.trials import corrupt
from ssl_framework.seeding import seeded, seeded_permutation
from tests.helpers import pixel_features

CPU = torch.device("cpu")


def task(count, trials=3):
    x, y, queries, _ = map(torch.from_numpy, pixel_features(count, 40))
    return x, torch.cat([y[None], corrupt(y, 10, 0.3, "other", 0, trials)]), queries


def scores(classifier, labelings, queries):
    return torch.cat([scorer(queries) for scorer in classifier.fit(labelings)], dim=1)


def their_scores(x, labels, queries, penalty=1e-4):
    model = make_pipeline(StandardScaler(), TheirRidge(penalty * len(x))).fit(x.double(), np.eye(10)[labels])
    return model.predict(queries.double())


@pytest.mark.parametrize("count", [500, 60], ids=["tall", "wide"])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_ridge_agrees_with_scikit_learn_on_every_labeling(monkeypatch, count, in_pieces):
    if in_pieces:
        monkeypatch.setattr(chunks, "NUMBERS_AT_ONCE", 3700)
        monkeypatch.setattr(ridge, "WEIGHTS_AT_ONCE", 3100)
        monkeypatch.setattr(ridge, "_BLOCK", 32)
    x, labelings, queries = task(count)
    x[:, 0], x[:, 1] = 7.0, x[:, 50]  # a constant and a duplicate
    ours = scores(Ridge(x, 10, 1e-3), labelings, queries)
    for index, labels in enumerate(labelings):
        np.testing.assert_allclose(ours[:, index], their_scores(x, labels, queries, 1e-3), atol=1e-5)


def test_float32_products_are_accurate_on_large_collinear_features():
    pixels, labelings, queries = task(8000, trials=0)
    mixing = torch.randn(100, 1150)
    x, queries = (
        torch.cat([(p @ mixing).relu()[:, :575], p @ mixing[:, 575:] + 100], dim=1) for p in (pixels, queries)
    )
    classifier = Ridge(x, 10)
    assert classifier.standardize.dtype == torch.float32
    np.testing.assert_allclose(
        scores(classifier, labelings, queries)[:, 0], their_scores(x, labelings[0], queries), atol=1e-3
    )


def test_ridge_states_its_limit():
    with pytest.raises(InputError, match="at most 16,384"):
        Ridge(torch.zeros(1, 1).expand(20_000, 20_000), 10)


@pytest.mark.parametrize(
    ("training", "hidden_dim", "make_optimizer"),
    [
        (Training(epochs=3, batch_size=64), None, lambda p: torch.optim.Adam(p, 2e-4, (0.8, 0.999), weight_decay=1e-6)),
        (
            Training("sgd", "squared", epochs=3, batch_size=64),
            None,
            lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=1e-6),
        ),
        (
            Training("sgd", lr=0.05, weight_decay=0.1, epochs=3, batch_size=64),
            7,
            lambda p: torch.optim.SGD(p, 0.05, 0.9, weight_decay=0.1),
        ),
    ],
)
def test_each_copy_of_the_batched_model_learns_as_a_plain_one(monkeypatch, training, hidden_dim, make_optimizer):
    monkeypatch.setattr(descent, "WEIGHTS_AT_ONCE", 3100)
    x, labelings, queries = task(200)
    with torch.inference_mode():
        ours = scores(Descent(x, 10, training, hidden_dim, 5, CPU), labelings, queries)
    for index, labels in enumerate(labelings):
        with seeded(5):
            net = nn.Sequential(nn.Linear(100, 7), nn.ReLU(), nn.Linear(7, 10)) if hidden_dim else nn.Linear(100, 10)
        optimizer = make_optimizer(net.parameters())
        for rows in (rows for epoch in range(3) for rows in seeded_permutation(200, 5, epoch).split(64)):
            optimizer.zero_grad()
            if training.loss == "squared":
                F.mse_loss(net(x[rows]), torch.eye(10)[labels[rows]]).backward()
            else:
                F.cross_entropy(net(x[rows]), labels[rows]).backward()
            optimizer.step()
        torch.testing.assert_close(ours[:, index], net(queries), atol=1e-5, rtol=0)


def test_divergence_is_an_error_that_standardising_mends():
    x, labelings, queries = task(200)
    with pytest.raises(InputError, match=r"diverged.*standardize"):
        scores(Descent(1000 * x, 10, Training("sgd", "squared", epochs=20), None, 0, CPU), labelings, queries)
    mended = Descent(1000 * x, 10, Training("sgd", "squared", epochs=20, standardize=True), None, 0, CPU)
    assert scores(mended, labelings, queries).isfinite().all()
