"""Parts of the methods that assign images to learnt prototypes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssl_framework.distributed import mean_across_ranks
from ssl_framework.errors import require_between, require_positive


class Prototypes(nn.Module):
    """The (..., count) cosines between (..., dim) embeddings and learnt vectors. Each may have a learnt gain."""

    def __init__(self, dim: int, count: int, learn_gains: bool = False) -> None:
        super().__init__()
        require_positive(dim=dim)
        require_between(2, prototypes=count)
        self.weight = nn.Parameter(torch.empty(count, dim).uniform_(-(dim**-0.5), dim**-0.5))
        self.gains = nn.Parameter(torch.ones(count)) if learn_gains else None

    def forward(self, embeddings: Tensor) -> Tensor:
        vectors = F.normalize(self.weight)
        return F.linear(
            F.normalize(embeddings, dim=-1), vectors if self.gains is None else vectors * self.gains[:, None]
        )


class DINOHead(nn.Module):
    """Three linear layers with GELU between them, down to `dim`, and then `Prototypes`."""

    def __init__(self, inputs: int, hidden_dim: int, dim: int, prototypes: int, learn_gains: bool = False) -> None:
        super().__init__()
        require_positive(hidden_dim=hidden_dim, dim=dim)
        layers = nn.Linear(inputs, hidden_dim), nn.Linear(hidden_dim, hidden_dim), nn.Linear(hidden_dim, dim)
        for layer in layers:
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.mlp = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])
        self.prototypes = Prototypes(dim, prototypes, learn_gains)

    def forward(self, features: Tensor) -> Tensor:
        return self.prototypes(self.mlp(features))


class Centring(nn.Module):
    """Turns a teacher's scores into targets: a softmax after subtracting their moving average over all ranks."""

    centre: Tensor

    def __init__(self, prototypes: int, momentum: float = 0.9) -> None:
        super().__init__()
        require_between(0, 1, centre_momentum=momentum)
        self.momentum = momentum
        self.register_buffer("centre", torch.zeros(prototypes))

    @torch.no_grad()
    def forward(self, scores: Tensor, temperature: float | Tensor) -> Tensor:
        """(..., prototypes) probabilities. In training, the centre then moves towards these scores."""
        scores = scores.to(torch.promote_types(self.centre.dtype, torch.float32))
        targets = (scores - self.centre).div_(temperature).softmax(-1)
        if self.training:
            mean = mean_across_ranks(scores.flatten(0, -2).mean(0)).to(self.centre.dtype)
            self.centre.copy_(mean.where(mean.isfinite().all(), self.centre).lerp(self.centre, self.momentum))
        return targets
