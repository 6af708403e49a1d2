import zlib
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from pytorch_lightning import Callback, Trainer

from ssl_framework import clock
from ssl_framework.backbones import Backbone
from ssl_framework.callbacks.measuring import encode_in_run, loader_in_run, log_now
from ssl_framework.console import announce
from ssl_framework.data import ImageDataModule, Split, Splits
from ssl_framework.data.datamodule import image_data
from ssl_framework.data.identity import pixel_digests
from ssl_framework.data.seen import marked
from ssl_framework.distributed import copy_from_first_rank, from_all_ranks, waiting_patiently
from ssl_framework.encoders.load import copy_encoder
from ssl_framework.errors import InputError, require_between, setting
from ssl_framework.evaluation import Features
from ssl_framework.evaluation.comparison import MIN_IMAGES, Choice
from ssl_framework.evaluation.folds import Folds, Rows, folds
from ssl_framework.evaluation.judge import Judge, Seen
from ssl_framework.evaluation.patches import shapes_of, with_sound_masks
from ssl_framework.evaluation.rivals import SHRUNK, STUDENT, rivals_of
from ssl_framework.evaluation.tasks import DEFAULT, task_for
from ssl_framework.evaluation.tasks.patch_task import PatchTask
from ssl_framework.evaluation.verdict import FILE, Verdict
from ssl_framework.lightning.internals import callbacks_of, is_dev_run
from ssl_framework.losses.numerics import no_autocast
from ssl_framework.nn import Frozen
from ssl_framework.types import UNLABELLED

if TYPE_CHECKING:
    from ssl_framework.methods import Method

_RECOGNISED_BY, _WITH_PATCHES = 16, 200
_USUAL_IMAGES, _IMAGES_PER_CLASS, _MOST_IMAGES = 1000, 10, 10_000


class VerdictCheck(Callback):
    """Says whether training made the encoder better than it was at the start. `fit` and `pretrain` add it.

    The task's probe scores the starting encoder, the teacher if there is one, and the trained encoder on the same folds
    of labelled images that none of them was trained on. The result goes to verdict.json, and is logged as
    `verdict/NAME`. If `KeepBest` has chosen an encoder, the verdict is on that one.

    Args:
        max_samples: The most labelled images to take from each split. By default 1,000, or 10 for each class if that
            is more, up to 10,000. For masks and anomalies it is 200.
        enabled: False gives no verdict.

    Attributes:
        verdict: The result, once the run has ended.
        images: The labelled images that the probes learn from and are tested on, once the run has started.
        affordable: In a run that is sized by `minutes`, the default `max_samples` that there is time for.
        reserved_seconds: How long the verdict will take at the end.
    """

    def __init__(self, max_samples: int | None = None, enabled: bool = True) -> None:
        require_between(MIN_IMAGES, max_samples=max_samples)
        self.max_samples, self.enabled = max_samples, enabled
        self.verdict: Verdict | None = None
        self._before: dict[str, Any] = {}
        self.images: Split | None = None
        self._judge: Judge | None = None
        self._latest: tuple[int, Features] | None = None
        self.affordable, self.reserved_seconds = _MOST_IMAGES, 0.0

    @property
    def folds(self) -> Folds | None:
        """Which of the `images` are which."""
        return self._judge.folds if self._judge else None

    def on_train_start(self, trainer: Trainer, pl_module: "Method") -> None:
        self.verdict = self.images = self._judge = self._latest = None
        if (folder := _folder(trainer)) and not is_dev_run(trainer):  # an earlier job's verdict is of an earlier step
            (folder / FILE).unlink(missing_ok=True)
        learns = any(parameter.requires_grad for parameter in pl_module.backbone.parameters())
        if not (self.enabled and learns and (data := image_data(trainer))) or is_dev_run(trainer):
            return
        if not data.splits.has_labels:
            fix = f"{setting('data.labelled', 'FOLDER')} adds some."
            announce(f"Without labels, there will be no verdict on whether the run beats its start. {fix}")
            return
        splits = data.splits
        if splits.labelled is None or pl_module.learns_from_labels:
            learnt = replace(splits.for_classifiers, seen=torch.ones(len(splits.for_classifiers), dtype=torch.bool))
            splits = replace(splits, train=learnt, labelled=None)
        splits = splits.sample(self._limit(data), keeps_rare=True)
        splits = with_sound_masks(splits) if isinstance(task_for(splits), PatchTask) else splits
        if (count := len(splits.train) + len(splits.val)) < MIN_IMAGES:
            announce(f"A verdict needs {MIN_IMAGES} labelled images, and there are {count}. Label more.")
        elif trainer.global_step == 0:
            self._score_the_start(pl_module, splits)
        else:
            self._resume(data, splits)

    def on_train_end(self, trainer: Trainer, pl_module: "Method") -> None:
        if (judge := self._judge) is None:
            return
        if not isinstance(judge.task, PatchTask):
            if not (seen := Seen(self.features(pl_module).values)).values.any():
                announce(
                    "The last encoder gives NaN, infinity or only zeros, so it scores as one that ignores the image."
                )
        else:
            try:
                seen = _seen(pl_module, pl_module.encoder, judge.splits)[0]
            except InputError as error:
                announce(f"There is no verdict. {error}")
                return
        if len(seen.values) != len(judge.folds.rows):
            announce("There is no verdict, as the labelled images that can be read have changed since the start.")
            return
        start, end, kept = self._before["start"], judge.predictions(seen), dict[str, Any]()
        if (choice := _choice_in(trainer)) and choice.hits.shape == start.shape:
            kept = {"kept_step": choice.step, "last": judge.score(end).value}
            end = choice.hits if choice.step else start
        verdict = Verdict.of(start, end, self._before.get("teacher"), judge, trainer.global_step)
        hits = self._before | {STUDENT: end}
        rivals = {
            name: speed | {"score": judge.score(hits[name]).value}
            for name, speed in self._before.get("speeds", {}).items()
        }
        if SHRUNK in rivals:
            rivals[SHRUNK]["interval"] = list(judge.difference(end, hits[SHRUNK])[1:])
        self.verdict = verdict = replace(verdict, **kept, rivals=rivals or None)
        gain = {"gain": verdict.end - verdict.start, "gain_low": verdict.interval[0], "gain_high": verdict.interval[1]}
        log_now(trainer, "verdict", _logged(judge, verdict.end, verdict.teacher) | gain)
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
        if isinstance(task_for(data.splits), PatchTask):
            return self.max_samples or min(_WITH_PATCHES, self.affordable)
        return self.max_samples or min(
            _MOST_IMAGES, max(min(_USUAL_IMAGES, self.affordable), _IMAGES_PER_CLASS * len(data.classes))
        )

    def _score_the_start(self, method: "Method", splits: Splits) -> None:
        trainer, images = method.trainer, splits.train.followed_by(splits.val)
        (encoders, speeds), features, seconds = _start_and_rivals(method), {}, {}
        for name, encoder in encoders.items():
            began = clock.now()
            features[name], readable = _seen(method, encoder, splits)
            seconds[name] = clock.now() - began
        with waiting_patiently():  # all ranks must have the same folds
            rows = None
            if trainer.is_global_zero:
                record = torch.cat([encoder.trained_on for encoder in encoders.values()])
                readable = replace(readable, train=marked(readable.train, record), val=marked(readable.val, record))
                found = Rows.of(
                    readable, [[each.values] for name, each in features.items() if name != SHRUNK], pooled=True
                )
                rows = asdict(replace(found, sketches=None))
        rows = from_all_ranks(rows)[0]
        assert rows is not None
        chosen = (judge := Judge.of(readable, Rows(**rows))).folds
        if not judge.can_score or (method.learns_from_labels and chosen.tested.seen.any()):
            announce("There will be no verdict, as too few labelled images are left to test on. Label more.")
            return
        self.images, self._judge = images, judge
        self._latest = 0, Features(features["start"].values, chosen.rows.labels)
        began, hits = clock.now(), {name: judge.predictions(each) for name, each in features.items()}
        self.reserved_seconds = seconds["start"] + (clock.now() - began) / len(hits)
        self._before = hits | {
            "images": _described(images, splits),
            "rows": rows,
            "speeds": speeds,
            "affordable": self.affordable,
        }
        scores = {name: judge.score(each).value for name, each in hits.items()}
        teacher = f", and the teacher {scores['teacher']:.1%}" if "teacher" in scores else ""
        tested = f"{len(chosen.tested):,} labelled images" + " (balanced accuracy)" * chosen.rows.uneven
        tested += f" ({judge.task.title})" * (judge.task is not DEFAULT)
        announce(f"The starting encoder scores {scores['start']:.1%}{teacher}, on {tested}.")
        log_now(trainer, "verdict", _logged(judge, scores["start"], scores.get("teacher")))

    def _resume(self, data: ImageDataModule, splits: Splits) -> None:
        images, rows = splits.train.followed_by(splits.val), self._before.get("rows")
        if rows and self._before["images"] == _described(images, splits):
            self.images, self._judge = images, Judge.of(splits, Rows(**rows))
        elif not rows and "images" in self._before and (earlier := self._without_recorded_rows(data)):
            self.images, self._judge = earlier[0], Judge(DEFAULT, splits, earlier[1])
        else:
            announce("There will be no verdict, as the checkpoint has no score of its start on these labelled images.")

    def _without_recorded_rows(self, data: ImageDataModule) -> tuple[Split, Folds] | None:
        """An early checkpoint cross-validated all of its images: validation images, training images, or both."""
        val, count = data.splits.val.sample(self._limit(data), labelled=True), len(self._before["images"][0])
        for first in (val, val.subset(torch.arange(0))):
            rest = data.splits.for_classifiers.sample(max(0, count - len(first)), labelled=True)
            if _described(images := first.followed_by(rest) if rest else first, data.splits) == self._before["images"]:
                plain = folds(Rows.plain(images.labels), repeats=None)
                rows = replace(plain.rows, seen=(torch.arange(count) >= len(first)) & (data.labelled is None))
                return images, replace(plain, rows=rows, scored=torch.ones_like(rows.seen), unscorable=0)
        return None


def _start_and_rivals(method: "Method") -> tuple[dict[str, Backbone], dict[str, dict[str, Any]]]:
    """The encoders to score before training. If there is a teacher, also the size and the speed of each rival."""
    teacher = next((part for part in method.modules() if isinstance(part, Frozen)), None)
    if teacher is None:
        return {"start": method.encoder}, {}
    with no_autocast(method.encoder.mean):  # as `embed`, `predict` and an export will run them
        rivals, speeds = rivals_of(method.encoder, teacher.encoder, teacher.at_size)
    return {"start": method.encoder} | rivals, speeds


def _seen(method: "Method", encoder: Backbone, splits: Splits) -> tuple[Seen, Splits]:
    """What the judge needs of an encoder, and the images that could be read."""
    trainer = method.trainer
    if isinstance(task := task_for(splits), PatchTask):
        copy_from_first_rank(encoder.buffers())
        patches = task.patches(copy_encoder(encoder), splits, method.device, partial(loader_in_run, trainer))
        return Seen(patches.pooled(), patches), splits
    (train, of_train), (val, of_val) = (encode_in_run(trainer, encoder, side) for side in (splits.train, splits.val))
    return Seen(_for_probes(Features.join([train, val]), method).values), replace(splits, train=of_train, val=of_val)


def _logged(judge: Judge, own: float, teacher: float | None) -> dict[str, float | None]:
    name = "top1" if judge.task is DEFAULT else judge.task.metric
    return {name: own, f"teacher_{name}": teacher}


def _folder(trainer: Trainer) -> Path | None:
    """Where the first rank writes the verdict. All ranks must ask for it."""
    folder = Path(trainer.log_dir or trainer.default_root_dir)
    return folder if trainer.is_global_zero else None


def _described(images: Split, splits: Splits) -> list[Any]:
    """The labels and the pixels of a few images, which stay the same if the data is copied elsewhere."""
    labels: list[Any] = (images.labels if images.amounts is None else images.amounts).tolist()
    if masks := splits.targets and splits.targets.masks:
        named = ((images.store.name(row), shape) for row, shape in shapes_of(images).items())
        labels += [zlib.crc32(masks.read(name, shape).numpy().data) for name, shape in named if name in masks]
    return [labels, pixel_digests(images.sample(_RECOGNISED_BY).images)]


def _for_probes(features: Features, method: "Method") -> Features:
    """An encoder that gives NaN has learnt nothing, and scores as one that ignores the image."""
    values = features.values if features.are_finite() else torch.zeros_like(features.values)
    return Features(values, features.labels).to(method.device)


def _choice_in(trainer: Trainer) -> Choice | None:
    """What `KeepBest` has chosen. It reads this callback's images, so it can't be imported here."""
    choices = (getattr(callback, "choice", None) for callback in callbacks_of(trainer))
    return next((choice for choice in choices if isinstance(choice, Choice)), None)
