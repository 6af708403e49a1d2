"""Plug-in mutual information in nats, between (trials, n) arrays of classes.

Each function returns 1 + trials estimates: that from all trials, then that without each trial in turn.
"""

import torch
from torch import Tensor

from ssl_framework.evaluation.chunks import row_chunks


def pooled_information(a: Tensor, b: Tensor, classes: int) -> Tensor:
    """I(a; b) over all samples and trials together."""
    return (_pooled_entropy(a) + _pooled_entropy(b) - _pooled_entropy(a * classes + b)).clamp(min=0)


def mean_sample_information(a: Tensor, b: Tensor, classes: int) -> Tensor:
    """The mean over samples of I(a; b) across that sample's trials."""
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
    """With c the counts of a row's R values, its entropy is log R - sum(c log c) / R. A trial left out lowers one c."""
    rows, trials = codes.shape
    ordered = codes.sort(1).values
    counts = torch.searchsorted(ordered, codes, right=True) - torch.searchsorted(ordered, codes)  # of each entry
    c = torch.arange(trials + 1, dtype=torch.float64)
    whole = c.log()[counts].sum()
    losses = torch.xlogy(c, c).diff()[counts - 1].sum(0)
    return torch.cat([(rows * c[-1].log() - whole / trials)[None], rows * c[-2].log() - (whole - losses) / c[-2]])
