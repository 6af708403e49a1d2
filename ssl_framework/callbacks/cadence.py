from pytorch_lightning import Trainer


def is_due(trainer: Trainer, every_n_epochs: int | None) -> bool:
    """Whether to make a costly measurement now: every so many epochs, at the end of a fit, and outside one."""
    epochs = trainer.current_epoch + 1
    is_end = epochs == trainer.max_epochs or trainer.global_step == trainer.max_steps or trainer.should_stop
    return trainer.state.fn != "fit" or is_end or (every_n_epochs is not None and epochs % every_n_epochs == 0)
