"""The steps of `evaluate` and `learn` for the tasks on patches."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from ssl_framework.api.features import Encoding
from ssl_framework.api.inputs import Encoder
from ssl_framework.backbones import Backbone
from ssl_framework.backbones.patch_maps import in_proportion, patch_maps, step_of, with_any_shape
from ssl_framework.clock import Budget, now
from ssl_framework.console import announce
from ssl_framework.errors import InputError
from ssl_framework.evaluation.folds import Rows
from ssl_framework.evaluation.patches import Patches, shapes_of, with_sound_masks
from ssl_framework.evaluation.rivals import opened_at
from ssl_framework.evaluation.tasks.patch_task import Effort, PatchTask, Study
from ssl_framework.evaluation.tasks.task import Tested
from ssl_framework.types import in_pixels

_MOST_ENLARGED = 2.5
_FOR_A_TILE, _MOST_TILES = 1200, 3  # pixels of a side, and tiles along it
_SLOWER_THAN_AREA = 1.25
_ENCODING_SHARE, _FITTING_SHARE = 0.4, 0.3  # of the time that is left


class Probed(NamedTuple):
    """The standard probe's `study`, and the seconds that its encoder takes for an image."""

    study: Study
    seconds: float


def probed(source: Encoding, task: PatchTask, effort: Effort) -> Probed:
    splits = source.marked(with_sound_masks(source.splits))
    patches, began = task.patches(source.network, splits, source.device), now()
    # Features find groups that pixels don't. Where nothing is scored, that isn't worth a pass of the encoder.
    is_scored = task.is_scored(splits)
    values = patches.pooled(None if is_scored else 8)
    seconds, rows = (now() - began) / len(values), Rows.of(splits, [[values]] if is_scored else [])
    if not (chosen := task.folds(rows, splits, effort.seed)).scored.any() and is_scored:
        raise InputError("The labelled images are too few or too alike to leave any to test on. Label more.")
    return Probed(Study(task, patches, splits, chosen, effort), seconds)


def best_study(
    encoder: Encoder, source: Encoding, plain: Probed, tiles: int | None, budget: Budget
) -> tuple[Study, Tested]:
    """`learn`'s study on the same folds, and the probe's answers. The probe's features make room for the new ones."""
    study, tested = plain.study, plain.study.tested()
    task, images, is_used = study.task, study.patches.images, study.folds.learning | study.folds.scored
    study.patches.forget()
    shapes = list(shapes_of(images.subset(study.folds.learning).sample(50)).values())
    tiles = tiles or min(_MOST_TILES, math.ceil(math.sqrt(math.prod(_median(shapes))) / _FOR_A_TILE))
    speed = _ENCODING_SHARE * max(0.0, budget.left) / (plain.seconds * int(is_used.sum()) * tiles**2)
    network = _network(encoder, source, task, shapes, tiles, max(0.5, speed ** (0.5 / _SLOWER_THAN_AREA)))
    announce(f"Encoding {int(is_used.sum()):,} images: {in_words(network)}.")
    fits = len(
        {fold.train.numpy().tobytes() for fold in study.folds.repeats[0]} | {study.folds.learning.numpy().tobytes()}
    )
    effort = study.effort._replace(is_best=True, seconds=_FITTING_SHARE * max(5.0, budget.left) / fits)
    return Study(task, Patches(network, images, source.device), study.splits, study.folds, effort), tested


def _network(
    encoder: Encoder, source: Encoding, task: PatchTask, shapes: Sequence[Sequence[int]], tiles: int, affordable: float
) -> Backbone:
    """For images of these `shapes`, with sides of at most `affordable` times the encoder's own."""
    own, typical, given = source.network, _median(shapes), source.images.options.get("image_size")
    usual, depths = math.sqrt(math.prod(own.shape)), task.depths(own, is_best=True)
    side = min(
        task.side,
        usual * min(_MOST_ENLARGED, affordable),
        max(usual, _MOST_ENLARGED * math.sqrt(math.prod(typical)) / tiles),
    )
    step = own.patch_size if own.patch_size > 1 else 2 ** round(math.log2(own.shape[0] / own.patch_shape()[0]))
    shape, are_alike = (
        in_proportion(typical, side, step),
        len({in_proportion(each, side, step) for each in shapes}) == 1,
    )
    if task.keeps_proportions and tiles == 1 and not given and not are_alike:
        with suppress(
            InputError, AssertionError, RuntimeError
        ):  # some networks take only the shape that they were built for
            return with_any_shape(
                source.reopened(encoder, in_proportion((1, 1), 1.5 * side, step)), depths, shape, step
            )
    resized = (None if given else opened_at(shape, lambda size: source.reopened(encoder, size))) or own
    return patch_maps(resized, task.depths(resized, is_best=True), tiles)


def in_words(network: Backbone) -> str:
    tiles, about = network.spec["args"]["tiles"], "in their own proportions, typically " * bool(step_of(network))
    return f"whole images {about}at {in_pixels(network.size)}" + f", in {tiles} x {tiles} tiles" * (tiles > 1)


def _median(shapes: Sequence[Sequence[int]]) -> list[int]:
    return torch.tensor(shapes).median(0).values.tolist()
