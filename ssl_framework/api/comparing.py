"""`compare`: which of several encoders suits one dataset best."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from ssl_framework.api.features import Encoding, OfImages, is_embedded, open_features, require_embedded
from ssl_framework.api.inputs import Encoder, Images, choose_device, several
from ssl_framework.api.options import FeatureOptions
from ssl_framework.api.scoring import task_of
from ssl_framework.console import announce
from ssl_framework.data import Split, Splits
from ssl_framework.data.inspection import has_pixels
from ssl_framework.data.sources import Source
from ssl_framework.data.splits import HELD_OUT
from ssl_framework.data.targets import ANOMALY, Asked
from ssl_framework.errors import InputError, require_between, require_positive, setting
from ssl_framework.evaluation.chunks import float64_device
from ssl_framework.evaluation.comparison import MIN_IMAGES
from ssl_framework.evaluation.diagnosis.findings import against_guessing, no_signal, trained_on
from ssl_framework.evaluation.folds import FOLDS, Rows
from ssl_framework.evaluation.judge import Judge, Seen
from ssl_framework.evaluation.patches import Patches, with_sound_masks
from ssl_framework.evaluation.ranking import Contender, ranked, recommend, size_and_speed
from ssl_framework.evaluation.tasks import DEFAULT, task_for
from ssl_framework.evaluation.tasks.patch_task import PatchTask
from ssl_framework.options import takes
from ssl_framework.reports.comparison import Comparison
from ssl_framework.reports.embeddings import Embeddings
from ssl_framework.reports.groups import pictured_groups
from ssl_framework.reports.result import writable_folder
from ssl_framework.storage.locations import Place
from ssl_framework.types import in_pixels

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
    task: str | None = None,
    normal: str | None = None,
    **options: Unpack[FeatureOptions],
) -> Comparison:
    """Rank encoders by the score of a probe on new images of yours.

    Args:
        encoder: Runs, checkpoints or exports, hf/OWNER/NAME, pretrained timm/NAME, or other projects' checkpoints.
        data: Labelled images: a dataset's name, a folder, a manifest, an array file or tar shards.
        features: Results of `embed` for the same images, or their .npz files.
        out: A folder for comparison.json and comparison.html.
        split: Cross-validate within this part, such as test. By default the data's own split is used, if it has one.
        max_samples: The most images to take from each split.
        repeats: How often to repeat the cross-validation of classes, with new folds.
        seed: Decides the folds.
        task: classify, multi-label, regress, segment or anomaly. By default the labels decide.
        normal: For anomalies: the name of the normal class. By default the only class of the training split.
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
    images = Images(data, options, split, max_samples, pooled=True, asked=Asked(task, normal))
    sources = _by_name([each for each in open_features(encoders, stored, images) if isinstance(each, OfImages)])
    # Bad data is refused before anything is encoded.
    if len({task_for(source.splits) for source in sources.values()}) > 1:
        raise InputError(
            "The features and the images aren't for the same task. Compare encoders, or embed the same data."
        )
    if task_of(leading := next(iter(sources.values()))).name == ANOMALY:
        _require_anomalies(leading.splits, images.title)

    encoded = {name: _encoded(name, source, bool(split), len(sources)) for name, source in sources.items()}
    first, *others = encoded.values()
    for other in (first, *others):
        _require_same_images(other, first)
    splits = _known_to_any([each.splits for each in encoded.values()])
    rows = Rows.of(splits, [[each.values] for each in encoded.values()], pooled=True, device=device)
    if not (judge := Judge.of(splits, rows, seed, repeats)).can_score:
        few = "No class has two images, so none can be both learnt and tested. Label more."
        raise InputError(few if splits.classes else f"{judge.task.title} needs more kinds of test images. Label more.")
    chosen, entries = judge.folds, []
    for name, each in encoded.items():
        entries.append(
            (name, judge.predictions(Seen(each.values.to(float64_device(device)), each.patches)), each.facts)
        )
        if each.patches:
            each.patches.forget()
    contenders = ranked(entries, judge)
    leader = next(own for name, own, _ in entries if name == contenders[0].name)
    if judge.task is DEFAULT:
        best = chosen.accuracy(leader)
        doubts, baselines = [*against_guessing(best, splits.classes)], (best.baseline, best.balanced_baseline)
        lead = best.leading - baselines[bool(best.uneven)]
    else:
        value, (low, _), baseline, _ = judge.score(leader)
        doubts, baselines = [no_signal(value, baseline)] * (low <= baseline), (baseline, baseline)
        lead = value - baseline
    doubts += trained_on(chosen.about())
    return Comparison(
        contenders,
        *recommend(contenders, lead),
        data=images.title or first.name,
        task=judge.task.name,
        classes=list(judge.task.classes(splits)),
        folds=len(chosen.repeats[0]),
        repeats=len(chosen.repeats),
        seed=seed,
        device=str(device),
        cautions=[doubt.text for doubt in doubts if doubt.name != "imbalance"],
        baseline=baselines[0],
        balanced_baseline=baselines[1],
        uneven=judge.task is DEFAULT and best.uneven,
        **chosen.about(),
        _groups=pictured_groups(rows, [splits.train, splits.val], splits.classes if judge.task is DEFAULT else []),
    )._saved_to(folder)


class _Encoded(NamedTuple):
    """An input's features of both sides of `splits`, and the fields of its `Contender`."""

    name: str
    values: Tensor
    splits: Splits
    facts: dict[str, Any]
    patches: Patches | None = None


def _require_anomalies(splits: Splits, title: str) -> None:
    if not any(side.column("amounts").any() for side in (splits.train, splits.val)):
        fix = "Add a few, as a class of their own. `learn` needs none."
        raise InputError(f"Encoders are ranked by how well they find anomalies, and {title} has none. {fix}")


def _by_name(sources: Sequence[OfImages]) -> dict[str, OfImages]:
    names = [source.name for source in sources]
    unique = (f"{name} ({place})" if names.count(name) > 1 else name for place, name in enumerate(names, start=1))
    return dict(zip(unique, sources, strict=True))


def _encoded(name: str, source: OfImages, only_test: bool, among: int) -> _Encoded:
    facts, splits = {}, source.splits
    if isinstance(source, Encoding):
        announce(f"Encoding with {name}, at {in_pixels(source.network.size)}.")
        with source.on_device() as network:
            facts = size_and_speed(network)
    if only_test:  # it is cross-validated on its own, as if it were a source without a split
        held = torch.arange(len(splits.val)) % FOLDS == 0
        splits = replace(splits, train=splits.val.subset(~held), val=splits.val.subset(held), val_part=HELD_OUT)
    if (count := len(splits.train) + len(splits.val)) < MIN_IMAGES:
        raise InputError(f"There are {count} labelled images, and a comparison needs {MIN_IMAGES}. Label more.")
    if isinstance(task := task_for(splits), PatchTask):
        assert isinstance(source, Encoding)
        splits = source.marked(with_sound_masks(splits), are_training_images=not only_test)
        patches = task.patches(source.network, splits, source.device)
        patches.capacity = max(2, patches.capacity // among)
        with source.on_device():
            values = patches.pooled()
        return _Encoded(name, values, splits, facts | {"dim": patches.shape[0]}, patches)
    train, test, splits = source.encoded(splits, are_training_images=not only_test)
    return _Encoded(name, torch.cat([train.values, test.values]), splits, facts | {"dim": train.values.shape[1]})


def _require_same_images(own: _Encoded, first: _Encoded) -> None:
    a, b = own.splits, first.splits
    paths = ([Path(each.val.store.name(row)) for row in range(len(each.val))] for each in (a, b))
    are_others = any(x.is_file() and y.is_file() and not x.samefile(y) for x, y in zip(*paths, strict=False))
    are_alike = all(
        torch.equal(x.column(n), y.column(n))
        for x, y in ((a.train, b.train), (a.val, b.val))
        for n in ("labels", "amounts")
    )
    if list(a.classes) != list(b.classes) or not are_alike or are_others:
        fix = "Embed the same data with each."
        raise InputError(f"{own.name} and {first.name} aren't of the same labelled images. {fix}")


def _known_to_any(each: Sequence[Splits]) -> Splits:
    """The images, with the pixels and the groups that any input has. One that any encoder has seen counts as seen."""

    def joined(sides: Sequence[Split]) -> Split:
        groups = next((side.groups for side in sides if side.groups is not None), None)
        seen = torch.stack([side.column("seen") for side in sides]).any(0)
        return replace(next(filter(has_pixels, sides), sides[0]), groups=groups, seen=seen)

    return replace(each[0], train=joined([own.train for own in each]), val=joined([own.val for own in each]))
