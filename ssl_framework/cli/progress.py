import sys
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import TQDMProgressBar
from pytorch_lightning.callbacks.progress.tqdm_progress import Tqdm, convert_inf

_LABELS = {"probe_top1": "probe", "val/probe_top1": "val probe"}


def on_screen(name: str, value: float) -> str:
    """A metric as people read it: accuracies in percent."""
    if name.endswith(("top1", "top5")):
        return f"{value:.1%}"
    if name.endswith("human_normalized"):
        return f"{value:.1f}%"
    if name.endswith("_lr"):
        return f"{value:g}"
    return f"{value:.1f}" if name.endswith("rank") else f"{value:.3f}"


class ProgressBar(TQDMProgressBar):
    """One line with the loss and the probe's accuracy. In a log file it is redrawn seldom."""

    def __init__(self) -> None:
        super().__init__(refresh_rate=1 if sys.stdout.isatty() else 50)

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        metrics = trainer.progress_bar_metrics
        shown = (name for name in metrics if name != "val/probe_top5")
        return {_LABELS.get(name, name): on_screen(name, metrics[name]) for name in shown}

    def init_validation_tqdm(self) -> Any:
        # A second line needs cursor movements, which a log file can't follow.
        return Tqdm(position=1, leave=False, file=sys.stdout, dynamic_ncols=True, disable=self.is_disabled or None)

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        of = f"/{trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else ""
        self.train_progress_bar.set_description(f"Epoch {trainer.current_epoch + 1}{of}", refresh=False)
        self.train_progress_bar.reset(convert_inf(self.total_train_batches))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.train_progress_bar.total is None and self.total_train_batches != float("inf"):
            self.on_train_epoch_start(trainer, pl_module)  # Lightning skips it when resuming within an epoch
