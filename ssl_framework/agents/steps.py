"""What passes between the actors, the replay and the network."""

from typing import NamedTuple

import torch
from torch import Tensor


class Steps(NamedTuple):
    """What comes with each frame. Every field has the same shape: (actors,), or (B, T) for sequences.

    An episode's final frame is a step of its own, whose action is void. The next step begins a new episode.

    Attributes:
        previous_action: The action that led to this frame.
        reward: What that action earned.
        age: How many steps of its episode came before.
        terminated: The game is over, so the future is worth nothing.
        last: The episode ends here, by the game or by the time limit.
    """

    previous_action: Tensor
    reward: Tensor
    age: Tensor
    terminated: Tensor
    last: Tensor

    @classmethod
    def zeros(cls, *shape: int) -> "Steps":
        kinds = torch.long, torch.float32, torch.long, torch.bool, torch.bool
        return cls(*(torch.zeros(shape, dtype=kind) for kind in kinds))

    def during(self, times: slice | None) -> "Steps":
        """A stretch of (B, T) steps. None makes (B,) steps into sequences of one."""
        return Steps(*(field[:, times] for field in self))

    def to(self, device: torch.device) -> "Steps":
        return Steps(*(field.to(device) for field in self))


def stacked(frames: Tensor, age: Tensor) -> Tensor:
    """(B, stack - 1 + T, H, W) frames and their last T ages to (B, T, stack, H, W) observations, oldest frame first.

    An episode's first frame stands in for those before it.
    """
    batch, length = age.shape
    back = torch.arange(frames.shape[1] - length, -1, -1, device=frames.device)
    now = torch.arange(length, device=frames.device) + len(back) - 1
    return frames[torch.arange(batch, device=frames.device)[:, None, None], now[:, None] - back.minimum(age[..., None])]
