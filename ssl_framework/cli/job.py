"""What surrounds a trainer's run: its folder, its loggers and the other processes."""

import atexit
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from pytorch_lightning import Trainer

from ssl_framework.atomic import write_atomically
from ssl_framework.callbacks import Stopped
from ssl_framework.cli.resuming import Start
from ssl_framework.cli.runs import occupying
from ssl_framework.loggers import DashboardLogger, FolderLogger


@contextmanager
def running(trainer: Trainer, start: Start, config: str) -> Iterator[Path | None]:
    """The run's folder with its config.yaml, or None in a process that writes no files."""
    if not trainer.is_global_zero or not isinstance(trainer.logger, FolderLogger):  # fast_dev_run has no loggers
        yield None
        return
    trainer.logger.continue_in(start.version, start.earlier)
    folder = Path(trainer.logger.log_dir)
    dashboards = [logger for logger in trainer.loggers if isinstance(logger, DashboardLogger)]
    exit_code = 1
    try:
        with occupying(folder):
            write_atomically(folder / "config.yaml", config)
            for dashboard in dashboards:
                dashboard.suggest(dir=str(folder), name=f"{trainer.logger.name}/{folder.name}", id=start.wandb_id)
            for logger in trainer.loggers:
                logger.log_hyperparams(_by_flag(yaml.safe_load(config)))
            yield folder
        exit_code = 0
    except BaseException as error:
        if not isinstance(error, Stopped) and (launcher := trainer.strategy.launcher):
            atexit.register(launcher.kill, getattr(signal, "SIGKILL", signal.SIGTERM))  # or they would wait for us
        raise
    finally:
        is_empty = start.version is None and not ((folder / "metrics.csv").exists() or any(folder.rglob("*.ckpt")))
        for dashboard in dashboards:
            dashboard.finish(exit_code, hint=not is_empty)
        if is_empty:  # it was refused, or had nothing left to do
            shutil.rmtree(folder, ignore_errors=True)


def _by_flag(config: Any) -> Any:
    """A config as flags name it: model.lr, and not model.init_args.lr."""
    if not isinstance(config, dict):
        return config
    merged = config | (config.get("init_args") or {})
    return {key: _by_flag(value) for key, value in merged.items() if key != "init_args"}
