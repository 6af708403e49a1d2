import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import nn

from ssl_framework.augment import CROP_AND_FLIP, Pipeline, View
from ssl_framework.backbones.registry import wrapped
from ssl_framework.backbones.wrappers import PatchGrid
from ssl_framework.errors import InputError, require_between, require_positive
from ssl_framework.losses import cpc_loss
from ssl_framework.methods.method import Method
from ssl_framework.nn import MaskedContext
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output

PATCH_VIEW = View(crop_scale=(0.6, 1.0), flip=0, jitter_strength=(0.4, 0.4, 0.4, 0.1), grayscale=0.25, blur=0)


class CPC(Method):
    """CPC v2 (Hénaff et al., 2020): from the patches on one side of an image, pick those further along.

    Args:
        backbone: Encodes each patch alone, with layer norm. `backbone_args` also takes `patch_size` and `stride`.
        offsets: How many rows ahead to predict. By default the nearest whose patches don't overlap.
        directions: How many directions to predict in, out of down, left, up and right.
        context_width: The width inside each direction's context network.
        context_blocks: The number of blocks in each context network.
        dim: The width of the predictions and their targets.
        patch_views: Edits the view that each patch gets on its own.
    """

    view_count = 1
    _needs_every_patch = True

    def __init__(
        self,
        backbone: str = "resnet50",
        offsets: Sequence[int] | None = None,
        directions: int = 4,
        context_width: int = 256,
        context_blocks: int = 5,
        dim: int = 64,
        patch_views: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        require_positive(context_width=context_width, context_blocks=context_blocks, dim=dim)
        require_between(1, 4, directions=directions)
        super().__init__(backbone=wrapped("cpc", backbone), **kwargs)
        grid, width = self.backbone.net, self.backbone.dim
        if not isinstance(grid, PatchGrid):
            raise InputError("CPC encodes patches, so it can only go on from CPC. Leave out init_from.")
        self.offsets = offsets or [math.ceil(grid.patch_size / grid.stride)]
        if not 0 < min(self.offsets) <= max(self.offsets) < grid.side:
            raise InputError(f"offsets of {self.offsets} don't fit {grid.side} rows of patches. Lower them, or stride.")
        self.patch_views = Pipeline([PATCH_VIEW.edit(patch_views or {})], grid.patch_size)
        self.contexts = nn.ModuleList(MaskedContext(width, context_width, context_blocks) for _ in range(directions))
        self.predictors = nn.ModuleList(nn.Conv2d(width, dim * len(self.offsets), 1) for _ in range(directions))
        self.projector = nn.Conv2d(width, dim, 1, bias=False)

    def objective(self, batch: Batch) -> Output:
        grid = cast(PatchGrid, self.backbone.net)
        patches = grid.cut(batch.views[0])  # (B, rows, columns, C, P, P)
        (augmented,) = self.patch_views(patches.flatten(0, 2))
        latents = grid.encode(self.backbone.normalize(augmented.to(patches)).unflatten(0, patches.shape[:3]))
        targets, losses = self.projector(latents), []
        for turns, (context, predictor) in enumerate(zip(self.contexts, self.predictors, strict=True)):
            predictions = 0.1 * predictor(context(latents.rot90(turns, (2, 3))))
            for offset, prediction in zip(self.offsets, predictions.chunk(len(self.offsets), dim=1), strict=True):
                losses.append(cpc_loss(prediction, targets.rot90(turns, (2, 3)), offset))
        return Output(torch.stack(losses).mean(), latents.mean((2, 3)))

    def default_views(self) -> Sequence[View]:
        return [CROP_AND_FLIP.edit({"crop_scale": (0.6, 1.0)})]

    def default_optimization(self) -> Optimization:
        return Optimization("adam", 4e-4, 0.0, {"betas": (0.8, 0.999)}, lr_scaling="none", warmup_epochs=1)
