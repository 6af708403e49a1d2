"""`compare`: which of several encoders suits one dataset best."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from ssl_framework.api.embedding import Embeddings
from ssl_framework.api.inputs import Encoder, Images, choose_device, name_of, open_encoder, several
from ssl_framework.api.labelled import Labelled, from_embeddings, from_images, is_embedded, title_of_features
from ssl_framework.api.results import Place, Result, writable_folder
from ssl_framework.backbones import Backbone
from ssl_framework.console import announce
from ssl_framework.data import Splits
from ssl_framework.data.loader import batch_size_for
from ssl_framework.data.sources import Source
from ssl_framework.data.sources.columns import Column, Table
from ssl_framework.encoders.load import own_checkpoint
from ssl_framework.errors import InputError, require_between, require_positive, setting
from ssl_framework.evaluation import Features, formats
from ssl_framework.evaluation.chunks import float64_device
from ssl_framework.evaluation.comparison import FOLDS, MIN_IMAGES, accuracy, cross_validated_hits, paired_difference
from ssl_framework.storage.checkpoint import HEADER, RUN

COLUMNS = ("Encoder", "Accuracy", "Against the first", "Parameters", "Size", "Images/s")
_WORTH_SWITCHING = 1.5  # times as fast; smaller differences may be the noise of the timing
_TIMING_SECONDS = 0.5


@dataclass(frozen=True)
class Contender:
    """One encoder of a `Comparison`. A features file has no parameters, image size or speed.

    Attributes:
        name: As it was given.
        difference: Its accuracy less that of the most accurate encoder.
        interval: The 95% interval of that difference.
        images_per_second: The speed of the network alone, on the device that was used.
    """

    name: str
    accuracy: float
    difference: float
    interval: list[float]
    dim: int
    parameters: int | None = None
    image_size: int | None = None
    images_per_second: float | None = None

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """The result of `compare`, with the keys of comparison.json as attributes. `encoders` has the best first."""

    encoders: list[Contender]
    recommended: str
    recommendation: str
    data: str
    samples: int
    classes: list[str]
    folds: int
    repeats: int
    seed: int
    device: str
    cautions: list[str]

    def save(self, out: Place) -> None:
        """Write comparison.json and comparison.html to a folder."""
        folder = writable_folder(out)
        formats.write_json(folder / "comparison.json", self._content() | {"encoders": list(map(asdict, self.encoders))})
        formats.write_page(folder / "comparison.html", "Comparison of encoders", self._html())

    def _text(self) -> str:
        return "\n".join(
            [self._setup(), formats.text_table(COLUMNS, self._rows()), self.recommendation, *self.cautions]
        )

    def _html(self) -> Iterator[str]:
        yield formats.text("h2", self.data)
        yield formats.text("p", self.recommendation, "finding")
        yield from (formats.text("p", caution) for caution in self.cautions)
        yield formats.table(COLUMNS, self._rows())
        yield formats.image(_figure(self.encoders), "Each encoder's accuracy, with the interval of its difference")
        yield formats.text("p", self._setup(), "note")

    def _setup(self) -> str:
        return (
            f"A linear probe on {self.samples:,} images in {len(self.classes):,} classes, by {self.repeats} x "
            f"{self.folds}-fold cross-validation. Ranges are 95% intervals. Speeds are on {self.device}."
        )

    def _rows(self) -> Iterator[list[str]]:
        for place, each in enumerate(self.encoders):
            points = (100 * value for value in (each.difference, *each.interval))
            against = "{:+.1f} ({:+.1f} to {:+.1f})".format(*points) if place else ""
            network = ["", "", ""]
            if each.parameters is not None:
                network = [f"{each.parameters / 1e6:.3g}M", f"{each.image_size} px", f"{each.images_per_second:,.0f}"]
            yield [each.name, f"{each.accuracy:.1%}", against, *network]


def compare(
    encoder: Sequence[Encoder | Embeddings] = (),
    data: Source | None = None,
    *,
    features: Sequence[Place | Embeddings] = (),
    out: Place | None = None,
    split: str | None = None,
    max_samples: int = 2000,
    repeats: int = 5,
    seed: int = 0,
    image_size: int | None = None,
    backbone: str | None = None,
    backbone_args: dict[str, Any] | None = None,
    crop_share: float | None = None,
    labels: bool | None = None,
    value_range: tuple[float, float] | None = None,
    path_column: Column | None = None,
    label_column: Column | None = None,
    split_column: Column | None = None,
    image_folder: Place | None = None,
    data_root: Place | None = None,
    device: str | None = None,
) -> Comparison:
    """Rank encoders by the cross-validated accuracy of a linear probe on your labelled images.

    Args:
        encoder: Runs, checkpoints or exports, hf/OWNER/NAME, pretrained timm/NAME, or other projects' checkpoints.
        data: Labelled images: a dataset's name, a folder, a manifest, an array file or tar shards.
        features: Results of `embed` for the same images, or their .npz files.
        out: A folder for comparison.json and comparison.html.
        split: Use only this part, such as val or test. By default the training and validation images together.
        max_samples: The most images to take from each split.
        repeats: How often to repeat the cross-validation, with new folds.
        seed: Decides the folds.
        image_size: The side of the images, for every encoder. By default each one's own.
        backbone: The network of another project's checkpoint, if its weights don't reveal it.
        backbone_args: Arguments of every network, such as {num_heads: 12}. mean and std replace the normalisation.
        crop_share: The share of an image's shorter side to keep, up to 1. By default each encoder's own.
        labels: Whether a folder's subfolders are classes. By default its layout decides.
        value_range: The values that become black and white in deep images. By default each encoder's own.
        path_column: A table's column of images, by title or number. By default its content decides.
        label_column: A table's column of labels. By default the one called label, class, category or target.
        split_column: A table's column that says train, val or test.
        image_folder: The folder that has a table's images. By default the table's own.
        data_root: Where named datasets are kept. By default ~/.cache/ssl-framework.
        device: cpu, cuda, cuda:N or mps. By default a CUDA GPU if there is one.
    """
    require_between(0, seed=seed)
    require_positive(repeats=repeats)
    if not (sources := [*several(encoder), *several(features)]):
        raise InputError(f"There is nothing to compare. Give {setting('encoder')} two or more encoders.")
    embedded = [is_embedded(source) or place >= len(several(encoder)) for place, source in enumerate(sources)]
    if data is None and not all(embedded):
        raise InputError(f"Encoders need labelled images. Add {setting('data')} with a folder or a name.")
    table = Table(path_column, label_column, split_column, image_folder)
    images = Images("" if data is None else data, labels, value_range, data_root, split, max_samples, table)
    where, folder = choose_device(device), None if out is None else writable_folder(out)
    # Every input is opened before the first one is run.
    options = image_size, backbone, backbone_args, crop_share
    opened = [
        from_embeddings(source, split, max_samples, pooled=True) if is_features else open_encoder(source, *options)
        for source, is_features in zip(sources, embedded, strict=True)
    ]
    names = [(title_of_features if is_f else name_of)(s) for s, is_f in zip(sources, embedded, strict=True)]
    names = [f"{name} ({place})" if names.count(name) > 1 else name for place, name in enumerate(names, start=1)]
    splits_by, results, first = cache(partial(images.labelled, pooled=True)), [], None
    for name, each in zip(names, opened, strict=True):
        facts: dict[str, Any] = {}
        if isinstance(each, Backbone):
            splits = _only_test(splits_by(images.decoding(each)), split)
            announce(f"Encoding with {name}, at {each.image_size} px.")
            facts = _facts(each.to(where))
            network, each = each, from_images(each, splits)
            network.cpu()
        pooled = each.test if split else Features.join([each.train, each.test])
        first = first or (each, pooled.labels)
        _require_same_images(name, names[0], each, pooled.labels, *first)
        hits = cross_validated_hits(pooled.to(float64_device(where)), repeats, seed)
        results.append((name, hits, facts | {"dim": pooled.values.shape[1]}))
    assert first is not None
    ranked = _ranked(results)
    seen = [name for name, source in zip(names, sources, strict=True) if not split and _trained_on(source, images)]
    fix = f"For a fair figure, use {setting('split')} with a part that it hasn't seen."
    cautions = [f"{name} was trained on these images, which may flatter it. {fix}" for name in seen]
    about = images.title or names[0], len(first[1]), list(first[0].classes), FOLDS, repeats, seed, str(where)
    recommended, recommendation = _recommend(ranked)
    result = Comparison(ranked, recommended, recommendation, *about, cautions)
    if folder is not None:
        result.save(folder)
    return result


def _only_test(splits: Splits, split: str | None) -> Splits:
    """With a `split`, the training images aren't used, so only one of them is encoded."""
    return Splits(splits.train.sample(1), splits.val, splits.classes, val_part=splits.val_part) if split else splits


def _require_same_images(name: str, other: str, own: Labelled, labels: Tensor, first: Labelled, known: Tensor) -> None:
    if len(labels) < MIN_IMAGES:
        raise InputError(f"There are {len(labels)} labelled images, and a comparison needs {MIN_IMAGES}. Label more.")
    paths = ([Path(each.images[1].store.name(n)) for n in range(len(each.test.labels))] for each in (own, first))
    are_others = any(a.is_file() and b.is_file() and not a.samefile(b) for a, b in zip(*paths, strict=False))
    if list(own.classes) != list(first.classes) or not torch.equal(labels, known) or are_others:
        raise InputError(f"{name} and {other} aren't of the same labelled images. Embed the same data with each.")


@torch.no_grad()
def _facts(encoder: Backbone) -> dict[str, Any]:
    size = encoder.image_size
    images = encoder.mean.new_full((batch_size_for(encoder), encoder.channels, size, size), 0.5)
    encoder(images)  # the first pass is slower
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < _TIMING_SECONDS:
        count += len(encoder(images).cpu())
    parameters = sum(parameter.numel() for parameter in encoder.parameters())
    return {"parameters": parameters, "image_size": size, "images_per_second": count / seconds}


def _ranked(results: list[tuple[str, Tensor, dict[str, Any]]]) -> list[Contender]:
    results = sorted(results, key=lambda result: -accuracy(result[1]))
    gaps = [paired_difference(hits, results[0][1]) if n else (0.0, 0.0, 0.0) for n, (_, hits, _) in enumerate(results)]
    return [
        Contender(name, accuracy(hits), mean, interval, **facts)
        for (name, hits, facts), (mean, *interval) in zip(results, gaps, strict=True)
    ]


def _recommend(ranked: list[Contender]) -> tuple[str, str]:
    """The most accurate encoder, unless one that can't be told from it is much faster."""
    best, *others = ranked
    if not (close := [each for each in others if each.interval[1] >= 0]):
        return best.name, f"Use {best.name}" + (": it is clearly the most accurate." if others else ", the only one.")
    fastest = max(close, key=lambda each: each.images_per_second or 0)
    gain = (fastest.images_per_second or 0) / (best.images_per_second or float("inf"))
    if gain >= _WORTH_SWITCHING:
        return fastest.name, (
            f"Use {fastest.name}: it is {gain:.1f} times as fast as {best.name}, and these labels can't tell them "
            f"apart. It could still be up to {-100 * fastest.interval[0]:.1f} points less accurate."
        )
    rivals = " or ".join(each.name for each in close)
    return best.name, f"Use {best.name}: it scores highest, though these labels can't tell it from {rivals}."


def _trained_on(source: Any, images: Images) -> bool:
    if not isinstance(source, str | os.PathLike) or is_embedded(source):
        return False
    checkpoint = own_checkpoint(source)
    settings, is_classifier = checkpoint.get(RUN, {}).get("settings", {}), "heads" in checkpoint.get(HEADER, {})
    learnt_from = (is_classifier and settings.get("data.labelled")) or settings.get("data.source")
    return isinstance(images.identity, str) and images.identity == learnt_from


def _figure(ranked: Sequence[Contender]) -> Figure:
    figure = Figure(figsize=(9.5, 1.1 + 0.45 * len(ranked)), layout="constrained")
    axes, best = figure.subplots(), ranked[0].accuracy
    axes.axvline(best, color="grey", lw=1, ls=":")
    for place, each in enumerate(ranked):
        axes.plot([best + end for end in each.interval], [place, place], color="#0072b2")
        axes.plot(each.accuracy, place, "o", color="#0072b2")
    names = [each.name if len(each.name) <= 40 else f"...{each.name[-37:]}" for each in ranked]
    axes.set_yticks(range(len(ranked)), names, parse_math=False)
    axes.set(ylim=(len(ranked) - 0.5, -0.5), xlabel="Accuracy. A bar that reaches the dotted line is a tie")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure
