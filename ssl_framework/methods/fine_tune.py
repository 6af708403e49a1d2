from typing import Any

import torch

from ssl_framework.errors import require_positive
from ssl_framework.methods.classifier import Classifier
from ssl_framework.methods.start import announce_if_untrained
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class FineTune(Classifier):
    """Trains the encoder in `init_from` and a new linear head on labels, as in SimCLR's appendix B.5.

    Args:
        head_lr_factor: The head's learning rate over the encoder's.
    """

    def __init__(self, head_lr_factor: float = 1.0, **kwargs: Any) -> None:
        require_positive(head_lr_factor=head_lr_factor)
        super().__init__(**kwargs)
        self.head_lr_factor = head_lr_factor

    def objective(self, batch: Batch) -> Output:
        features = self.backbone(batch.views[0])
        loss, top1, _ = self.scores(features, batch.labels).mean((1, 2))
        return Output(loss, features, {"top1": top1.detach()})

    def default_optimization(self) -> Optimization:
        return Optimization("sgd", lr=0.05, weight_decay=0.0, optimizer_args={"nesterov": True}, warmup_epochs=0)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        announce_if_untrained(self)
        return self.optimization.build(self, {self.heads: self.head_lr_factor})
