"""Signals that ask a run to stop, and SLURM's requeueing. A signal is only noted, so that the run can save first."""

import os
import select
import signal
import stat
import subprocess
import threading
import time
from collections.abc import Iterable
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import SLURMEnvironment

from ssl_framework.console import announce
from ssl_framework.lightning_internals import cluster_environment

_ECHO_SECONDS = 1.0  # a launcher may pass on a Ctrl-C that the terminal has sent already
_DYING_MILLISECONDS = 500


class StopRequest:
    """While it listens, `received` is the first signal that came, or 0. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._when = 0.0
        self._earlier: dict[int, Any] = {}

    def listen(self, signals: Iterable[int]) -> None:
        self.received = 0
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._note) for number in signals}

    def close(self) -> None:
        earlier, self._earlier = self._earlier, {}
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: Any) -> None:
        if not self.received:
            self.received, self._when = number, time.monotonic()
            _outlive_readers()
            if number == signal.SIGINT:  # not `print`, which this handler may have interrupted
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - self._when > _ECHO_SECONDS:
            raise KeyboardInterrupt


def _outlive_readers() -> None:
    """Redirect output whose reader, such as `tee`, died of the same signal. Writing to it would end the run unsaved."""
    pipes = [fd for fd in (1, 2) if stat.S_ISFIFO(os.fstat(fd).st_mode)]
    if pipes and hasattr(select, "poll"):
        poll = select.poll()
        for fd in pipes:
            poll.register(fd, select.POLLERR)
        for fd, _ in poll.poll(_DYING_MILLISECONDS):
            try:
                os.dup2(os.open("/dev/tty", os.O_WRONLY), fd)
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), fd)


def requeue_signal(trainer: Trainer) -> int | None:
    """The signal that warns of the time limit: SIGUSR1, unless the trainer's `SLURMEnvironment` says otherwise."""
    cluster = cluster_environment(trainer)
    return cluster.requeue_signal if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue else None


def requeue() -> None:
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # or the last task's number would name the whole array
        job = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        announce(f"Couldn't requeue the job ({error}). Submit it again.")
