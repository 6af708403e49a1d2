"""The backbone registry. Importing it registers the built-in networks."""

from ssl_framework.backbones import amdim, atari_cnn, myrtle, resnet, scaled_resnet, small_cnn, wide_resnet
from ssl_framework.backbones.backbone import Backbone
from ssl_framework.backbones.registry import backbone_names, build_backbone, register_backbone
from ssl_framework.nn.blocks import recompute_blocks

__all__ = [
    "Backbone",
    "amdim",
    "atari_cnn",
    "backbone_names",
    "build_backbone",
    "myrtle",
    "recompute_blocks",
    "register_backbone",
    "resnet",
    "scaled_resnet",
    "small_cnn",
    "wide_resnet",
]
