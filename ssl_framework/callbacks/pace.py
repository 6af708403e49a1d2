"""A run's time: how long it will take, how long it may be, and how often it can afford to validate."""

import math
import time
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from ssl_framework.callbacks.keep_best import KeepBest
from ssl_framework.callbacks.monitors import KNNMonitor
from ssl_framework.console import announce
from ssl_framework.data.datamodule import image_data
from ssl_framework.distributed import from_all_ranks
from ssl_framework.errors import setting
from ssl_framework.lightning.internals import callbacks_of, find_callback, set_max_steps
from ssl_framework.lightning.position import steps_per_epoch
from ssl_framework.types import UNLABELLED

UNSIZED = 10**9
"""The `max_steps` of a run until `Pace` has sized it."""

_VALIDATION_SHARE = 0.07
_UNTIMED_STEPS = 2  # these start the workers, compile and allocate
_TIMED_STEPS, _TIMED_SHARE, _MOST_TIMED_SECONDS = 10, 0.03, 30.0
_CLOSING_SHARE = 0.02  # for the last checkpoint, the pictures and the verdict


class Pace(Callback):
    """Times a run's first steps, and says how long the whole run will take. `fit` and `pretrain` add it.

    Args:
        minutes: Choose `max_steps` so that the run ends about this long after the callback was made.
        spaces_validation: Validate after as many epochs as keep validation under a tenth of the time.

    Attributes:
        chosen: The settings that were chosen to suit `minutes`, by their dotted names.
    """

    def __init__(self, minutes: float | None = None, spaces_validation: bool = False) -> None:
        self.minutes, self.spaces_validation = minutes, spaces_validation
        self.chosen: dict[str, Any] = {}
        self._made_at = self._since = self._paused = time.monotonic()
        self._first_step, self._seen_step, self._is_timing = 0, 0, False

    def seconds_left(self) -> float:
        return math.inf if self.minutes is None else 60 * self.minutes - (time.monotonic() - self._made_at)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen_step, self._is_timing = trainer.global_step, math.isfinite(trainer.estimated_stepping_batches)
        self._first_step = trainer.global_step + _UNTIMED_STEPS
        if images := getattr(pl_module, "affordable_images", None):  # all that a teacher had time for
            self.chosen["data.max_images"] = images
        if self.spaces_validation:
            trainer.check_val_every_n_epoch = max(1, math.ceil(validation_cost(trainer) / _VALIDATION_SHARE))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._paused = time.monotonic()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since += time.monotonic() - self._paused

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        step = trainer.global_step
        stepped, self._seen_step = step != self._seen_step, step
        if not (self._is_timing and stepped):
            return
        if step <= self._first_step:
            self._since = time.monotonic()
            return
        # The first rank's clock decides, so that all ranks choose the same length at the same step.
        seconds, left = from_all_ranks((time.monotonic() - self._since, self.seconds_left()))[0]
        if self._has_timed_enough(trainer, step - self._first_step, seconds):
            self._is_timing = False
            self._plan(trainer, seconds / (step - self._first_step), left)

    def _has_timed_enough(self, trainer: Trainer, steps: int, seconds: float) -> bool:
        if self.minutes is not None:
            return seconds >= min(_TIMED_SHARE * 60 * self.minutes, _MOST_TIMED_SECONDS)
        is_short = trainer.global_step + 1 >= trainer.estimated_stepping_batches / 2
        return is_short or seconds >= _MOST_TIMED_SECONDS or (steps >= _TIMED_STEPS and seconds >= 2)

    def _plan(self, trainer: Trainer, step_seconds: float, left: float) -> None:
        epoch, cost, done = steps_per_epoch(trainer), validation_cost(trainer), trainer.global_step
        last_validation = cost * epoch * step_seconds if cost else 0.0
        reserved = sum(c.reserved_seconds for c in callbacks_of(trainer) if isinstance(c, KeepBest))
        step_seconds *= 1 + cost / (trainer.check_val_every_n_epoch or 1)
        if self.minutes is not None:
            spare = left - last_validation / 2 - reserved - _CLOSING_SHARE * 60 * self.minutes
            self.chosen["trainer.max_steps"] = done + max(1, int(spare / step_seconds))
            set_max_steps(trainer, self.chosen["trainer.max_steps"])
            if spare < 0:
                announce(f"The time went on getting ready, which leaves none to train. Raise {setting('minutes')}.")
        total = int(trainer.estimated_stepping_batches)
        seconds = (total - done) * step_seconds + last_validation / 2 + reserved
        length = f"{total:,} steps" + (f" ({total / epoch:,.1f} epochs)" if 1 < epoch < math.inf else "")
        is_long = self.minutes is None and seconds > 3600 and image_data(trainer) is not None
        fix = f" To fit it into less time, start it with {setting('minutes', 'N')}." if is_long else ""
        announce(f"The run has {length}, and will take {in_words(seconds)} more.{fix}")


def validation_cost(trainer: Trainer) -> float:
    """One validation's time over one epoch's. It counts passes through the backbone, so every run gets the same."""
    if (data := image_data(trainer)) is None or not trainer.enable_validation:
        return 0.0
    splits, views = data.splits, len(trainer.lightning_module.views)  # type: ignore[arg-type]
    has_bank = splits.labelled is not None or find_callback(trainer, KNNMonitor)
    bank = min(int((splits.for_classifiers.labels != UNLABELLED).sum()), 50_000) if has_bank else 0
    trained = trainer.num_training_batches * data.batch_size * trainer.world_size
    return ((views + 1) * len(splits.val) + 2 * bank) / (3 * views * trained)  # a backward pass costs two forward


def in_words(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if (count := seconds / length) >= 1.5:
            return f"about {count:,.{1 if count < 10 else 0}f} {unit}"
    return f"about {max(2, round(seconds))} seconds"
