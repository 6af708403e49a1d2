from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from ssl_framework.augment import CROP_AND_FLIP, SHIFT_AND_FLIP, View
from ssl_framework.errors import InputError
from ssl_framework.losses.numerics import widen
from ssl_framework.methods.method import Method
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class RotNet(Method):
    """RotNet (Gidaris et al., 2018): tell by which of four right angles an image was turned.

    Args:
        head_widths: The widths of the head's convolutions, after the backbone. The last layers of a rotation network
            learn little else, so the encoder should end before them. With none, the head is linear.
    """

    view_count = 1
    _needs_squares = True

    def __init__(self, head_widths: Sequence[int] = (192, 192), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.convolves = bool(head_widths)
        self._refuse_shortcuts(self.convolves)
        widths = [*self.backbone.map_widths()[-1:], *head_widths] if head_widths else [self.backbone.dim]
        if len(widths) == len(head_widths) or min(widths) < 1:
            raise InputError("head_widths needs positive widths, and a backbone with a feature map. Or set it to [].")
        if head_widths and (beyond := self.backbone.parameters_after_maps()):
            raise InputError(
                f"At {self.image_size} px the backbone goes on after its last feature map, so {beyond[0]} would never "
                "learn. Set head_widths to [], or choose a backbone that ends in a map."
            )
        self.head = nn.Sequential()
        for inputs, outputs in pairwise(widths):
            self.head.extend([nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()])
        self.head.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 4)])

    def objective(self, batch: Batch) -> Output:
        (view,) = batch.views
        turned = torch.cat([view.rot90(turns, (2, 3)) for turns in range(4)])
        features, maps = self.backbone.forward_maps(turned) if self.convolves else (self.backbone(turned), [])
        logits = widen(self.head(maps[-1] if maps else features[..., None, None]))
        turns = torch.arange(len(turned), device=view.device) // len(view)
        accuracy = (logits.argmax(1) == turns).float().mean()
        return Output(F.cross_entropy(logits, turns), features[: len(view)], {"rotation_top1": accuracy})

    def default_views(self) -> Sequence[View]:
        return [SHIFT_AND_FLIP if self.image_size <= 32 else CROP_AND_FLIP.edit({"crop_scale": (0.6, 1.0)})]

    def default_optimization(self) -> Optimization:
        nesterov, drops = {"nesterov": True}, (0.3, 0.6, 0.8)
        return Optimization("sgd", 0.2, 5e-4, nesterov, warmup_epochs=0, milestones=drops, milestone_decay=0.2)
