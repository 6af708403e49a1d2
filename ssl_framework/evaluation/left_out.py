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
        for (
            members
        ) in self._batches:  # (groups, size). Without a group, its residuals grow by the inverse of I - its hat
            own, intercept = basis[members], self.roots[members]
            hat = (own * shrinkage) @ own.mT + intercept @ intercept.mT / len(targets)
            residuals[members] = torch.linalg.solve_ex(torch.eye(hat.shape[1]).to(hat) - hat, residuals[members])[0]
        return residuals

    def weights(self, projected: Tensor, penalty: float) -> Tensor:
        """(dim, outputs), for targets whose product with the `basis` is `projected`, which is (outputs, rank)."""
        return (self.z.T @ self.basis) @ (projected / (self.variances + penalty * len(self.z))).T


def batches_of_groups(groups: Tensor) -> list[Tensor]:
    """The rows of the groups of each size. If there is just one group, its rows are left out one by one."""
    _, owners, sizes = groups.unique(return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        return [torch.arange(len(groups))[:, None]]
    order = owners.argsort(stable=True)
    return [order[sizes[owners[order]] == size].view(-1, size) for size in sizes.unique().tolist()]
