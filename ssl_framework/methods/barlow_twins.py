from collections.abc import Mapping, Sequence
from typing import Any

from ssl_framework.augment import BYOL_VIEWS, View
from ssl_framework.errors import require_between
from ssl_framework.losses import barlow_twins_terms
from ssl_framework.methods.method import Method
from ssl_framework.nn import MLP
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class BarlowTwins(Method):
    """Barlow Twins (Zbontar et al., 2021): the cross-correlation of two views' embeddings should be the identity.

    Args:
        off_diagonal: The weight of the correlations between different dimensions.
        hidden_dim: The width of the projector's two hidden layers.
        dim: The width of the embeddings.
    """

    view_count = 2

    def __init__(self, off_diagonal: float = 0.0051, hidden_dim: int = 8192, dim: int = 8192, **kwargs: Any) -> None:
        require_between(0, off_diagonal=off_diagonal)
        super().__init__(**kwargs)
        self.off_diagonal, self.dim = off_diagonal, dim
        self.projector = MLP(self.backbone.dim, hidden_dim, hidden_dim, dim)

    def objective(self, batch: Batch) -> Output:
        ha, hb = (self.backbone(view) for view in batch.views)
        invariance, redundancy = barlow_twins_terms(self.projector(ha), self.projector(hb))
        terms = {"invariance": invariance, "redundancy": redundancy}
        return Output(invariance + self.off_diagonal * redundancy, ha, terms)

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        if terms["invariance"] > 0.95 * self.dim:
            return "The embeddings of an image's two views are uncorrelated. Lower lr or off_diagonal."
        if terms["redundancy"] > 0.5 * self.dim * (self.dim - 1):
            return "The embedding's dimensions all say the same. Raise off_diagonal."
        return None

    def default_views(self) -> Sequence[View]:
        return BYOL_VIEWS

    def default_optimization(self) -> Optimization:
        return Optimization("lars", lr=0.2, weight_decay=1e-6, final_lr_factor=0.001, bias_lr_factor=0.0048 / 0.2)
