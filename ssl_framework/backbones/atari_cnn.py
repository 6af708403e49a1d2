"""The convolutional torso of DQN and R2D2."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from ssl_framework.backbones.registry import register_built_in
from ssl_framework.errors import InputError, require_positive

_KERNELS_AND_STRIDES = ((8, 4), (4, 2), (3, 1))


def atari_cnn(image_size: int, channels: int, widths: Sequence[int] = (32, 64, 64), dim: int = 512) -> nn.Module:
    """Three unpadded convolutions and a linear layer, each with a ReLU."""
    require_positive(dim=dim)
    if len(widths) != 3 or image_size < 36:
        raise InputError(f"atari_cnn takes three widths and at least 36 px, not {list(widths)} and {image_size} px.")
    net, side = nn.Sequential(), image_size
    for (inputs, outputs), (kernel, stride) in zip(pairwise([channels, *widths]), _KERNELS_AND_STRIDES, strict=True):
        net.append(nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride), nn.ReLU()))
        side = (side - kernel) // stride + 1
    net.append(nn.Sequential(nn.Flatten(), nn.Linear(widths[-1] * side**2, dim), nn.ReLU()))
    # With torch's default the biases swamp the signal by the last layer, and all frames get nearly the same features.
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)
    return net


register_built_in("atari_cnn", atari_cnn, image_size=84)
