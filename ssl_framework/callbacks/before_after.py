from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from ssl_framework.callbacks.measuring import encode_labelled, labelled_data
from ssl_framework.data import ImageDataModule
from ssl_framework.errors import require_positive
from ssl_framework.evaluation import knn_accuracy, rankme, ridge_accuracy, spread


class BeforeAfter(Callback):
    """Scores the frozen encoder before its first step and after its last, to show what training added.

    The scores are a ridge classifier's and kNN's accuracy, RankMe and spread, on the validation split. They are logged
    as `before/NAME` and `after/NAME`.

    Args:
        max_samples: The most training images that the classifiers learn from. None takes them all.

    Attributes:
        before: The untrained encoder's scores, by name.
        after: The trained one's.
    """

    def __init__(self, max_samples: int | None = 50_000) -> None:
        require_positive(max_samples=max_samples)
        self.max_samples = max_samples
        self.before: dict[str, float] = {}
        self.after: dict[str, float] = {}
        self._data: ImageDataModule | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._data = labelled_data(trainer, "The comparison with the untrained encoder")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0:
            self.before = self._score(pl_module, "before")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.after = self._score(pl_module, "after")

    def state_dict(self) -> dict[str, Any]:
        return {"before": self.before}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.before = state_dict["before"]

    def _score(self, method: LightningModule, prefix: str) -> dict[str, float]:
        if self._data is None:
            return {}
        splits = self._data.splits
        train = encode_labelled(method, self._data, splits.for_classifiers, self.max_samples)
        val = encode_labelled(method, self._data, splits.val, None)
        scores = {
            "ridge_top1": ridge_accuracy(train, val),
            "knn_top1": knn_accuracy(train.to(method.device), val.to(method.device)),
            "rank": rankme(val.values),
            "spread": spread(val.values),
        }
        for logger in method.loggers:
            logger.log_metrics({f"{prefix}/{name}": score for name, score in scores.items()}, method.global_step)
        return scores
