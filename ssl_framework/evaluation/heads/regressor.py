"""Ridge regression of an amount or of its logarithm, with an interval for each prediction."""

import math

import torch
from torch import Tensor

from ssl_framework.evaluation.chunks import Standardizer
from ssl_framework.evaluation.heads.base import Head, conformal_bound
from ssl_framework.evaluation.left_out import PENALTIES, LeftOutRidge

COVERAGE = 0.9
_SKEWED = 0.5
_PILED_UP = 0.05  # so many amounts at an end of their range show that none can lie beyond it


class Regressor(Head):
    """Maps (B, dim) features to (B, 3): the amount, and the lower and upper ends of its interval.

    Attributes:
        bias: One for each of the three, which share the `weight`.
        shift: Empty, or else the outputs are logarithms of the amount plus this.
        limits: (2, 3): the least and the most that each output may be.
    """

    weight: Tensor
    bias: Tensor
    shift: Tensor
    limits: Tensor
    penalty: Tensor

    def forward(self, features: Tensor) -> Tensor:
        outputs = features.to(self.weight.dtype) @ self.weight.T + self.bias
        outputs = outputs.clamp(max=80).exp() - self.shift if len(self.shift) else outputs
        return outputs.maximum(self.limits[0]).minimum(self.limits[1])

    @property
    def kind(self) -> str:
        return "ridge regression" + " of the logarithm" * len(self.shift)


def fit_regressor(values: Tensor, amounts: Tensor, groups: Tensor, factors: Tensor | None = None) -> Regressor:
    """The groups that are left out in turn choose the penalty and whether to take logarithms, and set the intervals.

    The features are centred and multiplied by their `factors`, which by default standardise the more varied half.
    """
    standardize, amounts = Standardizer(values, amounts.device, torch.float64), amounts.double()
    # A feature that is seldom above 0 would be scaled up so far that one new image's error outweighed all others.
    usual = standardize.scale.clamp(max=standardize.scale[standardize.scale > 0].nanmedian().nan_to_num())
    standardize.scale = usual if factors is None else factors.to(standardize.scale)
    ridge = LeftOutRidge(standardize(values), torch.ones_like(amounts)[:, None], groups)
    shift = _shift_for_logarithms(amounts)
    codes = torch.stack([amounts, *(amounts + shift[:, None]).log()], 1)
    centred = codes - codes.mean(0)
    each = torch.stack([ridge.residuals(centred, penalty) for penalty in PENALTIES]).nan_to_num(0)
    places = each.square().sum(1).argmin(0).tolist()
    residuals = [each[place, :, code] for code, place in enumerate(places)]

    # The logarithm's mean is too low for the amount's, by Duan's factor.
    offsets = [amounts.new_zeros(()), *(own.exp().mean().log() for own in residuals[1:])]
    guesses = [code - own + offset for code, own, offset in zip(codes.T, residuals, offsets, strict=True)]
    guesses = [(own.exp() - shift if n else own).clamp(amounts.min(), amounts.max()) for n, own in enumerate(guesses)]
    errors = [(amounts - own).abs().mean() for own in guesses]
    chosen = int(torch.stack(errors).argmin())

    penalty, half = PENALTIES[places[chosen]], conformal_bound(residuals[chosen].abs(), groups, 1 - COVERAGE)
    weight = ridge.weights(centred[None, :, chosen] @ ridge.basis, penalty).T * standardize.scale
    bias = codes[:, chosen].mean() - weight @ standardize.mean.double()
    ends = bias + torch.stack([offsets[chosen], (-half).minimum(offsets[chosen]), half.maximum(offsets[chosen])])
    tensors = {"shift": shift[:chosen], "limits": _limits(amounts), "penalty": amounts.new_tensor(penalty)}
    return Regressor(weight=weight, bias=ends, **tensors)


def evened(amounts: Tensor) -> Tensor:
    """Standardised, and as logarithms if they are skewed, so that a few large amounts don't decide a choice."""
    amounts = (amounts + shift).log() if len(shift := _shift_for_logarithms(amounts)) else amounts
    return (amounts - amounts.mean()) / amounts.std(correction=0).clamp(min=1e-30)


def _shift_for_logarithms(amounts: Tensor) -> Tensor:
    """Empty unless the amounts have a long upper tail and none is negative. It is above 0 if some amounts are 0."""
    skew = ((amounts - amounts.mean()) / amounts.std(correction=0)).pow(3).mean()
    if amounts.min() < 0 or not skew > _SKEWED:
        return amounts.new_empty(0)
    return (amounts.min() == 0) * amounts[amounts > 0].quantile(0.1)[None]


def _limits(amounts: Tensor) -> Tensor:
    """A prediction stays among the amounts that were seen, as one odd image's exponential could outweigh all errors.

    An interval holds its prediction, and stops only where the amounts pile up, and at 0.
    """
    low, high = amounts.min().item(), amounts.max().item()
    is_floor, is_ceiling = ((amounts == end).sum() >= max(3, _PILED_UP * len(amounts)) for end in (low, high))
    floor, ceiling = low if is_floor else 0 if low >= 0 else -math.inf, high if is_ceiling else math.inf
    return amounts.new_tensor([[low, floor, low], [high, high, ceiling]])
