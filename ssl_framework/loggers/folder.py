import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities import rank_zero_only

from ssl_framework.atomic import write_atomically
from ssl_framework.errors import InputError
from ssl_framework.loggers.curves import curves
from ssl_framework.loggers.metrics_file import MetricsFile, read_metrics
from ssl_framework.loggers.publish import as_png

_REDRAW_SECONDS = 600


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
        """The N of the folder version_N, which is claimed the first time that this is asked."""
        self._folder_name = self._folder_name or f"version_{self._claim_version()}"
        number = self._folder_name.removeprefix("version_")
        return int(number) if self._folder_name == f"version_{number}" and number.isdecimal() else self._folder_name

    @property
    def experiment(self) -> None:
        return None

    @rank_zero_only
    def log_hyperparams(self, params: Any = None) -> None:
        """They are in config.yaml and in the checkpoint."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        values = {name: value if isinstance(value, int) else float(value) for name, value in metrics.items()}
        self._file.add(values | {"step": step or 0})
        self._has_news |= "train/loss" in metrics
        if time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._draw()

    def save(self) -> None:
        """Every row is saved already."""

    @rank_zero_only
    def finalize(self, status: str) -> None:
        with suppress(InputError):  # a full disk may be why the run ends, and that error has more to say
            self._draw()

    @cached_property
    def _file(self) -> MetricsFile:
        return MetricsFile(Path(self.log_dir, "metrics.csv"), self._earlier)

    def _draw(self) -> None:
        if self._has_news and (figure := curves(read_metrics(self._file.path))):
            write_atomically(Path(self.log_dir, "curves.png"), as_png(figure))
        self._drawn_at, self._has_news = time.monotonic(), False

    def _claim_version(self) -> int:
        numbers = count(int(CSVLogger(self.save_dir, self.name).version))
        if rank_zero_only.rank > 0:  # type: ignore[attr-defined]  # the trainer tells other ranks the folder
            return next(numbers)
        return next(number for number in numbers if _claim(Path(self.root_dir, f"version_{number}")))


def _claim(folder: Path) -> bool:
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True
