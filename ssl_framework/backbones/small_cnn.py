"""The backbone for CPUs."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from ssl_framework.backbones.registry import register_built_in


def small_cnn(widths: Sequence[int] = (32, 64, 128, 256)) -> nn.Module:
    """3x3 convolutions with batch norm and ReLU, and 2x2 max-pooling after all but the last."""
    net = nn.Sequential()
    for depth, (inputs, outputs) in enumerate(pairwise([3, *widths]), start=1):
        # Max-pooling commutes with ReLU, and pooling first leaves ReLU a quarter of the work.
        pool = nn.MaxPool2d(2) if depth < len(widths) else nn.Identity()
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        net.append(nn.Sequential(conv, nn.BatchNorm2d(outputs), pool, nn.ReLU()))
    return net


register_built_in("small_cnn", small_cnn, image_size=32)
