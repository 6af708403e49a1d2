"""Wrong labels: about how many there are, and which are likeliest."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ssl_framework.evaluation.chunks import NUMBERS_AT_ONCE
from ssl_framework.evaluation.diagnosis.out_of_fold import OutOfFold
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.intervals import Estimate
from ssl_framework.seeding import seeded_permutation

_CLEAR = 0.2  # the share of a class that is taken to be beyond doubt
_ERRORS = 3  # standard errors
_USUAL_SHARE, _MISSED = 0.05, 0.2  # of labels: wrong as a rule, and at most wrong beyond the estimate
_BINS = 40
_STEP = 0.005
_SHARES = torch.arange(0, 0.6, _STEP, dtype=torch.float64)
_CHI_SQUARED_95 = 3.84


def wrong_share(margins: Tensor, hits: Tensor, classes: int) -> Estimate:
    """The share of wrong labels, from how often a classifier agrees with labels that it hasn't seen.

    With right labels, agreement rises towards 1 as the classifier's margin grows. With a share of wrong ones, it levels
    off that far below 1. This fits such a curve by maximum likelihood, and gives the profile likelihood's interval.
    """
    bins = margins.argsort(stable=True).tensor_split(min(_BINS, len(margins)))
    x = torch.stack([margins[rows].mean() for rows in bins]) / margins.mean().clamp(min=1e-12)
    agreed, sizes = torch.stack([hits[rows].sum() for rows in bins]), torch.tensor([len(rows) for rows in bins])
    # At a margin of 0 two classes tie, so the best is right at most half of the time.
    slopes, offsets = torch.logspace(-1, 1.5, 50)[:, None, None], torch.linspace(-4, 0, 33)[:, None]
    right, likelihoods = torch.sigmoid(slopes * x + offsets), torch.empty_like(_SHARES)
    for place, share in enumerate(_SHARES):
        agreement = (right * (1 - share) + (1 - right) * share / (classes - 1)).clamp(1e-9, 1 - 1e-9)
        likelihoods[place] = (agreed * agreement.log() + (sizes - agreed) * (1 - agreement).log()).sum(2).max()
    plausible = _SHARES[2 * (likelihoods.max() - likelihoods) < _CHI_SQUARED_95]
    return Estimate(_SHARES[likelihoods.argmax()].item(), plausible.min().item(), plausible.max().item() + _STEP)


class Suspects(NamedTuple):
    """For each row: how likely its label is to be wrong, and the likeliest other class."""

    scores: Tensor
    suggested: Tensor


def rank_suspects(train: Features, groups: Tensor) -> Suspects:
    """Score each label by what three classifiers make of its row, and by how often its kind of mistake is made.

    Args:
        train: The labelled rows, of at least two classes. The classifiers are fitted on the device of their values.
        groups: Each row's group. No row is judged by the labels of its own group.
    """
    classes, labels = train.labels.unique(return_inverse=True)
    fits = OutOfFold.of(train.values.float(), labels, groups)
    first = fits.linear(labels, torch.ones(len(labels)))
    mistakes = _mistakes(first, labels)
    # Wrong labels blur a classifier, so the next ones learn with what the first has found out about them.
    weights, guesses = _given_labels(_blend([first], labels, mistakes), labels, mistakes).max(1)
    del first
    logits = _blend(
        [fits.kernel(mistakes), fits.linear(guesses, weights), fits.quadratic(guesses, weights)], labels, mistakes
    )
    others = _given_labels(logits, labels, _mistakes(logits, labels)).scatter_(1, labels[:, None], 0)
    return Suspects(others.sum(1).clamp(max=1), classes[others.scatter_(1, labels[:, None], -1).argmax(1)])


def _mistakes(logits: Tensor, labels: Tensor) -> Tensor:
    """P(label | true class) as [label, true class], from the labels of the rows that are most clearly of each class."""
    top, classes, sizes = logits.topk(2), logits.shape[1], labels.bincount()
    clearest_first = (top.values[:, 1] - top.values[:, 0]).argsort()
    guesses, by_guess = top.indices[clearest_first, 0].sort(stable=True)
    is_clear = torch.arange(len(labels)) - torch.searchsorted(guesses, guesses) < _CLEAR * sizes[guesses]
    pairs = labels[clearest_first[by_guess]] * classes + guesses
    counts = pairs[is_clear].bincount(minlength=classes**2).view(classes, classes).float()
    # People confuse some classes more than others, but so does a classifier: only a clear habit is believed.
    expected = _even_mistakes(counts) * counts.sum(0)
    excess = (counts - expected).clamp(min=0).fill_diagonal_(0)
    habits = excess * (1 - _ERRORS**2 * (expected + 1) / excess.square()).clamp(min=0)
    believed = habits + _even_mistakes(counts - habits) * ((counts - habits).sum(0) + 1)
    return believed / believed.sum(0)


def _even_mistakes(counts: Tensor) -> Tensor:
    """P(label | true class) if all mistakes in `counts` were equally likely. Neither outcome is ever impossible."""
    share = float((counts.sum() - counts.trace() + _USUAL_SHARE) / (counts.sum() + 1))
    return torch.full_like(counts, share / (len(counts) - 1)).fill_diagonal_(1 - share)


def _blend(opinions: list[Tensor], labels: Tensor, mistakes: Tensor) -> Tensor:
    """The sum of classifiers' logits, with the weights that make the labels likeliest. It overwrites them."""
    rows = seeded_permutation(len(labels), 0)[: NUMBERS_AT_ONCE // len(mistakes)]
    sample, given = torch.stack([logits[rows].T for logits in opinions]), mistakes[labels[rows]].T
    spreads, trust = sample.std(1).mean(1).clamp(min=1e-6), torch.zeros(len(opinions), requires_grad=True)
    # Mistakes that were missed get a term of their own, or the classifiers would be doubted for them.
    missed = torch.zeros((), requires_grad=True)
    solver = torch.optim.LBFGS([trust, missed], line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        chances = torch.tensordot(trust.exp() / spreads, sample, 1).softmax(0)
        agreement = (chances * given).sum(0).lerp(torch.tensor(1 / len(mistakes)), _MISSED * missed.sigmoid())
        (loss := (trust.square().sum() / 2 - agreement.log().sum()) / len(rows)).backward()
        return loss

    solver.step(objective)
    return reduce(Tensor.add_, map(Tensor.mul_, opinions, trust.detach().exp() / spreads))


def _given_labels(logits: Tensor, labels: Tensor, mistakes: Tensor) -> Tensor:
    """The probabilities of each row's true class, given its label too."""
    return mistakes.log()[labels].add_(logits).softmax(1)
