"""torchvision's ResNets. NAME has the ImageNet stem, and NAME_cifar has a stem for small images."""

from functools import partial
from typing import Any

from torch import nn

from ssl_framework.backbones.libraries import torchvision_model
from ssl_framework.backbones.registry import register_built_in


def resnet(name: str, small_stem: bool, /, stem_padding: int = 1, **args: Any) -> nn.Module:
    net = torchvision_model(name, args)
    net.fc = nn.Identity()
    if small_stem:
        net.conv1 = nn.Conv2d(3, 64, 3, padding=stem_padding, bias=False)
        nn.init.kaiming_normal_(net.conv1.weight, mode="fan_out", nonlinearity="relu")
        net.maxpool = nn.Identity()
    return net


for _name in ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "wide_resnet50_2", "wide_resnet101_2"):
    register_built_in(_name, partial(resnet, _name, False), image_size=224)
    register_built_in(f"{_name}_cifar", partial(resnet, _name, True), image_size=32)
