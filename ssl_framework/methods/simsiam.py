from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from ssl_framework.augment import View
from ssl_framework.errors import require_positive
from ssl_framework.losses import embedding_spread, simsiam_loss
from ssl_framework.methods.method import Method
from ssl_framework.nn import MLP
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class SimSiam(Method):
    """SimSiam (Chen and He, 2021): each view predicts the other's embedding, through which no gradient flows.

    Args:
        head_layers: The projector's depth. Its hidden layers have the backbone's width.
        dim: The width of the embeddings.
        predictor_dim: The predictor's hidden width.
    """

    view_count = 2

    def __init__(self, head_layers: int = 3, dim: int = 2048, predictor_dim: int = 512, **kwargs: Any) -> None:
        require_positive(head_layers=head_layers, dim=dim, predictor_dim=predictor_dim)
        super().__init__(**kwargs)
        self.projector = MLP(*[self.backbone.dim] * head_layers, dim)
        self.projector.append(nn.BatchNorm1d(dim, affine=False))
        self.predictor = MLP(dim, predictor_dim, dim)
        self.predictor[-1] = nn.Linear(predictor_dim, dim)  # with a bias

    def objective(self, batch: Batch) -> Output:
        ha, hb = (self.backbone(view) for view in batch.views)
        za, zb = self.projector(ha), self.projector(hb)
        loss = (simsiam_loss(self.predictor(za), zb) + simsiam_loss(self.predictor(zb), za)) / 2
        return Output(loss, ha, {"embedding_spread": embedding_spread(za)})

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        if terms["embedding_spread"] < 0.05:
            return "All embeddings point one way, so the loss is near -1. Lower lr, or make the views stronger."
        return None

    def constant_rate_parts(self) -> Iterable[nn.Module]:
        return [self.predictor]

    def default_views(self) -> Sequence[View]:
        return [View(crop_scale=(0.2, 1.0), interpolation="bilinear", jitter_strength=(0.4, 0.4, 0.4, 0.1))] * 2

    def default_optimization(self) -> Optimization:
        return Optimization("sgd", lr=0.05, weight_decay=1e-4, warmup_epochs=0, exempt_biases=False)
