from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from pytorch_lightning import Callback, Trainer

from ssl_framework import clock
from ssl_framework.backbones import Backbone
from ssl_framework.callbacks.measuring import encode_in_run, log_now
from ssl_framework.console import announce
from ssl_framework.data import ImageDataModule, Split, Splits
from ssl_framework.data.datamodule import image_data
from ssl_framework.data.identity import pixel_digests
from ssl_framework.data.seen import marked
from ssl_framework.distributed import from_all_ranks, waiting_patiently
from ssl_framework.errors import require_between, setting
from ssl_framework.evaluation import Features
from ssl_framework.evaluation.comparison import MIN_IMAGES, Choice, probe_hits
from ssl_framework.evaluation.folds import Folds, Rows, folds
from ssl_framework.evaluation.rivals import SHRUNK, STUDENT, rivals_of
from ssl_framework.evaluation.verdict import FILE, Verdict
from ssl_framework.lightning.internals import callbacks_of, is_dev_run
from ssl_framework.nn import Frozen
from ssl_framework.types import UNLABELLED

if TYPE_CHECKING:
    from ssl_framework.methods import Method

_RECOGNISED_BY = 16
_USUAL_IMAGES, _IMAGES_PER_CLASS, _MOST_IMAGES = 1000, 10, 10_000


class VerdictCheck(Callback):
    """Says whether training made the encoder better than it was at the start. `fit` and `pretrain` add it.

    A linear probe scores the starting encoder, the teacher if there is one, and the trained encoder on the same folds
    of labelled images that none of them was trained on. The result goes to verdict.json, and is logged as
    `verdict/NAME`. If `KeepBest` has chosen an encoder, the verdict is on that one.

    Args:
        max_samples: The most labelled images to take from each split. By default 1,000, or 10 for each class if that
            is more, up to 10,000.
        enabled: False gives no verdict.

    Attributes:
        verdict: The result, once the run has ended.
        images: The labelled images that the probes learn from and are tested on, once the run has started.
        folds: Which of them are which.
        affordable: In a run that is sized by `minutes`, the default `max_samples` that there is time for.
        reserved_seconds: How long the verdict will take at the end.
    """

    def __init__(self, max_samples: int | None = None, enabled: bool = True) -> None:
        require_between(MIN_IMAGES, max_samples=max_samples)
        self.max_samples, self.enabled = max_samples, enabled
        self.verdict: Verdict | None = None
        self._before: dict[str, Any] = {}
        self.images: Split | None = None
        self.folds: Folds | None = None
        self._latest: tuple[int, Features] | None = None
        self.affordable, self.reserved_seconds = _MOST_IMAGES, 0.0

    def on_train_start(self, trainer: Trainer, pl_module: "Method") -> None:
        self.verdict = self.images = self.folds = self._latest = None
        if (folder := _folder(trainer)) and not is_dev_run(trainer):  # an earlier job's verdict is of an earlier step
            (folder / FILE).unlink(missing_ok=True)
        learns = any(parameter.requires_grad for parameter in pl_module.backbone.parameters())
        if not (self.enabled and learns and (data := image_data(trainer))) or is_dev_run(trainer):
            return
        if not data.classes:
            fix = f"{setting('data.labelled', 'FOLDER')} adds some."
            announce(f"Without labels, there will be no verdict on whether the run beats its start. {fix}")
            return
        splits = data.splits
        if splits.labelled is None or pl_module.learns_from_labels:
            learnt = replace(splits.for_classifiers, seen=torch.ones(len(splits.for_classifiers), dtype=torch.bool))
            splits = replace(splits, train=learnt, labelled=None)
        splits = splits.sample(self._limit(data), keeps_rare=True)
        if (count := len(splits.train) + len(splits.val)) < MIN_IMAGES:
            announce(f"A verdict needs {MIN_IMAGES} labelled images, and there are {count}. Label more.")
        elif trainer.global_step == 0:
            self._score_the_start(pl_module, splits)
        else:
            self._resume(data, splits)

    def on_train_end(self, trainer: Trainer, pl_module: "Method") -> None:
        if self.folds is None:
            return
        if len((features := self.features(pl_module)).labels) != len(self.folds.rows):
            announce("There is no verdict, as the labelled images that can be read have changed since the start.")
            return
        start, end, kept = self._before["start"], probe_hits(features.values, self.folds), dict[str, Any]()
        if (choice := _choice_in(trainer)) and choice.hits.shape == start.shape:
            kept = {"kept_step": choice.step, "last": self.folds.accuracy(end).leading}
            end = choice.hits if choice.step else start
        verdict = Verdict.of(start, end, self._before.get("teacher"), self.folds, trainer.global_step)
        hits = self._before | {STUDENT: end}
        rivals = {
            name: speed | {"score": self.folds.accuracy(hits[name]).leading}
            for name, speed in self._before.get("speeds", {}).items()
        }
        self.verdict = verdict = replace(verdict, **kept, rivals=rivals or None)
        gain = {"gain": verdict.end - verdict.start, "gain_low": verdict.interval[0], "gain_high": verdict.interval[1]}
        log_now(trainer, "verdict", {"top1": verdict.end, "teacher_top1": verdict.teacher, **gain})
        if folder := _folder(trainer):
            verdict.write(folder)

    def features(self, method: "Method") -> Features:
        """Of the `images`. They are encoded once for each step, since `KeepBest` asks for them too."""
        assert self.images is not None
        if self._latest is None or self._latest[0] != method.global_step:
            features = encode_in_run(method.trainer, method.encoder, self.images)[0]
            self._latest = method.global_step, _for_probes(features, method)
        return self._latest[1]

    def state_dict(self) -> dict[str, Any]:
        return dict(self._before)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._before, self.affordable = dict(state_dict), state_dict.get("affordable", _MOST_IMAGES)

    def image_count(self, data: ImageDataModule) -> int:
        sides = data.splits.for_classifiers, data.splits.val
        return sum(min(self._limit(data), int((side.labels != UNLABELLED).sum())) for side in sides)

    def _limit(self, data: ImageDataModule) -> int:
        return self.max_samples or min(
            _MOST_IMAGES, max(min(_USUAL_IMAGES, self.affordable), _IMAGES_PER_CLASS * len(data.classes))
        )

    def _score_the_start(self, method: "Method", splits: Splits) -> None:
        trainer, images = method.trainer, splits.train.followed_by(splits.val)
        (encoders, speeds), features, seconds = _start_and_rivals(method), {}, {}
        for name, encoder in encoders.items():
            began = clock.now()
            (train, of_train), (val, of_val) = (encode_in_run(trainer, encoder, s) for s in (splits.train, splits.val))
            features[name] = _for_probes(Features.join([train, val]), method)
            seconds[name] = clock.now() - began
        with waiting_patiently():  # all ranks must have the same folds
            rows = None
            if trainer.is_global_zero:
                record = torch.cat([encoder.trained_on for encoder in encoders.values()])
                readable = replace(splits, train=marked(of_train, record), val=marked(of_val, record))
                found = Rows.of(
                    readable, [[each.values] for name, each in features.items() if name != SHRUNK], pooled=True
                )
                rows = asdict(replace(found, sketches=None))
        rows = from_all_ranks(rows)[0]
        assert rows is not None
        chosen = folds(Rows(**rows), repeats=None)
        if not chosen.scored.any() or (method.learns_from_labels and chosen.tested.seen.any()):
            announce("There will be no verdict, as too few labelled images are left to test on. Label more.")
            return
        self.images, self.folds, self._latest = images, chosen, (0, features["start"])
        began, hits = clock.now(), {name: probe_hits(each.values, chosen) for name, each in features.items()}
        self.reserved_seconds = seconds["start"] + (clock.now() - began) / len(hits)
        self._before = hits | {
            "images": _described(images),
            "rows": rows,
            "speeds": speeds,
            "affordable": self.affordable,
        }
        scores = {name: chosen.accuracy(each).leading for name, each in hits.items()}
        teacher = f", and the teacher {scores['teacher']:.1%}" if "teacher" in scores else ""
        tested = f"{len(chosen.tested):,} labelled images" + " (balanced accuracy)" * chosen.rows.uneven
        announce(f"The starting encoder scores {scores['start']:.1%}{teacher}, on {tested}.")
        log_now(trainer, "verdict", {"top1": scores["start"], "teacher_top1": scores.get("teacher")})

    def _resume(self, data: ImageDataModule, splits: Splits) -> None:
        images, rows = splits.train.followed_by(splits.val), self._before.get("rows")
        if rows and self._before["images"] == _described(images):
            self.images, self.folds = images, folds(Rows(**rows), repeats=None)
        elif not rows and "images" in self._before and (earlier := self._without_recorded_rows(data)):
            self.images, self.folds = earlier
        else:
            announce("There will be no verdict, as the checkpoint has no score of its start on these labelled images.")

    def _without_recorded_rows(self, data: ImageDataModule) -> tuple[Split, Folds] | None:
        """An early checkpoint cross-validated all of its images: validation images, training images, or both."""
        val, count = data.splits.val.sample(self._limit(data), labelled=True), len(self._before["images"][0])
        for first in (val, val.subset(torch.arange(0))):
            rest = data.splits.for_classifiers.sample(max(0, count - len(first)), labelled=True)
            if _described(images := first.followed_by(rest) if rest else first) == self._before["images"]:
                plain = folds(Rows.plain(images.labels), repeats=None)
                rows = replace(plain.rows, seen=(torch.arange(count) >= len(first)) & (data.labelled is None))
                return images, replace(plain, rows=rows, scored=torch.ones_like(rows.seen), unscorable=0)
        return None


def _start_and_rivals(method: "Method") -> tuple[dict[str, Backbone], dict[str, dict[str, Any]]]:
    """The encoders to score before training. If there is a teacher, also the size and the speed of each rival."""
    teacher = next((part for part in method.modules() if isinstance(part, Frozen)), None)
    if teacher is None:
        return {"start": method.encoder}, {}
    with method.trainer.precision_plugin.forward_context():
        rivals, speeds = rivals_of(method.encoder, teacher.encoder, teacher.at_size)
    return {"start": method.encoder} | rivals, speeds


def _folder(trainer: Trainer) -> Path | None:
    """Where the first rank writes the verdict. All ranks must ask for it."""
    folder = Path(trainer.log_dir or trainer.default_root_dir)
    return folder if trainer.is_global_zero else None


def _described(images: Split) -> list[Any]:
    """The labels and the pixels of a few images, which stay the same if the data is copied elsewhere."""
    return [images.labels.tolist(), pixel_digests(images.sample(_RECOGNISED_BY).images)]


def _for_probes(features: Features, method: "Method") -> Features:
    """An encoder that gives NaN has learnt nothing, and scores as one that ignores the image."""
    values = features.values if features.are_finite() else torch.zeros_like(features.values)
    return Features(values, features.labels).to(method.device)


def _choice_in(trainer: Trainer) -> Choice | None:
    """What `KeepBest` has chosen. It reads this callback's images, so it can't be imported here."""
    choices = (getattr(callback, "choice", None) for callback in callbacks_of(trainer))
    return next((choice for choice in choices if isinstance(choice, Choice)), None)
