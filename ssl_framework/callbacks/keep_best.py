import warnings
from typing import TYPE_CHECKING, Any

from pytorch_lightning import Callback, Trainer
from torch import Tensor

from ssl_framework import clock
from ssl_framework.backbones.renaming import with_present_names
from ssl_framework.callbacks.measuring import encode_in_run, log_now
from ssl_framework.callbacks.verdict import VerdictCheck
from ssl_framework.console import announce
from ssl_framework.data import Split
from ssl_framework.data.datamodule import image_data
from ssl_framework.distributed import from_all_ranks
from ssl_framework.errors import setting
from ssl_framework.evaluation import Features, rankme
from ssl_framework.evaluation.comparison import MIN_IMAGES, Choice
from ssl_framework.evaluation.folds import Folds
from ssl_framework.evaluation.geometry import drift
from ssl_framework.lightning.internals import callbacks_of, is_dev_run, is_finding_rate, is_stopping
from ssl_framework.nn.adaptation import frozen_parameters
from ssl_framework.storage.checkpoint import KEPT

if TYPE_CHECKING:
    from ssl_framework.methods import Method

MAX_DRIFT, MIN_RANK_SHARE = 0.7, 0.7
_UNLABELLED_IMAGES = 500


class DriftWarning(UserWarning):
    """An adapted encoder's features have moved far from the starting encoder's, or have lost rank."""


class KeepBest(Callback):
    """Keeps the best encoder of an adaptation, the start included, in every checkpoint. `adaptation` adds it.

    It checks the encoder on the verdict's labelled images, `checks` times in a run, and logs `adapt/top1`,
    `adapt/drift` and `adapt/rank`. Without labels it keeps the last encoder, and warns if that drifts or loses rank.
    A classifier always keeps its last encoder, which its head was trained on.

    Attributes:
        choice: Which step is kept, if there are labels.
        reserved_seconds: How long its remaining checks will take. A run that is sized by `minutes` leaves that time.
    """

    def __init__(self) -> None:
        self.choice: Choice | None = None
        self.reserved_seconds = self._check_seconds = 0.0
        self._kept: dict[str, Tensor] = {}
        self._scheduled: tuple[Choice | None, dict[str, Tensor]] | None = None  # before a check that a stop added
        self._start: Tensor | None = None
        self._images: Split | None = None
        self._verdict: VerdictCheck | None = None
        self._checks = self._seen_step = self._checked_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: "Method") -> None:
        self._checks = pl_module.adaptation.checks if pl_module.adaptation else 0
        self._images, self._seen_step, data = None, trainer.global_step, image_data(trainer)
        verdicts = (c for c in callbacks_of(trainer) if isinstance(c, VerdictCheck) and c.images)
        self._verdict = next(verdicts, None) if data and data.classes else None
        if pl_module.learns_from_labels or is_dev_run(trainer) or is_finding_rate(trainer):
            return
        if data is None:
            announce("The run keeps its last encoder: choosing the best needs an ImageDataModule.")
            return
        if self._scheduled:  # the unbroken run wouldn't have made that check
            (self.choice, kept), self._scheduled = self._scheduled, None
            self._kept = with_present_names(kept, pl_module.encoder)
        starts_watching = trainer.global_step == 0 or (self._verdict is None and self.choice is not None)
        if self._verdict is None:
            since = " from here on" if starts_watching and trainer.global_step else ""
            announce(f"Without classes to choose by, the run keeps its last encoder, and warns if it drifts{since}.")
        if self._verdict is None or trainer.global_step == 0:
            self.choice, self._kept = None, {}
        self._images = self._verdict.images if self._verdict else data.splits.val.sample(_UNLABELLED_IMAGES)
        if starts_watching:
            self._start, began = None, clock.now()
            self._check(trainer, pl_module)
            self._check_seconds = clock.now() - began
            self.reserved_seconds = self._check_seconds * self._checks

    def on_train_batch_end(self, trainer: Trainer, pl_module: "Method", *_: object) -> None:
        before, self._seen_step = self._seen_step, trainer.global_step
        total = trainer.estimated_stepping_batches
        if before * self._checks // total < (done := self._seen_step * self._checks // total):
            self._check(trainer, pl_module)
            self.reserved_seconds = self._check_seconds * (self._checks - done)
        elif before != self._seen_step:
            self._check_if_stopping(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: "Method") -> None:
        if trainer.state.fn == "fit":
            self._check_if_stopping(trainer, pl_module)  # early stopping
        elif trainer.state.fn == "validate" and self.choice and self.choice.step != self._checked_step:
            announce(f"These scores are of the last step. The run's encoder is that of step {self.choice.step:,}.")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: "Method", checkpoint: dict[str, Any]) -> None:
        checkpoint[KEPT] = self._kept

    def on_load_checkpoint(self, trainer: Trainer, pl_module: "Method", checkpoint: dict[str, Any]) -> None:
        self._kept = with_present_names(checkpoint.get(KEPT, {}), pl_module.encoder)

    def state_dict(self) -> dict[str, Any]:
        state = {"choice": self.choice and tuple(self.choice), "start": self._start, "step": self._checked_step}
        if self._scheduled:
            choice, kept = self._scheduled
            state["scheduled"] = choice and tuple(choice), kept
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.choice = state_dict["choice"] and Choice(*state_dict["choice"])
        self._start, self._checked_step = state_dict["start"], state_dict["step"]
        self._scheduled = None
        if "scheduled" in state_dict:
            choice, kept = state_dict["scheduled"]
            self._scheduled = choice and Choice(*choice), kept

    def _check_if_stopping(self, trainer: Trainer, method: "Method") -> None:
        if is_stopping(trainer) and self._checked_step != trainer.global_step:
            self._scheduled = self.choice, self._kept
            self._check(trainer, method)

    def _check(self, trainer: Trainer, method: "Method") -> None:
        if self._images is None:
            return
        self._checked_step, verdict = trainer.global_step, self._verdict
        features = verdict.features(method) if verdict else encode_in_run(trainer, method.encoder, self._images)[0]
        values = features.values.cpu()
        self._start = values if self._start is None else self._start
        if self._start.shape != values.shape:
            announce("The encoder can't be checked, as the images that can be read have changed since the start.")
            return
        scores = {"drift": drift(self._start, values), "rank": rankme(values)}
        if verdict:
            assert verdict.folds is not None
            scores["top1"] = self._choose(method, features, verdict.folds)
        elif trainer.is_global_zero:
            _warn_of_damage(trainer.global_step, scores["drift"], rankme(self._start), scores["rank"])
        log_now(trainer, "adapt", scores)

    def _choose(self, method: "Method", features: Features, folds: Folds) -> float:
        """Keep this step's encoder if it is the best so far, and return its accuracy."""
        candidate = from_all_ranks(Choice.of(method.global_step, features.values, folds))[
            0
        ]  # all ranks must choose alike
        self.choice = self.choice.against(candidate) if self.choice else candidate
        is_best, top1 = self.choice.step == candidate.step, folds.accuracy(candidate.hits).leading
        if is_best:
            frozen, state = frozen_parameters(method.backbone), method.encoder.state_dict()
            self._kept = {key: value.to("cpu", copy=True) for key, value in state.items() if key not in frozen}
        if candidate.step:
            best = "this one" if is_best else f"that of step {self.choice.step:,}" if self.choice.step else "the start"
            score = f"After step {candidate.step:,} the encoder scores {top1:.1%}."
            announce(f"{score} By the probe's squared error, the best so far is {best}.")
        return top1


def _warn_of_damage(step: int, moved: float, start_rank: float, rank: float) -> None:
    if moved <= MAX_DRIFT and rank >= MIN_RANK_SHARE * start_rank:
        return
    warnings.warn(
        f"After {step:,} steps the features have drifted by {moved:.2f} of at most 1, and their rank has gone from "
        f"{start_rank:.0f} to {rank:.0f}. The encoder may be worse than its start. Lower lr, raise anchor_weight, or "
        f"give {setting('data.labelled', 'FOLDER')} at least {MIN_IMAGES} labelled images to decide by.",
        DriftWarning,
        stacklevel=1,
    )
