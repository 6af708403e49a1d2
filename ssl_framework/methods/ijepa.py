from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ssl_framework.augment import CROP_AND_FLIP, TargetMasking, View, take
from ssl_framework.backbones import Backbone
from ssl_framework.errors import InputError
from ssl_framework.losses import embedding_spread, ijepa_loss
from ssl_framework.methods.method import Method
from ssl_framework.nn import PatchDecoder, Teacher, fix_positions
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class IJEPA(Method):
    """I-JEPA (Assran et al., 2023): from one region, predict a momentum teacher's tokens in several others.

    The teacher is the encoder that is probed and exported.

    Args:
        backbone: A timm ViT. Its features are the mean of its patches, even if it has a class token.
        targets: The number of rectangles to predict.
        target_scale: The range of a rectangle's share of the image.
        target_ratio: The range of its height over its width.
        predictor_dim: The predictor's width.
        predictor_depth: Its number of blocks.
        predictor_heads: Its number of attention heads.
        ema_decay: The teacher's decay: a constant, or [start, end] along a line.
    """

    view_count = 1
    _needs_every_patch = True

    def __init__(
        self,
        backbone: str = "timm/vit_base_patch16_gap_224",
        targets: int = 4,
        target_scale: Sequence[float] = (0.15, 0.2),
        target_ratio: Sequence[float] = (0.75, 1.5),
        predictor_dim: int = 384,
        predictor_depth: int = 6,
        predictor_heads: int = 12,
        ema_decay: float | Sequence[float] = (0.996, 1.0),
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone=backbone, **kwargs)
        grid, width, vit = self.backbone.maskable_grid(self.views[0].size), self.backbone.dim, self.backbone.net
        self.masking = TargetMasking(grid, targets, target_scale, target_ratio)
        if targets * target_scale[1] > 0.9:
            raise InputError("The targets could cover over 90% of the image. Lower targets or target_scale.")
        if vit.global_pool == "token":  # the loss never reads the class token
            pooling = {"global_pool": "avg", "fc_norm": not isinstance(vit.fc_norm, nn.Identity)}
            vars(vit)["global_pool"] = "avg"
            for arguments in (self.backbone.spec["args"], getattr(vit, "built_by", [{}])[-1]):
                arguments.update(pooling)
        fix_positions(vit, keep_values=self.starts_pretrained)
        for name, layer in vit.named_children():
            if name in ("fc_norm", "attn_pool"):  # they come after the patches, so the loss never reaches them
                layer.requires_grad_(False)
        self.predictor = PatchDecoder(width, width, grid, predictor_dim, predictor_depth, predictor_heads)
        self.target = Teacher(self.backbone, decay=ema_decay, linear=True)

    @property
    def encoder(self) -> Backbone:
        return self.target.of(self.backbone)

    def objective(self, batch: Batch) -> Output:
        (images,) = batch.views
        size = self.scheduled.phase.switches["target_size"]
        context, blocks = self.masking(images, size)  # (B, kept) and (B, targets, area)
        teacher, seen = self.encoder.forward_tokens(images), self.backbone.forward_tokens(images, keep=context).patches
        seen, context = (x.repeat_interleave(blocks.shape[1], 0) for x in (seen, context))  # each block on its own
        predictions = self.predictor(seen, context, blocks.flatten(0, 1))
        loss = ijepa_loss(predictions, take(teacher.patches, blocks.flatten(1)).view_as(predictions))
        return Output(loss, teacher.pooled, {"target_spread": embedding_spread(teacher.patches.flatten(1))})

    def switches(self) -> Mapping[str, Any]:
        return {"target_size": self.masking.draw_size()}

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        if terms["target_spread"] < 0.05:
            return "The teacher's tokens depend on their position alone. Raise ema_decay, or lower lr."
        return None

    def default_views(self) -> Sequence[View]:
        return [replace(CROP_AND_FLIP, crop_scale=(0.3, 1.0), flip=0.0)]

    def default_optimization(self) -> Optimization:
        ends: dict[str, Any] = {"final_lr_factor": 0.001, "final_weight_decay": 0.4}
        return Optimization("adamw", lr=1e-3, weight_decay=0.04, lr_scaling="none", warmup_epochs=40, **ends)
