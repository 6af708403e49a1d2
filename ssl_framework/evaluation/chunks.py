"""Processes features in chunks, because a full copy of them may not fit in memory."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ssl_framework.console import announce, progress

NUMBERS_AT_ONCE = 2**22
"""The size of a chunk of features or scores."""

WEIGHTS_AT_ONCE = 2**24
"""Classifiers of several labelings are fitted together, in groups of at most this many weights."""

_WORKING_BYTES = 10**9

Scorer = Callable[[Tensor], Tensor]
"""A group of fitted classifiers: (rows, dim) features to (rows, labelings, classes) scores."""


def with_room(device: torch.device, *features: Tensor, copies: int = 1) -> torch.device:
    """Where to hold `copies` of the `features`: on `device` if it has float64 and the memory, or else on the CPU."""
    if (device := float64_device(device)).type == "cuda":
        torch.cuda.empty_cache()
        needed, (free, _) = (
            copies * sum(each.nbytes for each in features) + _WORKING_BYTES,
            torch.cuda.mem_get_info(device),
        )
        if needed > free:
            announce(f"Fitting on the CPU, as it needs {needed / 1e9:.1f} GB and the GPU has {free / 1e9:.1f} GB free.")
            return torch.device("cpu")
    return device


def row_chunks(rows: int, width: int, description: str) -> Iterator[slice]:
    step = max(1, NUMBERS_AT_ONCE // width)
    return (slice(start, start + step) for start in progress(range(0, rows, step), description))


def score_chunks(scorer: Scorer, features: Tensor) -> Iterator[tuple[slice, Tensor]]:
    width = max(features.shape[1], scorer(features[:1]).numel() // 4)  # a product needs many rows to run fast
    return ((rows, scorer(features[rows])) for rows in row_chunks(len(features), width, "Predicting"))


def predict(scorer: Scorer, features: Tensor) -> Tensor:
    """The (labelings, N) predicted classes, on the CPU."""
    # Filled in place: small results between large temporaries would fragment the heap.
    predictions = torch.empty(scorer(features[:1]).shape[1], len(features), dtype=torch.long)
    for rows, scores in score_chunks(scorer, features):
        predictions[:, rows] = scores.argmax(2).T
    return predictions


class Standardizer:
    """Gives each column of `features` mean 0 and variance 1, or makes it 0 if it is constant."""

    def __init__(self, features: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        # Summing offsets from the first row avoids cancellation with a large mean, and gives 0 for a constant column.
        origin = features[0].to(device, torch.float64)
        total, squares = torch.zeros_like(origin), torch.zeros_like(origin)
        for rows in row_chunks(len(features), 8 * features.shape[1], "Standardising"):
            offsets = features[rows].to(device, torch.float64, copy=True).sub_(origin)
            total += offsets.sum(0)
            squares += offsets.square_().sum(0)
        variance = squares / len(features) - (total / len(features)) ** 2
        working = torch.promote_types(dtype, torch.float64 if features.dtype == torch.float64 else torch.float32)
        self.mean = (origin + total / len(features)).to(working)
        self.scale = variance.rsqrt().where(variance > 0, 0.0).to(working)

    def __call__(self, features: Tensor) -> Tensor:
        return (features.to(self.device, self.mean.dtype) - self.mean).mul_(self.scale).to(self.dtype)


def float64_device(device: torch.device) -> torch.device:
    """Where to compute in float64. Apple's GPUs have none."""
    return device if device.type == "cuda" else torch.device("cpu")
