"""The steps of `evaluate` and `learn` for the tasks on patches."""

import math
from typing import NamedTuple

import torch

from ssl_framework.api.features import Encoding
from ssl_framework.api.inputs import Encoder
from ssl_framework.backbones import Backbone
from ssl_framework.backbones.patch_maps import patch_maps
from ssl_framework.clock import Budget, now
from ssl_framework.console import announce
from ssl_framework.errors import InputError
from ssl_framework.evaluation.folds import Rows
from ssl_framework.evaluation.patches import Patches, shapes_of, with_sound_masks
from ssl_framework.evaluation.rivals import opened_at
from ssl_framework.evaluation.tasks.patch_task import Effort, PatchTask, Study
from ssl_framework.evaluation.tasks.task import Tested
from ssl_framework.types import in_pixels

_MOST_ENLARGED, _MOST_OBLONG = 2.5, 3.0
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
    shapes = shapes_of(images.subset(study.folds.learning).sample(50))
    height, width = torch.tensor(list(shapes.values())).median(0).values.tolist()
    own_side = math.sqrt(height * width)
    tiles = tiles or min(_MOST_TILES, math.ceil(own_side / _FOR_A_TILE))
    network, usual = source.network, math.sqrt(math.prod(source.network.shape))
    if not source.images.options.get("image_size"):
        speed = _ENCODING_SHARE * max(0.0, budget.left) / (plain.seconds * int(is_used.sum()) * tiles**2)
        affordable = usual * max(0.5, speed ** (0.5 / _SLOWER_THAN_AREA))
        side = min(task.side, _MOST_ENLARGED * usual, max(usual, _MOST_ENLARGED * own_side / tiles), affordable)
        network = (
            opened_at(_shaped(network, side, width / height), lambda size: source.reopened(encoder, size)) or network
        )
    network = patch_maps(network, task.depths(network, is_best=True), tiles)
    announce(f"Encoding {int(is_used.sum()):,} images: {in_words(network)}.")
    fits = len(
        {fold.train.numpy().tobytes() for fold in study.folds.repeats[0]} | {study.folds.learning.numpy().tobytes()}
    )
    effort = study.effort._replace(is_best=True, seconds=_FITTING_SHARE * max(5.0, budget.left) / fits)
    return Study(task, Patches(network, images, source.device), study.splits, study.folds, effort), tested


def in_words(network: Backbone) -> str:
    tiles = network.spec["args"]["tiles"]
    return f"whole images at {in_pixels(network.size)}" + f", in {tiles} x {tiles} tiles" * (tiles > 1)


def _shaped(encoder: Backbone, side: float, ratio: float) -> list[int]:
    """A height and a width in whole patches, with the area of a square of this `side`."""
    unit = encoder.patch_size if encoder.patch_size > 1 else 32 if side >= 128 else 8
    root = math.sqrt(min(_MOST_OBLONG, max(1 / _MOST_OBLONG, ratio)))
    return [unit * max(2, round(length / unit)) for length in (side / root, side * root)]
