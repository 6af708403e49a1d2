"""Wide residual networks for small images (Zagoruyko and Komodakis, 2016)."""

from functools import partial

from torch import Tensor, nn

from ssl_framework.backbones.registry import register_built_in
from ssl_framework.errors import InputError, require_positive


class _PreActivationBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True))
        self.residual = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        )
        self.project = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if (inputs, stride) != (outputs, 1) else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        return self.residual(activated) + (x if self.project is None else self.project(activated))


def wide_resnet(depth: int, width: int) -> nn.Module:
    """WRN-`depth`-`width`."""
    require_positive(width=width)
    if depth < 10 or depth % 6 != 4:
        raise InputError(f"A wide ResNet's depth is 6n + 4, such as 16 or 28, but is {depth}.")
    net, inputs = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1, bias=False)), 16
    for outputs, stride in ((16 * width, 1), (32 * width, 2), (64 * width, 2)):
        for block in range((depth - 4) // 6):
            net.append(_PreActivationBlock(inputs, outputs, stride if block == 0 else 1))
            inputs = outputs
    for module in net.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
    return net.append(nn.BatchNorm2d(inputs)).append(nn.ReLU(inplace=True))


for _depth, _width in ((16, 4), (28, 2), (28, 10)):
    register_built_in(f"wide_resnet{_depth}_{_width}", partial(wide_resnet, depth=_depth, width=_width), image_size=32)
