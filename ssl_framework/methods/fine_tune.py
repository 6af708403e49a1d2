from collections.abc import Mapping
from typing import Any

from torch import nn

from ssl_framework.errors import require_positive
from ssl_framework.methods.classifier import Classifier
from ssl_framework.optim import Optimization


class FineTune(Classifier):
    """Trains the encoder in `init_from` and a new linear head on labels, as in SimCLR's appendix B.5.

    Args:
        head_lr_factor: The head's learning rate, as a multiple of the encoder's.
    """

    _expects_trained_encoder = True

    def __init__(self, head_lr_factor: float = 1.0, **kwargs: Any) -> None:
        require_positive(head_lr_factor=head_lr_factor)
        super().__init__(**kwargs)
        self.head_lr_factor = head_lr_factor

    def default_optimization(self) -> Optimization:
        return Optimization("sgd", lr=0.05, weight_decay=0.0, optimizer_args={"nesterov": True}, warmup_epochs=0)

    def lr_factors(self) -> Mapping[nn.Module, float]:
        return {self.heads: self.head_lr_factor}
