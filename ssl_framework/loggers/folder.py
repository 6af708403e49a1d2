"""The logger of a run's folder, and its metrics.csv, which has a row for each time that something was logged."""

import csv
import io
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities import rank_zero_only

from ssl_framework.loggers.pictures import as_png, curves, drawing
from ssl_framework.storage.atomic import write_atomically, writing

_REDRAW_SECONDS = 600


class MetricsFile:
    """Writes each row to disk at once. The first write replaces the file, and starts it with the rows `earlier`."""

    def __init__(self, path: Path, earlier: Iterable[Mapping[str, Any]] = ()) -> None:
        self.path, self._earlier = path, list(earlier)
        self._columns: list[str] = []

    def add(self, row: Mapping[str, Any]) -> None:
        if row.keys() <= set(self._columns):
            with writing(self.path), self.path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._columns).writerow(row)
            return
        rows = [*(read_metrics(self.path) if self._columns else self._earlier), row]
        self._columns, self._earlier = sorted(set().union(*rows)), []
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(rows)
        write_atomically(self.path, text.getvalue())


class FolderLogger(CSVLogger):
    """Writes metrics.csv and curves.png to SAVE_DIR/NAME/version_N.

    Unlike Lightning's CSV logger it loses no rows to a kill, continues a resumed run's file, and gives jobs that start
    at the same moment different folders.
    """

    def __init__(self, save_dir: str | os.PathLike = "runs", name: str = "") -> None:
        super().__init__(os.fspath(save_dir), name)
        self._folder_name: str | None = None
        self._earlier: list[Mapping[str, Any]] = []
        self._drawn_at, self._has_news = time.monotonic(), False

    def continue_in(self, version: str | None, earlier: Iterable[Mapping[str, Any]]) -> None:
        """Use the folder `version`, or a new one for None, and start metrics.csv with the rows `earlier`."""
        self._folder_name, self._earlier = version, list(earlier)

    @property
    def version(self) -> int | str:
        """The N of the folder version_N. The first access creates the folder."""
        self._folder_name = self._folder_name or f"version_{self._claim_version()}"
        number = self._folder_name.removeprefix("version_")
        return int(number) if self._folder_name == f"version_{number}" and number.isdecimal() else self._folder_name

    @property
    def experiment(self) -> None:
        return None

    @rank_zero_only
    def log_hyperparams(self, params: Any = None) -> None:
        """Do nothing: the hyperparameters are in config.yaml and in the checkpoint."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        values = {name: value if isinstance(value, int) else float(value) for name, value in metrics.items()}
        self._file.add(values | {"step": step or 0})
        self._has_news |= "train/loss" in metrics or "verdict/gain" in metrics
        if time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._draw()

    def save(self) -> None:
        """Every row is saved already."""

    @rank_zero_only
    def finalize(self, status: str) -> None:
        self._draw()

    @cached_property
    def _file(self) -> MetricsFile:
        return MetricsFile(Path(self.log_dir, "metrics.csv"), self._earlier)

    def _draw(self) -> None:
        with drawing("curves"):
            if self._has_news and (figure := curves(read_metrics(self._file.path))):
                write_atomically(Path(self.log_dir, "curves.png"), as_png(figure))
        self._drawn_at, self._has_news = time.monotonic(), False

    def _claim_version(self) -> int:
        number = int(CSVLogger(self.save_dir, self.name).version)
        while rank_zero_only.rank == 0:  # type: ignore[attr-defined]  # the trainer tells other ranks the folder
            Path(self.root_dir).mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # another job has just taken it
                Path(self.root_dir, f"version_{number}").mkdir()
                break
            number += 1
        return number


def read_metrics(path: Path) -> list[dict[str, str]]:
    """The non-empty cells of each complete row. A killed job may have left its last row incomplete."""
    if not path.is_file():
        return []
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    rows = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
    whole = (row for row in rows if (row.get("step") or "").isdecimal())
    return [{name: cell for name, cell in row.items() if name and cell} for row in whole]
