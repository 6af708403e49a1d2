"""`predict`: a model's answer for each image."""

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, Unpack

import torch

from ssl_framework.api.inputs import Images, choose_device, open_classifier
from ssl_framework.api.options import FeatureOptions, PredictOptions
from ssl_framework.console import progress
from ssl_framework.data import Split
from ssl_framework.data.files import UnreadableImage
from ssl_framework.data.loader import loader_for
from ssl_framework.data.sources import Source
from ssl_framework.data.targets import SEGMENT
from ssl_framework.errors import InputError, setting
from ssl_framework.evaluation.features import encoded_batches
from ssl_framework.evaluation.saved_classifier import Fitted
from ssl_framework.evaluation.tasks import Answers
from ssl_framework.evaluation.tasks.image_task import ImageTask
from ssl_framework.evaluation.tasks.patch_task import PatchTask
from ssl_framework.options import takes
from ssl_framework.reports.evaluation import TaskScores
from ssl_framework.reports.predictions import Predictions, folder_beside, table_in, with_overlay
from ssl_framework.reports.result import writable_file
from ssl_framework.storage.locations import Place

_PICTURED = 4


@takes(PredictOptions)
def predict(
    classifier: Place | TaskScores,
    data: Source,
    *,
    out: Place | None = None,
    split: str | None = None,
    tiled: bool | None = None,
    **options: Unpack[PredictOptions],
) -> Predictions:
    """Give each image its class, its amount, its mask or its anomaly score.

    Args:
        classifier: The result of `learn` or `evaluate` or its folder, or a run of a linear or finetune recipe.
        data: A dataset's name, a folder, a manifest, an array file, tar shards, an image or a list of images.
        out: A .csv file for each image's path and answer. Masks and heat maps go to a folder beside it.
        split: Only this part of the data, such as train or test. By default all parts.
        tiled: Whether to segment a large image in tiles, or shrink it. By default what looks more like training.
    """
    file = None if out is None else writable_file(table_in(out), [".csv"], data)
    images = Images(data, FeatureOptions(**options, labels=False), split)
    fitted = open_classifier(classifier, images.options)
    is_dense, device = isinstance(fitted.task, PatchTask), choose_device(options.get("device"))
    if out is not None and not is_dense:  # only masks and maps need a folder
        writable_file(out, [".csv"])
    elif file:
        folder_beside(file, "mask" if fitted.task.name == SEGMENT else "map")
    if tiled is not None and fitted.task.name != SEGMENT:
        raise InputError(f"{setting('tiled')} is for a model that segments. Leave it out.")
    parts, _ = images.parts(fitted.encoder.to(device))
    paths, columns = list[str](), defaultdict[str, list[Any]](list)
    for title, part in parts.items():
        positions, own = list[int](), defaultdict[str, list[Any]](list)
        for some, answers in _of_patches(fitted, part, tiled) if is_dense else _of_images(fitted, part):
            positions += some
            for name, values in answers.items():
                own[name] += list(values)
        order = sorted(range(len(positions)), key=positions.__getitem__)
        paths += map(part.namer(title), sorted(positions))
        for name, values in own.items():
            columns[name] += map(values.__getitem__, order)
    return Predictions.of(paths, columns, fitted.classes)._saved_to(file)


def _of_images(fitted: Fitted, images: Split) -> Iterator[tuple[list[int], Answers]]:
    """Batches of the positions of the images that can be read, with their answers."""
    assert isinstance(fitted.task, ImageTask)
    for features, indices in encoded_batches(fitted.encoder, loader_for(fitted.encoder, images)):
        marks = {"unfamiliar": fitted.familiar.are_strange(features.values).tolist()} if fitted.familiar else {}
        yield indices.tolist(), {**fitted.task.answers(fitted.heads[0](features.values), fitted.classes), **marks}


@torch.no_grad()
def _of_patches(fitted: Fitted, images: Split, tiled: bool | None) -> Iterator[tuple[list[int], Answers]]:
    """One image at a time, as each answer has its image's size."""
    assert isinstance(fitted.task, PatchTask)
    head, read = (
        deepcopy(fitted.heads[0]).to(fitted.encoder.mean.device),
        images.store.reader(torch.arange(len(images))),
    )
    for position in progress(range(len(images)), "Predicting"):
        if isinstance(picture := read(position), UnreadableImage):
            images.skipped.add([picture])
        else:
            answers = fitted.task.answers(fitted.encoder, head, picture, tiled)
            yield [position], with_overlay(answers, picture, is_shown=position < _PICTURED)
