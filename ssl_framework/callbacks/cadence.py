from pytorch_lightning import Trainer


def is_stopping(trainer: Trainer) -> bool:
    """Whether this step is the run's last for another reason than its number of epochs."""
    return trainer.global_step == trainer.max_steps or (trainer.should_stop and trainer.fit_loop._can_stop_early)


def is_due(trainer: Trainer, every_n_epochs: int | None) -> bool:
    """Whether to make a costly measurement now: every so many epochs, at the end of a fit, and outside one."""
    epochs = trainer.current_epoch + 1
    is_end = epochs == trainer.max_epochs or is_stopping(trainer)
    return trainer.state.fn != "fit" or is_end or (every_n_epochs is not None and epochs % every_n_epochs == 0)
