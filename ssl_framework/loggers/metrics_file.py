"""metrics.csv: a row for each time that something was logged, and a column for each metric."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ssl_framework.atomic import write_atomically
from ssl_framework.errors import InputError


class MetricsFile:
    """Each row is on disk at once. The first one replaces whatever the file held by `earlier` and itself."""

    def __init__(self, path: Path, earlier: Iterable[Mapping[str, Any]] = ()) -> None:
        self.path, self._earlier = path, list(earlier)
        self._columns: list[str] = []

    def add(self, row: Mapping[str, Any]) -> None:
        if row.keys() <= set(self._columns):
            try:
                with self.path.open("a", encoding="utf-8", newline="") as file:
                    csv.DictWriter(file, self._columns).writerow(row)
            except OSError as error:
                raise InputError(f"Can't write {self.path}: {error.strerror}. Check the free space there.") from error
            return
        rows = [*(read_metrics(self.path) if self._columns else self._earlier), row]
        self._columns, self._earlier = sorted(set().union(*rows)), []
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(rows)
        write_atomically(self.path, text.getvalue())


def read_metrics(path: Path) -> list[dict[str, str]]:
    """The filled cells of each whole row. A kill may have cut the last one short."""
    if not path.is_file():
        return []
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    rows = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
    return [{name: cell for name, cell in row.items() if name and cell} for row in rows if _has_step(row)]


def _has_step(row: Mapping[str, str]) -> bool:
    return (row.get("step") or "").isdecimal()
