"""A run's time: how long it will take, how long it may be, and how often it can afford to validate."""

import math
from typing import TYPE_CHECKING, Any

from pytorch_lightning import Callback, LightningModule, Trainer

from ssl_framework import clock
from ssl_framework.callbacks.costs import Costs, validation_cost
from ssl_framework.callbacks.graphs import CudaGraphs
from ssl_framework.callbacks.verdict import VerdictCheck
from ssl_framework.console import announce
from ssl_framework.data.datamodule import image_data
from ssl_framework.distributed import from_all_ranks
from ssl_framework.errors import InputError, setting
from ssl_framework.lightning.internals import callbacks_of, find_callback, is_dev_run, set_max_steps
from ssl_framework.lightning.position import steps_per_epoch

if TYPE_CHECKING:
    from ssl_framework.methods import Method

UNSIZED = 10**9
"""The `max_steps` of a run until `Pace` has sized it."""

FEWEST_TAUGHT = 256
"""A teacher encodes so many images, however short the time."""

_VALIDATION_SHARE = 0.07
_UNTIMED_STEPS = 2  # these start the workers, compile and allocate
_RECORDING_STEPS = 5
_TIMED_STEPS, _TIMED_SHARE, _MOST_TIMED_SECONDS = 10, 0.03, 30.0
_CHECK_SECONDS = 2.0
_FEWEST_STEPS, _USEFUL_STEPS = 30, 200
_GRACE_SECONDS = 8.0  # a run that would be less late than this isn't refused
_SAVING_SECONDS, _WEIGHTS_PER_SECOND = 2.0, 10e6  # for the last checkpoint, the pictures and the exit
_VERDICT_SHARE, _FEWEST_JUDGED = 0.2, 100
_LAST_VALIDATION_SHARE, _FEWEST_VALIDATED = 0.02, 8


class Pace(Callback):
    """Times a run's first steps, and says how long the whole run will take. `fit` and `pretrain` add it.

    Args:
        minutes: Choose `max_steps` so that the command ends after this long, and choose again if the speed changes.
        spaces_validation: Validate after as many epochs as keep validation under a tenth of the time.

    Attributes:
        chosen: The settings that were chosen to suit `minutes`, by their dotted names.

    A callback that works after the last step says for how long in its `reserved_seconds`.
    """

    def __init__(self, minutes: float | None = None, spaces_validation: bool = False) -> None:
        self.budget, self.spaces_validation = clock.Budget(minutes), spaces_validation
        self.chosen: dict[str, Any] = {}
        self._since = self._paused = clock.now()
        self._first_step, self._seen_step, self._next_check = 0, 0, math.inf
        self._step_seconds = self._first_step_seconds = 0.0
        self._validation_seconds: float | None = None  # at the speed of the first steps

    def on_fit_start(self, trainer: Trainer, pl_module: "Method") -> None:
        """Fit the measurements into the budget, and refuse it at once if it leaves too few steps."""
        if self.budget.minutes is None or (data := image_data(trainer)) is None or is_dev_run(trainer):
            return
        costs, spent = from_all_ranks((Costs.of(trainer, pl_module), self.budget.spent))[0]
        seconds, ranks = self.budget.seconds, trainer.world_size
        batches = math.ceil(len(data.splits.val) / (data.batch_size * ranks))
        affordable = max(_FEWEST_VALIDATED, int(_LAST_VALIDATION_SHARE * seconds / max(costs.validated, 1e-9)))
        if (limit := trainer.limit_val_batches) == 1.0 and isinstance(limit, float) and affordable < batches:
            trainer.limit_val_batches = self.chosen["trainer.limit_val_batches"] = limit = affordable
            announce(f"To save time, validation uses {affordable:,} of its {batches:,} batches.")
        batches = min(batches, limit) if isinstance(limit, int) else math.ceil(batches * limit)
        self._validation_seconds = (batches * costs.validated + costs.bank) * bool(batches)

        needed = spent + self._validation_seconds + _saving_seconds(pl_module)
        needed += costs.taught * min(FEWEST_TAUGHT, len(data.splits.train)) / ranks
        if (verdict := find_callback(trainer, VerdictCheck)) and verdict.enabled and data.splits.has_labels:
            each = (2 * costs.image + 1.5 * costs.taught) / ranks  # the start, the end, a teacher and its shrunk form
            verdict.affordable = max(_FEWEST_JUDGED, int(_VERDICT_SHARE * seconds / max(2 * each, 1e-9)))
            needed += each * verdict.image_count(data)
        self._require_time(needed, costs.step)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen_step, self._first_step = trainer.global_step, trainer.global_step + _UNTIMED_STEPS
        self._first_step += _RECORDING_STEPS * bool(find_callback(trainer, CudaGraphs))
        self._next_check = 0 if math.isfinite(trainer.estimated_stepping_batches) else math.inf
        self._step_seconds = 0.0
        if images := getattr(pl_module, "affordable_images", None):  # all that a teacher had time for
            self.chosen["data.max_images"] = images
        if self.spaces_validation:
            trainer.check_val_every_n_epoch = max(1, math.ceil(validation_cost(trainer) / _VALIDATION_SHARE))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._paused = clock.now()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since += (seconds := clock.now() - self._paused)
        if self._step_seconds and self._validation_seconds is not None:  # some callbacks measure only at the end
            measured = from_all_ranks(seconds)[0] * self._first_step_seconds / self._step_seconds
            self._validation_seconds = max(measured, self._validation_seconds / 2)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        step = trainer.global_step
        stepped, self._seen_step = step != self._seen_step, step
        if not stepped or step < self._next_check:
            return
        if step <= self._first_step:
            self._since = clock.now()
            return
        # The first rank's clock decides, so that all ranks choose the same length at the same step.
        seconds, left = from_all_ranks((clock.now() - self._since, self.budget.left))[0]
        latest = max(seconds / (step - self._first_step), 1e-9)
        if self._step_seconds:
            # Far from the end, a short stall shouldn't change the plan. Near it, only the latest speed matters.
            weight = min(1.0, seconds / max(1e-9, min(left / 4, _MOST_TIMED_SECONDS)))
            self._step_seconds += weight * (latest - self._step_seconds)
            self._keep_time(trainer, left)
        elif self._has_timed_enough(trainer, step - self._first_step, seconds):
            self._step_seconds = self._first_step_seconds = latest
            self._plan(trainer, left)
        else:
            return
        self._first_step, self._since = step, clock.now()
        self._next_check = step + _CHECK_SECONDS / self._step_seconds if self.budget.minutes else math.inf

    def _has_timed_enough(self, trainer: Trainer, steps: int, seconds: float) -> bool:
        if self.budget.minutes is not None:
            return seconds >= min(_TIMED_SHARE * self.budget.seconds, _MOST_TIMED_SECONDS)
        is_short = trainer.global_step + 1 >= trainer.estimated_stepping_batches / 2
        return is_short or seconds >= _MOST_TIMED_SECONDS or (steps >= _TIMED_STEPS and seconds >= 2)

    def _plan(self, trainer: Trainer, left: float) -> None:
        done, epoch, (each, closing) = trainer.global_step, steps_per_epoch(trainer), self._seconds_to_come(trainer)
        if self.budget.minutes is not None:
            self._require_time(self.budget.seconds - left + closing - done * each, each)
            at_least = min(_FEWEST_STEPS, done + int(_CHECK_SECONDS / each))
            self._end_at(trainer, max(at_least, done + int((left - closing) / each)))
        total = int(trainer.estimated_stepping_batches)
        seconds = (total - done) * each + closing
        length = f"{total:,} steps" + (f" ({total / epoch:,.1f} epochs)" if 1 < epoch < math.inf else "")
        is_long = self.budget.minutes is None and seconds > 3600 and image_data(trainer) is not None
        fix = f" To fit it into less time, start it with {setting('minutes', 'N')}." if is_long else ""
        announce(f"The run has {length}, and will take {clock.in_words(seconds)} more.{fix}")

    def _keep_time(self, trainer: Trainer, left: float) -> None:
        """Move the end if it would come too late or too soon. The schedules follow, as they are shares of the run."""
        done, (each, closing) = trainer.global_step, self._seconds_to_come(trainer)
        lateness = (trainer.max_steps - done) * each + closing - left
        if abs(lateness) > max(_CHECK_SECONDS, 0.01 * self.budget.seconds) and trainer.max_steps > _FEWEST_STEPS:
            self._end_at(trainer, done + int((left - closing) / each))

    def _end_at(self, trainer: Trainer, step: int) -> None:
        self.chosen["trainer.max_steps"] = max(step, trainer.global_step + 1)
        set_max_steps(trainer, self.chosen["trainer.max_steps"])

    def _seconds_to_come(self, trainer: Trainer) -> tuple[float, float]:
        """For each step with its share of the validations, and for all that follows the last step."""
        slowing, epoch = self._step_seconds / self._first_step_seconds, steps_per_epoch(trainer)
        if self._validation_seconds is not None:
            validation = slowing * self._validation_seconds
        else:
            validation = cost * epoch * self._step_seconds if (cost := validation_cost(trainer)) else 0.0
        interval = epoch * (trainer.check_val_every_n_epoch or 1)
        checks = (getattr(callback, "reserved_seconds", 0.0) for callback in callbacks_of(trainer))
        closing = slowing * (from_all_ranks(sum(checks))[0] + _saving_seconds(trainer.lightning_module)) + validation
        if "trainer.max_steps" not in self.chosen:
            return self._step_seconds + validation / interval, closing
        # Once the end is known, the validations before it are whole ones.
        to_come = (trainer.max_steps - 1) // interval - trainer.global_step // interval
        return self._step_seconds, closing + to_come * validation

    def _require_time(self, other_seconds: float, step_seconds: float) -> None:
        if other_seconds + _FEWEST_STEPS * step_seconds > self.budget.seconds + _GRACE_SECONDS:
            minutes = math.ceil((other_seconds + _USEFUL_STEPS * step_seconds) / 60)
            raise InputError(
                f"{setting('minutes', f'{self.budget.minutes:g}')} leaves time for fewer than {_FEWEST_STEPS} steps on "
                f"this machine, which would teach nothing. Give {setting('minutes', str(minutes))} or more, or choose "
                "a smaller network or size."
            )


def is_worth_compiling(trainer: Trainer) -> bool:
    """On a GPU, compiling takes up to a minute and saves 1 to 20 ms of a step. No clock decides, so ranks agree."""
    pace = find_callback(trainer, Pace)
    minutes, steps = pace and pace.budget.minutes, trainer.estimated_stepping_batches - trainer.global_step
    return trainer.strategy.root_device.type == "cuda" and (minutes >= 5 if minutes else steps >= 10_000)


def _saving_seconds(model: LightningModule) -> float:
    return _SAVING_SECONDS + sum(each.numel() for each in model.parameters()) / _WEIGHTS_PER_SECOND
