from collections.abc import Iterable
from pathlib import Path

from ssl_framework.atomic import write_atomically
from ssl_framework.console import announce
from ssl_framework.data.files import UnreadableImage
from ssl_framework.distributed import from_all_ranks
from ssl_framework.errors import InputError

MAX_SHARE = 0.05
MIN_COUNT = 20


class Skipped:
    """The unreadable images among `total`. Each is listed once, and too many of them stop the work."""

    def __init__(self, total: int = 0) -> None:
        self.total = total
        self.reasons: dict[str, str] = {}
        self._file: Path | None = None

    def add(self, errors: Iterable[UnreadableImage]) -> None:
        before = len(self.reasons)
        for error in errors:
            if error.name not in self.reasons:
                self.reasons[error.name] = error.reason
                if len(self.reasons) <= MIN_COUNT or self._file is None:
                    announce(f"Skipping {error.name}: {error.reason}.")
                elif len(self.reasons) == MIN_COUNT + 1:
                    announce(f"Further skipped images are listed in {self._file}.")
        if len(self.reasons) == before:
            return
        self._write()
        if len(self.reasons) >= MIN_COUNT and len(self.reasons) > MAX_SHARE * self.total:
            name, reason = next(iter(self.reasons.items()))
            raise InputError(
                f"{len(self.reasons):,} of the {self.total:,} images can't be read, which is over {MAX_SHARE:.0%}. "
                f"The first is {name}: {reason}."
            )

    def share(self) -> None:
        """Learn what the other ranks have found. All must call it."""
        self.add(UnreadableImage(*entry) for reasons in from_all_ranks(self.reasons) for entry in reasons.items())

    def list_in(self, file: Path) -> None:
        self._file = file
        self._write()

    def _write(self) -> None:
        if self._file and self.reasons:
            write_atomically(self._file, "".join(f"{name}: {reason}\n" for name, reason in self.reasons.items()))
