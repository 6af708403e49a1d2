"""From the predictions of the clean and the noisy experiments to the gaps and bounds."""

import math
from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ssl_framework.errors import InputError, require_between
from ssl_framework.evaluation.chunks import row_chunks


@dataclass(frozen=True)
class Gaps:
    """Accuracies, gaps and bounds as fractions, and complexities in nats. docs/reference/rrm.md defines each.

    FIELD_se is the jackknife standard error across trials, which is NaN for a single trial.
    """

    train: float
    test: float
    train_eta: float
    ntrain_eta: float
    generalization_gap: float
    robustness_gap: float
    rationality_gap: float
    memorization_gap: float
    rrm_bound: float
    c_dc: float
    c_pc: float
    memorization_bound: float
    memorization_bound_pc: float
    memorization_bound_mdl: float
    memorization_bound_bits: float
    generalization_bound: float
    bound_floor: float
    bound_floor_bits: float
    bound_floor_measured: float
    train_eta_se: float
    ntrain_eta_se: float
    robustness_gap_se: float
    rationality_gap_se: float
    memorization_gap_se: float
    rrm_bound_se: float
    c_dc_se: float
    c_pc_se: float
    memorization_bound_se: float
    memorization_bound_pc_se: float
    memorization_bound_bits_se: float
    generalization_bound_se: float


def rrm_gaps(
    labels: ArrayLike,
    predictions: ArrayLike,
    noisy_labels: ArrayLike,
    noisy_predictions: ArrayLike,
    test_accuracy: float,
    num_classes: int,
    eta: float,
    classifier_bits: float = math.inf,
) -> Gaps:
    """The RRM gaps and the bounds of Theorem II, for any training procedure.

    Args:
        labels: (n,) clean training labels, from 0 to `num_classes` - 1.
        predictions: (n,) training predictions of the classifier fitted to `labels`.
        noisy_labels: (trials, n) labels of each noisy trial.
        noisy_predictions: (trials, n) training predictions of the classifiers fitted to `noisy_labels`.
        test_accuracy: The test accuracy of the classifier fitted to `labels`, as a fraction.
        num_classes: At least 2.
        eta: The probability that a label was changed.
        classifier_bits: The size of one classifier, for `memorization_bound_mdl`.
    """
    require_eta(eta)
    test = float(test_accuracy)
    require_between(0, 1, test_accuracy=test)
    clean = {"labels": labels, "predictions": predictions}
    noisy = {"noisy_labels": noisy_labels, "noisy_predictions": noisy_predictions}
    labels, predictions, noisy_labels, noisy_predictions = _checked(int(num_classes), clean | noisy)
    trials, n = noisy_labels.shape
    noise = (noisy_labels - labels).remainder_(num_classes)
    deviation = (noisy_predictions - labels).remainder_(num_classes)
    right, corrupted = deviation == 0, noise != 0
    if not corrupted.any():
        raise InputError(f"No label of the {n:,} was changed in any trial. Raise eta or trials, or use more samples.")

    def theorem_2(complexity: Tensor | float) -> Tensor:
        return (torch.as_tensor(complexity, dtype=torch.float64) / (2 * n)).sqrt() / eta

    train = (predictions == labels).double().mean().item()
    # Each tensor below holds the estimate from all trials, followed by the estimates that leave out one trial.
    train_eta = _totals(right) / _totals(torch.ones_like(right))
    ntrain_eta = _totals(right & corrupted) / _totals(corrupted)
    estimates, differences = three_gaps(train, test, train_eta, ntrain_eta)
    c_dc = n * pooled_information(deviation, noise, num_classes)
    c_pc = n * mean_sample_information(deviation, noise, num_classes)
    bound = theorem_2(c_dc).clamp(max=1)
    estimates |= {
        "c_dc": c_dc,
        "c_pc": c_pc,
        "memorization_bound": bound,
        "memorization_bound_pc": theorem_2(c_pc.maximum(c_dc)).clamp(max=1),  # Theorem B.3; one trial gives c_pc = 0
        "memorization_bound_bits": theorem_2(c_dc / math.log(2)).clamp(max=1),
        "generalization_bound": estimates["robustness_gap"] + estimates["rationality_gap"] + bound,
    }
    # The plug-in estimate's bias under independence, by formula and as measured against another trial's noise.
    bias = (num_classes - 1) ** 2 / (2 * trials)
    shifts = range(1, 2 + min(7, 50 // (num_classes - 1) ** 2))  # with few classes one draw is too noisy
    unrelated = [pooled_information(deviation, noise.roll((1, shift), (0, 1)), num_classes)[0] for shift in shifts]
    return Gaps(
        train=train,
        test=test,
        generalization_gap=train - test,
        memorization_bound_mdl=min(theorem_2(classifier_bits * math.log(2)).item(), 1.0),
        bound_floor=theorem_2(bias).item(),
        bound_floor_bits=theorem_2(bias / math.log(2)).item(),
        bound_floor_measured=theorem_2(n * torch.stack(unrelated).mean()).item(),
        **{name: values[0].item() for name, values in estimates.items()},
        **{f"{name}_se": _jackknife_error(values[1:]) for name, values in (estimates | differences).items()},
    )


def three_gaps(
    train: float, test: float, train_eta: Tensor, ntrain_eta: Tensor
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The noisy accuracies with the three gaps and their sum, and the gaps before they are clipped at 0.

    A gap's standard error comes from the unclipped difference, since clipping would understate it.
    """
    differences = {
        "robustness_gap": train - train_eta,
        "rationality_gap": ntrain_eta - test,
        "memorization_gap": train_eta - ntrain_eta,
    }
    gaps = {name: difference.clamp(min=0) for name, difference in differences.items()}
    robustness, rationality, memorization = gaps.values()
    total = robustness + rationality + memorization
    return {"train_eta": train_eta, "ntrain_eta": ntrain_eta, **gaps, "rrm_bound": total}, differences


def require_eta(eta: float) -> None:
    if not 0 < eta < 1:
        raise InputError(f"eta is the share of labels to corrupt, so it must be in (0, 1), but is {eta}. Try 0.05.")


def _totals(marks: Tensor) -> Tensor:
    each = marks.count_nonzero(1).double()
    return torch.cat([each.sum()[None], each.sum() - each])


def _jackknife_error(left_out: Tensor) -> float:
    return math.sqrt((len(left_out) - 1) * left_out.var(correction=0).item()) if len(left_out) > 1 else math.nan


def _checked(classes: int, arrays: dict[str, ArrayLike]) -> list[Tensor]:
    if classes < 2:
        raise InputError(f"There is only {classes} class. At least two are needed.")
    tensors = {name: torch.as_tensor(array).cpu() for name, array in arrays.items()}
    a, b, c, d = (tuple(tensor.shape) for tensor in tensors.values())
    if not (len(a) == 1 and a == b == c[1:] and c == d and 0 not in c):
        raise InputError(
            f"labels and predictions must have the shape (n,), and the noisy ones (trials, n), not {a, b, c, d}."
        )
    for name, tensor in tensors.items():
        whole = tensor.long()
        if whole.min() < 0 or whole.max() >= classes or (whole != tensor).any():
            raise InputError(f"{name} must be whole numbers from 0 to {classes - 1}. Renumber, or fix num_classes.")
    return [tensor.long() for tensor in tensors.values()]


def pooled_information(a: Tensor, b: Tensor, classes: int) -> Tensor:
    """I(a; b) in nats for (trials, n) classes: the estimate from all trials, then each leave-one-trial-out estimate."""
    return (_pooled_entropy(a) + _pooled_entropy(b) - _pooled_entropy(a * classes + b)).clamp(min=0)


def mean_sample_information(a: Tensor, b: Tensor, classes: int) -> Tensor:
    """The mean over samples of I(a; b) across each sample's trials: from all trials, then leaving out each trial."""
    trials, count = a.shape
    total = torch.zeros(1 + trials, dtype=torch.float64)
    for samples in row_chunks(count, 8 * trials, "Estimating"):
        x, y = a[:, samples].T.contiguous(), b[:, samples].T.contiguous()
        total += _summed_row_entropy(x) + _summed_row_entropy(y) - _summed_row_entropy(x * classes + y)
    return (total / count).clamp(min=0)


def _pooled_entropy(codes: Tensor) -> Tensor:
    if codes.max() >= codes.numel():  # renumber, or many classes would make a vast, empty histogram
        codes = codes.unique(return_inverse=True)[1]
    counts = codes.flatten().bincount()

    def entropy(histogram: Tensor) -> Tensor:
        return torch.special.entr(histogram.double() / histogram.sum()).sum()

    return torch.stack([entropy(counts), *(entropy(counts - trial.bincount(minlength=len(counts))) for trial in codes)])


def _summed_row_entropy(codes: Tensor) -> Tensor:
    """The sum of the rows' entropies: from all trials, then leaving out each trial.

    If a row's R values have the counts c, its entropy is log R - sum(c log c) / R. Leaving out a trial lowers one c.
    """
    rows, trials = codes.shape
    ordered = codes.sort(1).values
    counts = torch.searchsorted(ordered, codes, right=True) - torch.searchsorted(ordered, codes)  # of each entry
    c = torch.arange(trials + 1, dtype=torch.float64)
    whole = c.log()[counts].sum()
    losses = torch.xlogy(c, c).diff()[counts - 1].sum(0)
    return torch.cat([(rows * c[-1].log() - whole / trials)[None], rows * c[-2].log() - (whole - losses) / c[-2]])
