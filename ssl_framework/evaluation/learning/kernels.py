"""Ridge regression on the parts of a read-out, in its kernel form. With few labels, that makes every refit cheap."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ssl_framework.backbones.readout import OUTPUT
from ssl_framework.evaluation.left_out import batches_of_groups

_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_EVIDENCE = 0.25  # how much each label's left-out error counts. Gaussian errors in one number would give 0.5
_USUAL_LEAD = 2.0  # the log-odds for the usual read-out, before any label is seen
_NEGLIGIBLE = 0.005


class Ridge(NamedTuple):
    """The fit whose penalty predicts left-out groups best.

    Attributes:
        error: The mean squared error of the `left_out` predictions, which are (rows, classes).
        coefficients: (rows, classes), by which a kernel's columns are multiplied.
    """

    penalty: float
    error: float
    left_out: Tensor
    coefficients: Tensor

    @classmethod
    def of(cls, kernel: Tensor, targets: Tensor, groups: Tensor) -> "Ridge":
        variances, axes = torch.linalg.eigh(kernel.double())
        projected, batches, fits = axes.T @ targets.double(), batches_of_groups(groups), []
        for penalty in _PENALTIES:
            scaled = axes / (variances.clamp(min=0) + penalty)
            coefficients = scaled @ projected
            residuals = torch.empty_like(coefficients)
            for members in batches:  # a group's residuals, had it been left out, follow from its block of the inverse
                residuals[members] = torch.linalg.solve(scaled[members] @ axes[members].mT, coefficients[members])
            error = residuals.square().sum(1).mean().item()
            fits.append(cls(penalty, error, targets - residuals.float(), coefficients.float()))
        return min(fits, key=lambda fit: fit.error)


class Kernels:
    """The inner products of some images in each part of their features. A part's mean squared length is 1."""

    def __init__(self, values: Tensor, widths: Mapping[str, int]) -> None:
        self.names, self.widths, self.mean = list(widths), list(widths.values()), values.mean(0)
        # Halfway to standardising: strong features keep some of their lead.
        deviations = values.std(0, correction=0)
        is_varied = deviations > 1e-6 * self.mean.abs()
        scales = deviations.rsqrt().where(is_varied, 0).split(self.widths)
        totals = (part.sum() for part in (deviations * is_varied).split(self.widths))
        self.scale = torch.cat([s / total.sqrt().clamp(min=1e-30) for s, total in zip(scales, totals, strict=True)])
        self.points = (values - self.mean) * self.scale
        self.grams = torch.stack([part @ part.T for part in self.points.split(self.widths, 1)])

    def shares(self, rows: Tensor, targets: Tensor, groups: Tensor) -> Tensor:
        """Each part's share of a blend of the `_candidates`, in which those that predict `rows` better count more."""
        candidates, grams = _candidates(self.names), self.grams[:, rows[:, None], rows]
        errors = [Ridge.of(torch.tensordot(each, grams, 1) + 1, targets, groups).error for each in candidates]
        evidence = -_EVIDENCE * len(rows) * torch.tensor(errors).clamp(min=1e-12).log()
        evidence[0] += _USUAL_LEAD
        shares = torch.threshold(evidence.softmax(0), _NEGLIGIBLE, 0) @ candidates
        return shares / shares.sum()

    def blend(self, shares: Tensor) -> Tensor:
        return torch.tensordot(shares, self.grams, 1)

    def linear(self, shares: Tensor, rows: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and the bias that give, from raw features, what `coefficients` give from `blend` + 1."""
        factors = self.scale * shares.repeat_interleave(torch.tensor(self.widths))
        weight = (coefficients.T @ self.points[rows] * factors).double()
        return weight, coefficients.sum(0) - weight @ self.mean.double()


def _candidates(names: Sequence[str]) -> Tensor:
    """(candidates, parts) shares. The first is the usual read-out: the output, and the mean of the last layer."""
    layers = list(dict.fromkeys(name.rpartition(" ")[0] for name in names if name != OUTPUT))
    late = [f"{layer} {pooling}" for layer in layers[-2:] for pooling in ("mean", "maximum")]
    sets = [[OUTPUT, *late[-2:-1]], [OUTPUT, *late], names, [n for n in names if n.endswith(("maximum", "minimum"))]]
    sets += [[name for name in names if name.startswith(f"{layer} ")] for layer in layers]
    distinct = dict.fromkeys(tuple(name in each for name in names) for each in sets if each)
    members = torch.tensor(list(distinct)).float()
    return members / members.sum(1, keepdim=True)
