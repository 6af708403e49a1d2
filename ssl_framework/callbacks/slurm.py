"""Asking SLURM to run a job again when its time is nearly up."""

import os
import subprocess

from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import SLURMEnvironment

from ssl_framework.console import announce


def requeue_signal(trainer: Trainer) -> int | None:
    """The signal that warns of the time limit: SIGUSR1, unless the trainer's `SLURMEnvironment` says otherwise."""
    cluster = trainer._accelerator_connector.cluster_environment
    return cluster.requeue_signal if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue else None


def requeue() -> None:
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # or the last task's number would name the whole array
        job = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        announce(f"Couldn't requeue the job ({error}). Submit it again.")
