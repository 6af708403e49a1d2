from pytorch_lightning import LightningModule, Trainer

from ssl_framework.callbacks.cadence import is_due
from ssl_framework.callbacks.labels import encode_labelled, labelled_data
from ssl_framework.callbacks.monitor import FeatureMonitor
from ssl_framework.data import ImageDataModule
from ssl_framework.errors import require_positive
from ssl_framework.evaluation import Features, knn_accuracy


class KNNMonitor(FeatureMonitor):
    """Logs `val/knn_top1`: a weighted vote among the nearest unaugmented training images.

    Args:
        k: The number of neighbours. It is lowered to the mean size of a class where that is smaller.
        temperature: A neighbour's weight is exp(cosine / temperature).
        max_samples: The most training images to encode each time; always the same ones. None takes them all.
        every_n_epochs: How often to measure while fitting. The last epoch is always measured.
    """

    def __init__(
        self, k: int = 200, temperature: float = 0.1, max_samples: int | None = 50_000, every_n_epochs: int = 1
    ) -> None:
        super().__init__()
        require_positive(k=k, temperature=temperature, max_samples=max_samples, every_n_epochs=every_n_epochs)
        self.k, self.temperature, self.max_samples, self.every_n_epochs = k, temperature, max_samples, every_n_epochs
        self._data: ImageDataModule | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._data = labelled_data(trainer, "The kNN monitor")

    def is_due(self, trainer: Trainer) -> bool:
        return super().is_due(trainer) and self._data is not None and is_due(trainer, self.every_n_epochs)

    def measure(self, method: LightningModule, val: Features) -> dict[str, float]:
        assert self._data is not None
        bank = encode_labelled(method, self._data, self._data.splits.for_classifiers, self.max_samples)
        bank, val = bank.to(method.device), val.labelled().to(method.device)
        return {"val/knn_top1": knn_accuracy(bank, val, self.k, self.temperature)}
