"""Pictures for loggers: the training curves, and publishing any picture to the run's folder and to dashboards."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from PIL import Image
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torch import Tensor

from ssl_framework.console import announce
from ssl_framework.errors import first_line
from ssl_framework.storage.atomic import write_atomically

_FIRST = ("loss", "accuracy", "rank", "spread")
_RRM_CURVES = ("generalization_gap", "robustness_gap", "rationality_gap", "memorization_gap")
_COLUMNS = 3


@contextmanager
def drawing(name: str) -> Iterator[None]:
    """If a picture can't be drawn or logged, print why and let the run continue."""
    try:
        yield
    except Exception as error:  # matplotlib and the dashboards' clients raise many unrelated types
        announce(f"Leaving out the picture {name!r}: {first_line(error)}.")


def publish(trainer: Trainer, name: str, picture: Image.Image | Figure) -> None:
    """Write NAME.png to the run's folder, and log pictures/NAME to W&B, TensorBoard and MLflow. Call it on rank 0."""
    png, step = as_png(picture), _last_step(trainer)
    image = Image.open(io.BytesIO(png))
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger):
            write_atomically(f"{logger.log_dir}/{name}.png", png)
        elif isinstance(logger, WandbLogger):
            logger.log_image(f"pictures/{name}", [image], step)
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.add_image(f"pictures/{name}", np.asarray(image), step, dataformats="HWC")
        elif isinstance(logger, MLFlowLogger):
            logger.experiment.log_image(logger.run_id, image, f"pictures/{name}.png")


def publish_table(trainer: Trainer, name: str, columns: list[str], rows: list[list[str]]) -> None:
    """Log a table of text to W&B. Call it on rank 0."""
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.log_table(name, columns, rows, step=_last_step(trainer))


def publish_film(trainer: Trainer, name: str, frames: Tensor, frames_per_second: float) -> None:
    """Write (T, H, W) uint8 frames to the run's folder as NAME.gif, and log them to W&B."""
    first, *rest = (Image.fromarray(frame) for frame in frames.cpu().numpy())
    gif = io.BytesIO()
    first.save(gif, "gif", save_all=True, append_images=rest, duration=round(1000 / frames_per_second, -1), loop=0)
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger):
            write_atomically(f"{logger.log_dir}/{name}.gif", gif.getvalue())
        elif isinstance(logger, WandbLogger):
            logger.log_video(f"pictures/{name}", [io.BytesIO(gif.getvalue())], _last_step(trainer), format=["gif"])


def _last_step(trainer: Trainer) -> int:
    return max(trainer.global_step - 1, 0)


def as_png(picture: Image.Image | Figure) -> bytes:
    content = io.BytesIO()
    if isinstance(picture, Image.Image):
        picture.save(content, "png")
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # class names come in any script
            picture.savefig(content, format="png", dpi=110)
    return content.getvalue()


def curves(rows: Sequence[Mapping[str, str]]) -> Figure | None:
    """A panel for each quantity, with its training and validation curves. None if there is nothing to draw."""
    panels: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for row in rows:
        for name, cell in row.items():
            if (title := _panel(name)) and f"{name}_conditioned" not in row:
                done = int(row["step"]) + (not name.startswith("verdict/"))  # the verdict counts finished steps
                panels.setdefault(title, {}).setdefault(name, []).append((done, float(cell)))
    if not panels:
        return None
    height = math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(4 * _COLUMNS, 2.8 * height))
    figure.subplots_adjust(0.06, 0.2 / height, 0.98, 1 - 0.13 / height, wspace=0.25, hspace=0.45)
    for place, title in enumerate({title: None for title in [*_FIRST, *sorted(panels)] if title in panels}, start=1):
        axes = figure.add_subplot(height, _COLUMNS, place, title=title.replace("_", " "), xlabel="step")
        for name, points in sorted(panels[title].items()):
            axes.plot(*zip(*points, strict=True), marker="o" if len(points) < 30 else "", ms=3, lw=1.2, label=name)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep=""))
        if title in ("accuracy", "RRM gaps"):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if len(panels[title]) > 1:
            axes.legend(frameon=False, fontsize=8)
    return figure


def _panel(metric: str) -> str | None:
    group, _, name = metric.partition("/")
    if group == "rrm":
        return "RRM gaps" if name.removesuffix("_conditioned") in _RRM_CURVES else None
    if group not in ("train", "val") and not (group == "verdict" and name.endswith("top1")):
        return None
    return "accuracy" if name.endswith(("top1", "top5")) else name
