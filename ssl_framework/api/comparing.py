"""`compare`: which of several encoders suits one dataset best."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from ssl_framework.api.features import Encoding, OfImages, is_embedded, open_features, require_embedded
from ssl_framework.api.inputs import Encoder, Images, choose_device, several
from ssl_framework.api.options import FeatureOptions
from ssl_framework.console import announce
from ssl_framework.data import Split
from ssl_framework.data.sources import Source
from ssl_framework.errors import InputError, require_between, require_positive, setting
from ssl_framework.evaluation import Features
from ssl_framework.evaluation.chunks import float64_device
from ssl_framework.evaluation.comparison import MIN_IMAGES, cross_validated_hits
from ssl_framework.evaluation.folds import FOLDS
from ssl_framework.evaluation.ranking import Contender, ranked, recommend, size_and_speed
from ssl_framework.options import takes
from ssl_framework.reports.comparison import Comparison
from ssl_framework.reports.embeddings import Embeddings
from ssl_framework.reports.result import writable_folder
from ssl_framework.storage.locations import Place

__all__ = ["Comparison", "Contender", "compare"]


@takes(FeatureOptions)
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
    **options: Unpack[FeatureOptions],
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
    """
    require_between(0, seed=seed)
    require_positive(repeats=repeats)
    encoders, stored = several(encoder), several(features)
    if not (encoders or stored):
        raise InputError(f"There is nothing to compare. Give {setting('encoder')} two or more encoders.")
    if data is None and not all(map(is_embedded, encoders)):
        raise InputError(f"Encoders need labelled images. Add {setting('data')} with a folder or a name.")
    require_embedded(*stored)
    device, folder = choose_device(options.get("device")), None if out is None else writable_folder(out)
    images = Images(data, options, split, max_samples, pooled=True)
    sources = _by_name([each for each in open_features(encoders, stored, images) if isinstance(each, OfImages)])
    classes = {name: list(source.splits.classes) for name, source in sources.items()}  # bad data is refused up front

    entries, first = [], None
    for name, source in sources.items():
        pooled, tested, facts = _pooled(name, source, only_test=bool(split))
        own = _Rows(name, classes[name], pooled.labels, tested)
        _require_same_images(own, first := first or own)
        entries.append((name, cross_validated_hits(pooled.to(float64_device(device)), repeats, seed), facts))
    assert first is not None
    contenders = ranked(entries)
    return Comparison(
        contenders,
        *recommend(contenders),
        data=images.title or first.name,
        samples=len(first.labels),
        classes=first.classes,
        folds=FOLDS,
        repeats=repeats,
        seed=seed,
        device=str(device),
        cautions=[] if split else _cautions(sources, images),
    )._saved_to(folder)


class _Rows(NamedTuple):
    """What shows whether two inputs are of the same images."""

    name: str
    classes: list[str]
    labels: Tensor
    tested: Split


def _by_name(sources: Sequence[OfImages]) -> dict[str, OfImages]:
    names = [source.name for source in sources]
    unique = (f"{name} ({place})" if names.count(name) > 1 else name for place, name in enumerate(names, start=1))
    return dict(zip(unique, sources, strict=True))


def _pooled(name: str, source: OfImages, only_test: bool) -> tuple[Features, Split, dict[str, Any]]:
    """The features to cross-validate, the test images among their rows, and the fields of the `Contender`."""
    facts = {}
    if isinstance(source, Encoding):
        announce(f"Encoding with {name}, at {source.network.image_size} px.")
        with source.on_device() as network:
            facts = size_and_speed(network)
    sides = [source.splits.val] if only_test else [source.splits.train, source.splits.val]
    features, images = zip(*map(source.features_of, sides), strict=True)
    pooled = Features.join(features)
    return pooled, images[-1], facts | {"dim": pooled.values.shape[1]}


def _require_same_images(own: _Rows, first: _Rows) -> None:
    if (count := len(own.labels)) < MIN_IMAGES:
        raise InputError(f"There are {count} labelled images, and a comparison needs {MIN_IMAGES}. Label more.")
    paths = ([Path(each.tested.store.name(row)) for row in range(len(each.tested))] for each in (own, first))
    are_others = any(a.is_file() and b.is_file() and not a.samefile(b) for a, b in zip(*paths, strict=False))
    if own.classes != first.classes or not torch.equal(own.labels, first.labels) or are_others:
        fix = "Embed the same data with each."
        raise InputError(f"{own.name} and {first.name} aren't of the same labelled images. {fix}")


def _cautions(sources: dict[str, OfImages], images: Images) -> list[str]:
    fix = f"For a fair figure, use {setting('split')} with a part that it hasn't seen."
    return [
        f"{name} was trained on these images, which may flatter it. {fix}"
        for name, source in sources.items()
        if isinstance(source, Encoding) and images.is_same(source.encoder.trained_on)
    ]
