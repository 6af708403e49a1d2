"""`predict`: the class, or the classes, of each image."""

from typing import Unpack

import numpy as np
import torch

from ssl_framework.api.inputs import Images, choose_device, open_classifier
from ssl_framework.api.options import FeatureOptions, PredictOptions
from ssl_framework.data import Split
from ssl_framework.data.loader import loader_for
from ssl_framework.data.sources import Source
from ssl_framework.evaluation.features import encoded_batches
from ssl_framework.evaluation.saved_classifier import Fitted
from ssl_framework.evaluation.tasks import Answers
from ssl_framework.options import takes
from ssl_framework.reports.evaluation import TaskScores
from ssl_framework.reports.predictions import Predictions
from ssl_framework.reports.result import writable_file
from ssl_framework.storage.locations import Place


@takes(PredictOptions)
def predict(
    classifier: Place | TaskScores,
    data: Source,
    *,
    out: Place | None = None,
    split: str | None = None,
    **options: Unpack[PredictOptions],
) -> Predictions:
    """Label images with a classifier.

    Args:
        classifier: The result of `learn` or `evaluate` or its folder, or a run of a linear or finetune recipe.
        data: A dataset's name, a folder, a manifest, an array file, tar shards, an image or a list of images.
        out: A .csv file for each image's path, class and confidence.
        split: Only this part of the data, such as train or test. By default all parts.
    """
    file = None if out is None else writable_file(out, [".csv"], data)
    images = Images(data, FeatureOptions(**options, labels=False), split)
    fitted = open_classifier(classifier, images.options)
    parts, _ = images.parts(fitted.encoder.to(choose_device(options.get("device"))))
    paths, answers, marks = list[str](), [], list[bool]()
    for title, part in parts.items():
        positions, of_part, are_strange = _answers(fitted, part)
        paths += map(part.namer(title), positions)
        answers.append(of_part)
        marks += are_strange
    names, confidences, probabilities = Answers.join(answers)
    by_class = None if probabilities is None else dict(zip(fitted.classes, probabilities.T, strict=True))
    unfamiliar = np.array(marks) if fitted.familiar else None
    return Predictions(paths, names, confidences, by_class, unfamiliar)._saved_to(file)


def _answers(fitted: Fitted, images: Split) -> tuple[list[int], Answers, list[bool]]:
    """The positions of the images that can be read, in order, the answers for them, and which are unfamiliar."""
    batches, indices, marks = [], [], []
    for features, own in encoded_batches(fitted.encoder, loader_for(fitted.encoder, images)):
        batches.append(fitted.task.answers(fitted.heads[0](features.values), fitted.classes))
        indices.append(own)
        marks.append(fitted.familiar.are_strange(features.values) if fitted.familiar else own < 0)
    positions, order = torch.cat(indices).sort()
    return positions.tolist(), Answers.join(batches).rows(order.tolist()), torch.cat(marks)[order].tolist()
