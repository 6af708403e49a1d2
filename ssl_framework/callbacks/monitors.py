"""Callbacks that score the features of the validation images."""

import math
import warnings
from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from ssl_framework.callbacks.measuring import encode_labelled, labelled_data, shared_knn
from ssl_framework.data import ImageDataModule
from ssl_framework.data.datamodule import image_data
from ssl_framework.errors import require_between, require_positive
from ssl_framework.evaluation import Features, encode, lidar, rankme, spread
from ssl_framework.evaluation.chunks import float64_device
from ssl_framework.lightning.position import is_due, progress_of
from ssl_framework.seeding import seeded
from ssl_framework.types import StepOutputs

if TYPE_CHECKING:
    from ssl_framework.methods import Method

_LIDAR_IMAGES = 1000
_SETTLING = 0.2  # an untrained network shows the signs of collapse too
_SETTLING_STEPS = 100  # batch norm's running statistics lag behind the first steps, which spoils validation


class FeatureMonitor(Callback):
    """Collects the validation features of all ranks, and logs the metrics that a subclass's `measure` returns."""

    def __init__(self) -> None:
        self._parts: list[Features] = []

    def is_due(self, trainer: Trainer) -> bool:
        return not trainer.sanity_checking

    def measure(self, method: "Method", val: Features) -> dict[str, float]:
        raise NotImplementedError

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: "Method") -> None:
        self._parts = []

    def on_validation_batch_end(self, trainer: Trainer, pl_module: "Method", outputs: StepOutputs, *_: object) -> None:
        if self.is_due(trainer):
            self._parts.append(Features.from_all_ranks(outputs["features"], outputs["labels"], outputs["indices"]))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: "Method") -> None:
        parts, self._parts = self._parts, []
        if parts:
            pl_module.log_dict(self.measure(pl_module, Features.join(parts)), sync_dist=True)


class CollapseWarning(UserWarning):
    """The encoder gives nearly the same features for every image."""


class HealthMonitor(FeatureMonitor):
    """Logs `val/rank` (RankMe) and `val/spread` of the encoder's features, and warns of a collapse. Needs no labels.

    After a fifth of a run and 100 steps, or at its end, it also warns of the method's own `collapse_sign`.

    Args:
        min_rank: Warn below this effective rank. Features on one line have rank 1.
        min_spread: Warn below this spread. Equal features have 0, and evenly scattered ones 1.
        lidar_views: Log `val/lidar` at the end, from this many views of each of up to 1,000 validation images.
    """

    def __init__(self, min_rank: float = 1.5, min_spread: float = 0.01, lidar_views: int | None = None) -> None:
        super().__init__()
        require_between(0, min_rank=min_rank, min_spread=min_spread)
        require_between(2, lidar_views=lidar_views)
        self.min_rank, self.min_spread, self.lidar_views = min_rank, min_spread, lidar_views

    def measure(self, method: "Method", val: Features) -> dict[str, float]:
        values = val.values.to(float64_device(method.device))
        effective, scatter = rankme(values), spread(values)
        has_collapsed = len(val.values) > 2 and (effective < self.min_rank or scatter < self.min_spread)
        if has_collapsed and method.trainer.is_global_zero:
            fix = "lower lr or lengthen the warm-up" + ", or raise ema_decay" * ("ema_decay" in method.hparams)
            warnings.warn(
                f"The encoder may have collapsed: after {method.global_step} steps its features have rank "
                f"{effective:.1f} and spread {scatter:.3f}. If that lasts, {fix}.",
                CollapseWarning,
                stacklevel=1,
            )
        scores, data = {"val/rank": effective, "val/spread": scatter}, image_data(method.trainer)
        if self.lidar_views and data and is_due(method.trainer, every_n_epochs=None):
            scores["val/lidar"] = lidar(_views_of(method, data, self.lidar_views).to(values.device))
        return scores

    def on_validation_end(self, trainer: Trainer, pl_module: "Method") -> None:
        logged = {name[4:]: float(value) for name, value in trainer.callback_metrics.items() if name.startswith("val/")}
        terms = defaultdict(lambda: math.nan, logged)  # a subclass may have dropped one of its parent's terms
        has_run_long = trainer.global_step >= _SETTLING_STEPS or is_due(trainer, every_n_epochs=None)
        is_settled = not trainer.sanity_checking and has_run_long and progress_of(trainer).share > _SETTLING
        if is_settled and trainer.is_global_zero and (sign := pl_module.collapse_sign(terms)):
            warnings.warn(f"{type(pl_module).__name__} may have collapsed. {sign}", CollapseWarning, stacklevel=1)


def _views_of(method: "Method", data: ImageDataModule, count: int) -> Tensor:
    """(images, count, dim) features of the method's first view."""
    view, sample, features = method.views[0], data.splits.val.sample(_LIDAR_IMAGES), []
    for draw in range(count):
        batches = replace(data.plain_loader(sample), views=[view], seed=draw)
        with seeded(draw, method.global_rank, device=method.device), method.trainer.precision_plugin.forward_context():
            features.append(encode(method.encoder, batches, view).values)
    return torch.stack(features, 1)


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

    def setup(self, trainer: Trainer, pl_module: "Method", stage: str) -> None:
        self._data = labelled_data(trainer, "The kNN monitor")

    def is_due(self, trainer: Trainer) -> bool:
        return super().is_due(trainer) and self._data is not None and is_due(trainer, self.every_n_epochs)

    def measure(self, method: "Method", val: Features) -> dict[str, float]:
        assert self._data is not None
        bank = encode_labelled(method, self._data.splits.for_classifiers, self.max_samples)
        return {"val/knn_top1": shared_knn(bank, val.labelled(), method.device, self.k, self.temperature)}
