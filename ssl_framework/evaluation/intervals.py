"""95% intervals for means over images that come in groups. The groups are the independent samples, not the images."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

Z_95 = 1.959964


class Estimate(NamedTuple):
    """A figure and its 95% interval."""

    mean: float
    low: float
    high: float


class Difference(Estimate):
    """How much more accurate one encoder is than another."""

    @property
    def outcome(self) -> str:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "unclear"

    def __str__(self) -> str:
        return "{:+.1f} points ({:+.1f} to {:+.1f})".format(*(100 * value for value in self))


class Spread(NamedTuple):
    """A weighted mean, with the variance that resampling its groups would show.

    Attributes:
        one_more: What one more group with an error of 1 would add. With it, agreement by luck still leaves a width.
        images: How many images of equal weight the mean is worth.
        groups: The same for groups.
        farthest: How far a mean of values from 0 to 1 can stray in 95% of samples, whatever they are (Hoeffding, 1963).
            One image of a rare class leaves no variance to estimate, and then this is the narrower bound.
    """

    mean: float
    variance: float
    one_more: float
    images: float
    groups: float
    farthest: float

    @classmethod
    def of(cls, values: Tensor, groups: Tensor | None, weights: Tensor | None) -> "Spread":
        """`values` is (N,), or (repeats, N). Repeats reuse the same images, so they don't count as more of them."""
        values = values.double().view(-1, values.shape[-1]).mean(0)
        weights = torch.ones_like(values) if weights is None else weights.double()
        mean, weights = (weights @ values / weights.sum()).item(), weights / weights.sum()
        owners = torch.arange(len(values)) if groups is None else groups.unique(return_inverse=True)[1]
        shares, errors = owners.bincount(weights), owners.bincount(weights * (values - mean))
        # A group pulls the mean towards itself by its share, which hides that much of its error.
        variance = (errors.square() / (1 - shares).clamp(min=1e-9)).sum().item() * (1 - 1 / len(values))
        second, fourth = (shares.pow(power).sum().item() for power in (2, 4))
        images, farthest = 1 / weights.square().sum().item(), math.sqrt(second * math.log(2 / 0.05) / 2)
        return cls(mean, variance, fourth / second, images, second**2 / fourth, farthest)


def accuracy(hits: Tensor) -> float:
    return int(hits.sum()) / hits.numel() if hits.numel() else math.nan


def wilson_interval(share: float, samples: float) -> list[float]:
    """Wilson's 95% interval. Unlike ± 2 standard errors, it stays valid for few samples and near 100%."""
    pull = Z_95**2 / samples
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return [min(1.0, max(0.0, (share + pull / 2 + sign * half) / (1 + pull))) for sign in (-1, 1)]


def share_of(
    hits: Tensor, groups: Tensor | None = None, weights: Tensor | None = None, widening: float = 1.0
) -> Estimate:
    """Wilson's interval for as many independent images as these are worth (Korn and Graubard, 1998).

    `widening` multiplies the variance.
    """
    spread = Spread.of(hits, groups, weights)
    mean = min(1.0, spread.mean)
    worth = (mean * (1 - mean) + 1 / spread.groups) / (spread.variance + spread.one_more)
    worth = min(worth, spread.images) * min(1, student_t(spread.images) / student_t(spread.groups)) ** 2
    (low, high), farthest = wilson_interval(mean, worth / widening), spread.farthest * math.sqrt(widening)
    return Estimate(mean, max(low, mean - farthest), min(high, mean + farthest))


def paired_difference(
    hits: Tensor, baseline: Tensor, groups: Tensor | None = None, weights: Tensor | None = None, widening: float = 1.0
) -> Difference:
    """The gain of `hits` over `baseline`, on the same images."""
    spread = Spread.of(hits.double() - baseline.double(), groups, weights)
    half = student_t(spread.groups) * math.sqrt(widening * spread.variance + spread.one_more)
    half = min(half, 2 * spread.farthest * math.sqrt(widening))  # a difference runs from -1 to 1
    return Difference(spread.mean, max(-1.0, spread.mean - half), min(1.0, spread.mean + half))


def student_t(samples: float) -> float:
    """The 97.5th percentile of Student's t for a mean of so many samples, by a series that is within 2%."""
    return sum(term / max(1, samples - 1) ** power for power, term in enumerate((Z_95, 2.372, 2.823, 2.556, 3.0)))
