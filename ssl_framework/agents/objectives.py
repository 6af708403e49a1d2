"""The second encoder's self-supervised objectives, from the ReLIC appendix's section E.6 and Tables 8 and 9.

Each objective is called with the encoder and two views. It owns its heads and target network, but not the encoder.
"""

import torch
from torch import Tensor, nn

from ssl_framework.backbones import Backbone
from ssl_framework.losses import byol_loss, curl_loss, nt_xent_loss, relic_loss
from ssl_framework.nn import MLP, Target


class ReLICObjective(nn.Module):
    """ReLIC's loss on the encoder's last layer, without a critic."""

    lr = 5e-4

    def __init__(self, encoder: Backbone, temperature: float = 1.0, alpha: float = 0.5, ema_decay: float = 0.99):
        super().__init__()
        self.temperature, self.alpha = temperature, alpha
        self.target = Target(encoder, decay=ema_decay)

    def forward(self, encoder: Backbone, a: Tensor, b: Tensor) -> Tensor:
        return relic_loss(encoder(a), encoder(b), self.target(a), self.target(b), self.temperature, self.alpha)


class SimCLRObjective(nn.Module):
    """SimCLR's loss on the encoder's last layer. The target network encodes the second view."""

    lr = 5e-4

    def __init__(self, encoder: Backbone, temperature: float = 1.0, ema_decay: float = 0.99):
        super().__init__()
        self.temperature = temperature
        self.target = Target(encoder, decay=ema_decay)

    def forward(self, encoder: Backbone, a: Tensor, b: Tensor) -> Tensor:
        return nt_xent_loss(encoder(a), self.target(b), self.temperature)


class CURLObjective(nn.Module):
    lr = 1e-3

    def __init__(self, encoder: Backbone, dim: int = 128, scale: float = 0.1, ema_decay: float = 0.999):
        super().__init__()
        self.scale = scale
        self.projector = nn.Sequential(nn.Linear(encoder.dim, dim), nn.LayerNorm(dim))
        self.critic = nn.Parameter(torch.rand(dim, dim))
        self.target = Target(encoder, self.projector, decay=ema_decay)

    def forward(self, encoder: Backbone, a: Tensor, b: Tensor) -> Tensor:
        return curl_loss(self.projector(encoder(a)), self.target(b), self.critic, self.scale)


class BYOLObjective(nn.Module):
    lr = 5e-4

    def __init__(self, encoder: Backbone, hidden_dim: int = 1024, dim: int = 512, ema_decay: float = 0.99):
        super().__init__()
        self.projector, self.predictor = MLP(encoder.dim, hidden_dim, dim), MLP(dim, hidden_dim, dim)
        self.target = Target(encoder, self.projector, decay=ema_decay)

    def forward(self, encoder: Backbone, a: Tensor, b: Tensor) -> Tensor:
        pa, pb = (self.predictor(self.projector(encoder(view))) for view in (a, b))
        return byol_loss(pa, self.target(b)) + byol_loss(pb, self.target(a))


OBJECTIVES = {"relic": ReLICObjective, "simclr": SimCLRObjective, "curl": CURLObjective, "byol": BYOLObjective}
