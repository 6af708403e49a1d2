"""Ranks encoders by their cross-validated accuracy, and recommends one of them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ssl_framework.backbones import Backbone
from ssl_framework.data.loader import batch_size_for
from ssl_framework.distributed import from_all_ranks
from ssl_framework.evaluation.judge import Judge
from ssl_framework.evaluation.tasks import DEFAULT
from ssl_framework.types import Size

_WORTH_SWITCHING = 1.5  # times as fast; smaller differences may be the noise of the timing
_TIMING_SECONDS, _MOST_PASSES = 0.5, 10


@dataclass(frozen=True)
class Contender:
    """One encoder of a `Comparison`. A features file has no parameters, image size or speed.

    Attributes:
        name: As it was given.
        accuracy: For another task than classify, that task's score.
        difference: Its accuracy less that of the most accurate encoder. With uneven classes, the balanced one.
        interval: The 95% interval of that difference.
        images_per_second: The speed of the network alone, on the device that was used.
        balanced_accuracy: The mean of the classes' accuracies.
    """

    name: str
    accuracy: float
    difference: float
    interval: list[float]
    dim: int
    parameters: int | None = None
    image_size: Size | None = None
    images_per_second: float | None = None
    balanced_accuracy: float | None = None

    @property
    def score(self) -> float:
        return self.accuracy

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)


@torch.no_grad()
def size_and_speed(encoder: Backbone) -> dict[str, Any]:
    """The fields of a `Contender` that describe its network, timed on the device that it is on."""
    images = encoder.mean.new_full((batch_size_for(encoder), encoder.channels, *encoder.shape), 0.5)
    encoder(images)  # the first pass is slower
    start, count, seconds = time.perf_counter(), 0, 0.0
    while seconds < _TIMING_SECONDS and count < _MOST_PASSES * len(images):
        count += len(encoder(images).cpu())
        seconds = from_all_ranks(time.perf_counter() - start)[0]  # a sharded network needs as many passes on each rank
    parameters = sum(parameter.numel() for parameter in encoder.parameters())
    return {"parameters": parameters, "image_size": encoder.size, "images_per_second": count / seconds}


def ranked(entries: Sequence[tuple[str, Tensor, dict[str, Any]]], judge: Judge) -> list[Contender]:
    """The best first. An entry is a name, the judge's `predictions` with it, and its other fields."""
    entries, contenders = sorted(entries, key=lambda entry: -judge.score(entry[1]).value), list[Contender]()
    for name, own, facts in entries:
        gap, *interval = judge.difference(own, entries[0][1], len(entries)) if contenders else [0.0] * 3
        found = judge.folds.accuracy(own) if judge.task is DEFAULT else None
        score, balanced = (found.accuracy, found.balanced_accuracy) if found else (judge.score(own).value, None)
        contenders.append(Contender(name, score, gap, interval, **facts, balanced_accuracy=balanced))
    return contenders


def recommend(contenders: Sequence[Contender], lead: float) -> tuple[str, str]:
    """The best encoder, unless one that can't be told from it is much faster.

    That one must keep half of the best one's `lead` over ignoring the image, however wide the intervals are.
    """
    best, *others = contenders
    if not (close := [each for each in others if each.interval[1] >= 0]):
        return best.name, f"Use {best.name}" + (": it clearly scores highest." if others else ", the only one.")
    useful = (each for each in close if -each.difference <= lead / 2)
    fastest = max(useful, key=lambda each: each.images_per_second or 0, default=best)
    gain = (fastest.images_per_second or 0) / (best.images_per_second or float("inf"))
    if gain >= _WORTH_SWITCHING:
        return fastest.name, (
            f"Use {fastest.name}: it is {gain:.1f} times as fast as {best.name}, and these labels can't tell them "
            f"apart. It could still score up to {-100 * fastest.interval[0]:.1f} points lower."
        )
    rivals = " or ".join(each.name for each in close)
    return best.name, f"Use {best.name}: it scores highest, though these labels can't tell it from {rivals}."
