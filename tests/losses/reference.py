"""Each loss as loops over Python's float64, written from its formula and sharing no code with the package."""

from math import exp, log, sqrt, tanh
from statistics import fmean


def dot(u, v):
    return sum(a * b for a, b in zip(u, v, strict=True))


def cos(u, v):
    return dot(u, v) / sqrt(dot(u, u) * dot(v, v))


def softmax(scores):
    total = sum(exp(score) for score in scores)
    return [exp(score) / total for score in scores]


def kl(p, q):
    return sum(a * log(a / b) for a, b in zip(p, q, strict=True))


def picks(anchor, candidates, temperature):
    return softmax([cos(anchor, candidate) / temperature for candidate in candidates])


def relic(online_a, online_b, target_a, target_b, temperature, alpha):
    losses = []
    for i in range(len(online_a)):
        p, q = picks(online_a[i], target_b, temperature), picks(online_b[i], target_a, temperature)
        losses.append(-(log(p[i]) + log(q[i])) / 2 + alpha * (kl(p, q) + kl(q, p)) / 2)
    return fmean(losses)


def relic_crops(online, target, temperature, comparisons):
    """`comparisons` maps each (online crop, target crop) that counts to the pair that it must agree with."""
    contrastive, invariance = [], []
    for (a, b), (c, d) in comparisons.items():
        for i in range(len(online[0])):
            p, q = picks(online[a][i], target[b], temperature), picks(online[c][i], target[d], temperature)
            contrastive.append(-log(p[i]))
            invariance.append((kl(p, q) + kl(q, p)) / 2)
    return fmean(contrastive), fmean(invariance)


def euclidean(original, views, rho):
    return fmean(max(0, 2 - 2 * cos(z, view[i]) - rho) for view in views for i, z in enumerate(original))


def nt_xent(a, b, temperature):
    z, losses = a + b, []
    for i, anchor in enumerate(z):
        positive = exp(cos(anchor, z[(i + len(a)) % len(z)]) / temperature)
        losses.append(
            -log(positive / sum(exp(cos(anchor, other) / temperature) for j, other in enumerate(z) if j != i))
        )
    return fmean(losses)


def byol(prediction, target):
    return fmean(2 - 2 * cos(p, t) for p, t in zip(prediction, target, strict=True))


def moco(query, key, queue, temperature):
    return fmean(-log(picks(q, [k, *queue], temperature)[0]) for q, k in zip(query, key, strict=True))


def amdim(anchors, maps):
    """`maps[image][location]` is a vector."""
    squares, losses = [], []
    for i, anchor in enumerate(anchors):
        scores = [[dot(anchor, vector) / sqrt(len(anchor)) for vector in image] for image in maps]
        squares += [score**2 for image in scores for score in image]
        weights = [[exp(20 * tanh(score / 20)) for score in image] for image in scores]
        negatives = sum(sum(image) for j, image in enumerate(weights) if j != i)
        losses += [-log(positive / (positive + negatives)) for positive in weights[i]]
    return fmean(losses) + 0.05 * fmean(squares)


def info_nce(queries, keys, temperature):
    return fmean(-log(picks(query, keys, temperature)[i]) for i, query in enumerate(queries))


def cross_entropy(scores, label):
    top = max(scores)
    return top + log(sum(exp(score - top) for score in scores)) - scores[label]


def curl(queries, keys, weight, scale):
    def score(query, key):
        return scale * dot(query, [dot(row, key) for row in weight])

    return fmean(cross_entropy([score(query, key) for key in keys], i) for i, query in enumerate(queries))


def cpc(predictions, targets, offset):
    """Both are indexed [image][row][column]."""
    places = [(i, r, c) for i, grid in enumerate(targets) for r, row in enumerate(grid) for c in range(len(row))]
    return fmean(
        cross_entropy(
            [dot(predictions[i][r][c], targets[j][s][d]) for j, s, d in places], places.index((i, r + offset, c))
        )
        for i, r, c in places
        if (i, r + offset, c) in places
    )


def bigbigan(encoded, generated):
    """The discriminator's loss, and that of the encoder and the generator."""
    sides = ((1, encoded), (-1, generated))
    hinges = sum(fmean(sum(max(0, 1 - y * s) for s in scores) for scores in pairs) for y, pairs in sides)
    return hinges, sum(fmean(y * sum(scores) for scores in pairs) for y, pairs in sides)


def direction(student, teacher):
    return fmean(1 - cos(s, t) for s, t in zip(student, teacher, strict=True))


def similarity(student, teacher, temperature):
    def others(rows, i):
        return picks(rows[i], rows[:i] + rows[i + 1 :], temperature)

    return fmean(kl(others(teacher, i), others(student, i)) for i in range(len(student)))
