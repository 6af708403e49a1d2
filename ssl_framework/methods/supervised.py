from collections.abc import Sequence

from ssl_framework.augment import CROP_AND_FLIP, SHIFT_AND_FLIP, View
from ssl_framework.methods.classifier import Classifier
from ssl_framework.optim import Optimization


class Supervised(Classifier):
    """A backbone and a linear head, trained end to end on labels: the RRM paper's baseline."""

    def default_views(self) -> Sequence[View]:
        return [SHIFT_AND_FLIP if self.image_size <= 32 else CROP_AND_FLIP]

    def default_optimization(self) -> Optimization:
        return Optimization("sgd", lr=0.2, weight_decay=5e-4, optimizer_args={"nesterov": True}, warmup_epochs=1)
