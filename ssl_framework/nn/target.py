from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from ssl_framework.schedules import decay_ends


class Target(nn.Module):
    """A momentum copy of the `online` modules, run in sequence. Its parameters are a moving average of theirs.

    It takes no gradient and keeps batch-norm statistics of its own. A `Method` that owns one gets the
    `EMAUpdate` callback, which calls `update` after each optimiser step.

    Args:
        online: The modules to follow, such as a backbone and a projector.
        decay: The share of the old value that an update keeps: a constant, or (start, end) along a cosine.
    """

    def __init__(self, *online: nn.Module, decay: float | Sequence[float] = (0.996, 1.0)) -> None:
        super().__init__()
        self.decay = decay_ends(decay)
        self.network = deepcopy(nn.Sequential(*online)).requires_grad_(False)
        self._online = online  # a tuple keeps them out of this module's parameters and state

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    @torch.no_grad()
    def update(self, decay: float) -> None:
        online: list[Tensor] = list(nn.Sequential(*self._online).parameters())
        torch._foreach_lerp_(list(self.network.parameters()), online, 1 - decay)
