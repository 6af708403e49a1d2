from collections.abc import Sequence
from copy import deepcopy
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ssl_framework.distributed.sharding import own_shard
from ssl_framework.errors import require_between
from ssl_framework.nn.adaptation import frozen_parameters
from ssl_framework.nn.batch_norms import FrozenBatchNorm, replace_batch_norms
from ssl_framework.nn.modes import evaluating
from ssl_framework.optim.schedules import cosine, decay_ends

M = TypeVar("M", bound=nn.Module)


class Target(nn.Module):
    """A momentum copy of the `online` modules, run in sequence. Its parameters are a moving average of theirs.

    It takes no gradient and keeps batch-norm statistics of its own. A `Method` that owns one gets the
    `EMAUpdate` callback, which calls `update` after each optimiser step. What an `Adaptation` has frozen is shared
    with the online modules, and not copied.

    Args:
        online: The modules to follow, such as a backbone and a projector.
        decay: The share of the old value that an update keeps: a constant, or (start, end) along a cosine.
    """

    def __init__(self, *online: nn.Module, decay: float | Sequence[float] = (0.996, 1.0)) -> None:
        super().__init__()
        self.decay = decay_ends(decay)
        shared = {id(parameter): parameter for module in online for parameter in frozen_parameters(module).values()}
        self.network = deepcopy(nn.Sequential(*online), memo=shared).requires_grad_(False)
        self._online = online  # a tuple keeps them out of this module's parameters and state

    def of(self, online: M) -> M:
        """The copy of one of the online modules."""
        return cast(M, self.network[self._online.index(online)])

    def decay_at(self, share: float) -> float:
        return cosine(share, *self.decay)

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    @torch.no_grad()
    def update(self, decay: float | Tensor) -> None:
        pairs = zip(self.network.parameters(), nn.Sequential(*self._online).parameters(), strict=True)
        if moving := [(own_shard(own), own_shard(online)) for own, online in pairs if own is not online]:
            shares: list[Any] = [1 - decay] * len(moving)
            torch._foreach_lerp_([own for own, _ in moving], [online for _, online in moving], shares)


class Teacher(Target):
    """A `Target` without dropout or stochastic depth. With `linear`, its decay follows a line and not a cosine."""

    def __init__(self, *online: nn.Module, decay: float | Sequence[float] = (0.996, 1.0), linear: bool = False) -> None:
        super().__init__(*online, decay=decay)
        self.linear = linear
        for layer in self.network.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0
            elif hasattr(layer, "drop_prob"):  # timm's stochastic depth
                layer.drop_prob = 0.0  # type: ignore[assignment]

    def decay_at(self, share: float) -> float:
        start, end = self.decay
        return start + (end - start) * min(share, 1.0) if self.linear else super().decay_at(share)


class Snapshot(Target):
    """A copy that equals `online` until the share `taken_at` of the run, and then stays as it is."""

    def __init__(self, online: nn.Module, taken_at: float) -> None:
        require_between(0, 1, **{"The share of the run": taken_at})
        super().__init__(online)
        self.taken_at = taken_at

    def decay_at(self, share: float) -> float:
        return float(share >= self.taken_at)


class Anchor(Snapshot):
    """`online` as it is now, for good. It runs in evaluation mode."""

    def __init__(self, online: nn.Module) -> None:
        super().__init__(online, taken_at=0.0)
        replace_batch_norms(self, FrozenBatchNorm)

    def forward(self, x: Tensor) -> Tensor:
        with evaluating(self):  # only for this pass, as Lightning warns of modules that stay so
            return super().forward(x)

    def update(self, decay: float | Tensor) -> None:
        pass


def targets_of(module: nn.Module) -> list[Target]:
    return [part for part in module.modules() if isinstance(part, Target)]
