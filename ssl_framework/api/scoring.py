"""`evaluate`: how well a linear head does on a frozen encoder's features."""

from typing import Any, Unpack

from ssl_framework.api.features import Encoding, OfImages, open_one, require_embedded
from ssl_framework.api.inputs import Encoder, Images, choose_device
from ssl_framework.api.options import FeatureOptions
from ssl_framework.backbones import Backbone
from ssl_framework.data import Splits
from ssl_framework.data.seen import record_of_images
from ssl_framework.data.sources import Source
from ssl_framework.data.splits import HELD_OUT
from ssl_framework.errors import require_between
from ssl_framework.evaluation.logistic import Logistic, require_classes
from ssl_framework.evaluation.saved_classifier import Fitted
from ssl_framework.evaluation.tasks import Task, task_for
from ssl_framework.evaluation.tasks.classify import Classify
from ssl_framework.evaluation.tasks.multi_label import MultiLabel
from ssl_framework.options import takes
from ssl_framework.reports.embeddings import Embeddings
from ssl_framework.reports.evaluation import Scores, TaskScores, pictured_mistakes
from ssl_framework.reports.groups import pictured_groups
from ssl_framework.reports.multi_label import MultiLabelScores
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
    **options: Unpack[FeatureOptions],
) -> Scores | MultiLabelScores:
    """Score a frozen encoder on labelled images, and fit a linear classifier for `predict`.

    If an image can have several classes, the score is the mean average precision.

    Args:
        encoder: A run, checkpoint or export, hf/OWNER/NAME, a pretrained timm/NAME, or another project's checkpoint.
        data: Labelled images: a dataset's name, a folder, a manifest, an array file or tar shards.
        features: In place of an encoder and images: the result of `embed`, or its .npz file.
        out: A folder for evaluation.json, evaluation.html and the classifier.
        split: The part to test on. By default val, or else test, or else a held-out tenth.
        max_samples: The most images to take from each split. By default all.
        seed: Decides the subsets of labels and the folds.
        checks: Check the data for copies, shift and wrong labels.
    """
    require_between(0, seed=seed)
    require_embedded(features)
    device, folder = choose_device(options.get("device")), None if out is None else writable_folder(out)
    source = open_one(encoder, features, Images(data, options, split, max_samples, any_task=True))
    assert isinstance(source, OfImages)
    require_classes(len(source.splits.classes))
    task, labelled = task_for(source.splits), source.labelled()
    evaluation, splits = task.assess(labelled, seed, device, checks), labelled.splits
    fitted = None
    if isinstance(source, Encoding):
        fitted = fitted_from(source, source.network, task, evaluation.classifier, splits)
    return _OWN_REPORTS.get(type(task), TaskScores)(
        encoder=source.name,
        data=source.data,
        split=splits.val_part,
        image_size=fitted and fitted.encoder.size,
        **evaluation.scores,
        _evaluation=evaluation,
        _fitted=fitted,
        _mistakes=pictured_mistakes(evaluation, splits),
        _groups=pictured_groups(
            labelled.rows, [splits.train, splits.val], splits.classes if splits.label_sets is None else []
        ),
    )._saved_to(folder)


def fitted_from(
    source: Encoding, network: Backbone, task: Task, head: Logistic, splits: Splits | None = None
) -> Fitted:
    """A classifier that reads images as `source` did. It records the images that `splits` held out."""
    images, classes = source.images, list(source.splits.classes)
    held_out = record_of_images(splits.val) if splits and splits.val_part == HELD_OUT else None
    return Fitted(source.reading_alike(network), [head], classes, images.identity, images.by_name, task, held_out)
