"""Myrtle-5 (Page, 2018), the plain network among the RRM paper's supervised baselines."""

from itertools import pairwise

from torch import nn

from ssl_framework.backbones.registry import register_built_in
from ssl_framework.errors import require_positive


def myrtle5(width: int = 64) -> nn.Module:
    """Four 3x3 convolutions with batch norm and ReLU, pooled after all but the first. The head is the fifth layer."""
    require_positive(width=width)
    net = nn.Sequential()
    for depth, (inputs, outputs) in enumerate(pairwise([3, width, 2 * width, 4 * width, 8 * width])):
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        net.append(nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.MaxPool2d(2) if depth else nn.Identity(), nn.ReLU()))
    return net.append(nn.AdaptiveMaxPool2d(1))


register_built_in("myrtle5", myrtle5, image_size=32)
