"""Whether a fit from a checkpoint continues that run or branches off from it, judged by the settings that matter."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import WandbLogger

from ssl_framework.callbacks.pace import Pace
from ssl_framework.console import announce
from ssl_framework.distributed import largest
from ssl_framework.errors import InputError, setting
from ssl_framework.lightning.internals import find_callback
from ssl_framework.lightning.position import is_due, steps_per_epoch
from ssl_framework.loggers.folder import read_metrics
from ssl_framework.runs.folder import Start, edit_config, folder_of, last_checkpoints
from ssl_framework.runs.request import LENGTH, Request, Saved
from ssl_framework.storage.checkpoint import RUN

_OPTIMISING = ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "precision", "sync_batchnorm")
TRAINING = ("max_epochs", "max_steps", "limit_train_batches", "overfit_batches", *_OPTIMISING)
_INCIDENTAL_MODEL = ("compile", "checkpoint_activations", "replay_budget_gb", "saved_replay_gb", "cache_gb")
_INCIDENTAL_DATA = ("batch_size", "num_workers", "root", "decode_on_device", "preload")


def defining_settings(config: Mapping[str, Any], method: type, devices: int) -> dict[str, Any]:
    """The settings of a parsed config that a resumed run must share with its checkpoint."""
    model, data, trainer = config["model"], config.get("data", {}), config["trainer"]
    settings = {"model": method.__name__, "seed_everything": config["seed_everything"]}
    settings |= {f"model.{name}": value for name, value in _arguments(model).items() if name not in _INCIDENTAL_MODEL}
    settings |= {f"data.{name}": value for name, value in data.items() if name not in _INCIDENTAL_DATA}
    settings |= {f"trainer.{name}": trainer[name] for name in TRAINING}
    settings |= {"data.batch_size x devices": data["batch_size"] * devices} if data else {"devices": devices}
    settings["EMAUpdate.decay"] = None
    callbacks = trainer["callbacks"] or []
    for callback in callbacks if isinstance(callbacks, list) else [callbacks]:
        kind = callback["class_path"].rpartition(".")[2]
        settings |= {f"{kind}.{name}": v for name, v in _arguments(callback).items() if not name.startswith("every_n_")}
    return settings


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A sentence for each setting that differs. Settings that only one side has, such as a callback's, don't count."""
    pairs = (pair for name in now if name in saved for pair in _differing(name, saved[name], now[name]))
    return {key: f"{key} is {json.dumps(new)}, where the checkpoint had {json.dumps(old)}" for key, old, new in pairs}


def _differing(name: str, old: object, new: object) -> Iterator[tuple[str, object, object]]:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key in new:
            yield from _differing(f"{name}.{key}", old[key], new[key])
    elif old != new:
        yield name, old, new


def _arguments(instance: Mapping[str, Any]) -> dict[str, Any]:
    return instance.get("init_args", {}) | instance.get("dict_kwargs", {})


def plan_start(request: Request, settings: Mapping[str, Any], runs: Path) -> Start:
    """How a fit with these `settings` starts. `runs` is the folder ROOT/NAME."""
    saved = request.saved
    if saved is None:
        return Start()
    changes = differences(saved.settings, settings)
    if changes and request.wants_last:
        # Jobs of one name that started together each have a version.
        for other in map(Saved.read, last_checkpoints(runs)[1:]):
            if other.settings and not differences(other.settings, settings):
                announce(f"The newest checkpoint was trained with other settings. Using {other.file}, which matches.")
                request.saved = other
                return plan_start(request, settings, runs)
        more = f" (and {len(changes) - 1} more differences)" if len(changes) > 1 else ""
        raise InputError(
            f"{saved.file.parent} is another run: {next(iter(changes.values()))}{more}. Choose another "
            f"{setting('name')}, or to continue it with these settings, give {setting('ckpt_path', str(saved.file))}."
        )
    for change in changes.values():
        announce(f"{change}.")
    folder, is_last = folder_of(saved.file), saved.file.name == "last.ckpt" and bool(saved.settings)
    in_place = is_last and not changes and saved.file.parent.resolve().parent == runs.resolve()
    earlier = [row for row in read_metrics(folder / "metrics.csv") if int(row["step"]) < saved.step]
    wandb_id = saved.wandb_id if is_last and changes.keys() <= LENGTH else None
    return Start(folder.name if in_place else None, earlier, wandb_id)


class RunRecord(Callback):
    """Saves in each checkpoint what resuming needs, and makes sure that even a very short run logs its scores.

    Attributes:
        settings: What `defining_settings` gives for the run.
        wandb_id: The W&B run. It is kept even if the run is resumed without W&B for a while.
        sized: If the run was started with `minutes`, the settings that have been chosen to suit them.
        planned: The settings that its recipe left to the device and the data.
        folder: The run's folder, as every rank learns it from the first.
    """

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}
        self.wandb_id: str | None = None
        self.sized: dict[str, Any] | None = None
        self.planned: dict[str, Any] = {}
        self.has_trained, self.folder = False, Path()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.folder = Path(trainer.log_dir or trainer.default_root_dir)
        resumes, device = trainer.ckpt_path is not None, trainer.strategy.root_device
        if largest(resumes, device) and largest(not resumes, device):
            fix = f"Put {setting('trainer.default_root_dir')} on a shared disk."
            raise InputError(f"Only some nodes see the checkpoint. {fix}")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps = min(steps_per_epoch(trainer), trainer.estimated_stepping_batches)
        trainer.log_every_n_steps = int(min(trainer.log_every_n_steps, steps))  # type: ignore[attr-defined]
        if trainer.world_size > 1 and (data := trainer.datamodule):  # type: ignore[attr-defined]
            batch = data.batch_size * trainer.world_size
            norm = "spans them all" if pl_module.sync_batchnorm else "is each one's own"
            announce(f"{trainer.world_size} processes make a global batch of {batch:,}. Batch norm {norm}.")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        self.has_trained = True
        pace = find_callback(trainer, Pace)
        if self.sized is not None and pace and pace.chosen.items() - self.sized.items():
            self.sized |= pace.chosen
            self.settings |= pace.chosen
            is_settled = "trainer.max_steps" in self.sized
            edit_config(trainer, self.folder, self.sized | ({"minutes": None} if is_settled else {}))
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # Lightning validates before this kind of stop, but not before max_steps
        if trainer.check_val_every_n_epoch and is_due(trainer, every_n_epochs=None):
            trainer.check_val_every_n_epoch = 1

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # max_time limits each job. With the timer's state saved, a resumed job would stop at once.
        checkpoint.get("callbacks", {}).pop("Timer", None)
        ids = (logger.version for logger in trainer.loggers if isinstance(logger, WandbLogger))
        checkpoint[RUN] = {"settings": self.settings, "wandb_id": next(ids, self.wandb_id), "planned": self.planned}
        if self.sized is not None:  # the length is as it stands now, since an override may have changed it
            checkpoint[RUN]["sized"] = {name: self.settings.get(name, value) for name, value in self.sized.items()}
