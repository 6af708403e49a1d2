"""Each row's nearest neighbours, and the fewer dimensions in which to look for them.

A search runs on the device of its values, and gives its result on the CPU.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ssl_framework.console import progress
from ssl_framework.evaluation.chunks import row_chunks
from ssl_framework.seeding import seeded, seeded_permutation
from ssl_framework.threads import cores
from ssl_framework.types import CPU

MAX_EXACT, MAX_EXACT_ON_A_GPU = 20_000, 300_000
"""Among more rows the search is approximate, as the time of an exact one grows with the square of their number."""

_AXES_FROM = 4096
_ROWS_AT_ONCE = 8192
_SAME = 1e-3  # of the mean value; the features of one image differ by rounding from batch to batch


def projection(values: Tensor, dim: int, device: torch.device = CPU) -> Callable[[Sequence[Tensor]], Tensor]:
    """A function that joins tensors of rows on `device`, in at most `dim` principal components of `values`."""
    sample = values[seeded_permutation(len(values), 0)[:_AXES_FROM]].cpu().double()
    mean, axes = sample.mean(0), None
    scale = float((sample - mean).abs().max() if sample.numel() else 0) or 1.0  # so that no square overflows
    if dim < len(mean) and 2 * dim < len(sample):  # a few rows are quick in any number of dimensions
        with seeded(0):  # on the CPU, so that every device gets the same axes
            axes = torch.svd_lowrank(((sample - mean) / scale).float(), dim)[2]
            axes = axes @ torch.linalg.qr(torch.randn(dim, dim)).Q  # or standardising the columns would whiten them
    mean, axes = mean.to(device), None if axes is None else axes.to(device)

    def project(parts: Sequence[Tensor]) -> Tensor:
        projected = torch.empty(sum(map(len, parts)), len(mean) if axes is None else dim, device=device)
        for part, result in zip(parts, projected.split([len(part) for part in parts]), strict=True):
            for rows in row_chunks(len(part), 4 * len(mean) + 1, "Projecting"):
                centred = (part[rows].to(device) - mean).div_(scale).float()
                result[rows] = centred if axes is None else centred @ axes
        return projected

    return project


def nearest(values: Tensor, count: int) -> Tensor:
    """(N, count) indices of each row's nearest other rows by Euclidean distance, nearest first."""
    count = min(count, len(values) - 1)
    is_exact = len(values) <= (MAX_EXACT_ON_A_GPU if values.is_cuda else MAX_EXACT)
    return _without_self(
        nearest_among(values, values, count + 1) if is_exact else _approximate(values.cpu(), count + 1)
    )


def _without_self(found: Tensor) -> Tensor:
    """One column fewer. A row need not find itself first, or at all."""
    is_self = found == torch.arange(len(found))[:, None]
    return found.gather(1, is_self.byte().argsort(dim=1, stable=True)[:, :-1])


def nearest_among(queries: Tensor, keys: Tensor, count: int) -> Tensor:
    """(queries, count) indices of the nearest `keys`, by an exact search."""
    found, lengths = keys.new_empty(len(queries), count, dtype=torch.long), keys.square().sum(1)
    width = min(len(keys) // (16 if keys.is_cuda else 2), 2**16)
    for rows in row_chunks(len(queries), max(1, width), "Finding neighbours"):
        found[rows] = torch.addmm(lengths, queries[rows], keys.T, alpha=-2).topk(count, largest=False).indices
    return found.cpu()


def distances_to(values: Tensor, neighbours: Tensor) -> Tensor:
    distances, neighbours = torch.empty(neighbours.shape, device=values.device), neighbours.to(values.device)
    for rows in row_chunks(len(values), max(1, neighbours.shape[1] * values.shape[1]), "Measuring distances"):
        distances[rows] = values[neighbours[rows]].sub_(values[rows, None]).norm(dim=2)
    return distances.cpu()


def _approximate(values: Tensor, count: int) -> Tensor:
    """Search among distinct rows only. Equal rows link just to each other in the index, and trap a search."""
    step = _SAME * float(values.abs().mean()) or 1.0
    rounded = (values / step).round_().int().contiguous()
    rows = rounded.numpy().view(f"V{rounded[0].nbytes}").ravel()  # far quicker than `unique` along an axis
    _, *numbers = np.unique(rows, return_index=True, return_inverse=True, return_counts=True)
    firsts, kinds, sizes = map(torch.from_numpy, numbers)
    others = _without_self(_by_index(values[firsts], min(count, len(firsts))))
    found = torch.cat([torch.arange(len(firsts))[:, None], others], 1)
    # Put all the equal rows in the place of each one that was found, and keep the first `count`.
    ends, places = sizes[found].cumsum(1), torch.arange(count).repeat(len(found), 1)
    columns = torch.searchsorted(ends, places, right=True)
    in_order = sizes.cumsum(0)[found.gather(1, columns)] - ends.gather(1, columns) + places
    return kinds.argsort(stable=True)[in_order][kinds]


def _by_index(values: Tensor, count: int) -> Tensor:
    from usearch.index import Index

    index = Index(
        ndim=values.shape[1], metric="l2sq", dtype="f32", connectivity=12, expansion_add=48, expansion_search=40
    )
    chunks = values.split(_ROWS_AT_ONCE)
    for chunk in progress(chunks, "Indexing"):
        index.add(torch.arange(len(index), len(index) + len(chunk)).numpy(), chunk.numpy(), threads=cores())
    found = [
        index.search(chunk.numpy(), count, threads=cores()).keys.astype("int64")
        for chunk in progress(chunks, "Finding neighbours")
    ]
    return torch.cat([torch.from_numpy(keys).view(-1, count) for keys in found])
