"""Ridge regression that gives, for any penalty, the residuals of each group had it been left out."""

import torch
from torch import Tensor

PENALTIES = [10 ** (exponent / 2) for exponent in range(-8, 6)]
"""For each sample, on standardised features."""


class LeftOutRidge:
    """It has an intercept. The features `z` and the targets are centred, and multiplied by the `roots`.

    Args:
        roots: (N, 1) square roots of the rows' weights, whose mean is 1.
    """

    def __init__(self, z: Tensor, roots: Tensor, groups: Tensor) -> None:
        is_wide = z.shape[1] > len(z)
        variances, axes = torch.linalg.eigh(z @ z.T if is_wide else z.T @ z)
        kept = variances > 1e-10 * variances.max()
        self.z, self.roots, self.variances, axes = z, roots, variances[kept], axes[:, kept]
        self.basis = axes if is_wide else (z @ axes).div_(self.variances.sqrt())  # the left singular vectors of z
        self._batches = batches_of_groups(groups)

    def residuals(self, targets: Tensor, penalty: float) -> Tensor:
        """(N, outputs), each from a fit without the row's group."""
        basis, shrinkage = self.basis, self.variances / (self.variances + penalty * len(targets))
        residuals = targets - basis @ (shrinkage[:, None] * (basis.T @ targets))
        for members in self._batches:  # (groups, size). Its residuals grow by the inverse of I - its hat
            if members.shape[1] == 1:  # the usual case, in which the hat is one number
                rows = members[:, 0]
                residuals[rows] /= 1 - basis[rows].square_() @ shrinkage[:, None] - self.roots[rows] ** 2 / len(targets)
                continue
            own = torch.cat([basis[members] * shrinkage.sqrt(), self.roots[members] / len(targets) ** 0.5], 2)
            if own.shape[1] <= own.shape[2]:
                residuals[members] = _solved(own @ own.mT, residuals[members])
            else:  # by Woodbury's identity, so that a large group needs no square of its size
                residuals[members] += own @ _solved(own.mT @ own, own.mT @ residuals[members])
        return residuals

    def weights(self, projected: Tensor, penalty: float) -> Tensor:
        """(dim, outputs), for targets whose product with the `basis` is `projected`, which is (outputs, rank)."""
        return (self.z.T @ self.basis) @ (projected / (self.variances + penalty * len(self.z))).T


def _solved(hat: Tensor, values: Tensor) -> Tensor:
    return torch.linalg.solve_ex(torch.eye(hat.shape[1]).to(hat) - hat, values)[0]


def batches_of_groups(groups: Tensor) -> list[Tensor]:
    """The rows of the groups of each size. If there is just one group, its rows are left out one by one."""
    _, owners, sizes = groups.unique(return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        return [torch.arange(len(groups))[:, None]]
    order = owners.argsort(stable=True)
    return [order[sizes[owners[order]] == size].view(-1, size) for size in sizes.unique().tolist()]
