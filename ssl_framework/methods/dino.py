from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ssl_framework.augment import View, dino_views
from ssl_framework.backbones import Backbone
from ssl_framework.errors import require_between, require_positive
from ssl_framework.losses import cross_view_loss, entropies
from ssl_framework.losses.assignment import collapse_of_targets
from ssl_framework.methods.method import Method
from ssl_framework.nn import Centring, DINOHead, Teacher
from ssl_framework.optim import DINO_OPTIMIZATION, Optimization
from ssl_framework.optim.schedules import Ramp
from ssl_framework.types import Batch, Output


class DINO(Method):
    """DINO (Caron et al., 2021): every crop predicts a momentum teacher's sharpened softmax of the large crops.

    The teacher is the encoder that is probed and exported.

    Args:
        backbone: The paper's ViT-S/16, or any other.
        prototypes: The number of outputs of the head.
        local_crops: The number of small views beside the two large ones.
        temperature: The student's.
        teacher_temperature: A constant, or [start, end]. It must stay below `temperature`.
        temperature_epochs: How long it takes from start to end, up to half of the run.
        hidden_dim: The head's hidden width.
        dim: The width of the head's bottleneck.
        learn_gains: Let each prototype learn a gain. It helps small networks, and unsettles large ones.
        freeze_epochs: How long the prototypes stay fixed at first, up to a tenth of the run.
        ema_decay: The teacher's decay: a constant, or [start, end] along a cosine.
    """

    def __init__(
        self,
        backbone: str = "timm/vit_small_patch16_224",
        prototypes: int = 65_536,
        local_crops: int = 8,
        temperature: float = 0.1,
        teacher_temperature: float | Sequence[float] = 0.04,
        temperature_epochs: float = 30,
        hidden_dim: int = 2048,
        dim: int = 256,
        learn_gains: bool = False,
        freeze_epochs: float = 1,
        ema_decay: float | Sequence[float] = (0.996, 1.0),
        **kwargs: Any,
    ) -> None:
        require_positive(temperature=temperature)
        require_between(0, freeze_epochs=freeze_epochs)
        super().__init__(backbone=backbone, **kwargs)
        self.temperature, self.freeze_epochs = temperature, freeze_epochs
        self.teacher_temperature = Ramp.of("teacher_temperature", teacher_temperature, temperature_epochs, temperature)
        self.head = DINOHead(self.backbone.dim, hidden_dim, dim, prototypes, learn_gains)
        self.target, self.centring = Teacher(self.backbone, self.head, decay=ema_decay), Centring(prototypes)

    @property
    def encoder(self) -> Backbone:
        return self.target.of(self.backbone)

    def objective(self, batch: Batch) -> Output:
        features = torch.stack(self.encoder.forward_views(batch.views[: self.views.global_count]))
        targets = self.centring(self.target.of(self.head)(features), self.scheduled["teacher_temperature"])
        scores = self.head(torch.stack(self.backbone.forward_views(batch.views)))  # (views, B, prototypes)
        return Output(cross_view_loss(targets, scores, self.temperature), features[0], entropies(targets))

    def schedules(self) -> Mapping[str, float]:
        return {"teacher_temperature": self.teacher_temperature(self.progress)}

    def frozen_parts(self) -> Iterable[nn.Module]:
        return [self.head.prototypes] * (self.progress.ramp(self.freeze_epochs, at_most=0.1) < 1)

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        return collapse_of_targets(terms)

    def default_views(self) -> Sequence[View]:
        return dino_views(self.hparams["local_crops"], 0.4, self.image_size, self.backbone.patch_size)

    def default_optimization(self) -> Optimization:
        return DINO_OPTIMIZATION
