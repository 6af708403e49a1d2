from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ssl_framework.augment import BlockMasking, View, dino_views
from ssl_framework.backbones import Backbone
from ssl_framework.errors import require_between, require_positive
from ssl_framework.losses import cross_view_loss, entropies, masked_patch_loss
from ssl_framework.losses.assignment import collapse_of_targets
from ssl_framework.methods.method import Method
from ssl_framework.nn import Centring, DINOHead, Teacher
from ssl_framework.optim import DINO_OPTIMIZATION, Optimization
from ssl_framework.optim.schedules import Ramp
from ssl_framework.types import Batch, Output


class IBOT(Method):
    """iBOT (Zhou et al., 2022): `DINO`, whose student also predicts the teacher's softmax for patches hidden from it.

    The other arguments are `DINO`'s, and the teacher is the encoder.

    Args:
        backbone: A timm ViT.
        mask_share: The range of the share of a masked crop's patches that are hidden.
        mask_probability: The share of the large crops that are masked.
    """

    def __init__(
        self,
        backbone: str = "timm/vit_small_patch16_224",
        mask_share: Sequence[float] = (0.1, 0.5),
        mask_probability: float = 0.5,
        prototypes: int = 8192,
        local_crops: int = 10,
        temperature: float = 0.1,
        teacher_temperature: float | Sequence[float] = (0.04, 0.07),
        temperature_epochs: float = 30,
        hidden_dim: int = 2048,
        dim: int = 256,
        learn_gains: bool = True,
        freeze_epochs: float = 1,
        ema_decay: float | Sequence[float] = (0.996, 1.0),
        **kwargs: Any,
    ) -> None:
        require_positive(temperature=temperature)
        require_between(0, freeze_epochs=freeze_epochs)
        super().__init__(backbone=backbone, **kwargs)
        self.temperature, self.freeze_epochs = temperature, freeze_epochs
        self.teacher_temperature = Ramp.of("teacher_temperature", teacher_temperature, temperature_epochs, temperature)
        self.masking = BlockMasking(self.backbone.maskable_grid(self.views[0].size), mask_share, mask_probability)
        self.mask_token = nn.Parameter(torch.zeros(self.backbone.dim))
        self.head = DINOHead(self.backbone.dim, hidden_dim, dim, prototypes, learn_gains)
        self.target = Teacher(self.backbone, self.head, decay=ema_decay)
        self.centring, self.patch_centring = Centring(prototypes), Centring(prototypes)

    @property
    def encoder(self) -> Backbone:
        return self.target.of(self.backbone)

    def objective(self, batch: Batch) -> Output:
        count, sharpness = self.views.global_count, self.scheduled["teacher_temperature"]
        large = torch.cat(list(batch.views[:count]))
        mask, teacher, teacher_head = self.masking(large), self.encoder.forward_tokens(large), self.target.of(self.head)
        targets = self.centring(teacher_head(teacher.pooled), sharpness).unflatten(0, (count, -1))
        patch_targets = self.patch_centring(teacher_head(mask.select(teacher.patches)), sharpness)

        student = self.backbone.forward_tokens(large, mask=mask.hidden, mask_token=self.mask_token)
        features = torch.stack([*student.pooled.chunk(count), *self.backbone.forward_views(batch.views[count:])])
        images = cross_view_loss(targets, self.head(features), self.temperature)
        patch_scores = self.head(mask.select(student.patches))
        patches = masked_patch_loss(patch_targets, patch_scores, mask.weights, self.temperature)
        terms = {"images": images, "patches": patches} | entropies(targets)
        return Output(images + patches, teacher.pooled.chunk(count)[0], terms)

    def schedules(self) -> Mapping[str, float]:
        return {"teacher_temperature": self.teacher_temperature(self.progress)}

    def frozen_parts(self) -> Iterable[nn.Module]:
        return [self.head.prototypes] * (self.progress.ramp(self.freeze_epochs, at_most=0.1) < 1)

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        return collapse_of_targets(terms)

    def default_views(self) -> Sequence[View]:
        return dino_views(self.hparams["local_crops"], 0.25, self.image_size, self.backbone.patch_size)

    def default_optimization(self) -> Optimization:
        return DINO_OPTIMIZATION
