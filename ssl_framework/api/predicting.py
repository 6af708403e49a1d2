"""`predict`: a class for each image."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ssl_framework.api.inputs import Images, choose_device, open_encoder
from ssl_framework.api.results import Place, Result, writable_file
from ssl_framework.api.scoring import Scores
from ssl_framework.atomic import replacing
from ssl_framework.data.loader import loader_for
from ssl_framework.data.sources import Source
from ssl_framework.errors import InputError
from ssl_framework.evaluation import formats
from ssl_framework.evaluation.features import encoded_batches
from ssl_framework.evaluation.saved_classifier import Fitted, read_classifier

_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Predictions(Result):
    """The result of `predict`, with a row for each image.

    Attributes:
        paths: Each image's absolute path, or its position if it has no file of its own.
        classes: The name of the class that each is given.
        confidences: (N,) probabilities of those classes.
    """

    paths: list[str]
    classes: list[str]
    confidences: np.ndarray

    def save(self, out: Place) -> None:
        """Write a .csv file."""
        rows = ([formats.as_text(path), formats.as_text(name), share] for path, name, share in self._rows())
        with replacing(writable_file(out, [".csv"])) as partial:
            formats.write_csv(partial, ["path", "class", "confidence"], rows, chain(self.paths, self.classes))

    def _rows(self, count: int | None = None) -> Iterator[tuple[str, str, str]]:
        shares = (f"{share:.4f}" for share in self.confidences[:count])
        return zip(self.paths[:count], self.classes[:count], shares, strict=True)

    def _counts(self) -> list[list[str]]:
        return [[name, f"{count:,}"] for name, count in Counter(self.classes).most_common(2 * _SHOWN)]

    def _text(self) -> str:
        return formats.text_table(["Commonest classes", "Images"], self._counts())

    def _html(self) -> Iterator[str]:
        yield formats.table([f"The first of {len(self.paths):,} images", "Class", "Confidence"], self._rows(_SHOWN))
        yield formats.table(["Commonest classes", "Images"], self._counts())


def predict(
    classifier: Place | Scores,
    data: Source,
    *,
    out: Place | None = None,
    split: str | None = None,
    crop_share: float | None = None,
    value_range: tuple[float, float] | None = None,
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
        data_root: Where named datasets are kept. By default ~/.cache/ssl-framework.
        device: cpu, cuda or cuda:N. By default a GPU if there is one.
    """
    file = None if out is None else writable_file(out, [".csv"], data)
    encoder, (head, *_), classes, _ = open_classifier(classifier)
    network = open_encoder(encoder, crop_share=crop_share).to(choose_device(device))
    rows: list[tuple[str, str, float]] = []
    for title, images in Images(data, False, value_range, data_root, split).parts(network)[0].items():
        found: list[tuple[int, int, float]] = []
        for features, indices in encoded_batches(network, loader_for(network, images)):
            confidences, labels = head(features.values).softmax(1).max(1)
            found += zip(indices.tolist(), labels.tolist(), confidences.tolist(), strict=True)
        name = images.namer(title)
        rows += [(name(index), classes[label], share) for index, label, share in sorted(found)]
    paths, names, shares = map(list, zip(*rows, strict=True))
    result = Predictions(paths, names, np.array(shares))
    if file is not None:
        result.save(file)
    return result


def open_classifier(source: object) -> Fitted:
    if isinstance(source, Scores):
        if source._fitted is None:
            raise InputError("Those scores come from features, so they have no encoder. Evaluate an encoder.")
        return source._fitted
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A classifier is the result of `evaluate`, a run or a path, not a {type(source).__name__}.")
    return read_classifier(source)
