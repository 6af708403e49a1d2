import io
import warnings

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torch import Tensor

from ssl_framework.atomic import write_atomically


def publish(trainer: Trainer, name: str, picture: Image.Image | Figure) -> None:
    """Write NAME.png to the run's folder, and log pictures/NAME to W&B, TensorBoard and MLflow. Call it on rank 0."""
    png, step = as_png(picture), max(trainer.global_step - 1, 0)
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


def publish_film(trainer: Trainer, name: str, frames: Tensor, frames_per_second: float) -> None:
    """Write (T, H, W) uint8 frames to the run's folder as NAME.gif, and log them to W&B."""
    first, *rest = (Image.fromarray(frame) for frame in frames.cpu().numpy())
    gif = io.BytesIO()
    first.save(gif, "gif", save_all=True, append_images=rest, duration=round(1000 / frames_per_second, -1), loop=0)
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger):
            write_atomically(f"{logger.log_dir}/{name}.gif", gif.getvalue())
        elif isinstance(logger, WandbLogger):
            step = max(trainer.global_step - 1, 0)
            logger.log_video(f"pictures/{name}", [io.BytesIO(gif.getvalue())], step, format=["gif"])


def as_png(picture: Image.Image | Figure) -> bytes:
    content = io.BytesIO()
    if isinstance(picture, Image.Image):
        picture.save(content, "png")
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # class names come in any script
            picture.savefig(content, format="png", dpi=110)
    return content.getvalue()
