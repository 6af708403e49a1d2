from collections.abc import Mapping, Sequence
from typing import Any

from ssl_framework.augment import BYOL_VIEWS, View
from ssl_framework.errors import require_between
from ssl_framework.losses import vicreg_terms
from ssl_framework.methods.method import Method
from ssl_framework.nn import MLP
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class VICReg(Method):
    """VICReg (Bardes et al., 2022): two views agree, while each dimension varies and no two vary together.

    Args:
        invariance: The weight of the squared distance between the views.
        variance: The weight of the penalty on standard deviations below 1.
        covariance: The weight of the squared covariances.
        hidden_dim: The width of the expander's two hidden layers.
        dim: The width of the embeddings.
    """

    view_count = 2

    def __init__(
        self,
        invariance: float = 25.0,
        variance: float = 25.0,
        covariance: float = 1.0,
        hidden_dim: int = 8192,
        dim: int = 8192,
        **kwargs: Any,
    ) -> None:
        require_between(0, invariance=invariance, variance=variance, covariance=covariance)
        super().__init__(**kwargs)
        self.weights = {"invariance": invariance, "variance": variance, "covariance": covariance}
        self.projector = MLP(self.backbone.dim, hidden_dim, hidden_dim, dim)

    def objective(self, batch: Batch) -> Output:
        ha, hb = (self.backbone(view) for view in batch.views)
        terms = dict(zip(self.weights, vicreg_terms(self.projector(ha), self.projector(hb)), strict=True))
        first, *others = (self.weights[name] * term for name, term in terms.items())
        return Output(sum(others, first), ha, terms)

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        if terms["variance"] > 0.95:
            return "The embeddings hardly vary between images. Raise variance, or lengthen the warm-up."
        return None

    def default_views(self) -> Sequence[View]:
        return BYOL_VIEWS

    def default_optimization(self) -> Optimization:
        return Optimization("lars", lr=0.2, weight_decay=1e-6, final_lr_factor=0.001)
