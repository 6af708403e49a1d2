from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ssl_framework.augment import BYOL_VIEWS, View
from ssl_framework.errors import require_positive
from ssl_framework.losses import embedding_spread, nnclr_loss
from ssl_framework.methods.method import Method
from ssl_framework.nn import MLP, Queue
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class NNCLR(Method):
    """NNCLR (Dwibedi et al., 2021): a view's nearest neighbour among earlier images picks the other view in the batch.

    Args:
        temperature: Divides the cosine similarities.
        queue_size: How many earlier embeddings there are to choose from.
        hidden_dim: The width of the projector's two hidden layers.
        predictor_dim: The predictor's hidden width.
        dim: The width of the embeddings.
    """

    view_count = 2

    def __init__(
        self,
        temperature: float = 0.1,
        queue_size: int = 98_304,
        hidden_dim: int = 2048,
        predictor_dim: int = 4096,
        dim: int = 256,
        **kwargs: Any,
    ) -> None:
        require_positive(temperature=temperature, queue_size=queue_size)
        super().__init__(**kwargs)
        self.temperature = temperature
        self.projector = MLP(self.backbone.dim, hidden_dim, hidden_dim, dim)
        self.projector.append(nn.BatchNorm1d(dim))
        self.predictor = MLP(dim, predictor_dim, dim)
        self.queue = Queue(queue_size, dim)

    def objective(self, batch: Batch) -> Output:
        ha, hb = (self.backbone(view) for view in batch.views)
        za, zb = self.projector(ha), self.projector(hb)
        na, nb = self.queue.nearest(za), self.queue.nearest(zb)
        self.queue.push(za, in_place=True)  # after the look-up, or the view would find itself
        first, second = (nnclr_loss(n, self.predictor(z), self.temperature) for n, z in ((na, zb), (nb, za)))
        return Output((first + second) / 2, ha, {"neighbour_spread": embedding_spread(na)})

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        if terms["neighbour_spread"] < 0.05:
            return "All images have the same neighbour in the queue. Lower lr or queue_size."
        return None

    def default_views(self) -> Sequence[View]:
        return BYOL_VIEWS

    def default_optimization(self) -> Optimization:
        return Optimization("lars", lr=0.3, weight_decay=1e-6)
