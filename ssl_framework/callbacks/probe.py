from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy

from ssl_framework.callbacks.graphs import graphs_of
from ssl_framework.callbacks.measuring import encode_labelled, labelled_data
from ssl_framework.callbacks.progress import show_in_bar
from ssl_framework.console import announce
from ssl_framework.data import ImageDataModule
from ssl_framework.distributed import gather
from ssl_framework.errors import require_between, require_positive
from ssl_framework.nn.state import Holder, holders_of, holders_of_optimizer
from ssl_framework.optim.optimizers import AdamW
from ssl_framework.optim.schedules import cosine
from ssl_framework.types import UNLABELLED, StepOutputs

if TYPE_CHECKING:
    from ssl_framework.methods import Method

_SCARCE = 0.1  # of the training images; with fewer labels than this, a batch has too few to learn from
_REFIT_IMAGES, _REFIT_STEPS = 10_000, 200


class _Head(nn.Module):
    """A linear classifier of standardised features, so that one learning rate suits every backbone."""

    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(dim, affine=False)
        # Zeros are equal on all ranks, and use none of training's random numbers.
        self.weight = nn.Parameter(torch.zeros(classes, dim))
        self.bias = nn.Parameter(torch.zeros(classes))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(self.norm(features.float()), self.weight, self.bias)


class OnlineProbe(Callback):
    """Trains a linear classifier on the detached features of each training step, and logs its accuracy.

    It logs `train/probe_top1`, `val/probe_top1` and, with more than five classes, `val/probe_top5`. With a separate
    labelled set, or labels for under a tenth of the images, it is instead refitted before each validation.

    Args:
        lr: The first rate of its own AdamW, which falls along a cosine to a tenth.
        weight_decay: AdamW's weight decay.
        num_classes: Only for data that doesn't come from an `ImageDataModule`.
    """

    def __init__(self, lr: float = 0.02, weight_decay: float = 0.0, num_classes: int | None = None) -> None:
        require_positive(lr=lr)
        require_between(0, weight_decay=weight_decay)
        require_between(2, num_classes=num_classes)
        self.lr, self.weight_decay, self.num_classes = lr, weight_decay, num_classes
        self.head: _Head | None = None
        self.classes: Sequence[str] = ()
        self._method: LightningModule | None = None
        self._refit_on: ImageDataModule | None = None

    def setup(self, trainer: Trainer, pl_module: "Method", stage: str) -> None:
        self._refit_on = None
        if self.num_classes:
            classes = [str(label) for label in range(self.num_classes)]
        else:
            data = labelled_data(trainer, "The online probe")
            classes = list(data.classes) if data else []
            if data and (data.splits.train.labels != UNLABELLED).float().mean() < _SCARCE:
                self._refit_on = data
        device = trainer.strategy.root_device
        if classes != self.classes or self._method is not pl_module:  # otherwise keep the head of an earlier fit
            self.classes, self._method, self.head = classes, pl_module, None
            if classes:
                self.head = _Head(pl_module.backbone.dim, len(classes))
                self.optimizer = AdamW(self.head.parameters(), self.lr, weight_decay=self.weight_decay)
        if self.head is None:
            return
        self.head.to(device)
        self.accuracies = MetricCollection(
            {
                f"val/probe_top{k}": MulticlassAccuracy(len(classes), k, average="micro", validate_args=False)
                for k in (1, 5)
                if k < len(classes)
            },
            compute_groups=False,
        ).to(device)

    def on_train_batch_start(self, trainer: Trainer, pl_module: "Method", *_: object) -> None:
        if self.head is not None:
            rate = cosine((trainer.global_step + 1) / trainer.estimated_stepping_batches, self.lr, self.lr / 10)
            self.optimizer.param_groups[0].update(lr=rate, weight_decay=self.weight_decay)
            self.optimizer.write_rates()

    def on_train_batch_end(self, trainer: Trainer, pl_module: "Method", outputs: StepOutputs, *_: object) -> None:
        if self.head is None or self._refit_on:
            return
        # Every rank takes the same step on the global batch.
        batch = gather(outputs["features"]), gather(outputs["labels"])
        graphs = graphs_of(pl_module, "The online probe", self._holders)
        self.head.train()
        accuracy = (graphs(self._learn, batch) if graphs else self._learn(*batch))["accuracy"]
        pl_module.log("train/probe_top1", accuracy)
        show_in_bar(pl_module, "probe_top1", accuracy)

    def _holders(self) -> list[Holder]:
        assert self.head is not None
        return [*holders_of(self.head), *holders_of_optimizer(self.optimizer)]

    def _learn(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Features that overflowed are left out."""
        assert self.head is not None
        finite = features.isfinite().all(1)
        logits = self.head(features.where(finite[:, None], 0))
        labels = labels.where(finite, UNLABELLED)
        count = (labels != UNLABELLED).sum().clamp(min=1)
        loss = F.cross_entropy(logits, labels, ignore_index=UNLABELLED, reduction="sum") / count

        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"accuracy": (logits.argmax(1) == labels).sum() / count}

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: "Method") -> None:
        if self.head is None or not self._refit_on or trainer.sanity_checking:
            return
        known = encode_labelled(pl_module, self._refit_on.splits.for_classifiers, _REFIT_IMAGES)
        if len(known.labels) < 2:  # the other labelled images can't be read
            return
        with torch.inference_mode(False), torch.enable_grad():
            features, labels = (tensor.to(pl_module.device).clone() for tensor in known)
            head = _Head(features.shape[1], len(self.classes)).to(pl_module.device)
            optimizer = torch.optim.AdamW(head.parameters(), self.lr, weight_decay=self.weight_decay)
            for step in range(_REFIT_STEPS):
                optimizer.param_groups[0]["lr"] = cosine(step / _REFIT_STEPS, self.lr, self.lr / 10)
                optimizer.zero_grad()
                F.cross_entropy(head(features), labels).backward()
                optimizer.step()
            self.head.load_state_dict(head.state_dict())

    def on_validation_batch_end(self, trainer: Trainer, pl_module: "Method", outputs: StepOutputs, *_: object) -> None:
        if self.head is not None and self._is_trained():
            # Each rank scores the global batch, so that none is ever left with an empty share.
            features, labels = gather(outputs["features"]), gather(outputs["labels"])
            known = labels != UNLABELLED
            if known.any():
                self.accuracies.update(self.head.eval()(features[known]), labels[known])

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: "Method") -> None:
        if self.head is None:
            return
        if self.accuracies["val/probe_top1"].update_called:
            pl_module.log_dict(self.accuracies.compute(), prog_bar=True, sync_dist=True)
            self.accuracies.reset()
        elif trainer.state.fn != "fit":
            announce("The online probe is off: it learns during fit, and hasn't been trained on these classes.")

    def state_dict(self) -> dict[str, Any]:
        if self.head is None:
            return {}
        return {"classes": list(self.classes), "head": self.head.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.head is not None and state_dict["classes"] == self.classes:
            self.head.load_state_dict(state_dict["head"])
            self.optimizer.load_state_dict(state_dict["optimizer"])

    def _is_trained(self) -> bool:
        return self.head is not None and bool(self.head.norm.num_batches_tracked)
