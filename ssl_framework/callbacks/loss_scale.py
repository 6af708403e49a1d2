from pytorch_lightning import Trainer


class SkippedSteps:
    """Tells when the loss scaler of `16-mixed` has skipped an optimiser step, which Lightning counts like any other."""

    def __init__(self, trainer: Trainer | None = None) -> None:
        self.scaler = getattr(trainer.precision_plugin, "scaler", None) if trainer else None
        self._scale = self.scaler.get_scale() if self.scaler else 1.0

    def just_skipped(self) -> bool:
        """Ask once after each optimiser step. The scaler lowers its scale exactly when it skips."""
        if self.scaler is None:
            return False
        before, self._scale = self._scale, self.scaler.get_scale()
        return self._scale < before
