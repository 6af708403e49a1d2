"""What the heads share: being saved as tensors, and a bound that new groups keep to."""

import math
from collections.abc import Mapping
from typing import Self

from torch import Tensor, nn


class Head(nn.Module):
    """A fitted head. Its tensors are all that it needs."""

    @property
    def kind(self) -> str:
        """What it is, for a report."""
        raise NotImplementedError

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.detach())

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Self:
        head = cls(**state)
        if missing := cls.__annotations__.keys() - state.keys():
            raise KeyError(min(missing))
        return head


def conformal_bound(scores: Tensor, groups: Tensor, rate: float) -> Tensor:
    """What the score of an image of a new group exceeds at this `rate`, given `scores` from fits without their groups.

    It is the quantile of split conformal prediction, with the groups as the samples. If those are too few to have that
    quantile, the tail is taken to be exponential.
    """
    count = len(groups.unique())
    if (level := (1 - rate) * (1 + 1 / count)) <= 1:
        return scores.sort().values[math.ceil(level * len(scores) - 1e-9) - 1]
    top = scores.topk(min(len(scores), max(2, len(scores) // 4))).values
    return top[0] + (top[:-1] - top[-1]).sum() / max(1, len(top) - 1) * math.log(1 / (rate * (count + 1)))
