from torch import Tensor

from ssl_framework.losses.numerics import widen


def discriminator_loss(encoded: Tensor, generated: Tensor) -> Tensor:
    """A hinge on each of the (B, 3) scores, which should be above 1 for (x, E(x)) and below -1 for (G(z), z)."""
    return ((1 - widen(encoded)).relu() + (1 + widen(generated)).relu()).sum(1).mean()


def encoder_generator_loss(encoded: Tensor, generated: Tensor) -> Tensor:
    """The encoder and the generator push the same scores the other way."""
    return (widen(encoded) - widen(generated)).sum(1).mean()
