from torch import Tensor

from ssl_framework.losses.numerics import unit


def byol_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean of 2 - 2 cos between (B, D) predictions and targets. No gradient reaches the targets."""
    return 2 - 2 * (unit(prediction) * unit(target.detach())).sum(-1).mean()
