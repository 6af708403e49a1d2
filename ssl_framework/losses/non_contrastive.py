"""Losses without negatives: one view predicts another, and BigBiGAN's adversarial game."""

from torch import Tensor

from ssl_framework.losses.numerics import mean_cosine, widen


def byol_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean of 2 - 2 cos between (B, D) predictions and targets. No gradient reaches the targets."""
    return 2 - 2 * mean_cosine(prediction, target)


def simsiam_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Minus the mean cosine between (B, D) predictions and targets. No gradient reaches the targets."""
    return -mean_cosine(prediction, target)


def centre_loss(embeddings: Tensor, global_views: int) -> Tensor:
    """The mean squared difference between each of (views, B, D) embeddings and the mean of its global views."""
    z = widen(embeddings)
    return (z - z[:global_views].mean(0)).square().mean()


def discriminator_loss(encoded: Tensor, generated: Tensor) -> Tensor:
    """The discriminator's hinge loss. The (B, 3) scores should be above 1 for (x, E(x)) and below -1 for (G(z), z)."""
    return ((1 - widen(encoded)).relu() + (1 + widen(generated)).relu()).sum(1).mean()


def encoder_generator_loss(encoded: Tensor, generated: Tensor) -> Tensor:
    """The loss of the encoder and the generator, which push the discriminator's scores the opposite way."""
    return (widen(encoded) - widen(generated)).sum(1).mean()
