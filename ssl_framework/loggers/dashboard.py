"""A W&B logger for unattended jobs. It never asks for a login, and its failures never stop the run."""

import os
import shlex
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from pytorch_lightning.loggers import WandbLogger
from pytorch_lightning.loggers.logger import rank_zero_experiment
from pytorch_lightning.utilities import rank_zero_only

from ssl_framework.console import announce
from ssl_framework.errors import first_line

_PORTS = {"http": 80, "https": 443}
_CONNECT_SECONDS = 10
_START_SECONDS = 30


class DashboardLogger(WandbLogger):
    """Logs to W&B. Without a login or a connection it logs offline, and says how to sync.

    Args:
        project: By default $WANDB_PROJECT, or else ssl-framework.
        entity: The user or team that owns the project.
        name: The run's name. The command line's default is the name of the run's folder.
        id: A run to continue. The command line takes it from the checkpoint.
        group: A name shared by runs that belong together.
        tags: The run's tags.
        notes: The run's description.
        offline: Don't try to connect.
        log_model: Log last.ckpt as an artifact when the run has finished.
        save_dir: Where the wandb folder goes. The command line's default is the run's folder.
    """

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        id: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        notes: str | None = None,
        offline: bool = False,
        log_model: bool = False,
        save_dir: str | None = None,
    ) -> None:
        project = project or os.environ.get("WANDB_PROJECT", "ssl-framework")
        super().__init__(name, save_dir, project=project, id=id)  # type: ignore[arg-type]
        self._arguments: dict[str, Any] = {"project": project, "entity": entity, "name": name, "id": id}
        self._arguments |= {"dir": save_dir, "group": group, "tags": tags, "notes": notes, "resume": "allow"}
        self._wandb_run: Any = None
        self.offline, self.log_model = offline, log_model
        self._has_failed = False

    def suggest(self, **settings: str | None) -> None:
        """Set default arguments of `wandb.init`. The user's arguments and WANDB_ variables take precedence."""
        for key, value in settings.items():
            if self._arguments.get(key) is None and f"WANDB_{key.replace('id', 'run_id').upper()}" not in os.environ:
                self._arguments[key] = value

    @property
    def version(self) -> str | None:
        return self._wandb_run.id if self._wandb_run else super().version

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        if self._wandb_run is None:
            self._wandb_run = self._start()
            self._wandb_run.define_metric("*", step_metric="trainer/global_step", step_sync=True)
        return self._wandb_run

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not self._has_failed:
            with self._surviving():
                super().log_metrics(metrics, step)

    @rank_zero_only
    def log_checkpoint(self, path: Path) -> None:
        if self.log_model and path.is_file():
            with self._surviving():
                self.experiment.log_artifact(path, name=f"model-{self.experiment.id}", type="model")

    @rank_zero_only
    def finish(self, exit_code: int = 0, hint: bool = True) -> None:
        """End the W&B run. Lightning leaves it open, for a `validate` that follows a `fit`."""
        run, self._wandb_run = self._wandb_run, None
        if run is not None:
            parts = _unsynced_parts(Path(run.dir).parents[1], run.id)
            with self._surviving():
                run.finish(exit_code)
            if parts and hint:
                announce(f"To upload it to W&B: {shlex.join(['wandb', 'sync', *parts])}")

    def _start(self) -> Any:
        import wandb

        if wandb.run is not None:  # as under a sweep's agent in a notebook
            return wandb.run
        if not self.offline and wandb.setup().settings.mode not in ("offline", "dryrun", "disabled"):
            try:
                if (obstacle := _obstacle()) is None:
                    return wandb.init(**self._arguments, settings={"init_timeout": _START_SECONDS})
            except (wandb.Error, TimeoutError) as error:
                obstacle = f"it answered: {first_line(error)}"
            announce(f"W&B is logging offline, as {obstacle}. `wandb login` and `wandb sync` upload the run later.")
        mode = "disabled" if wandb.setup().settings.mode == "disabled" else "offline"
        self._arguments.update(mode=mode)  # `resume` stays, so that syncing numbers the parts' rows consecutively
        return wandb.init(**self._arguments, settings={"silent": True})

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client raises many unrelated types once its helper process has died
            if not self._has_failed:
                announce(f"W&B has stopped logging: {first_line(error)}. The run's folder still gets everything.")
            self._has_failed = True


def _obstacle() -> str | None:
    """The reason why W&B can't be used online, or None. W&B's own client would prompt, or retry for minutes."""
    import wandb

    url = urlsplit(wandb.setup().settings.base_url)
    if url.scheme not in getproxies() or proxy_bypass(url.netloc):
        try:
            socket.create_connection((url.hostname, url.port or _PORTS[url.scheme]), _CONNECT_SECONDS).close()
        except OSError:
            return f"{url.netloc} can't be reached"
    return None if wandb.login(prompt=False, verify=False) else "there is no login"


def _unsynced_parts(wandb_folder: Path, run_id: str) -> list[str]:
    """The folders of a run's unsynced offline parts. An extended run has earlier parts in other version folders."""
    versions = [wandb_folder.parent]
    if wandb_folder.parent.name.startswith("version_"):
        versions = sorted(wandb_folder.parents[1].glob("version_*"))
    # A folder's name needn't end in the id: W&B appends -1 if two parts start in one second.
    pattern = f"{wandb_folder.name}/offline-run-*/run-{run_id}.wandb"
    parts = (log.parent for folder in versions for log in sorted(folder.glob(pattern)))
    return [str(part) for part in parts if not any(part.glob("*.synced"))]
