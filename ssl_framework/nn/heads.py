"""Small networks that go on top of a backbone's features."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from ssl_framework.errors import InputError


class MLP(nn.Sequential):
    """Linear layers through the given widths, with batch norm and ReLU between them: `MLP(2048, 4096, 256)`.

    Args:
        widths: The input's width, any hidden widths, and the output's.
        norm: Whether hidden layers have batch norm. Without it, every layer has a bias.
        output_norm: Whether to end with a batch norm that scales but doesn't shift, as SimCLR does.
    """

    def __init__(self, *widths: int, norm: bool = True, output_norm: bool = False) -> None:
        if len(widths) < 2 or min(widths) < 1:
            raise InputError(f"A head needs positive input and output widths, such as (512, 128), but has {widths}.")
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths[:-1]):
            layers.append(nn.Linear(inputs, outputs, bias=not norm))
            layers += [nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)] if norm else [nn.ReLU(inplace=True)]
        layers.append(nn.Linear(widths[-2], widths[-1], bias=not norm))
        if output_norm:
            layers.append(nn.BatchNorm1d(widths[-1]))
            layers[-1].register_parameter("bias", None)
        super().__init__(*layers)


class JigsawHead(nn.Module):
    """One embedding from the (B x pieces, width) features of an image's pieces: an MLP on each, then a linear layer."""

    def __init__(self, pieces: int, *widths: int) -> None:
        super().__init__()
        self.each, self.join = MLP(*widths, norm=False), nn.Linear(pieces * widths[-1], widths[-1])

    def forward(self, features: Tensor) -> Tensor:
        return self.join(self.each(features).reshape(-1, self.join.in_features))


class MapHead(nn.Module):
    """AMDIM's head, from `inputs` to `outputs` channels at each location of a map. It starts near the identity."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        last = nn.Conv2d(outputs, outputs, 1, bias=False)
        self.residual = nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.ReLU(inplace=True), last)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        with torch.no_grad():
            last.weight.zero_()
            self.shortcut.weight.uniform_(-0.01, 0.01).diagonal().fill_(1)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.residual(x) + self.shortcut(x))


class MaskedContext(nn.Module):
    """CPC's context network, on a (B, dim, H, W) grid. A position sees only its own row and those above it."""

    def __init__(self, dim: int, width: int = 256, blocks: int = 5) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(dim, width, 1),
                nn.ReLU(),
                nn.Conv2d(width, width, (1, 3), padding=(0, 1)),
                nn.ZeroPad2d((0, 0, 1, 0)),
                nn.Conv2d(width, width, (2, 1)),
                nn.ReLU(),
                nn.Conv2d(width, dim, 1),
            )
            for _ in range(blocks)
        )

    def forward(self, grid: Tensor) -> Tensor:
        for block in self.blocks:
            grid = grid + block(grid)
        return grid.relu()


@torch.no_grad()
def fit_linear(head: nn.Linear, inputs: Tensor, targets: Tensor, penalty: float = 0.3) -> None:
    """Point `head` from `inputs` to centred `targets` by ridge regression. `penalty` is relative to the mean variance.

    The weights keep their norm, which decides how far an optimiser's step turns them.
    """
    inputs, targets = inputs.cpu().double(), targets.cpu().double()
    centred = inputs - inputs.mean(0)
    gram = centred.T @ centred
    if gram.isfinite().all() and (products := centred.T @ targets).norm() > 0:
        gram.diagonal().add_(penalty * gram.diagonal().mean())
        weight = torch.linalg.solve(gram, products).T
        weight *= head.weight.norm().item() / weight.norm()
        head.weight.copy_(weight)
        head.bias.copy_(-weight @ inputs.mean(0))
