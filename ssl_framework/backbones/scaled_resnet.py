"""SimCLRv2's ResNets, of any width. Without selective kernels, their state-dict keys are torchvision's."""

from collections import OrderedDict
from functools import partial

from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck

from ssl_framework.backbones.registry import register_built_in
from ssl_framework.errors import require_between, require_positive

STAGES = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class SelectiveKernel(nn.Module):
    """Two 3x3 convolutions, mixed for each image and channel with weights computed from the sum of their outputs."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        hidden = max(width // 16, 32)
        self.streams = _unit(width, 2 * width, 3, stride)
        self.squeeze, self.select = _unit(width, hidden, 1), nn.Conv2d(hidden, 2 * width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        streams = self.streams(x).unflatten(1, (2, -1))
        summary = streams.sum(1).mean((2, 3), keepdim=True)
        return (streams * self.select(self.squeeze(summary)).unflatten(1, (2, -1)).softmax(1)).sum(1)


def _block(inputs: int, width: int, stride: int, selective: bool) -> Bottleneck:
    shortcut: list[nn.Module] = []
    if inputs != 4 * width or stride > 1:
        if selective and stride > 1:  # ResNet-D pools where a strided 1x1 would drop pixels
            shortcut.append(nn.AvgPool2d(2, ceil_mode=True))
        shortcut += _unit(inputs, 4 * width, 1, 1 if selective else stride)[:2]
    block = Bottleneck(inputs, width, stride, nn.Sequential(*shortcut) if shortcut else None)
    if selective:
        block.conv2, block.bn2 = SelectiveKernel(width, stride), nn.Identity()
    nn.init.zeros_(block.bn3.weight)
    return block


def scaled_resnet(
    depth: int,
    /,
    width: float = 1,
    selective_kernels: bool = False,
    stem_width: int | None = None,
    small_stem: bool = False,
    channels: int = 3,
) -> nn.Module:
    """`width` multiplies the channels of the stages, and of the stem unless `stem_width` is set."""
    require_between(1 / 32, width=width)
    require_positive(stem_width=stem_width)
    inputs = stem_width or int(64 * width)
    stem: nn.Module
    if small_stem:
        stem = _unit(channels, inputs, 3)[0]
    elif selective_kernels:
        half = inputs // 2
        stem = nn.Sequential(_unit(channels, half, 3, 2), _unit(half, half, 3), _unit(half, inputs, 3)[0])
    else:
        stem = _unit(channels, inputs, 7, 2)[0]
    pool = nn.Identity() if small_stem else nn.MaxPool2d(3, 2, padding=1)
    layers = OrderedDict[str, nn.Module](conv1=stem, bn1=nn.BatchNorm2d(inputs), relu=nn.ReLU(True), maxpool=pool)
    for stage, count in enumerate(STAGES[depth]):
        inner, blocks = int(64 * width) * 2**stage, nn.Sequential()
        for position in range(count):
            blocks.append(_block(inputs, inner, 2 if stage and not position else 1, selective_kernels))
            inputs = 4 * inner
        layers[f"layer{stage + 1}"] = blocks
    return nn.Sequential(layers)


for _depth in STAGES:
    register_built_in(f"scaled_resnet{_depth}", partial(scaled_resnet, _depth), image_size=224)
    register_built_in(f"scaled_resnet{_depth}_cifar", partial(scaled_resnet, _depth, small_stem=True), image_size=32)
