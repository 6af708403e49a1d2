"""`audit`, the `rrm` command: why a classifier does or doesn't generalise."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import torch

from ssl_framework.api.inputs import Encoder, Images, choose_device, name_of, open_encoder, several
from ssl_framework.api.labelled import (
    Labelled,
    arrays_reader,
    from_embeddings,
    from_images,
    is_embedded,
    title_of_features,
)
from ssl_framework.api.results import Place, Result, writable_folder
from ssl_framework.augment import SIMCLR_VIEWS, View
from ssl_framework.backbones import Backbone
from ssl_framework.console import announce
from ssl_framework.data import Splits
from ssl_framework.data.loader import loader_for
from ssl_framework.data.sources import Source
from ssl_framework.data.sources.columns import Column, Table
from ssl_framework.distributed import world_size
from ssl_framework.encoders import training_views
from ssl_framework.errors import InputError, require_positive, setting
from ssl_framework.evaluation import Audit, Gaps, encode, rrm_audit, rrm_audit_procedure
from ssl_framework.evaluation.chunks import float64_device
from ssl_framework.evaluation.descent import Training
from ssl_framework.evaluation.rrm import report
from ssl_framework.evaluation.rrm.audit import plan
from ssl_framework.evaluation.rrm.trials import require_size
from ssl_framework.evaluation.task import ARRAYS
from ssl_framework.seeding import derive_seed, seeded

_TRAININGS = ".partial.trainings"
_NOISE = ("eta", "trials", "noise", "seed")
_CLASSIFIER = ("classifier", "penalty", "hidden_dim", *(field.name for field in fields(Training)))
# Arguments, and the kinds of input of which they need at least one.
_NEEDS = {
    ("overrides",): ("recipe",),
    ("data", "max_samples", "value_range"): ("encoder", "recipe"),
    ("path_column", "label_column", "split_column", "image_folder"): ("data",),
    ("image_size", "backbone", "backbone_args", "crop_share", "copies"): ("encoder",),
}


@dataclass(frozen=True, eq=False, repr=False)
class Audits(Result):
    """The result of `audit`: an `Audit` for each input, by its name. It also has the first one's attributes."""

    by_name: dict[str, Audit]

    @property
    def gaps(self) -> Gaps:
        return next(iter(self.by_name.values())).gaps

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "by_name":
            raise AttributeError(name)
        return getattr(next(iter(self.by_name.values())), name)

    def save(self, out: Place) -> None:
        """Write rrm.json and report.html to a folder."""
        report.write_report(self.by_name, writable_folder(out))

    def _text(self) -> str:
        return "\n".join(report.summary(name, audit) for name, audit in self.by_name.items())

    def _html(self) -> Iterable[str]:
        return report.page_body(self.by_name)


def audit(
    encoder: Encoder | Sequence[Encoder] = (),
    data: Source | None = None,
    *,
    features: Place | Mapping[str, Any] | Sequence[Place | Mapping[str, Any]] = (),
    recipe: str | Sequence[str] = (),
    overrides: Mapping[str, Any] | Sequence[str] = (),
    out: Place | None = None,
    max_samples: int | None = None,
    eta: float = 0.05,
    trials: int = 20,
    noise: str = "other",
    seed: int = 0,
    classifier: str | None = None,
    penalty: float | None = None,
    optimizer: str | None = None,
    loss: str | None = None,
    lr: float | None = None,
    weight_decay: float | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    standardize: bool = False,
    hidden_dim: int | None = None,
    sweep_eta: Sequence[float] = (),
    copies: Sequence[int] = (),
    convergence: bool = False,
    random_labels: bool = False,
    margin: bool = False,
    refit: bool = False,
    checks: bool = True,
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
) -> Audits:
    """Split a classifier's generalization gap into robustness, rationality and memorization.

    Several encoders, features and recipes are shown side by side.

    Args:
        encoder: A run, checkpoint or export, hf/OWNER/NAME, a pretrained timm/NAME, or another project's checkpoint.
        data: Labelled images: a dataset's name, a folder, a manifest, an array file or tar shards.
        features: What `embed` gave, or an .npz or dict of train_features, train_labels, test_features and test_labels.
        recipe: A supervised or finetune recipe, which is trained again for each trial.
        overrides: Edits of the recipe's `model` and `trainer` settings, and of `data.batch_size`.
        out: A folder for rrm.json and report.html.
        max_samples: The most images to take from each split. By default all.
        eta: The share of labels to corrupt.
        trials: The number of noisy trials.
        noise: "other" moves a label to another class, and "uniform" draws from all classes.
        seed: Decides the noise and the augmentations.
        classifier: ridge, linear or mlp. By default ridge.
        penalty: For ridge: the penalty for each sample, on standardised features. By default 1e-4.
        optimizer: For linear and mlp: adam or sgd. By default adam.
        loss: For linear and mlp: cross_entropy or squared. By default cross_entropy.
        lr: For linear and mlp: the constant rate. By default 2e-4 for adam and 0.1 for sgd.
        weight_decay: For linear and mlp. By default 1e-6.
        epochs: For linear and mlp. By default 100.
        batch_size: For linear and mlp. By default 512.
        standardize: For linear and mlp: standardise the features first.
        hidden_dim: For mlp: the width of its hidden layer. By default 64.
        sweep_eta: Repeat the audit at these noise levels (the paper's Figure D.1).
        copies: Repeat it with this many augmented copies of each image (Figure 5).
        convergence: Show the bounds as trials accumulate (Figure D.2).
        random_labels: Fit fully random labels (Table D.1).
        margin: Compute the margin bound for least squares (Lemma F.1).
        refit: Refit with each test point under a random label (Theorem 3.2).
        checks: Check the data for copies, shift and wrong labels.
        image_size: The side of the images. By default the encoder's own.
        backbone: The network of another project's checkpoint, if its weights don't reveal it.
        backbone_args: Arguments of the network, such as {num_heads: 12}. mean and std replace its normalisation.
        crop_share: The share of an image's shorter side to keep, up to 1. By default the encoder's own.
        labels: Whether a folder's subfolders are classes. By default its layout decides.
        value_range: The values that become black and white in deep images. By default the encoder's own.
        path_column: A table's column of images, by title or number. By default its content decides.
        label_column: A table's column of labels. By default the one called label, class, category or target.
        split_column: A table's column that says train, val or test.
        image_folder: The folder that has a table's images. By default the table's own.
        data_root: Where named datasets are kept. By default ~/.cache/ssl-framework.
        device: cpu, cuda, cuda:N or mps. By default a CUDA GPU if there is one.
    """
    encoder, features, recipe, sweep_eta, copies = map(several, (encoder, features, recipe, sweep_eta, copies))
    features += [source for source in encoder if is_embedded(source)]
    encoder = [source for source in encoder if not is_embedded(source)]
    given = {name: value for name, value in locals().items() if _is_given(value)}
    _require_inputs(given)
    settings = plan(sweep_eta, copies, margin or refit, **{n: given.get(n) for n in (*_NOISE, *_CLASSIFIER)})
    table = Table(path_column, label_column, split_column, image_folder)
    images = Images(given.get("data", ""), labels, value_range, data_root, None, max_samples, table)
    images = images.split_as_for(*encoder)
    where, splits_by = choose_device(device), cache(images.labelled)
    folder = writable_folder(out) if out else None
    shared: dict[str, Any] = {"sweep_eta": sweep_eta, "convergence": convergence, "random_labels": random_labels}
    more: dict[str, Any] = {"copies": copies, "margin": margin, "refit": refit, "checks": checks}
    more["device"] = float64_device(where)

    def of_features(read: Callable[[], Mapping[str, Any]]) -> Audit:
        return rrm_audit(**read(), **shared, **more, **settings.recorded())

    # Every input is checked before the first one is audited.
    of_files = [(name, partial(of_features, read)) for name, read in map(_features_reader, features)]
    planned: list[tuple[str, Callable[[], Audit]]] = []
    networks = [open_encoder(source, image_size, backbone, backbone_args, crop_share) for source in encoder]
    for source, network in zip(encoder, networks, strict=True):
        splits = splits_by(images.decoding(network))
        require_size(len(splits.train), len(splits.classes), settings, sweep_eta, copies)
        read = partial(_encoded, source, network, splits, max(copies, default=0), seed, where)
        planned.append((name_of(source), partial(of_features, read)))
    planned += of_files
    kept: list[Path | None] = []
    for name in map(os.fspath, recipe):
        from ssl_framework.runs.retraining import recipe_procedure  # it imports Lightning, which takes seconds

        procedure, splits, digest = recipe_procedure(name, overrides, images.decoding, splits_by, seed, where)
        require_size(len(splits.train), len(splits.classes), settings, sweep_eta, ())
        own: dict[str, Any] = shared | {key: given[key] for key in _NOISE} | {"class_names": splits.classes}
        own["images"] = (splits.train, splits.val) if checks else None
        own["keep"] = folder / _TRAININGS / digest() if folder else None
        kept.append(own["keep"])
        planned.append((name, partial(rrm_audit_procedure, procedure, splits.train.labels, splits.val.labels, **own)))

    if folder and recipe:
        if (earlier := set((folder / _TRAININGS).glob("*"))) and earlier.isdisjoint(kept):
            announce("An earlier audit's trainings had another recipe or other images, so they aren't used.")
        announce(f"Finished trainings are kept. If this stops, repeat it with {setting('out', str(folder))} to go on.")
    result = Audits({})
    for name, run in planned:
        unique = next(n for n in (f"{name} ({i})" if i > 1 else name for i in count(1)) if n not in result.by_name)
        try:
            result.by_name[unique] = run()
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        except (KeyboardInterrupt, SystemExit):
            if folder:
                written = f"only {', '.join(result.by_name)}" if result.by_name else "no result of this audit"
                announce(f"Stopped. {folder} has {written}. To go on, repeat it with {setting('out', str(folder))}.")
            raise
        if folder:
            result.save(folder)  # each time, so that a later failure loses nothing
    if folder and recipe:  # the digest doesn't cover code, so a finished audit leaves nothing to go stale
        shutil.rmtree(folder / _TRAININGS, ignore_errors=True)
    return result


def _is_given(value: object) -> bool:
    return value is not None and value is not False and not (isinstance(value, list | tuple | dict) and not value)


def _require_inputs(given: Mapping[str, Any]) -> None:
    """Refuse a call with nothing to audit, or with an argument that would do nothing."""
    require_positive(image_size=given.get("image_size"))
    if not given.keys() & {"encoder", "features", "recipe"}:
        sources = f"{setting('data', 'D')} with {setting('encoder', 'E')} or {setting('recipe', 'R')}"
        raise InputError(f"There is nothing to audit. Give {setting('features', 'F.npz')}, or {sources}.")
    if "data" not in given and (kinds := sorted(given.keys() & {"encoder", "recipe"})):
        raise InputError(f"{setting(kinds[0])} needs labelled images. Add {setting('data')} with a folder or a name.")
    if "recipe" in given and world_size() > 1:
        raise InputError(f"{setting('recipe')} trains on one device. Start it without a launcher.")
    if {"copies", "features"} <= given.keys():
        raise InputError(f"{setting('copies')} augments images, and a features file has none. Give an encoder.")
    for names, needed in _NEEDS.items():
        if not given.keys() & needed and (idle := next((name for name in names if name in given), None)):
            idle = next(iter(given[idle])).partition("=")[0] if idle == "overrides" else idle
            raise InputError(f"{setting(idle)} goes with {setting(needed[0])}, and does nothing without one.")
    for name in (*_CLASSIFIER, "margin", "refit"):
        if name in given and not given.keys() & {"encoder", "features"}:
            raise InputError(f"{setting(name)} is for classifiers on frozen features. A recipe has its own settings.")


def _features_reader(source: Any) -> tuple[str, Callable[[], Mapping[str, Any]]]:
    if is_embedded(source):
        return title_of_features(source), lambda: _as_arguments(from_embeddings(source))
    return title_of_features(source), arrays_reader(source)


def _as_arguments(labelled: Labelled) -> dict[str, Any]:
    arrays = dict(zip(ARRAYS, (*labelled.train, *labelled.test), strict=True))
    return arrays | {"class_names": labelled.classes, "images": labelled.readable_images()}


def _encoded(
    source: Encoder, encoder: Backbone, splits: Splits, copies: int, seed: int, device: torch.device
) -> dict[str, Any]:
    size, total = encoder.to(device).image_size, len(splits.train) * (1 + copies) + len(splits.val)
    announce(f"Encoding {total:,} images at {size} px with {name_of(source)}.")
    arguments = _as_arguments(labelled := from_images(encoder, splits))
    if copies:
        augmented = arguments["augmented_features"] = torch.empty(copies, *labelled.train.values.shape)
        for copy, view in enumerate(islice(cycle(_full_size_views(source, size)), copies)):
            with seeded(seed, copy, device=device):
                batches = loader_for(encoder, splits.train, views=[view], seed=derive_seed(seed, copy))
                augmented[copy] = encode(encoder, batches, view).values
    encoder.cpu()
    return arguments


def _full_size_views(source: Encoder, size: int) -> list[View]:
    """The augmentations of pretraining, as in the paper. If they aren't known, SimCLR's."""
    if isinstance(source, str | os.PathLike):
        known = [View(**settings) for settings in training_views(source) or ()]
    else:
        known = list(getattr(source, "views", ()))
    views = [view for view in known if view.is_random] or known or SIMCLR_VIEWS
    return [replace(view, size=size) for view in views if view.size == views[0].size]
