"""`predict`: the class, or the classes, of each image."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, compress

import numpy as np
import torch

from ssl_framework.api.inputs import Images, choose_device, open_encoder
from ssl_framework.api.multi_label import MultiLabelScores
from ssl_framework.api.results import Place, Result, writable_file
from ssl_framework.api.scoring import Scores
from ssl_framework.data.loader import loader_for
from ssl_framework.data.sources import Source
from ssl_framework.data.sources.columns import Column, Table
from ssl_framework.errors import InputError
from ssl_framework.evaluation import formats
from ssl_framework.evaluation.features import encoded_batches
from ssl_framework.evaluation.saved_classifier import Fitted, read_classifier
from ssl_framework.storage.atomic import replacing

_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Predictions(Result):
    """The result of `predict`, with a row for each image.

    Attributes:
        paths: Each image's absolute path, or its position if it has no file of its own.
        classes: The name of the class that each is given. A multi-label classifier's are joined by "|".
        confidences: (N,) probabilities that those are right.
        probabilities: From a multi-label classifier: each class's (N,) probabilities, by its name.
    """

    paths: list[str]
    classes: list[str]
    confidences: np.ndarray
    probabilities: dict[str, np.ndarray] | None = None

    def save(self, out: Place) -> None:
        """Write a .csv file."""
        each = self.probabilities or {}
        rows = (
            [formats.as_text(path), formats.as_text(name), share, *(f"{column[n]:.4f}" for column in each.values())]
            for n, (path, name, share) in enumerate(self._rows())
        )
        header = ["path", "class", "confidence", *(f"p({name})" for name in each)]
        with replacing(writable_file(out, [".csv"])) as partial:
            formats.write_csv(partial, header, rows, chain(self.paths, self.classes, each))

    def _rows(self, count: int | None = None) -> Iterator[tuple[str, str, str]]:
        shares = (f"{share:.4f}" for share in self.confidences[:count])
        return zip(self.paths[:count], self.classes[:count], shares, strict=True)

    def _counts(self) -> list[list[str]]:
        counts = {name: int((column > 0.5).sum()) for name, column in (self.probabilities or {}).items()}
        return [[name, f"{count:,}"] for name, count in Counter(counts or self.classes).most_common(2 * _SHOWN)]

    def _text(self) -> str:
        return formats.text_table(["Commonest classes", "Images"], self._counts())

    def _html(self) -> Iterator[str]:
        yield formats.table([f"The first of {len(self.paths):,} images", "Class", "Confidence"], self._rows(_SHOWN))
        yield formats.table(["Commonest classes", "Images"], self._counts())


def predict(
    classifier: Place | Scores | MultiLabelScores,
    data: Source,
    *,
    out: Place | None = None,
    split: str | None = None,
    crop_share: float | None = None,
    value_range: tuple[float, float] | None = None,
    path_column: Column | None = None,
    split_column: Column | None = None,
    image_folder: Place | None = None,
    data_root: Place | None = None,
    device: str | None = None,
) -> Predictions:
    """Label images with a classifier.

    Args:
        classifier: The result of `evaluate` or its folder, or a run of a linear or finetune recipe.
        data: A dataset's name, a folder, a manifest, an array file or tar shards.
        out: A .csv file for each image's path, class and confidence.
        split: Only this part of the data, such as train or test. By default all parts.
        crop_share: The share of an image's shorter side to keep, up to 1. By default the encoder's own.
        value_range: The values that become black and white in deep images. By default the encoder's own.
        path_column: A table's column of images, by title or number. By default its content decides.
        split_column: A table's column that says train, val or test.
        image_folder: The folder that has a table's images. By default the table's own.
        data_root: Where named datasets are kept. By default ~/.cache/ssl-framework.
        device: cpu, cuda, cuda:N or mps. By default a CUDA GPU if there is one.
    """
    file = None if out is None else writable_file(out, [".csv"], data)
    encoder, (head, *_), classes, *_, multi_label = open_classifier(classifier)
    network = open_encoder(encoder, crop_share=crop_share).to(choose_device(device))
    source = Images(
        data, False, value_range, data_root, split, table=Table(path_column, None, split_column, image_folder)
    )
    paths, outputs = list[str](), []
    for title, images in source.parts(network)[0].items():
        found, indices = [], []
        for features, own in encoded_batches(network, loader_for(network, images)):
            logits = head(features.values)
            found.append(logits.sigmoid() if multi_label else torch.stack(logits.softmax(1).max(1), 1))
            indices.append(own)
        ordered, order = torch.cat(indices).sort()
        paths += map(images.namer(title), ordered.tolist())
        outputs.append(torch.cat(found)[order])
    values = torch.cat(outputs).cpu().double().numpy()
    if multi_label:
        names = ["|".join(compress(classes, row)) for row in values > 0.5]
        each = dict(zip(classes, values.T, strict=True))
        result = Predictions(paths, names, np.maximum(values, 1 - values).prod(1), each)
    else:
        result = Predictions(paths, [classes[int(label)] for label in values[:, 1]], values[:, 0])
    if file is not None:
        result.save(file)
    return result


def open_classifier(source: object) -> Fitted:
    if isinstance(source, Scores | MultiLabelScores):
        if source._fitted is None:
            raise InputError("Those scores come from features, so they have no encoder. Evaluate an encoder.")
        return source._fitted
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A classifier is the result of `evaluate`, a run or a path, not a {type(source).__name__}.")
    return read_classifier(source)
