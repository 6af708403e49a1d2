"""Losses without negatives: BYOL's prediction, and BigBiGAN's adversarial game."""

from torch import Tensor

from ssl_framework.losses.numerics import unit, widen


def byol_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean of 2 - 2 cos between (B, D) predictions and targets. No gradient reaches the targets."""
    return 2 - 2 * (unit(prediction) * unit(target.detach())).sum(-1).mean()


def discriminator_loss(encoded: Tensor, generated: Tensor) -> Tensor:
    """The discriminator's hinge loss. The (B, 3) scores should be above 1 for (x, E(x)) and below -1 for (G(z), z)."""
    return ((1 - widen(encoded)).relu() + (1 + widen(generated)).relu()).sum(1).mean()


def encoder_generator_loss(encoded: Tensor, generated: Tensor) -> Tensor:
    """The loss of the encoder and the generator, which push the discriminator's scores the opposite way."""
    return (widen(encoded) - widen(generated)).sum(1).mean()
