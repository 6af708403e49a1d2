"""How messages spell settings while a command runs: as flags."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ssl_framework.errors import Spelling

_UNDER_FIT = {"recipe": "-c", "data": "--data.source", "backbone": "--model.backbone"}
_ELSEWHERE = {"data.root": "--data_root", "data.labels": "--labels"}


@dataclass
class _Flags(Spelling):
    command: str
    args: Sequence[str]

    def setting(self, name: str, value: str = "") -> str:
        flag = (_UNDER_FIT if self.command in ("fit", "validate") else _ELSEWHERE).get(name, f"--{name}")
        return f"{flag} {shlex.quote(value.lower() if value in ('True', 'False') else value)}" if value else flag

    def help(self) -> str:
        return "--help lists the options, and --model.help NAME a method's."

    def importing(self) -> str:
        return "import its module with --import MODULE"

    def resuming(self, checkpoint: Path) -> str:
        """The same command line, from `checkpoint`."""
        pairs = zip(["", *self.args], self.args, strict=False)
        kept = [arg for before, arg in pairs if "--ckpt_path" not in (before, arg.partition("=")[0])]
        command = shlex.join(["ssl-framework", "fit", *kept, "--ckpt_path", str(checkpoint)])
        if "TORCHELASTIC_RUN_ID" in os.environ:
            return f"{command}  # after the same torchrun options, and --no-python"
        return f"srun {command}" if int(os.environ.get("SLURM_NTASKS", 1)) > 1 else command


@contextmanager
def as_flags(command: str, args: Sequence[str]) -> Iterator[None]:
    before, Spelling.current = Spelling.current, _Flags(command, args)
    try:
        yield
    finally:
        Spelling.current = before
