from collections.abc import Sequence
from typing import Any

from torch import nn

from ssl_framework.augment import BYOL_VIEWS, View
from ssl_framework.errors import require_positive
from ssl_framework.losses import info_nce_loss
from ssl_framework.methods.method import Method
from ssl_framework.nn import MLP, Target
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class MoCoV3(Method):
    """MoCo v3 (Chen et al., 2021): each view's prediction picks the other's key in the batch. The defaults are a ViT's.

    Args:
        backbone: The paper's ViT-B/16, or any other.
        temperature: Divides the cosine similarities.
        head_layers: The projector's depth. The paper's ResNet has 2.
        hidden_dim: The hidden width of the projector and the predictor.
        dim: The width of the embeddings.
        ema_decay: The key encoder's decay: a constant, or [start, end] along a cosine.
        freeze_patch_embedding: Leave a ViT's first layer random, which steadies its training.
    """

    view_count = 2

    def __init__(
        self,
        backbone: str = "timm/vit_base_patch16_224",
        temperature: float = 0.2,
        head_layers: int = 3,
        hidden_dim: int = 4096,
        dim: int = 256,
        ema_decay: float | Sequence[float] = (0.99, 1.0),
        freeze_patch_embedding: bool = True,
        **kwargs: Any,
    ) -> None:
        require_positive(temperature=temperature, head_layers=head_layers)
        super().__init__(backbone=backbone, **kwargs)
        self.temperature = temperature
        self.projector = MLP(self.backbone.dim, *[hidden_dim] * (head_layers - 1), dim)
        self.predictor = MLP(dim, hidden_dim, dim)
        for head in (self.projector, self.predictor):
            head.append(nn.BatchNorm1d(dim, affine=False))
        for name, layer in self.backbone.net.named_children():
            if freeze_patch_embedding and name in ("patch_embed", "conv_proj"):  # timm's and torchvision's
                layer.requires_grad_(False)
        self.target = Target(self.backbone, self.projector, decay=ema_decay)

    def objective(self, batch: Batch) -> Output:
        a, b = batch.views
        ha, hb = self.backbone(a), self.backbone(b)
        qa, qb = (self.predictor(self.projector(h)) for h in (ha, hb))
        loss = info_nce_loss(qa, self.target(b), self.temperature) + info_nce_loss(qb, self.target(a), self.temperature)
        return Output(2 * self.temperature * loss, ha)

    def default_views(self) -> Sequence[View]:
        return BYOL_VIEWS

    def default_optimization(self) -> Optimization:
        return Optimization("adamw", lr=1.5e-4, weight_decay=0.1, warmup_epochs=40)
