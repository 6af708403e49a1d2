"""Whether a `fit` from a checkpoint is the same run going on, or a new one that branches off."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ssl_framework.cli.arguments import Arguments, Saved
from ssl_framework.cli.runs import folder_of, last_checkpoints
from ssl_framework.cli.substance import LENGTH, differences
from ssl_framework.console import announce
from ssl_framework.errors import InputError
from ssl_framework.loggers.metrics_file import read_metrics


@dataclass
class Start:
    """How a run starts.

    Attributes:
        version: The folder in which it goes on, or None for a new one.
        earlier: The rows of metrics.csv up to the checkpoint.
        wandb_id: The W&B run that it continues.
    """

    version: str | None = None
    earlier: list[dict[str, str]] = field(default_factory=list)
    wandb_id: str | None = None


def plan_start(arguments: Arguments, settings: Mapping[str, Any], runs: Path) -> Start:
    """For a `fit` with these `settings` whose folder belongs in `runs`."""
    saved = arguments.saved
    if saved is None:
        return Start()
    changes = differences(saved.settings, settings)
    if changes and arguments.wants_last:
        # Jobs of one name that started together each have a version.
        for other in map(Saved.read, last_checkpoints(runs)[1:]):
            if other.settings and not differences(other.settings, settings):
                announce(f"That is another run's. Using {other.file}, which has these settings.")
                arguments.saved = other
                return plan_start(arguments, settings, runs)
        more = f" (and {len(changes) - 1} more differences)" if len(changes) > 1 else ""
        raise InputError(
            f"{saved.file.parent} is another run: {next(iter(changes.values()))}{more}. Choose another --name, or "
            f"to go on from it with these settings, give --ckpt_path {shlex.quote(str(saved.file))}."
        )
    for change in changes.values():
        announce(f"{change}.")
    folder, is_last = folder_of(saved.file), saved.file.name == "last.ckpt" and bool(saved.settings)
    in_place = is_last and not changes and saved.file.parent.resolve().parent == runs.resolve()
    return Start(
        version=folder.name if in_place else None,
        earlier=[row for row in read_metrics(folder / "metrics.csv") if int(row["step"]) < saved.step],
        wandb_id=saved.wandb_id if is_last and changes.keys() <= LENGTH else None,
    )


def resume_command(args: Sequence[str], checkpoint: Path) -> str:
    """The command line `args` again, from `checkpoint`."""
    kept = [
        arg
        for before, arg in zip(["", *args], args, strict=False)
        if "--ckpt_path" not in (before, arg.partition("=")[0])
    ]
    command = shlex.join(["ssl-framework", "fit", *kept, "--ckpt_path", str(checkpoint)])
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return f"{command}  # after the same torchrun options, and --no-python"
    return f"srun {command}" if int(os.environ.get("SLURM_NTASKS", 1)) > 1 else command
