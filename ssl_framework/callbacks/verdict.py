from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from pytorch_lightning import Callback, Trainer

from ssl_framework.backbones import Backbone
from ssl_framework.callbacks.measuring import encode_in_run, log_now
from ssl_framework.console import announce
from ssl_framework.data import ImageDataModule, Split
from ssl_framework.data.datamodule import image_data
from ssl_framework.data.identity import are_copies, pixel_digests
from ssl_framework.errors import require_between, setting
from ssl_framework.evaluation import Features
from ssl_framework.evaluation.comparison import MIN_IMAGES, Choice, accuracy, cross_validated_hits
from ssl_framework.evaluation.verdict import Verdict
from ssl_framework.lightning.internals import callbacks_of, is_dev_run
from ssl_framework.nn import Frozen

if TYPE_CHECKING:
    from ssl_framework.methods import Method

_ENOUGH_NEW_IMAGES, _RECOGNISED_BY = 100, 16
_USUAL_IMAGES, _IMAGES_PER_CLASS = 1000, 10


class VerdictCheck(Callback):
    """Says whether training made the encoder better than it was at the start. `fit` and `pretrain` add it.

    A cross-validated linear probe scores the starting encoder, the teacher if there is one, and the trained encoder on
    the same folds. It uses labelled images that the run doesn't train on, if there are 100 of them. The result goes to
    verdict.json, and is logged as `verdict/NAME`. If `KeepBest` has chosen an encoder, the verdict is on that one.

    Args:
        max_samples: The most labelled images to use. By default 1,000, or 10 for each class if that is more.
        enabled: False gives no verdict.

    Attributes:
        verdict: The result, once the run has ended.
        images: The labelled images that are scored, once the run has started.
    """

    def __init__(self, max_samples: int | None = None, enabled: bool = True) -> None:
        require_between(MIN_IMAGES, max_samples=max_samples)
        self.max_samples, self.enabled = max_samples, enabled
        self.verdict: Verdict | None = None
        self._before: dict[str, Any] = {}
        self.images: Split | None = None
        self._trained_on = 0
        self._latest: tuple[int, Features] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: "Method") -> None:
        self.verdict = self.images = self._latest = None
        learns = any(parameter.requires_grad for parameter in pl_module.backbone.parameters())
        if not (self.enabled and learns and (data := image_data(trainer))) or is_dev_run(trainer):
            return
        if not data.classes:
            fix = f"{setting('data.labelled', 'FOLDER')} adds some."
            announce(f"Without labels, there will be no verdict on whether the run beats its start. {fix}")
            return
        images, self._trained_on = self._choose_images(pl_module, data)
        if len(images) < MIN_IMAGES:
            announce(f"A verdict needs {MIN_IMAGES} labelled images, and there are {len(images)}. Label more.")
        elif trainer.global_step == 0:
            teachers = [part.encoder for part in pl_module.modules() if isinstance(part, Frozen)]
            self.images = images
            self._before = {"start": cross_validated_hits(self.features(pl_module))}
            if teachers:
                self._before["teacher"] = cross_validated_hits(_features(trainer, teachers[0], images))
            scores = {name: accuracy(hits) for name, hits in self._before.items()}
            self._before["images"] = _described(images)
            teacher = f", and the teacher {scores['teacher']:.1%}" if teachers else ""
            announce(f"The starting encoder scores {scores['start']:.1%}{teacher}, on {len(images):,} labelled images.")
            log_now(trainer, "verdict", {"top1": scores["start"], "teacher_top1": scores.get("teacher")})
        elif self._before.get("images") == _described(images):
            self.images = images
        else:
            announce("There will be no verdict, as the checkpoint has no score of its start on these labelled images.")

    def on_train_end(self, trainer: Trainer, pl_module: "Method") -> None:
        if self.images is None:
            return
        start, end = self._before["start"], cross_validated_hits(self.features(pl_module))
        if start.shape != end.shape:
            announce("There is no verdict, as the labelled images that can be read have changed since the start.")
            return
        kept: dict[str, Any] = {}
        if (choice := _choice_in(trainer)) and choice.hits.shape == start.shape:
            kept, end = {"kept_step": choice.step, "last": accuracy(end)}, choice.hits
            end = end if choice.step else start
        self.verdict = verdict = replace(Verdict.of(start, end, self._before.get("teacher"), self._trained_on), **kept)
        gain = {"gain": verdict.end - verdict.start, "gain_low": verdict.interval[0], "gain_high": verdict.interval[1]}
        log_now(trainer, "verdict", {"top1": verdict.end, "teacher_top1": verdict.teacher, **gain})
        folder = Path(trainer.log_dir or trainer.default_root_dir)  # all ranks must ask for it
        if trainer.is_global_zero:
            verdict.write(folder)

    def features(self, method: "Method") -> Features:
        """Of the scored images. They are encoded once for each step, since `KeepBest` asks for them too."""
        assert self.images is not None
        if self._latest is None or self._latest[0] != method.global_step:
            self._latest = method.global_step, _features(method.trainer, method.encoder, self.images)
        return self._latest[1]

    def state_dict(self) -> dict[str, Any]:
        return dict(self._before)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._before = dict(state_dict)

    def _choose_images(self, method: "Method", data: ImageDataModule) -> tuple[Split, int]:
        """The labelled images to score on, and how many of them the run trains on."""
        splits, limit = data.splits, self.max_samples or max(_USUAL_IMAGES, _IMAGES_PER_CLASS * len(data.classes))
        held_out = splits.val.sample(limit, labelled=True)
        if method.learns_from_labels:
            return held_out, 0
        if splits.val_part == "test" and method.adaptation and method.adaptation.checks:
            announce("Training images choose and judge the encoder, so that the test images can still score it.")
            held_out = held_out.subset(torch.arange(0))
        if splits.labelled is None and len(held_out) >= min(limit, _ENOUGH_NEW_IMAGES):
            return held_out, 0
        images = held_out
        if len(held_out) < limit:
            images = held_out.followed_by(splits.for_classifiers.sample(limit - len(held_out), labelled=True))
        if splits.labelled is None:
            return images, len(images) - len(held_out)
        is_new = ~are_copies(images.images, data.training_images(method, 1).images)
        if is_new.sum() >= min(limit, _ENOUGH_NEW_IMAGES):
            return images.subset(is_new), 0
        return images, int((~is_new).sum())


def _described(images: Split) -> list[Any]:
    """The labels and the pixels of a few images, which stay the same if the data is copied elsewhere."""
    return [images.labels.tolist(), pixel_digests(images.sample(_RECOGNISED_BY).images)]


def _features(trainer: Trainer, encoder: Backbone, images: Split) -> Features:
    return encode_in_run(trainer, encoder, images)[0].to(encoder.mean.device)


def _choice_in(trainer: Trainer) -> Choice | None:
    """What `KeepBest` has chosen. It reads this callback's images, so it can't be imported here."""
    choices = (getattr(callback, "choice", None) for callback in callbacks_of(trainer))
    return next((choice for choice in choices if isinstance(choice, Choice)), None)
