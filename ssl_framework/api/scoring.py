"""`evaluate`: how well a standard probe does on a frozen encoder's features."""

from typing import Any, Unpack

from ssl_framework.api.features import Encoding, OfImages, open_one, require_embedded
from ssl_framework.api.inputs import Encoder, Images, choose_device
from ssl_framework.api.options import FeatureOptions
from ssl_framework.api.patch_lessons import probed
from ssl_framework.backbones import Backbone
from ssl_framework.console import announce
from ssl_framework.data import Splits
from ssl_framework.data.seen import record_of_images
from ssl_framework.data.sources import Source
from ssl_framework.data.splits import HELD_OUT
from ssl_framework.data.targets import ANOMALY, Asked
from ssl_framework.errors import InputError, require_between, setting
from ssl_framework.evaluation.logistic import require_classes
from ssl_framework.evaluation.saved_classifier import Fitted
from ssl_framework.evaluation.tasks import DEFAULT, Task, task_for
from ssl_framework.evaluation.tasks.classify import Classify
from ssl_framework.evaluation.tasks.image_task import ImageTask
from ssl_framework.evaluation.tasks.multi_label import MultiLabel
from ssl_framework.evaluation.tasks.patch_task import Effort, PatchTask
from ssl_framework.options import takes
from ssl_framework.reports.details import details_of
from ssl_framework.reports.embeddings import Embeddings
from ssl_framework.reports.evaluation import Scores, pictured_mistakes
from ssl_framework.reports.groups import pictured_groups
from ssl_framework.reports.multi_label import MultiLabelScores
from ssl_framework.reports.probe_scores import ProbeScores
from ssl_framework.reports.result import writable_folder
from ssl_framework.storage.locations import Place

_OWN_REPORTS: dict[type[Task], Any] = {Classify: Scores, MultiLabel: MultiLabelScores}


@takes(FeatureOptions)
def evaluate(
    encoder: Encoder | Embeddings | None = None,
    data: Source | None = None,
    *,
    features: Place | Embeddings | None = None,
    out: Place | None = None,
    split: str | None = None,
    max_samples: int | None = None,
    seed: int = 0,
    checks: bool = True,
    task: str | None = None,
    normal: str | None = None,
    false_alarms: float | None = None,
    **options: Unpack[FeatureOptions],
) -> Scores | MultiLabelScores | ProbeScores:
    """Score a frozen encoder on labelled images, and fit its task's standard probe for `predict`.

    The score is the accuracy, the mean average precision, R², mIoU or the image AUROC.

    Args:
        encoder: A run, checkpoint or export, hf/OWNER/NAME, a pretrained timm/NAME, or another project's checkpoint.
        data: Labelled images: a dataset's name, a folder, a manifest, an array file or tar shards.
        features: In place of an encoder and images: the result of `embed`, or its .npz file.
        out: A folder for evaluation.json, evaluation.html and the classifier.
        split: The part to test on. By default val, or else test, or else a held-out tenth.
        max_samples: The most images to take from each split. By default all.
        seed: Decides the subsets of labels and the folds.
        checks: Check the data for copies, shift and wrong labels.
        task: classify, multi-label, regress, segment or anomaly. By default the labels decide.
        normal: For anomalies: the name of the normal class. By default the only class of the training split.
        false_alarms: For anomalies: the share of normal images that may be flagged. By default 0.05.
    """
    require_between(0, seed=seed)
    require_embedded(features)
    effort = effort_for(seed, false_alarms)
    device, folder = choose_device(options.get("device")), None if out is None else writable_folder(out)
    source = open_one(encoder, features, Images(data, options, split, max_samples, asked=Asked(task, normal)))
    assert isinstance(source, OfImages)
    require_classes(len(source.splits.classes))
    if isinstance(kind := task_of(source, false_alarms), PatchTask):
        assert isinstance(source, Encoding)
        study = probed(source, kind, effort).study
        evaluation, splits, rows = study.evaluation(), study.splits, study.folds.rows
        fitted: Fitted | None = fitted_from(source, study.patches.network, kind, evaluation.classifier)
    else:
        assert isinstance(kind, ImageTask)
        labelled, fitted = source.labelled(), None
        evaluation, splits, rows = kind.assess(labelled, seed, device, checks), labelled.splits, labelled.rows
        if isinstance(source, Encoding):
            fitted = fitted_from(source, source.network, kind, evaluation.classifier, splits)
    scores, more = evaluation.scores, dict[str, Any]()
    if kind.head and evaluation.tested:
        headline = scores["headline"]
        more = {
            "task": kind.name,
            "score": headline[kind.metric],
            **{key: headline[key] for key in ("interval", "baseline")},
        }
        more |= {
            "_probe": evaluation.classifier.kind,
            "_details": details_of(kind, evaluation.tested, headline, splits),
        }
    return _OWN_REPORTS.get(type(kind), ProbeScores)(
        encoder=source.name,
        data=source.data,
        split=splits.val_part,
        image_size=fitted and fitted.encoder.size,
        **more,
        **scores,
        _evaluation=evaluation,
        _fitted=fitted,
        _mistakes=pictured_mistakes(evaluation, splits),
        _groups=pictured_groups(rows, [splits.train, splits.val], splits.classes if kind is DEFAULT else []),
    )._saved_to(folder)


def task_of(source: OfImages, false_alarms: float | None = None) -> Task:
    """The task of a source's labels, which is printed."""
    task, targets = task_for(source.splits), source.splits.targets
    if false_alarms is not None and task.name != ANOMALY:
        raise InputError(f"{setting('false_alarms')} is for anomalies, but the task is {task.name}. Leave it out.")
    normal = f", learnt from the images of the class {targets.normal!r} alone" if targets and targets.normal else ""
    announce(f"Task: {task.name}{normal}.")
    return task


def effort_for(seed: int, false_alarms: float | None) -> Effort:
    if false_alarms is not None and not 0 < false_alarms < 1:
        raise InputError(f"{setting('false_alarms')} is a share between 0 and 1, such as 0.05, not {false_alarms}.")
    return Effort(seed=seed) if false_alarms is None else Effort(seed=seed, false_alarms=false_alarms)


def fitted_from(source: Encoding, network: Backbone, task: Task, head: Any, splits: Splits | None = None) -> Fitted:
    """A classifier that reads images as `source` did. It records the images that `splits` held out."""
    images, classes = source.images, list(task.classes(source.splits))
    held_out = record_of_images(splits.val) if splits and splits.val_part == HELD_OUT else None
    return Fitted(source.reading_alike(network), [head], classes, images.identity, images.by_name, task, held_out)
