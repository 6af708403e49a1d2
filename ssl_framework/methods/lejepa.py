from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ssl_framework.augment import View, multi_crop
from ssl_framework.errors import require_between, require_positive
from ssl_framework.losses import centre_loss, sigreg_loss
from ssl_framework.methods.method import Method
from ssl_framework.nn import MLP
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class LeJEPA(Method):
    """LeJEPA (Balestriero and LeCun, 2025): an image's views agree, and the embeddings follow a standard normal.

    Args:
        sigreg_weight: The share of the loss that is the test of normality. It grows with the global batch.
        slices: The number of random directions in that test.
        local_crops: The number of small views beside the two large ones.
        hidden_dim: The width of the projector's two hidden layers.
        dim: The width of the embeddings.
    """

    def __init__(
        self,
        sigreg_weight: float = 0.05,
        slices: int = 1024,
        local_crops: int = 6,
        hidden_dim: int = 2048,
        dim: int = 512,
        **kwargs: Any,
    ) -> None:
        require_between(0, 1, sigreg_weight=sigreg_weight)
        require_positive(slices=slices)
        super().__init__(**kwargs)
        self.sigreg_weight, self.slices, self.global_count = sigreg_weight, slices, self.views.global_count
        self.projector = MLP(self.backbone.dim, hidden_dim, hidden_dim, dim)

    def objective(self, batch: Batch) -> Output:
        features = self.backbone.forward_views(batch.views)
        z = self.projector(torch.cat(features)).unflatten(0, (len(features), -1))  # (views, B, dim)
        invariance, sigreg = centre_loss(z, self.global_count), sigreg_loss(z, self.slices)
        deviation = z[0].detach().float().std(0, correction=0).mean()
        terms = {"invariance": invariance, "sigreg": sigreg, "deviation": deviation}
        return Output((1 - self.sigreg_weight) * invariance + self.sigreg_weight * sigreg, features[0], terms)

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        if terms["deviation"] < 0.05:
            return "The embeddings have shrunk to a point, where their deviation should be 1. Raise sigreg_weight."
        return None

    def default_views(self) -> Sequence[View]:
        large = [View(crop_scale=(0.3, 1.0), jitter_strength=(0.4, 0.4, 0.2, 0.1), solarize=0.2)] * 2
        return multi_crop(large, self.hparams["local_crops"], (0.05, 0.3), self.image_size, self.backbone.patch_size)

    def default_optimization(self) -> Optimization:
        decay = 0.05 if self.backbone.patch_size > 1 else 5e-4
        return Optimization("adamw", lr=5e-4, weight_decay=decay, lr_scaling="none", final_lr_factor=0.001)
