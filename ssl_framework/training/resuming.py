"""What a checkpoint records of its optimisation, so that a resumed run stays on its schedules."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ssl_framework.errors import InputError
from ssl_framework.lightning.position import steps_per_epoch
from ssl_framework.nn.adaptation import frozen_parameters
from ssl_framework.training.schedule import tuned_arguments

if TYPE_CHECKING:
    from ssl_framework.methods import Method


def schedule_record(method: "Method") -> dict[str, Any]:
    return {
        "steps_per_epoch": steps_per_epoch(method.trainer),
        "optimizer": method.optimization.optimizer,
        # These decide which parameters the optimiser has, and in how many groups.
        "grouping": [len(frozen_parameters(method.backbone)), method.optimization.layer_decay != 1],
        "found_lr": tuned_arguments(method).get("lr"),
    }


def resume_schedule(method: "Method", saved: Mapping[str, Any]) -> None:
    """Refuse an optimiser state that doesn't fit, and take over a rate that `Tuner.lr_find` had found."""
    now = schedule_record(method)
    if saved["optimizer"] != now["optimizer"]:
        raise InputError(
            f"The checkpoint holds the state of {saved['optimizer']}, so the run can't resume with {now['optimizer']}. "
            "Keep its optimizer, or start a new run."
        )
    if saved["grouping"] != now["grouping"]:
        raise InputError(
            "The checkpoint's optimiser state fits only its own train_blocks, and layer_decay can't be switched on "
            "or off. Keep them, or start a new run from it with init_from."
        )
    if saved["found_lr"] and not now["found_lr"]:
        method.hparams["lr"] = saved["found_lr"]


def require_same_epochs(method: "Method", saved_steps: float) -> None:
    """The length of an epoch is known only once the data is loaded, which is after the checkpoint."""
    if saved_steps not in (steps := steps_per_epoch(method.trainer), math.inf):
        raise InputError(
            f"The checkpoint's epochs have {saved_steps} steps and this run's {steps}, which would put its schedules "
            "out of step. Keep the data and the global batch size, or start a new run."
        )
