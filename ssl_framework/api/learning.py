"""`learn`: the best model that a frozen encoder, a few labels and many unlabelled images give."""

import math
from typing import Any, Unpack

from ssl_framework import clock
from ssl_framework.api import patch_lessons
from ssl_framework.api.features import Encoding, open_encodings
from ssl_framework.api.inputs import Encoder, Images, open_encoder
from ssl_framework.api.lessons import Lesson
from ssl_framework.api.options import FeatureOptions, FramingOptions
from ssl_framework.api.patch_lessons import best_study, probed
from ssl_framework.api.scoring import effort_for, fitted_from, task_of
from ssl_framework.console import announce
from ssl_framework.data.sources import Source
from ssl_framework.data.targets import Asked
from ssl_framework.distributed import world_size
from ssl_framework.encoders.export import read_export, saved_export
from ssl_framework.errors import InputError, require_between, require_positive, setting
from ssl_framework.evaluation.learning import looks, outcome
from ssl_framework.evaluation.logistic import require_classes
from ssl_framework.evaluation.ranking import size_and_speed
from ssl_framework.evaluation.rivals import scaled
from ssl_framework.evaluation.tasks import Task
from ssl_framework.evaluation.tasks.image_task import ImageTask
from ssl_framework.evaluation.tasks.patch_task import Effort, PatchTask
from ssl_framework.options import given, takes
from ssl_framework.reports.details import details_of
from ssl_framework.reports.learning import Model, pictured
from ssl_framework.reports.result import writable_folder
from ssl_framework.storage.locations import Place
from ssl_framework.types import in_pixels

_PASSES = 5  # over the labelled images: the plain probe's, and two views of two framings
_SHARE_OF_BUDGET = 0.4  # for those passes
_TEACHING_SHARE, _WELL_TAUGHT = 0.25, 3000
_SMALLEST = 112
_GRACE_SECONDS = 5.0


@takes(FeatureOptions)
def learn(
    data: Source,
    unlabelled: Source | None = None,
    encoder: Encoder = "hf/facebook/dinov2-small",
    *,
    task: str | None = None,
    minutes: float | None = None,
    student: str | None = None,
    out: Place | None = None,
    split: str | None = None,
    max_samples: int | None = None,
    seed: int = 0,
    normal: str | None = None,
    false_alarms: float | None = None,
    tiles: int | None = None,
    **options: Unpack[FeatureOptions],
) -> Model:
    """Make a model for `predict` from a few labelled images and many unlabelled ones, and score it on new images.

    Args:
        data: Labelled images: a folder of classes, a manifest or any other source. Rows without a label are unlabelled.
        unlabelled: More images of the same kind. Any labels that they have are ignored.
        encoder: A run, checkpoint or export, hf/OWNER/NAME, a pretrained timm/NAME, or another project's checkpoint.
        task: classify, multi-label, regress, segment or anomaly. By default the labels decide.
        minutes: Take at most this long, and try larger images and more views while there is time.
        student: Train this faster network to stand in for the encoder: a backbone's name, hf/OWNER/NAME or an encoder.
        out: A folder for the model, with learning.json, learning.html and label_next.csv.
        split: The part to test on. By default val, or else test, or else all images in cross-validation.
        max_samples: The most labelled images to take from each split. By default all.
        seed: Decides the folds.
        normal: For anomalies: the name of the normal class. By default the only class of the training split.
        false_alarms: For anomalies: the share of normal images that may be flagged. By default 0.05.
        tiles: For masks and anomalies: so many tiles cover each side of an image. By default 1 to 3, by its size.
    """
    require_between(0, seed=seed)
    require_positive(minutes=minutes, tiles=tiles)
    if world_size() > 1:
        raise InputError("learn runs in one process. Start it without a launcher.")
    effort, folder = effort_for(seed, false_alarms), None if out is None else writable_folder(out)
    with clock.counting():
        budget = clock.Budget(minutes)
        (source,) = open_encodings([encoder], Images(data, options, split, max_samples, asked=Asked(task, normal)))
        _require_encoders(source, student)
        require_classes(len(source.splits.classes))
        is_dense = isinstance(kind := task_of(source, false_alarms), PatchTask)
        if is_dense and unlabelled is not None:
            announce(f"The task {kind.name} learns nothing from unlabelled images, so they aren't read.")
        idle = {"student": student, "crop_share": options.get("crop_share")} if is_dense else {"tiles": tiles}
        _require_none(idle, kind)
        if isinstance(kind, PatchTask):
            if minutes is not None:
                _fit_into(budget, source, encoder, 0)
            found = _from_patches(encoder, source, kind, effort, tiles, budget)
        else:
            assert isinstance(kind, ImageTask)
            found = _from_images(encoder, source, kind, unlabelled, student, budget, seed)
    found |= {"encoder": source.name, "data": source.data, "task": kind.name, "plain_size": source.network.size}
    return Model(**found, classes=found["_fitted"].classes, seed=seed)._saved_to(folder)


def _from_images(
    encoder: Encoder,
    source: Encoding,
    task: ImageTask,
    unlabelled: Source | None,
    student: str | None,
    budget: clock.Budget,
    seed: int,
) -> dict[str, Any]:
    """The fields of a `Model` that gives one answer for each image."""
    is_free = not given(source.images.options, FramingOptions)
    pool = source.images.unlabelled(source.images.decoding(source.network), unlabelled)
    if student is not None and not pool:
        raise InputError(f"A student learns from unlabelled images. Give some with {setting('unlabelled')}.")
    if budget.minutes is not None:
        _fit_into(budget, source, encoder, 0 if student is None else min(len(pool), _WELL_TAUGHT))
    lesson = Lesson.of(encoder, source, task, pool, seed)
    if student is None:
        made = lesson.with_best_look(budget, is_free)
    else:
        from ssl_framework.api.students import with_student  # it imports every method

        made = with_student(lesson, student, budget.minutes, is_free)

    network, learner, head, train = made.network, made.learner, made.learnt.head, made.trial.folds.learning
    fitted, (tested, plain) = fitted_from(source, network, task, head.linear), lesson.tested(made)
    if 2 * (strangers := outcome.strangers_among_unlabelled(learner, made.trial.groups)) > len(made.unlabelled):
        announce(
            f"{strangers:,} of the {len(made.unlabelled):,} unlabelled images are unlike all of the labelled ones, and "
            "the model will take them for usual. Label some of them, or leave them out."
        )
    to_label = made.unlabelled.subset(outcome.worth_labelling(learner, head.linear, train))
    return (scores := outcome.scores_of(task, tested, plain, seed)) | {
        "choices": {"look": looks.in_words(network), "head": head.kind, "features": head.shares},
        "image_size": network.size,
        "labelled_images": int(train.sum()),
        "unlabelled_images": len(made.unlabelled),
        "label_next": list(map(to_label.namer("unlabelled"), range(len(to_label)))),
        "rivals": made.rivals,
        "teacher_interval": made.teacher_interval,
        "_fitted": fitted._replace(familiar=outcome.familiar_to(learner, train, made.trial.groups)),
        "_pictures": pictured(to_label),
        "_details": details_of(task, tested, scores["figures"], lesson.splits),
    }


def _from_patches(
    encoder: Encoder, source: Encoding, task: PatchTask, effort: Effort, tiles: int | None, budget: clock.Budget
) -> dict[str, Any]:
    """The fields of a `Model` that gives masks or heat maps."""
    study, plain = best_study(encoder, source, probed(source, task, effort), tiles, budget)
    tested, network, train = study.tested(), study.patches.network, study.folds.learning
    scores, head = outcome.scores_of(task, tested, plain.predicted, effort.seed), study.head(train)
    scores["figures"] |= task.settings(effort)
    return scores | {
        "choices": {"look": patch_lessons.in_words(network), "head": head.kind, "features": {}},
        "image_size": network.size,
        "labelled_images": task.learnt_from(study.targets[train]),
        "_fitted": fitted_from(source, network, task, head),
        "_details": details_of(task, tested, scores["figures"], study.splits),
    }


def _require_none(options: dict[str, Any], task: Task) -> None:
    if name := next((name for name, value in options.items() if value is not None), None):
        other = " The recipe distill/patches trains a faster encoder for it." * (name == "student")
        raise InputError(f"The task {task.name} has no use for {setting(name)}. Leave it out.{other}")


def _require_encoders(source: Encoding, student: str | None) -> None:
    saved = student is not None and saved_export(student)
    names = [source.network.spec["name"], *([read_export(saved).name] if saved else [])]
    if any(name.startswith(("readout/", "patches/")) for name in names):
        raise InputError("A model from `learn` can't be the start of another. Give the encoder that it was made from.")


def _fit_into(budget: clock.Budget, source: Encoding, encoder: Encoder, taught: int) -> None:
    """Shrink the images until the first passes leave time for the rest, or refuse a budget that can't do.

    `taught` is the number of unlabelled images that the encoder is to teach a student.
    """
    options, count = source.images.options, len(source.splits.train) + len(source.splits.val)
    with source.on_device() as network:
        speed = size_and_speed(network)["images_per_second"]
    seconds, share = ((2 * count) / speed, _TEACHING_SHARE) if taught else (_PASSES * count / speed, _SHARE_OF_BUDGET)
    factor = math.sqrt(share * max(0.0, budget.left) / (seconds + taught / speed))
    factor = 1 if options.get("image_size") else min(1, max(factor, _SMALLEST / network.image_size))
    if (needed := budget.spent + 1.2 * seconds * factor**2) > budget.seconds + _GRACE_SECONDS:
        fix = f"Give {setting('minutes', str(math.ceil(2 * needed / 60)))} or more, or set {setting('max_samples')}."
        raise InputError(f"The {count:,} labelled images alone need {clock.in_words(needed)} here. {fix}")
    if min(size := scaled(network, factor)) < network.image_size:
        source.network = open_encoder(encoder, options | FeatureOptions(image_size=size)).network
        announce(f"Starting at {in_pixels(source.network.size)}, to leave time for the rest.")
