from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ssl_framework.augment import View
from ssl_framework.backbones.amdim import AMDIMEncoder
from ssl_framework.errors import InputError, require_between, require_positive
from ssl_framework.losses import amdim_terms
from ssl_framework.methods.method import Method
from ssl_framework.nn import MapHead
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class AMDIM(Method):
    """AMDIM (Bachman et al., 2019): features of one view pick out the other view's feature maps, at several scales.

    The maps are named for their sides in the paper's encoder: 1 is the representation, and 5 and 7 are the deepest
    two maps that the backbone gives.

    Args:
        backbone: The paper's own encoder, or any backbone that gives feature maps.
        dim: The width to which all maps are projected. By default the backbone's.
        clip: Scores are squashed into (-clip, clip).
        penalty: The weight of the scores' mean square.
    """

    view_count = 2
    _needs_every_patch = True
    sync_batchnorm = False

    def __init__(
        self, backbone: str = "amdim", dim: int | None = None, clip: float = 20.0, penalty: float = 0.05, **kwargs: Any
    ) -> None:
        require_positive(dim=dim, clip=clip)
        require_between(0, penalty=penalty)
        super().__init__(backbone=backbone, **kwargs)
        self.clip, self.penalty = clip, penalty
        if self.views[0].size != self.views[1].size:
            raise InputError("AMDIM's two views go through the encoder together. Give them the same size.")
        widths = self.backbone.map_widths()
        if len(widths) < 2:
            raise InputError(
                f"AMDIM needs two feature maps larger than 1x1, and at {self.image_size} px {backbone!r} gives "
                f"{len(widths)}. Choose another backbone, or a larger image_size."
            )
        dim = dim or self.backbone.dim
        has_own_head = isinstance(self.backbone.net, AMDIMEncoder) and dim == self.backbone.dim
        self.head_1 = nn.Identity() if has_own_head else MapHead(self.backbone.dim, dim)
        self.head_5, self.head_7 = MapHead(widths[-1], dim), MapHead(widths[-2], dim)

    def objective(self, batch: Batch) -> Output:
        features, (*_, map_7, map_5) = self.backbone.forward_maps(torch.cat(list(batch.views)))
        ones = self.head_1(features[:, :, None, None]).flatten(1).chunk(2)  # each view's (B, dim)
        fives, sevens = self.head_5(map_5).chunk(2), self.head_7(map_7).chunk(2)  # each view's (B, dim, H, W)
        terms = [
            amdim_terms(anchors, targets, self.clip, self.penalty)
            for this, other in ((0, 1), (1, 0))
            for anchors, targets in (
                (ones[this], fives[other]),
                (ones[this], sevens[other]),
                (_at_random_location(fives[this]), fives[other]),
            )
        ]
        nce, reg = (torch.stack(parts).sum() / 2 for parts in zip(*terms, strict=True))
        return Output(nce + reg, features.chunk(2)[0], {"nce": nce, "reg": reg})

    def default_views(self) -> Sequence[View]:
        view = View(shared_flip=True, grayscale=0.25, blur=0.0)
        if self.image_size <= 32:
            view = view.edit({"crop_scale": None, "shift": 0.8, "jitter_strength": (0.4, 0.4, 0.4, 0.2)})
        else:
            view = view.edit(
                {"crop_scale": (0.3, 1.0), "crop_ratio": (0.7, 1.4), "jitter_strength": (0.4, 0.4, 0.4, 0.1)}
            )
        return view, view

    def default_optimization(self) -> Optimization:
        return Optimization(
            "adam",
            lr=2e-4,
            weight_decay=1e-5,
            optimizer_args={"betas": (0.8, 0.999)},
            lr_scaling="none",
            warmup_steps=500,
            milestones=(250 / 300, 280 / 300),
            milestone_decay=0.2,
        )


def _at_random_location(maps: Tensor) -> Tensor:
    """(B, C, H, W) -> (B, C)."""
    count, _, height, width = maps.shape
    locations = torch.randint(height * width, (count, 1, 1), device=maps.device)
    return maps.flatten(2).take_along_dim(locations, dim=2).squeeze(2)
