"""`evaluate`: how well a frozen encoder's features classify."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ssl_framework.api.inputs import Encoder, Images, choose_device, loader_for, name_of, open_encoder
from ssl_framework.api.results import Place, Result, writable_folder
from ssl_framework.data.sources import Source
from ssl_framework.errors import require_between
from ssl_framework.evaluation import Evaluation, encode, evaluate_features, formats, scores_report
from ssl_framework.evaluation.saved_classifier import Fitted, save_classifier
from ssl_framework.evaluation.scores import require_classes


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Result):
    """The result of `evaluate`, with the keys of evaluation.json as attributes. It also serves as a classifier."""

    encoder: str
    data: str
    split: str
    image_size: int
    linear_top1: float
    linear_top1_interval: list[float]
    linear_top5: float
    balanced_accuracy: float
    penalty: float
    knn_top1: float
    mean_classifier_top1: float
    within_class_variance: float
    fisher_ratio: dict[str, float]
    rankme: float
    by_label_share: list[dict[str, float]]
    cross_validation: dict[str, Any] | None
    train_samples: int
    test_samples: int
    seed: int
    classes: list[str]
    class_accuracy: list[float]
    confusion: list[list[int]]
    _evaluation: Evaluation
    _fitted: Fitted
    format = scores_report.FORMAT

    def save(self, out: Place) -> None:
        """Write evaluation.json, evaluation.html and classifier/ to a folder."""
        folder, (encoder, (head,), classes, data) = writable_folder(out), self._fitted
        scores_report.write_evaluation(self._evaluation, self._about(), folder)
        save_classifier(folder, open_encoder(encoder), head, classes, data if isinstance(data, str) else "")

    def _about(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("encoder", "data", "split", "image_size")}

    def _text(self) -> str:
        table = formats.text_table(scores_report.HEADER, scores_report.summary_rows(vars(self)), text_columns=2)
        return f"{scores_report.setup(vars(self), self.split)}\n{table}"

    def _html(self) -> Iterable[str]:
        return scores_report.page_body(self._evaluation, self._about())


def evaluate(
    encoder: Encoder,
    data: Source,
    *,
    out: Place | None = None,
    split: str | None = None,
    max_samples: int | None = None,
    seed: int = 0,
    image_size: int | None = None,
    backbone: str | None = None,
    labels: bool | None = None,
    value_range: tuple[float, float] | None = None,
    data_root: Place | None = None,
    device: str | None = None,
) -> Scores:
    """Score a frozen encoder on labelled images, and fit a linear classifier for `predict`.

    Args:
        encoder: A run, checkpoint or export, a pretrained timm/NAME, or another project's checkpoint.
        data: Labelled images: a dataset's name, a folder, a manifest, an array file or tar shards.
        out: A folder for evaluation.json, evaluation.html and the classifier.
        split: The part to test on. By default val, or else test, or else a held-out tenth.
        max_samples: The most images to take from each split. By default all.
        seed: Decides the subsets of labels and the folds.
        image_size: The side of the images. By default the encoder's own.
        backbone: The network of another project's checkpoint, if its weights don't reveal it.
        labels: Whether a folder's subfolders are classes. By default its layout decides.
        value_range: The values that become black and white in deep images. By default the encoder's own.
        data_root: Where named datasets are kept. By default ~/.cache/ssl-framework.
        device: cpu, cuda or cuda:N. By default a GPU if there is one.
    """
    require_between(0, seed=seed)
    images, where = Images(data, labels, value_range, data_root, split, max_samples), choose_device(device)
    folder = None if out is None else writable_folder(out)
    network = open_encoder(encoder, image_size, backbone).to(where)
    decoding = images.decoding(network)
    network.value_range = list(decoding.value_range or ()) or None  # so that the classifier reads images the same way
    splits = images.labelled(decoding)
    require_classes(len(splits.classes))
    train, test = (encode(network, loader_for(network, part)).to(where) for part in (splits.train, splits.val))
    evaluation = evaluate_features(train, test, splits.classes, seed)
    fitted = Fitted(network.cpu(), [evaluation.classifier], list(splits.classes), images.identity)
    about = name_of(encoder), images.title, splits.val_part, network.image_size
    result = Scores(*about, **evaluation.scores, _evaluation=evaluation, _fitted=fitted)
    if folder is not None:
        result.save(folder)
    return result
