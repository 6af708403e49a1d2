"""Running the command line in processes of its own, and reading what a run leaves."""

import csv
import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from tests import preloaded

RUN = Path("runs/relic/version_0")

# For --import: after the step in $SIGNAL_AT, a signal comes to one rank, or to its whole process group.
SIGNALLER = """
import os, signal, subprocess
from pytorch_lightning import Callback

class Signaller(Callback):
    def on_train_batch_end(self, trainer, *_):
        name, step, rank, whom = os.environ.get("SIGNAL_AT", "- -1 0 -").split()
        if (trainer.global_step, trainer.global_rank) == (int(step), int(rank)):
            target = 0 if whom == "group" else os.getpid()
            subprocess.run(["sh", "-c", f"kill -{signal.Signals[name].value} {target}"])
"""


def signalled(line):
    Path("signaller.py").write_text(SIGNALLER)
    return f"{line} --import signaller.py --trainer.callbacks+ Signaller"


def rows(run):
    with (run / "metrics.csv").open() as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def logged(run):
    """The last value of each metric."""
    return {name: value for row in rows(run) for name, value in row.items()}


def checkpoint(run):
    return torch.load(run / "last.ckpt", weights_only=True)


def trained_state(run):
    """All that training has changed: the weights with target and queue, the optimiser and the probe."""
    saved = checkpoint(run)
    probe = saved["callbacks"]["OnlineProbe"]
    optimisers = [state["state"] for state in (*saved["optimizer_states"], probe["optimizer"])]
    return [saved["global_step"], saved["state_dict"], probe["head"], optimisers]


def history(run):
    """metrics.csv without the clock's part in it."""
    return [{name: value for name, value in row.items() if name != "train/images_per_second"} for row in rows(run)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def started_python(*arguments, cwd=None, fresh=False, **environment):
    """`python ARGUMENTS`, in a process group of its own that doesn't outlive the test.

    It starts with torch imported. Make it `fresh` to test imports, or variables that libraries read at import.
    """
    arguments, cwd, environment = list(map(str, arguments)), str(cwd or Path.cwd()), os.environ | environment
    if fresh or sys.platform != "linux" or torch.cuda.is_available():  # CUDA doesn't survive a fork
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        opened = subprocess.Popen(
            [sys.executable, *arguments], cwd=cwd, env=environment, start_new_session=True, **pipes
        )
    else:
        opened = preloaded.Process(arguments, cwd, environment)
    with opened as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def started(line, **options):
    return started_python("-m", "ssl_framework", *shlex.split(line), **options)


def finished(process):
    stdout, stderr = process.communicate(timeout=3600)  # only against a hang
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def command(line, **options):
    with started(line, **options) as process:
        return finished(process)


def python(*arguments, **options):
    with started_python(*arguments, **options) as process:
        return finished(process)
