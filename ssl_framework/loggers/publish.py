import io
import warnings

from matplotlib.figure import Figure
from PIL import Image
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import CSVLogger, WandbLogger
from torch import Tensor

from ssl_framework.atomic import write_atomically


def publish(trainer: Trainer, name: str, picture: Image.Image | Figure) -> None:
    """Write NAME.png to the CSV logger's folder, and log it to W&B as pictures/NAME. Call it on the first rank."""
    png = as_png(picture)
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger):
            write_atomically(f"{logger.log_dir}/{name}.png", png)
        elif isinstance(logger, WandbLogger):
            logger.log_image(f"pictures/{name}", [Image.open(io.BytesIO(png))], max(trainer.global_step - 1, 0))


def publish_film(trainer: Trainer, name: str, frames: Tensor, frames_per_second: float) -> None:
    """The same for (T, H, W) uint8 frames, as NAME.gif."""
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
