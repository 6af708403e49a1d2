"""`pretrain`, which is the `fit` command, and `validate`."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytorch_lightning import Callback

from ssl_framework import clock
from ssl_framework.api.inputs import several
from ssl_framework.backbones import Backbone
from ssl_framework.data.sources import Source
from ssl_framework.encoders import load_encoder
from ssl_framework.errors import InputError, setting
from ssl_framework.evaluation import Audit
from ssl_framework.evaluation.verdict import FILE, Verdict
from ssl_framework.loggers.folder import MetricsFile, read_metrics
from ssl_framework.reports.result import Result, writable_folder
from ssl_framework.reports.run import run_html, run_text, verdict_html
from ssl_framework.runs.job import Job, short_errors
from ssl_framework.runs.request import ROOT, SOURCES, Overrides, arrange, in_order
from ssl_framework.storage.checkpoint import checkpoint_file
from ssl_framework.storage.locations import Place
from ssl_framework.training.trainable import Trainable


@dataclass(eq=False, repr=False)
class Validation(Result):
    """The result of `validate`.

    Attributes:
        folder: Where its files are, if it wrote any.
        metrics: What was logged, such as `val/loss`, by name.
        audit: The result of the `RRMGaps` callback, if there was one.
        method: The method or agent itself.
    """

    folder: Path | None
    metrics: dict[str, float]
    audit: Audit | None = None
    method: Trainable | None = None
    _labelled_images: int = 0
    _baseline: float = 0

    def save(self, out: Place) -> None:
        """Copy the files to a new folder. If there are none, write metrics.csv there."""
        if (folder := writable_folder(out)).exists() and any(folder.iterdir()):
            raise InputError(f"{folder} isn't empty. Choose a new folder.")
        if self.folder is None:
            MetricsFile(folder / "metrics.csv").add({"step": 0} | self.metrics)
        else:
            shutil.copytree(self.folder, folder, dirs_exist_ok=True)

    def _shown(self) -> dict[str, float]:
        has_accuracy = self._baseline and any(name.endswith("top1") for name in self.metrics)
        return self.metrics | ({"val/baseline_top1": self._baseline} if has_accuracy else {})

    def _text(self) -> str:
        return run_text(self._shown(), self._labelled_images, self.audit, self.folder)

    def _html(self) -> Iterator[str]:
        return run_html(self._shown(), self._labelled_images, self.audit, self.folder)


class Run(Validation):
    """The result of `pretrain`. It is the path of its `folder`, so it serves as an encoder.

    `Run(folder)` opens an earlier run. Its `metrics` are the last values in metrics.csv, and its `audit` and `method`
    are None.
    """

    folder: Path

    def __init__(self, folder: Place, _job: Job | None = None) -> None:
        path = Path(folder).expanduser()
        if _job is None and not path.is_dir():  # a job that trained nothing, or is on another node, has no folder
            raise InputError(f"There is no run in {path}. Give a folder such as runs/relic/version_0.")
        super().__init__(path, _last_values(read_metrics(path / "metrics.csv")))
        if not (path / FILE).is_file():  # an earlier job's verdict isn't of this encoder
            self.metrics = {name: value for name, value in self.metrics.items() if not name.startswith("verdict/")}
        self.audit, self.method = (_job.audit, _job.model) if _job else (None, None)
        self._labelled_images, self._baseline = (_job.labelled_images, _job.baseline) if _job else (0, 0)
        self._sources = _job.request.sources if _job else {}  # images in memory, which config.yaml can't name

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def checkpoint(self) -> Path:
        """The path of last.ckpt."""
        return checkpoint_file(self)

    @property
    def verdict(self) -> Verdict | None:
        """Whether the run beat its start, as verdict.json says. None if the run had no labels, or hasn't ended."""
        return Verdict.read(self.folder)

    def _text(self) -> str:
        return "\n\n".join(str(part) for part in (super()._text(), self.verdict) if part)

    def _html(self) -> Iterator[str]:
        if verdict := self.verdict:
            yield verdict_html(verdict)
        yield from super()._html()

    @cached_property
    def encoder(self) -> Backbone:
        """The trained encoder, as `load_encoder` gives it."""
        return load_encoder(self)


def _last_values(rows: Sequence[Mapping[str, str]]) -> dict[str, float]:
    """Each metric's last value. A score that the last validation didn't measure is left out, as it is out of date."""
    last = max((int(row["step"]) for row in rows if any(name.startswith("val/") for name in row)), default=0)
    cells = ((int(row["step"]), name, float(cell)) for row in rows for name, cell in row.items())
    return {name: value for step, name, value in cells if step == last or not name.startswith("val/")}


def pretrain(
    recipe: Place | Sequence[Place] = (),
    data: Source | None = None,
    *,
    labelled: Source | None = None,
    method: Trainable | None = None,
    overrides: Overrides = (),
    callbacks: Sequence[Callback] = (),
    name: str | None = None,
    ckpt_path: Place | None = None,
    out: Place | None = None,
    minutes: float | None = None,
) -> Run:
    """Train an encoder, a classifier or an agent from a recipe, in a folder of its own.

    Args:
        recipe: A bundled name such as relic/folder, or a YAML file, or a list of them with overlays and presets.
            With `data` alone, it is distill/folder.
        data: The images to train on, as `ImageDataModule` takes them. By default the recipe's.
        labelled: A small labelled source beside unlabelled `data`, to measure the encoder with.
        method: A method that you have built, in place of the recipe's. Without a recipe, the batch size, length and
            callbacks are those of simclr/folder.
        overrides: Settings by their dotted names, as in {"trainer.max_epochs": 5, "model.views.blur": 0.0}.
        callbacks: Further callbacks. Each replaces the recipe's of the same class. config.yaml doesn't record them.
        name: The run's folder is OUT/NAME/version_N. By default it is the method's name.
        ckpt_path: A run or checkpoint to resume. "last" resumes the newest run of this `name`, or starts one.
        out: The folder that holds all runs. By default ./runs.
        minutes: Size the run so that the whole call takes this long, in place of the recipe's length.
    """
    if isinstance(recipe, Trainable) or not isinstance(method, Trainable | None):
        raise InputError("A recipe is a name or a file. Give a built method, such as SimCLR(), as `method=`.")
    in_memory = ckpt_path._sources if isinstance(ckpt_path, Run) else {}
    given = {"data.source": data, "data.labelled": labelled, "name": name, "ckpt_path": ckpt_path, ROOT: out}
    with short_errors(), clock.counting():
        settings = in_order(in_memory, overrides, given | {"minutes": minutes})
        job = Job("fit", arrange(several(recipe), settings, method), several(callbacks))
        return Run(job.fit(), job)


def validate(
    ckpt_path: Place | None = None,
    data: Source | None = None,
    *,
    recipe: Place | Sequence[Place] = (),
    overrides: Overrides = (),
    callbacks: Sequence[Callback] = (),
    name: str | None = None,
    out: Place | bool = False,
) -> Validation:
    """Measure a run or a checkpoint on the validation split, with the run's own settings and callbacks.

    Args:
        ckpt_path: The run or checkpoint. "last" is the newest run of this `name`.
        data: Other images to measure on, in place of all of the run's sources.
        recipe: Recipes, overlays or presets to apply, as in `pretrain`.
        overrides: Settings by their dotted names, as in `pretrain`.
        callbacks: Further callbacks, as in `pretrain`.
        name: The name of the run.
        out: Write the results to OUT/NAME-validate/version_N. With True, OUT is the trainer's default_root_dir.
    """
    in_memory = ckpt_path._sources if isinstance(ckpt_path, Run) else {}
    given = {"data.source": data, "name": name, "ckpt_path": ckpt_path, ROOT: None if isinstance(out, bool) else out}
    with short_errors():
        settings = in_order(in_memory if data is None else dict.fromkeys(SOURCES), overrides, given)
        if dict(settings).get("minutes") not in (None, "null"):
            fix = f"To measure fewer images, set {setting('trainer.limit_val_batches')}."
            raise InputError(f"{setting('minutes')} sizes a training run, and validate trains nothing. {fix}")
        request = arrange(several(recipe), settings, may_start_afresh=False)
        job = Job("validate", request, several(callbacks), keeps_files=bool(out))
        folder = job.validate()
    metrics = {name: float(value) for name, value in job.trainer.callback_metrics.items() if "/" in name}
    return Validation(folder, metrics, job.audit, job.model, job.labelled_images, job.baseline)
