"""The losses of the methods since 2020, against loops over Python's float64 and against lightly's."""

from itertools import product
from math import cos, dist, exp, log, sin, sqrt
from statistics import fmean, pvariance, variance

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightly import loss as lightly
from lightly.loss.lejepa_loss import SIGReg
from lightly.loss.swav_loss import sinkhorn as lightly_sinkhorn
from lightly.models.utils import normalize_mean_var
from lightly.models.utils import patchify as lightly_patchify

from ssl_framework import losses
from ssl_framework.augment import Mask
from ssl_framework.nn import Centring, Queue, patchify, unpatchify
from tests.losses import reference
from tests.losses.test_losses import close, draw

sizes = {"batch": st.integers(2, 7), "dim": st.integers(2, 6), "seed": st.integers(0, 1000)}


def cross_entropy(target, scores, temperature):
    return -reference.dot(target, map(log, reference.softmax([score / temperature for score in scores])))


def unit(row):
    return [value / sqrt(reference.dot(row, row)) for value in row]


@given(**sizes)
def test_simsiam(batch, dim, seed):
    p, z = draw(2, batch, dim, seed)
    expected = -fmean(map(reference.cos, p.tolist(), z.tolist()))
    assert [losses.simsiam_loss(p, z).item(), lightly.NegativeCosineSimilarity()(p, z).item()] == close([expected] * 2)


@given(**sizes)
def test_barlow_twins(batch, dim, seed):
    a, b = draw(2, batch, dim, seed).double()
    x, y = ([[(v - fmean(c)) / sqrt(pvariance(c) + 1e-5) for v in c] for c in z.T.tolist()] for z in (a, b))
    correlation = {(i, j): reference.dot(x[i], y[j]) / batch for i, j in product(range(dim), repeat=2)}
    expected = sum((1 - c) ** 2 if i == j else 0.0051 * c**2 for (i, j), c in correlation.items())
    found = losses.barlow_twins_loss(a, b), lightly.BarlowTwinsLoss(0.0051)(a, b)
    assert list(map(float, found)) == close([expected] * 2)


@given(**sizes)
def test_vicreg(batch, dim, seed):
    a, b = draw(2, batch, dim, seed) / 3
    expected = 25 * fmean((u - v) ** 2 for u, v in zip(a.flatten().tolist(), b.flatten().tolist(), strict=True))
    for z in (a, b):
        columns = [[value - fmean(column) for value in column] for column in z.T.tolist()]
        expected += 25 / 2 * fmean(max(0, 1 - sqrt(variance(column) + 1e-4)) for column in columns)
        pairs = ((i, j) for i, j in product(range(dim), repeat=2) if i != j)
        expected += sum((reference.dot(columns[i], columns[j]) / (batch - 1)) ** 2 for i, j in pairs) / dim
    assert [losses.vicreg_loss(a, b).item(), lightly.VICRegLoss()(a, b).item()] == close([expected] * 2)


@given(**sizes, iterations=st.integers(1, 4))
def test_sinkhorn(batch, dim, seed, iterations):
    scores = draw(1, batch, dim, seed)[0].tanh()
    q = [[exp(score / 0.05) for score in row] for row in scores.tolist()]
    for _ in range(iterations):
        totals = [sum(column) for column in zip(*q, strict=True)]
        q = [[value / total / dim for value, total in zip(row, totals, strict=True)] for row in q]
        q = [[value / sum(row) / batch for value in row] for row in q]
    for found in (losses.sinkhorn(scores, 0.05, iterations), lightly_sinkhorn(scores.double(), iterations, 0.05)):
        assert found.flatten().tolist() == close([value * batch for row in q for value in row])
    assert losses.sinkhorn(scores * 1e4, 0.05).sum(1).tolist() == close([1] * batch)


@given(**sizes, local=st.integers(0, 3))
def test_swav_and_dino(batch, dim, seed, local):
    scores, teacher = draw(2 + local, batch, dim, seed).tanh(), draw(2, batch, dim, seed + 1).tanh()

    def expected(targets):
        pairs = [(g, v, i) for g, v, i in product(range(2), range(2 + local), range(batch)) if g != v]
        return fmean(cross_entropy(targets[g][i], scores[v, i].tolist(), 0.1) for g, v, i in pairs)

    assigned = torch.stack([losses.sinkhorn(view, 0.05) for view in scores[:2]])
    found = losses.cross_view_loss(assigned, scores), lightly.SwaVLoss()(list(scores[:2]), list(scores[2:]))
    assert list(map(float, found)) == close([expected(assigned.tolist())] * 2)

    centring, theirs, centre = Centring(dim), lightly.DINOLoss(dim), torch.zeros(dim)
    for _ in range(2):  # the second step has a centre
        targets = [[reference.softmax(row) for row in view] for view in ((teacher - centre) / 0.04).tolist()]
        found = losses.cross_view_loss(centring(teacher, 0.04), scores), theirs(list(teacher), list(scores), 0.04)
        assert list(map(float, found)) == close([expected(targets)] * 2)
        centre = 0.9 * centre + 0.1 * teacher.mean((0, 1))


@given(**sizes)
def test_ibots_patches(batch, dim, seed):
    teacher, student = draw(2, batch * 4, dim, seed).tanh().unflatten(1, (batch, 4))
    hidden = draw(1, batch, 4, seed + 1)[0] > 0
    hidden[0], hidden[1, 0] = False, True
    mask, targets = Mask.of(hidden, int(hidden.sum())), (teacher / 0.04).softmax(2)
    each = [
        [cross_entropy(targets[i, n].tolist(), student[i, n].tolist(), 0.1) for n in range(4) if hidden[i, n]]
        for i in range(batch)
    ]
    ours = losses.masked_patch_loss(mask.select(targets), mask.select(student), mask.weights)
    theirs = lightly.IBOTPatchLoss(dim)(teacher[hidden], student[hidden], hidden.view(batch, 2, 2))
    assert [ours.item(), theirs.item()] == close([fmean(fmean(image or [0]) for image in each)] * 2)


@given(**sizes)
def test_koleo(batch, dim, seed):
    x = draw(1, batch, dim + 1, seed)[0].double()
    rows = list(map(unit, x.tolist()))
    expected = -fmean(log(min(dist(row, other) for other in rows if other is not row) + 1e-8) for row in rows)
    assert [losses.koleo_loss(x).item(), lightly.KoLeoLoss()(x).item()] == close([expected] * 2)


@given(**sizes)
def test_nnclr(batch, dim, seed):
    (z, p), queue = draw(2, batch, dim, seed), Queue(9, dim)
    neighbours = [max(queue.vectors.tolist(), key=lambda v, row=row: reference.cos(v, row)) for row in z.tolist()]
    expected = -fmean(log(reference.picks(n, p.tolist(), 0.1)[i]) for i, n in enumerate(neighbours))
    assert losses.nnclr_loss(queue.nearest(z), p).item() == close(expected)


@given(**sizes)
def test_lejepa(batch, dim, seed):
    z = draw(3, batch, dim, seed) / 2
    torch.manual_seed(seed)
    directions = list(map(unit, torch.randn(dim, 5).T.tolist()))

    def statistic(view, direction):
        u, total = [reference.dot(row, direction) for row in view], 0
        for k in range(17):
            t, normal = 3 * k / 16, exp(-((3 * k / 16) ** 2) / 2)
            error = (fmean(cos(t * x) for x in u) - normal) ** 2 + fmean(sin(t * x) for x in u) ** 2
            total += (3 / 16 if k in (0, 16) else 3 / 8) * normal * error
        return batch * total

    expected = fmean(statistic(view, direction) for view in z.tolist() for direction in directions)
    for sigreg in (lambda: losses.sigreg_loss(z, 5), lambda: SIGReg(num_vectors=5)(z)):
        torch.manual_seed(seed)
        assert sigreg().item() == close(expected)
    images = z.flatten(1).T.tolist()
    assert losses.centre_loss(z, 2).item() == close(
        fmean((x - fmean(views[:2])) ** 2 for views in images for x in views)
    )


def test_sigreg_has_its_known_values():
    assert losses.sigreg_loss(torch.zeros(100, 8)).item() == pytest.approx(40.2, abs=0.1)
    assert losses.sigreg_loss(torch.randn(40, 64, 32), 64).item() == pytest.approx(1.052, abs=0.1)


@given(**sizes)
def test_mae_ijepa_and_gram(batch, dim, seed):
    a, b = draw(2, batch, dim, seed).double()
    pairs = list(zip(a.tolist(), b.tolist(), strict=True))

    def errors(spread, eps):
        return [
            p - (x - fmean(row)) / sqrt(spread(row) + eps) for ps, row in pairs for p, x in zip(ps, row, strict=True)
        ]

    found = losses.mae_loss(a, b), (a - normalize_mean_var(b)).square().mean()
    assert list(map(float, found)) == close([fmean(e**2 for e in errors(variance, 1e-6))] * 2)
    huber = (e**2 / 2 if abs(e) < 1 else abs(e) - 0.5 for e in errors(pvariance, 1e-5))
    assert losses.ijepa_loss(a, b).item() == close(fmean(huber))
    gram = ((reference.cos(u[0], v[0]) - reference.cos(u[1], v[1])) ** 2 for u, v in product(pairs, repeat=2))
    assert losses.gram_loss(a[None], b[None]).item() == close(fmean(gram))


def test_patches_are_in_the_usual_order_and_go_back():
    images = torch.rand(2, 3, 12, 12)
    assert torch.equal(patchify(images, 4), lightly_patchify(images, 4))
    assert torch.equal(unpatchify(patchify(images, 4), 4, (3, 3)), images)
