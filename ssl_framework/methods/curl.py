from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ssl_framework.augment import UNAUGMENTED, View
from ssl_framework.errors import require_positive
from ssl_framework.losses import curl_loss
from ssl_framework.methods.method import Method
from ssl_framework.nn import Target
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class CURL(Method):
    """CURL (Srinivas et al., 2020): each query picks its key, from a momentum encoder, by a learnt bilinear score.

    Args:
        dim: The width of the queries and keys.
        scale: Multiplies the scores.
        ema_decay: The key encoder's decay: a constant, or [start, end] along a cosine.
    """

    view_count = 2

    def __init__(
        self, dim: int = 128, scale: float = 0.1, ema_decay: float | Sequence[float] = 0.999, **kwargs: Any
    ) -> None:
        require_positive(dim=dim, scale=scale)
        super().__init__(**kwargs)
        self.scale = scale
        self.projector = nn.Sequential(nn.Linear(self.backbone.dim, dim), nn.LayerNorm(dim))
        self.critic = nn.Parameter(torch.rand(dim, dim))
        self.target = Target(self.backbone, self.projector, decay=ema_decay)

    def objective(self, batch: Batch) -> Output:
        query_view, key_view = batch.views
        features = self.backbone(query_view)
        return Output(curl_loss(self.projector(features), self.target(key_view), self.critic, self.scale), features)

    def default_views(self) -> Sequence[View]:
        return [UNAUGMENTED.edit({"shift": 1.0, "shift_fill": "edge"})] * 2

    def default_optimization(self) -> Optimization:
        return Optimization("adam", lr=1e-4, weight_decay=0.0, lr_scaling="none", warmup_epochs=0, milestones=[1.0])
