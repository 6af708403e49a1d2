"""`learn`: the best classifier that a frozen encoder, a few labels and many unlabelled images give."""

import math
from typing import Unpack

from ssl_framework import clock
from ssl_framework.api.features import Encoding, open_encodings
from ssl_framework.api.inputs import Encoder, Images, open_encoder
from ssl_framework.api.lessons import Lesson
from ssl_framework.api.options import FeatureOptions, FramingOptions
from ssl_framework.api.scoring import fitted_from
from ssl_framework.backbones.readout import Readout
from ssl_framework.console import announce
from ssl_framework.data.sources import Source
from ssl_framework.distributed import world_size
from ssl_framework.encoders.export import read_export, saved_export
from ssl_framework.errors import InputError, require_between, require_known, require_positive, setting
from ssl_framework.evaluation.learning import looks, outcome
from ssl_framework.evaluation.learning.nested import learning_rows
from ssl_framework.evaluation.logistic import require_classes
from ssl_framework.evaluation.ranking import size_and_speed
from ssl_framework.evaluation.rivals import scaled
from ssl_framework.evaluation.tasks import DEFAULT, Task, other_tasks, task_for
from ssl_framework.options import given, takes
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
    **options: Unpack[FeatureOptions],
) -> Model:
    """Make a model for `predict` from a few labelled images and many unlabelled ones, and score it on new images.

    Args:
        data: Labelled images: a folder of classes, a manifest or any other source. Rows without a label are unlabelled.
        unlabelled: More images of the same kind. Any labels that they have are ignored.
        encoder: A run, checkpoint or export, hf/OWNER/NAME, a pretrained timm/NAME, or another project's checkpoint.
        task: classify or multi-label. By default the labels decide.
        minutes: Take at most this long, and try larger images and more views while there is time.
        student: Train this faster network to stand in for the encoder: a backbone's name, hf/OWNER/NAME or an encoder.
        out: A folder for the model, with learning.json, learning.html and label_next.csv.
        split: The part to test on. By default val, or else test, or else all images in cross-validation.
        max_samples: The most labelled images to take from each split. By default all.
        seed: Decides the folds.
    """
    require_between(0, seed=seed)
    require_positive(minutes=minutes)
    if world_size() > 1:
        raise InputError("learn runs in one process. Start it without a launcher.")
    folder, is_free = None if out is None else writable_folder(out), not given(options, FramingOptions)
    with clock.counting():
        budget = clock.Budget(minutes)
        (source,) = open_encodings([encoder], Images(data, options, split, max_samples, any_task=True))
        _require_encoders(source, student)
        kind = _task_of(source, task)
        pool = source.images.unlabelled(source.images.decoding(source.network), unlabelled)
        if student is not None and not pool:
            raise InputError(f"A student learns from unlabelled images. Give some with {setting('unlabelled')}.")
        if minutes is not None:
            _fit_into(budget, source, encoder, 0 if student is None else min(len(pool), _WELL_TAUGHT))
        lesson = Lesson.of(encoder, source, kind, pool, seed)
        if student is None:
            made = lesson.with_best_look(budget, is_free)
        else:
            from ssl_framework.api.students import with_student  # it imports every method

            made = with_student(lesson, student, minutes, is_free)

    network, learner, head, train = made.network, made.learner, made.learnt.head, learning_rows(made.trial.folds)
    fitted = fitted_from(source, network, kind, head.linear)
    fitted = fitted._replace(familiar=outcome.familiar_to(learner, train, made.trial.groups))
    to_label = made.unlabelled.subset(outcome.worth_labelling(learner, head.linear, train))
    return Model(
        encoder=source.name,
        data=source.data,
        task=kind.name,
        **lesson.scores(made),
        choices={"look": looks.in_words(network), "head": head.kind, "features": head.shares},
        image_size=network.size,
        plain_size=source.network.size,
        labelled_images=int(train.sum()),
        unlabelled_images=len(made.unlabelled),
        classes=fitted.classes,
        label_next=list(map(to_label.namer("unlabelled"), range(len(to_label)))),
        rivals=made.rivals,
        teacher_interval=made.teacher_interval,
        seed=seed,
        _fitted=fitted,
        _pictures=pictured(to_label),
    )._saved_to(folder)


def _require_encoders(source: Encoding, student: str | None) -> None:
    saved = student is not None and saved_export(student)
    if isinstance(source.network.net, Readout) or (saved and read_export(saved).name.startswith("readout/")):
        raise InputError("A model from `learn` can't be the start of another. Give the encoder that it was made from.")


def _task_of(source: Encoding, name: str | None) -> Task:
    if name is not None:
        require_known("task", name, [each.name for each in (DEFAULT, *other_tasks())])
    require_classes(len(source.splits.classes))
    if name not in (None, (task := task_for(source.splits)).name):
        raise InputError(f"The labels of {source.data} are for the task {task.name}. Leave out {setting('task')}.")
    announce(f"Task: {task.name}.")
    return task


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
        announce(f"Starting at {in_pixels(source.network.size)}, to leave time for the unlabelled images.")
