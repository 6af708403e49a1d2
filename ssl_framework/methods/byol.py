from collections.abc import Sequence
from typing import Any

from ssl_framework.augment import BYOL_VIEWS, View
from ssl_framework.errors import require_positive
from ssl_framework.losses import byol_loss
from ssl_framework.methods.method import Method
from ssl_framework.nn import MLP, Target
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class BYOL(Method):
    """BYOL (Grill et al., 2020): each view predicts what a slowly moving copy of the network makes of the other.

    Args:
        hidden_dim: The hidden width of the projector and the predictor.
        dim: The width of the embeddings.
        ema_decay: The target's decay: a constant, or [start, end] along a cosine.
    """

    view_count = 2

    def __init__(
        self, hidden_dim: int = 4096, dim: int = 256, ema_decay: float | Sequence[float] = (0.996, 1.0), **kwargs: Any
    ) -> None:
        require_positive(hidden_dim=hidden_dim, dim=dim)
        super().__init__(**kwargs)
        self.projector = MLP(self.backbone.dim, hidden_dim, dim)
        self.predictor = MLP(dim, hidden_dim, dim)
        self.target = Target(self.backbone, self.projector, decay=ema_decay)

    def objective(self, batch: Batch) -> Output:
        a, b = batch.views
        ha, hb = self.backbone(a), self.backbone(b)
        pa, pb = (self.predictor(self.projector(h)) for h in (ha, hb))
        return Output(byol_loss(pa, self.target(b)) + byol_loss(pb, self.target(a)), features=ha)

    def default_views(self) -> Sequence[View]:
        return BYOL_VIEWS

    def default_optimization(self) -> Optimization:
        return Optimization("lars", lr=0.2, weight_decay=1.5e-6)
