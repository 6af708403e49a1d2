from typing import Any

import torch

from ssl_framework.errors import require_positive
from ssl_framework.losses import nt_xent_loss
from ssl_framework.methods.method import Method
from ssl_framework.nn import MLP
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class SimCLR(Method):
    """SimCLR (Chen et al., 2020): each view picks its partner among all the other views of the batch.

    Args:
        temperature: Divides the cosine similarities.
        head_layers: The head's depth: 1 is linear, 2 is SimCLR's and 3 is SimCLRv2's.
        hidden_dim: The width of its hidden layers. By default the backbone's.
        dim: The width of the embeddings.
    """

    view_count = 2

    def __init__(
        self,
        temperature: float = 0.1,
        head_layers: int = 2,
        hidden_dim: int | None = None,
        dim: int = 128,
        **kwargs: Any,
    ) -> None:
        require_positive(temperature=temperature, head_layers=head_layers, hidden_dim=hidden_dim, dim=dim)
        super().__init__(**kwargs)
        self.temperature = temperature
        hidden = [hidden_dim or self.backbone.dim] * (head_layers - 1)
        self.projector = MLP(self.backbone.dim, *hidden, dim, output_norm=True)

    def objective(self, batch: Batch) -> Output:
        a, b = batch.views
        passes = [torch.cat([a, b])] if a.shape == b.shape else [a, b]  # one pass lets batch norm span both views
        h = torch.cat([self.backbone(images) for images in passes])
        za, zb = self.projector(h).chunk(2)
        return Output(nt_xent_loss(za, zb, self.temperature), features=h[: len(a)])

    def default_optimization(self) -> Optimization:
        return Optimization("lars", lr=0.3, weight_decay=1e-6)
