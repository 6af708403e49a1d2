from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ssl_framework.augment import BlockMasking, View, dino_views
from ssl_framework.backbones import Backbone
from ssl_framework.errors import require_between
from ssl_framework.losses import cross_view_loss, entropies, gram_loss, koleo_loss, masked_patch_loss, sinkhorn
from ssl_framework.losses.assignment import collapse_of_targets
from ssl_framework.methods.method import Method
from ssl_framework.nn import DINOHead, Snapshot, Teacher
from ssl_framework.optim import DINOV2_OPTIMIZATION, Optimization
from ssl_framework.optim.schedules import Ramp
from ssl_framework.types import Batch, Output


class DINOv2(Method):
    """DINOv2 (Oquab et al., 2024): `IBOT`, whose arguments it shares, with two heads, Sinkhorn centring and KoLeo.

    Args:
        backbone: A timm ViT. For registers, add `reg_tokens: 4` and `no_embed_class: true` to `backbone_args`.
        koleo_weight: The weight of the term that spreads out the features of each device's batch.
        gram_weight: The weight of DINOv3's Gram anchoring, which holds the patches' cosines to an earlier teacher's.
        gram_start: The share of the run at which that teacher is fixed, and the anchoring starts.
    """

    def __init__(
        self,
        backbone: str = "timm/vit_large_patch16_224",
        koleo_weight: float = 0.1,
        gram_weight: float = 0.0,
        gram_start: float = 0.8,
        mask_share: Sequence[float] = (0.1, 0.5),
        mask_probability: float = 0.5,
        prototypes: int = 65_536,
        local_crops: int = 8,
        temperature: float = 0.1,
        teacher_temperature: float | Sequence[float] = (0.04, 0.07),
        temperature_epochs: float = 30,
        hidden_dim: int = 2048,
        dim: int = 256,
        freeze_epochs: float = 1,
        ema_decay: float | Sequence[float] = (0.992, 1.0),
        **kwargs: Any,
    ) -> None:
        require_between(0, koleo_weight=koleo_weight, gram_weight=gram_weight, freeze_epochs=freeze_epochs)
        super().__init__(backbone=backbone, **kwargs)
        self.temperature, self.freeze_epochs = temperature, freeze_epochs
        self.koleo_weight, self.gram_weight = koleo_weight, gram_weight
        self.teacher_temperature = Ramp.of("teacher_temperature", teacher_temperature, temperature_epochs, temperature)
        self.masking = BlockMasking(self.backbone.maskable_grid(self.views[0].size), mask_share, mask_probability)
        self.mask_token = nn.Parameter(torch.zeros(self.backbone.dim))
        self.head, self.patch_head = (DINOHead(self.backbone.dim, hidden_dim, dim, prototypes, True) for _ in range(2))
        self.target = Teacher(self.backbone, self.head, self.patch_head, decay=ema_decay)
        self.anchor = Snapshot(self.encoder, gram_start) if gram_weight else None

    @property
    def encoder(self) -> Backbone:
        return self.target.of(self.backbone)

    def objective(self, batch: Batch) -> Output:
        count, sharpness = self.views.global_count, self.scheduled["teacher_temperature"]
        large = torch.cat(list(batch.views[:count]))
        mask, teacher = self.masking(large), self.encoder.forward_tokens(large)
        targets = sinkhorn(self.target.of(self.head)(teacher.pooled), sharpness).unflatten(0, (count, -1))
        patch_targets = sinkhorn(self.target.of(self.patch_head)(mask.select(teacher.patches)), sharpness)

        student = self.backbone.forward_tokens(large, mask=mask.hidden, mask_token=self.mask_token)
        features = torch.stack([*student.pooled.chunk(count), *self.backbone.forward_views(batch.views[count:])])
        images = cross_view_loss(targets, self.head(features), self.temperature)
        patch_scores = self.patch_head(mask.select(student.patches))
        patches = masked_patch_loss(patch_targets, patch_scores, mask.weights, self.temperature)
        koleo = torch.stack([koleo_loss(crop) for crop in features[:count]]).sum()
        loss = images + patches + self.koleo_weight * koleo
        terms = {"images": images, "patches": patches, "koleo": koleo}
        if self.anchor and self.scheduled.phase.switches["gram"]:
            terms["gram"] = gram_loss(student.patches, self.anchor.of(self.encoder).forward_tokens(large).patches)
            loss = loss + self.gram_weight * terms["gram"]
        return Output(loss, teacher.pooled.chunk(count)[0], terms | entropies(targets))

    def schedules(self) -> Mapping[str, float]:
        return {"teacher_temperature": self.teacher_temperature(self.progress)}

    def switches(self) -> Mapping[str, Any]:
        return {"gram": self.anchor is not None and self.progress.share >= self.anchor.taken_at}

    def frozen_parts(self) -> Iterable[nn.Module]:
        return [self.head.prototypes, self.patch_head.prototypes] * (self.progress.ramp(self.freeze_epochs, 0.1) < 1)

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        return collapse_of_targets(terms)

    def default_views(self) -> Sequence[View]:
        return dino_views(self.hparams["local_crops"], 0.32, self.image_size, self.backbone.patch_size)

    def default_optimization(self) -> Optimization:
        return DINOV2_OPTIMIZATION
