"""`learn` with a student: distil the encoder on the unlabelled images, and fit the head on the student."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from ssl_framework.api.lessons import Lesson, Made
from ssl_framework.api.training import pretrain
from ssl_framework.backbones import Backbone, backbone_names
from ssl_framework.backbones.readout import part_widths, read_out
from ssl_framework.callbacks import Pictures, VerdictCheck
from ssl_framework.console import announce
from ssl_framework.data import Split
from ssl_framework.data.groups import with_their_groups
from ssl_framework.data.inspection import in_memory
from ssl_framework.encoders import export_encoder
from ssl_framework.encoders.hub import is_pretrained_backbone
from ssl_framework.errors import InputError, setting
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.folds import Folds
from ssl_framework.evaluation.learning.amounts import learner_for
from ssl_framework.evaluation.learning.learner import Learner
from ssl_framework.evaluation.learning.looks import ONE_VIEW, encoded_in_time
from ssl_framework.evaluation.learning.nested import Trial
from ssl_framework.evaluation.ranking import size_and_speed
from ssl_framework.evaluation.rivals import SHRUNK, STUDENT, TEACHER, rivals_of
from ssl_framework.methods import Distillation

MOST_TAUGHT = 20_000
_FEWEST_TAUGHT, _FOR_THE_HEAD = 50, 1000
_SET_ASIDE, _FEWEST_FOLDS = 0.25, 3
_PASSES = 4  # in the student's time: its own, the shrunk teacher's two, and one to spare for reading the images


class _Reserve(Callback):
    """Has the run leave time for encoding so many `images` afterwards, and so many `seconds` more."""

    def __init__(self, images: int, seconds: float) -> None:
        self.images, self.reserved_seconds = images, seconds

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        with pl_module.encoder.evaluating():
            self.reserved_seconds += self.images / size_and_speed(pl_module.encoder)["images_per_second"]


def with_student(lesson: Lesson, student: str, minutes: float | None, is_free: bool) -> Made:
    """`is_free` says whether the framing is ours to choose."""
    device, teacher = lesson.source.device, lesson.encoder_at(lesson.source.network.size)
    teacher.framing = teacher.framing.with_share(None, whole_image=True if is_free else None)
    # The run would drop unreadable images as it loads small ones, and its rows would no longer be the pool's.
    folds, pool, groups = _apart(lesson, in_memory(lesson.unlabelled(MOST_TAUGHT)))
    count, of_labelled = len(lesson.images), encoded_in_time(teacher, lesson.images, device)[0]
    reserve = _Reserve(_PASSES * (count + min(len(pool), _FOR_THE_HEAD)), 2 * lesson.closing_seconds(_FOR_THE_HEAD))
    method = _distilled(teacher, student, pool, minutes, reserve, device)

    taught, rows = method.taught_features(), pool.sample_order()[: method.affordable_images].sort().values
    assert len(taught) == len(rows)
    kept = taught.ne(0).any(1).nonzero()[:_FOR_THE_HEAD, 0]
    pool, trial = pool.subset(rows[kept]), Trial(folds, torch.cat([groups[:count], groups[count + rows[kept]]]))

    def learner_of(network: Backbone, *known: Tensor) -> Learner:
        labelled, unlabelled = known or (encoded_in_time(network, each, device)[0] for each in (lesson.images, pool))
        features = Features(labelled, lesson.features.labels)
        return learner_for(features.labels)(features, unlabelled, part_widths(network), folds.rows, lesson.classes)

    network = read_out(method.encoder.eval(), ONE_VIEW)
    networks, rivals = rivals_of(network.to(device), teacher.to(device), lesson.encoder_at)
    of_student, of_teacher = learner_of(network), learner_of(teacher, of_labelled, taught[kept])
    learnt = {STUDENT: trial.learn(of_student, teacher=of_teacher), TEACHER: trial.learn(of_teacher)}
    learnt |= {SHRUNK: trial.learn(learner_of(networks[SHRUNK]))} if SHRUNK in networks else {}

    task, targets = lesson.task, lesson.features.labels[folds.scored]
    predicted = {name: task.summary(each.logits) for name, each in learnt.items()}
    for name, each in predicted.items():
        rivals[name]["score"] = task.score(each, targets, folds, lesson.seed).value
    rivals[STUDENT]["image_size"] = method.encoder.size

    def interval_against(name: str) -> list[float]:
        return list(task.difference(predicted[STUDENT], predicted[name], targets, folds, lesson.seed)[1:])

    if SHRUNK in rivals:
        rivals[SHRUNK]["interval"] = interval_against(SHRUNK)
    return Made(network, of_student, learnt[STUDENT], pool, trial, rivals, interval_against(TEACHER))


def _apart(lesson: Lesson, pool: Split) -> tuple[Folds, Split, Tensor]:
    """A student memorises its images, so it must see no group that scores it. If those are many, fewer folds do."""
    folds, groups, count = lesson.folds, lesson.groups_with(pool), len(lesson.images)
    tests = [fold.test & folds.scored for fold in folds.repeats[0]]
    while True:
        scored = torch.stack(tests).any(0)
        is_kept = ~with_their_groups(torch.cat([scored, torch.zeros(len(pool), dtype=torch.bool)]), groups)[count:]
        if len(tests) <= _FEWEST_FOLDS or (~is_kept).sum() <= _SET_ASIDE * len(pool):
            break
        tests.pop()
    if not is_kept.all():
        announce(f"The student won't see {int((~is_kept).sum()):,} images that belong with the images that score it.")
    if is_kept.sum() < _FEWEST_TAUGHT:
        fix = f"Give more with {setting('unlabelled')}, or leave out {setting('student')}."
        raise InputError(
            f"A student needs {_FEWEST_TAUGHT} unlabelled images, and there are {int(is_kept.sum())}. {fix}"
        )
    return replace(folds, scored=scored), pool.subset(is_kept), torch.cat([groups[:count], groups[count:][is_kept]])


def _distilled(
    teacher: Backbone, student: str, pool: Split, minutes: float | None, reserve: _Reserve, device: torch.device
) -> Distillation:
    is_backbone = student in backbone_names() or student.startswith("torchvision/") or is_pretrained_backbone(student)
    settings: dict[str, Any] = {
        "model.backbone" if is_backbone else "model.init_from": student,
        "model.teacher_size": teacher.size,
        "model.whole_image": teacher.framing.whole,
        "model.crop_share": None if teacher.framing.whole else teacher.framing.crop_share,
        "model.channels": None if teacher.channels == 3 else teacher.channels,
        "trainer.accelerator": device.type,
        "trainer.devices": [device.index] if device.index else 1,
        "trainer.callbacks": None,
        "trainer.limit_val_batches": 0,
        "trainer.enable_checkpointing": False,
    }
    callbacks = [reserve, VerdictCheck(enabled=False), Pictures(enabled=False)]
    with tempfile.TemporaryDirectory() as folder:
        export_encoder(teacher, path := Path(folder, "teacher"), program=False)
        settings |= {"model.teacher": path, "data.source": pool, "data.root": folder}
        run = pretrain("distill/folder", overrides=settings, callbacks=callbacks, out=folder, minutes=minutes)
    return cast(Distillation, run.method)
