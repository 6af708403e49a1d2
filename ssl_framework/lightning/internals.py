"""Every use of Lightning's private names. Each function has a test, which shows when a new release breaks it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import TQDMProgressBar
from pytorch_lightning.plugins import TorchSyncBatchNorm
from pytorch_lightning.plugins.environments import ClusterEnvironment
from pytorch_lightning.tuner.lr_finder import _LRCallback

C = TypeVar("C", bound=Callback)

_CONSTANT = ("global_rank", "local_rank", "world_size", "is_global_zero", "max_epochs", "datamodule", "precision")


def attached_trainer(module: LightningModule) -> Trainer | None:
    return module._trainer


@contextlib.contextmanager
def noting_use_of_trainer(module: LightningModule, notes: list[str]) -> Iterator[None]:
    """Note what `module` asks of its trainer that can change in a run, as `current_epoch` and `log` do."""
    trainer = module._trainer

    class Watched:
        def __getattr__(self, name: str) -> Any:
            if name not in _CONSTANT:
                notes.append(f"it uses the trainer's {name}. Use schedules(), switches() and the Output's terms")
            return getattr(trainer, name)

    module._trainer = Watched()  # type: ignore[assignment]
    try:
        yield
    finally:
        module._trainer = trainer


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def find_callback(trainer: Trainer, kind: type[C]) -> C | None:
    return next((callback for callback in callbacks_of(trainer) if isinstance(callback, kind)), None)


def bars_of(callback: TQDMProgressBar) -> list[Any]:
    """Those that it has made so far, from the innermost."""
    bars = (getattr(callback, f"_{stage}_progress_bar") for stage in ("predict", "test", "val", "train"))
    return [bar for bar in bars if bar is not None]


def batches_done(trainer: Trainer) -> int:
    """How many batches of this epoch have started. After resuming, this counts those before the checkpoint."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def is_stopping(trainer: Trainer) -> bool:
    """Whether this step is the last one because of `max_steps` or a request to stop."""
    return trainer.global_step == trainer.max_steps or (trainer.should_stop and trainer.fit_loop._can_stop_early)


def set_max_steps(trainer: Trainer, steps: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps = steps


def is_dev_run(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def is_finding_rate(trainer: Trainer) -> bool:
    return find_callback(trainer, _LRCallback) is not None


def will_log_this_step(trainer: Trainer) -> bool:
    return trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate()


def number_logs_from(trainer: Trainer, step: int) -> None:
    """Set the step that loggers are given. After resuming within an epoch, Lightning's own count can be one too low."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def disable_signal_handlers(trainer: Trainer) -> None:
    """Lightning's handlers either save nothing, or save in mid-step to a file that other jobs would then load."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def cluster_environment(trainer: Trainer) -> ClusterEnvironment:
    return trainer._accelerator_connector.cluster_environment


def take_over_sync_batchnorm(trainer: Trainer) -> bool:
    """Whether the trainer has `sync_batchnorm`. If so, Lightning's own conversion is turned off.

    That conversion fails on CPUs, and drops the activation that timm keeps inside its norm layers.
    """
    requested = type(getattr(trainer.strategy, "_layer_sync", None)) is TorchSyncBatchNorm
    if requested:
        trainer.strategy._layer_sync = None  # type: ignore[attr-defined]
    return requested


def keep_out_of_ddp(module: LightningModule, names: Iterable[str]) -> None:
    """Stop DDP from broadcasting these buffers, or averaging these parameters' gradients, at every step."""
    earlier = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    module._ddp_params_and_buffers_to_ignore = sorted({*earlier, *names})  # type: ignore[assignment]
