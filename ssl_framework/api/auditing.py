"""`audit`, the `rrm` command: why a classifier does or doesn't generalise."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor

from ssl_framework.api.features import Encoding, FourArrays, OfImages, Stored, is_embedded, open_features
from ssl_framework.api.inputs import Encoder, Images, choose_device, several
from ssl_framework.api.options import (
    AuditOptions,
    ClassifierOptions,
    EncoderOptions,
    ExperimentOptions,
    FrozenExperimentOptions,
    NoiseOptions,
)
from ssl_framework.augment import SIMCLR_VIEWS, View
from ssl_framework.console import announce
from ssl_framework.data import Split
from ssl_framework.data.loader import loader_for
from ssl_framework.data.sources import Source
from ssl_framework.distributed import world_size
from ssl_framework.errors import InputError, setting
from ssl_framework.evaluation import Audit, encode, rrm_audit, rrm_audit_procedure
from ssl_framework.evaluation.arrays import ARRAYS
from ssl_framework.evaluation.chunks import float64_device
from ssl_framework.evaluation.rrm.audit import plan
from ssl_framework.evaluation.rrm.trials import require_size
from ssl_framework.options import given, options_of, takes
from ssl_framework.reports.audit import Audits
from ssl_framework.reports.result import writable_folder
from ssl_framework.seeding import derive_seed, seeded
from ssl_framework.storage.locations import Place, Table
from ssl_framework.threads import threads_for
from ssl_framework.types import in_pixels

_TRAININGS = ".partial.trainings"
# Arguments, and the kinds of input of which they need at least one.
_NEEDS = {
    ("overrides",): ("recipe",),
    ("data", "max_samples", "value_range"): ("encoder", "recipe"),
    (*options_of(Table),): ("data",),
    (*options_of(EncoderOptions), "copies"): ("encoder",),
}


@takes(AuditOptions)
def audit(
    encoder: Encoder | Sequence[Encoder] = (),
    data: Source | None = None,
    *,
    features: Stored | Sequence[Stored] = (),
    recipe: str | Sequence[str] = (),
    overrides: Mapping[str, Any] | Sequence[str] = (),
    out: Place | None = None,
    max_samples: int | None = None,
    checks: bool = True,
    **options: Unpack[AuditOptions],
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
        checks: Check the data for copies, shift and wrong labels.
    """
    encoders = [each for each in several(encoder) if not is_embedded(each)]
    stored, recipes = [*several(features), *filter(is_embedded, several(encoder))], several(recipe)
    etas = options["sweep_eta"] = several(options["sweep_eta"])
    copies = options["copies"] = several(options["copies"])
    asked = _asked(**options, max_samples=max_samples, overrides=overrides)
    _require_inputs(asked | _asked(encoder=encoders, features=stored, recipe=recipes, data=data))
    of_any = given(asked, NoiseOptions) | given(asked, ExperimentOptions)
    of_frozen = of_any | given(asked, ClassifierOptions) | given(asked, FrozenExperimentOptions) | {"checks": checks}
    needs_ridge = options["margin"] or options["refit"]
    settings = plan(etas, copies, needs_ridge, **given(asked, NoiseOptions), **given(asked, ClassifierOptions))
    device, folder = choose_device(options.get("device")), writable_folder(out) if out else None

    # Every input is checked before the first one is audited.
    images, planned, kept = Images(data, options, max_samples=max_samples), [], []
    for source in open_features(encoders, stored, images):
        if isinstance(source, Encoding):
            images = source.images  # so that the recipes hold out the same images
            require_size(len(source.splits.train), len(source.splits.classes), settings, etas, copies)
        planned.append((source.name, partial(_of_features, source, settings.seed, device, of_frozen)))
    for name in map(os.fspath, recipes):
        from ssl_framework.runs.retraining import recipe_procedure  # it imports Lightning, which takes seconds

        procedure, splits, digest = recipe_procedure(
            name, overrides, images.decoding, images.in_whole_groups, settings.seed, device
        )
        require_size(len(splits.train), len(splits.classes), settings, etas, ())
        kept.append(folder / _TRAININGS / digest() if folder else None)
        own: dict[str, Any] = of_any | {"class_names": splits.classes, "keep": kept[-1]}
        own["images"] = (splits.train, splits.val) if checks else None
        planned.append((name, partial(rrm_audit_procedure, procedure, splits.train.labels, splits.val.labels, **own)))
    with _keeping_trainings(folder, kept) if folder and recipes else nullcontext():
        return _run(planned, folder)


def _asked(**arguments: object) -> dict[str, Any]:
    """The arguments that ask for something: all but None, False and empty lists."""
    empty = {name for name, value in arguments.items() if isinstance(value, list | tuple | dict) and not value}
    return {name: v for name, v in arguments.items() if v is not None and v is not False and name not in empty}


def _require_inputs(asked: Mapping[str, Any]) -> None:
    """Refuse a call with nothing to audit, or with an argument that would do nothing."""
    if not asked.keys() & {"encoder", "features", "recipe"}:
        sources = f"{setting('data', 'D')} with {setting('encoder', 'E')} or {setting('recipe', 'R')}"
        raise InputError(f"There is nothing to audit. Give {setting('features', 'F.npz')}, or {sources}.")
    if "data" not in asked and (kinds := sorted(asked.keys() & {"encoder", "recipe"})):
        raise InputError(f"{setting(kinds[0])} needs labelled images. Add {setting('data')} with a folder or a name.")
    if "recipe" in asked and world_size() > 1:
        raise InputError(f"{setting('recipe')} trains on one device. Start it without a launcher.")
    if {"copies", "features"} <= asked.keys():
        raise InputError(f"{setting('copies')} augments images, and a features file has none. Give an encoder.")
    for names, needed in _NEEDS.items():
        if not asked.keys() & needed and (idle := next((name for name in names if name in asked), None)):
            idle = next(iter(asked[idle])).partition("=")[0] if idle == "overrides" else idle
            raise InputError(f"{setting(idle)} goes with {setting(needed[0])}, and does nothing without one.")
    for name in (*options_of(ClassifierOptions), "margin", "refit"):
        if name in asked and not asked.keys() & {"encoder", "features"}:
            raise InputError(f"{setting(name)} is for classifiers on frozen features. A recipe has its own settings.")


@contextmanager
def _keeping_trainings(folder: Path, kept: Sequence[Path | None]) -> Iterator[None]:
    """They are deleted once the audit has finished. Their digest doesn't cover code, so they could go stale."""
    if (earlier := set((folder / _TRAININGS).glob("*"))) and earlier.isdisjoint(kept):
        announce("An earlier audit's trainings had another recipe or other images, so they aren't used.")
    announce(f"Finished trainings are kept. If this stops, repeat it with {setting('out', str(folder))} to go on.")
    yield
    shutil.rmtree(folder / _TRAININGS, ignore_errors=True)


def _run(planned: Sequence[tuple[str, Callable[[], Audit]]], folder: Path | None) -> Audits:
    done: dict[str, Audit] = {}
    for name, run in planned:
        unique = next(n for n in (f"{name} ({i})" if i > 1 else name for i in count(1)) if n not in done)
        try:
            done[unique] = run()
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        except (KeyboardInterrupt, SystemExit):
            if folder:
                written = f"only {', '.join(done)}" if done else "no result of this audit"
                announce(f"Stopped. {folder} has {written}. To go on, repeat it with {setting('out', str(folder))}.")
            raise
        if folder:
            Audits(done).save(folder)  # each time, so that a later failure loses nothing
    return Audits(done)


def _of_features(source: OfImages | FourArrays, seed: int, device: torch.device, options: dict[str, Any]) -> Audit:
    copies = max(options.get("copies", [0]))
    if isinstance(source, Encoding):
        total = len(source.splits.train) * (1 + copies) + len(source.splits.val)
        announce(f"Encoding {total:,} images at {in_pixels(source.network.size)} with {source.name}.")
    if isinstance(source, FourArrays):
        return _of_arrays(source.arrays(), device, options)
    train, test, splits, rows = labelled = source.labelled().with_new_tests()
    arrays: dict[str, Any] = dict(zip(ARRAYS, (*train, *test), strict=True))
    arrays |= {"class_names": splits.classes, "images": labelled.readable_images(), "rows": rows}
    if isinstance(source, Encoding) and copies:
        arrays["augmented_features"] = _augmented(source, splits.train, (copies, *train.values.shape), seed)
    return _of_arrays(arrays, device, options)


def _of_arrays(arrays: dict[str, Any], device: torch.device, options: dict[str, Any]) -> Audit:
    with threads_for(device):
        return rrm_audit(**arrays, **options, device=float64_device(device))


def _augmented(source: Encoding, images: Split, shape: tuple[int, ...], seed: int) -> Tensor:
    """The (copies, n, dim) features of the training images under the views of pretraining, or else SimCLR's."""
    known = [view if isinstance(view, View) else View(**view) for view in source.encoder.views]
    views = [view for view in known if view.is_random] or known or SIMCLR_VIEWS
    full_size = [replace(view, size=source.network.image_size) for view in views if view.size == views[0].size]
    augmented = torch.empty(shape)
    with source.on_device() as network:
        for copy, view in enumerate(islice(cycle(full_size), len(augmented))):
            with seeded(seed, copy, device=source.device):
                batches = loader_for(network, images, views=[view], seed=derive_seed(seed, copy))
                augmented[copy] = encode(network, batches, view).values
    return augmented
