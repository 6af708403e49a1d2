from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssl_framework.augment import CROP_AND_FLIP, View
from ssl_framework.console import announce
from ssl_framework.data import Split, Splits
from ssl_framework.data.datamodule import image_data
from ssl_framework.distributed import gather
from ssl_framework.encoders.hub import is_pretrained_backbone
from ssl_framework.errors import InputError, require_between, require_positive, setting
from ssl_framework.losses.numerics import no_autocast
from ssl_framework.methods.method import Method
from ssl_framework.seeding import seeded, share_of_each_class
from ssl_framework.storage.checkpoint import HEADER, read_header
from ssl_framework.types import UNLABELLED, Batch, Output, StepOutputs, as_batch, for_callbacks


class Classifier(Method):
    """The base of the methods that learn from labels: linear heads on the backbone, and their accuracy.

    Args:
        label_share: The share of each class's labelled images to train on. Each class keeps at least one image.
        label_seed: Chooses those images. They are the ones that `evaluate` chooses with the same seed.
        num_classes: Only for data that doesn't come from an `ImageDataModule`.
    """

    view_count = 1
    learns_from_labels = True

    def __init__(
        self, label_share: float = 1.0, label_seed: int = 0, num_classes: int | None = None, **kwargs: Any
    ) -> None:
        require_positive(label_share=label_share)
        require_between(0, 1, label_share=label_share)
        require_between(0, label_seed=label_seed)
        require_between(2, num_classes=num_classes)
        super().__init__(**kwargs)
        self.label_share, self.label_seed = label_share, label_seed
        self.classes: list[str] = []
        self.heads = nn.ModuleList()
        if num_classes:
            self._take_classes(_numbers(num_classes))

    def objective(self, batch: Batch) -> Output:
        features = self.backbone(batch.views[0])
        loss, top1, _ = self.scores(features, batch.labels).mean((1, 2))
        return Output(loss, features, {"top1": top1.detach()})

    def head_rates(self) -> Sequence[float]:
        """There is a head for each of these learning rates."""
        return [self.optimization.lr]

    def chosen_head(self) -> Tensor:
        """The (1,) index of the head whose scores count."""
        return torch.zeros(1, dtype=torch.long, device=self.backbone.mean.device)

    def classify(self, images: Tensor) -> Tensor:
        """(B, C, H, W) floats in [0, 1] to logits, in the order of `classes`."""
        return self.logits(self(images))[self.chosen_head()][0]

    def logits(self, features: Tensor) -> Tensor:
        """The (heads, B, classes) logits, never in half precision."""
        with no_autocast(features):
            return torch.stack([head(features.to(self.dtype)) for head in self.heads])

    def scores(self, features: Tensor, labels: Tensor) -> Tensor:
        """(3, heads, B): the cross-entropy, top-1 and top-5 hits. All are 0 for an image without a label."""
        logits, labels = self.logits(features), labels.expand(len(self.heads), -1)
        losses = F.cross_entropy(logits.mT, labels, ignore_index=UNLABELLED, reduction="none")
        hits = logits.topk(min(5, len(self.classes))).indices == labels[..., None]
        return torch.stack([losses, hits[..., 0], hits.any(2)])

    def default_views(self) -> Sequence[View]:
        return [CROP_AND_FLIP]

    def setup(self, stage: str) -> None:
        if data := image_data(self.trainer):
            if stage != "predict":
                self._take_classes(self._require_labels(data.splits))
        elif not self.classes or self.label_share < 1:
            raise InputError("Without an ImageDataModule, set num_classes and leave out label_share.")

    def training_images(self, splits: Splits) -> Split:
        self._require_labels(splits)
        labelled = splits.for_classifiers.sample(None, labelled=True)
        if self.label_share == 1:
            return labelled
        return labelled.subset(share_of_each_class(labelled.labels, self.label_share, self.label_seed))

    def _require_labels(self, splits: Splits) -> Sequence[str]:
        if not splits.classes:
            raise InputError(
                f"{type(self).__name__} learns from labels, and the data has none. Sort the images into class "
                f"folders, or add {setting('data.labelled', 'FOLDER')}."
            )
        return splits.classes

    def _take_classes(self, classes: Sequence[str]) -> None:
        if not self.classes:
            self.classes = list(classes)
            with seeded(self._seed):  # every head starts the same
                head = nn.Linear(self.backbone.dim, len(classes), device="cpu")
                nn.init.normal_(head.weight, std=0.01)
            nn.init.zeros_(head.bias)
            self.heads.extend(deepcopy(head).to(self.backbone.mean) for _ in self.head_rates())
        elif self.hparams["num_classes"] and self.classes == _numbers(len(classes)):  # the classes had only numbers
            self.classes = list(classes)
        elif list(classes) != self.classes:
            odd = sorted(set(classes) ^ set(self.classes))
            how = f"only one of them has {odd[0]!r}" if odd else "their order differs"
            raise InputError(
                f"The data's classes aren't the classifier's: {how}. Use data with the same classes, or start a new "
                f"run from this one with {setting('model.init_from')}."
            )

    def on_train_start(self) -> None:
        super().on_train_start()
        args = self.hparams["backbone_args"] or {}
        is_trained = self.hparams["init_from"] or is_pretrained_backbone(self.hparams["backbone"])
        is_trained = is_trained or args.get("pretrained") or args.get("weights")
        if self._expects_trained_encoder and not (is_trained or self.trainer.ckpt_path or self.global_step):
            fix = f"To use a trained one, add {setting('model.init_from', 'ENCODER')}."
            announce(f"The encoder is untrained, as for a baseline. {fix}")
        images = getattr(self.trainer.train_dataloader, "split", None)
        if images is not None:
            announce(f"Learning {len(self.classes):,} classes from {len(images):,} labelled images.")

    def on_validation_epoch_start(self) -> None:
        self._sums = torch.zeros(3, len(self.heads), dtype=torch.float64)
        self._labelled = 0

    def validation_step(self, batch: object, batch_idx: int) -> StepOutputs:
        batch = as_batch(batch, self.backbone.channels, check_range=batch_idx == 0)
        features = self.predict_step(batch)
        labels = gather(batch.labels)
        self._sums += self.scores(gather(features), labels).cpu().double().sum(2)
        self._labelled += int((labels != UNLABELLED).sum())
        return for_callbacks(batch, features)

    def on_validation_epoch_end(self) -> None:
        if self._labelled:
            scores = self.validation_scores(self._sums / self._labelled)
            self.log_dict(scores, sync_dist=True)
            self.log("val top1", scores["val/top1"], prog_bar=True, logger=False, sync_dist=True)

    def validation_scores(self, means: Tensor) -> dict[str, float]:
        """What to log, given the (3, heads) means of `scores`."""
        loss, top1, top5 = means[:, int(self.chosen_head())].tolist()
        return {"val/loss": loss, "val/top1": top1} | ({"val/top5": top5} if len(self.classes) > 5 else {})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        heads = {"classes": self.classes, "rates": list(self.head_rates()), "chosen": int(self.chosen_head())}
        checkpoint[HEADER]["heads"] = heads

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "heads" not in (header := read_header(checkpoint)):
            fix = f"To train one on its encoder, use {setting('model.init_from')}."
            raise InputError(f"That checkpoint has no classifier. {fix}")
        self._take_classes(header["heads"]["classes"])
        super().on_load_checkpoint(checkpoint)


def _numbers(count: int) -> list[str]:
    return [str(label) for label in range(count)]
